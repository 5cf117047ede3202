"""Warns, once for each, of the usual reasons why training on samples goes nowhere."""

import logging
from collections import deque
from collections.abc import Mapping
from statistics import fmean

from crucible_hydra.methods.rl.config import OnPolicyConfig

WINDOW = 5
"""The steps over which a figure is averaged."""

log = logging.getLogger(__name__)


class Symptoms:
    def __init__(self, settings: OnPolicyConfig) -> None:
        self._group_size = settings.group_size
        lag = " method.lag=1 adds to this: set it to 0, or lower optimizer.learning_rate." if settings.lag else ""
        self._watched = {
            "constant_groups": (
                0.95,
                "Nothing is being learnt: in {:.0%} of the latest groups every answer had the same reward. If the "
                "rewards are low, train a supervised stage first or raise method.group_size; if high, use harder rows.",
            ),
            "cut_off": (0.5, "{:.0%} of the latest answers were cut off. Raise method.max_tokens if they need more."),
            "sampler_kl": (
                0.05,
                "The sampler and the trainer disagree by {:.3f} nats a token, so the updates may be unsound." + lag,
            ),
        }
        self._latest: dict[str, deque[float]] = {name: deque(maxlen=WINDOW) for name in self._watched}

    def observe(self, metrics: Mapping[str, float], prompts: int) -> None:
        for name in [name for name in self._watched if name in metrics]:
            latest, (limit, message) = self._latest[name], self._watched[name]
            latest.append(metrics[name] / (prompts * self._group_size if name == "cut_off" else 1))
            if len(latest) == WINDOW and abs(mean := fmean(latest)) >= limit:
                log.warning("%s", message.format(mean))
                del self._watched[name]
