"""The service's policy losses: their settings, and their value from the log-probabilities that it returns."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# The bounds are sent, since the hosted service's own are not documented for every loss.
CLIPPING: dict[str, dict[str, float]] = {
    "importance_sampling": {},
    "ppo": {"clip_low_threshold": 0.8, "clip_high_threshold": 1.2},
    "cispo": {"clip_low_threshold": 0.0, "clip_high_threshold": 4.0},
}


def mean_loss(name: str, trained: Floats, sampled: Floats, advantages: Floats) -> float:
    """Per sampled token, from the trainer's and the sampler's log-probabilities."""
    with np.errstate(over="ignore", invalid="ignore"):
        ratios = np.exp(trained - sampled)
        low, high = CLIPPING[name].values() or (0.0, np.inf)
        clipped = np.clip(ratios, low, high)
        gains = (
            clipped * advantages * trained if name == "cispo" else np.minimum(ratios * advantages, clipped * advantages)
        )
        return -float(gains.mean())
