"""Turns on the fast paths for training on a CUDA card, each after its trial."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.attention import PackLayout
from crucible_hydra.local.engine.fusion import fuse
from crucible_hydra.local.engine.hardware import deterministic_algorithms
from crucible_hydra.local.engine.learner import Learner
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.packing import Pack, pack_sequences
from crucible_hydra.local.engine.trials import MismatchError, passes, require_same_function, say
from crucible_hydra.local.values import LoraShape
from crucible_hydra.tinker.codec import LossRequest
from crucible_hydra.tinker.values import Datum

# A prefix of another, a repeat, a shared start, and one that shares nothing.
_SEQUENCES = [np.array(each, np.int32) for each in ([5, 6], [5, 6, 7, 8], [5, 6, 7, 8], [5, 6, 9, 10, 11], [7, 8, 9])]


def accelerate(model: BaseModel) -> None:
    fuse(model)
    if model.packs:
        (pack,) = pack_sequences(_SEQUENCES, 32)
        layout = _FlashTrial(pack, model.device)
        model.flash = passes(
            lambda: model.hidden_states(pack, layout),
            f"{model.name} attends one sequence at a time, which is slower. "
            "Flash attention takes bfloat16 and an Ampere or newer card.",
        )
    if "linear_attention" in model.layer_types and find_spec("fla") is None:
        say(f"The linear attention of {model.name} is slow in plain torch. Run pip install flash-linear-attention.")
    if model.profile.seeded_rows:
        model.deterministic = passes(
            lambda: _try_deterministic_training(model),
            f"Training {model.name} does not repeat bit for bit here, so a resumed run will differ by rounding.",
        )


class _FlashTrial(PackLayout):
    """Compares the two kinds of attention at each layer's own shapes."""

    def __init__(self, pack: Pack, device: torch.device) -> None:
        super().__init__(pack, device)
        self._compared = PackLayout(pack, device, flash=True), PackLayout(pack, device)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        fast, plain = (partial(each.attend, layer, scale=scale) for each in self._compared)
        require_same_function(fast, plain, query, key, value)
        return super().attend(layer, query, key, value, scale)


def _try_deterministic_training(model: BaseModel) -> None:
    data = [Datum(each, {"target_tokens": each, "weights": np.ones(len(each), np.float32)}) for each in _SEQUENCES]
    learners = [Learner(Adapter.create(model, LoraShape(8, True, True, True), 0), {}) for _ in range(2)]
    with deterministic_algorithms():
        for learner in learners:
            learner.forward_backward(LossRequest("trial", 1, data, "cross_entropy", {}, False))
    if not torch.equal(*(learner.optimizer.gradients for learner in learners)):
        raise MismatchError("two equal passes gave different gradients")
