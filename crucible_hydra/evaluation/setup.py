"""What a method and its evaluators need beside the rows: config, chat format, scorers and other weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.checkpoints.weights import Weights
from crucible_hydra.config.schema import Config
from crucible_hydra.evaluation.scorers import Scorer

INIT_FROM = "trainer.init_from"


@dataclass(frozen=True)
class Setup:
    config: Config
    chat: ChatFormat
    scorers: Sequence[Scorer]
    weights: Mapping[str, Weights]
    """By config key, for each of the method's `weight_keys`."""

    @property
    def start(self) -> Weights:
        """The run's starting weights, for a method that lists `trainer.init_from` among its `weight_keys`."""
        return self.weights[INIT_FROM] if self.config.trainer.init_from else Weights(self.config.model.name)
