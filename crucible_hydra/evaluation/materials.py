"""What a method and its evaluators need beside the rows: config, chat format, scorers and other weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crucible_hydra.config.schema import Config
from crucible_hydra.data.chat.chat_format import ChatFormat
from crucible_hydra.evaluation.scorers import Scorer
from crucible_hydra.tracking.checkpoint_records import Checkpoint

INIT_FROM = "trainer.init_from"


@dataclass(frozen=True)
class SavedWeights:
    """A model on the run's service. With no paths it is untuned."""

    base_model: str
    state_path: str | None = None
    sampler_path: str | None = None
    checkpoint: Checkpoint | None = None
    """Its record, if MLflow has one."""


@dataclass(frozen=True)
class Materials:
    config: Config
    chat: ChatFormat
    scorers: Sequence[Scorer]
    weights: Mapping[str, SavedWeights]
    """By config key, for each of the method's `weight_keys`."""

    @property
    def start(self) -> SavedWeights:
        """The run's starting weights, for a method that lists `trainer.init_from` among its `weight_keys`."""
        return self.weights[INIT_FROM] if self.config.trainer.init_from else SavedWeights(self.config.model.name)
