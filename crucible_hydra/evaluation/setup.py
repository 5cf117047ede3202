"""What a method and its evaluators need beside the rows: config, chat format, scorers and other weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.checkpoints.weights import Weights
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import CheckpointNotFoundError
from crucible_hydra.evaluation.scorers import Scorer
from crucible_hydra.tracking.checkpoint_records import Checkpoint

INIT_FROM = "trainer.init_from"


@dataclass(frozen=True)
class Setup:
    config: Config
    chat: ChatFormat
    scorers: Sequence[Scorer]
    weights: Mapping[str, Weights]
    """By config key: each of the method's `weight_keys` and, in a run, its starting weights."""

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """Those that must be neither pruned nor left to expire until the run has finished."""
        return list({found.name: found.checkpoint for found in self.weights.values() if found.checkpoint}.values())

    @property
    def start(self) -> Weights:
        if (name := self.config.trainer.init_from) and INIT_FROM not in self.weights:
            raise CheckpointNotFoundError(f"The run's start, {name}, is gone. Use `rerun` with other weights.")
        return self.weights[INIT_FROM] if name else Weights(self.config)
