"""The weights that a user named."""

from dataclasses import dataclass

from crucible_hydra.tracking.checkpoint_records import Checkpoint


@dataclass(frozen=True)
class Weights:
    """A model on the run's service. With no paths it is untuned."""

    base_model: str
    state_path: str | None = None
    sampler_path: str | None = None
    checkpoint: Checkpoint | None = None
    """Its record, if MLflow has one."""
