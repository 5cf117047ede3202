"""Generates with the model's own code and cache, which suits any architecture."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import Cache

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine.continuation import Continuation, Extend, by_prompt
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.scoring import score_alone

MAX_ROWS = 16


class _Cohort:
    """Rows that began together. No row can join such a cache later, and one that ends stays on as padding."""

    def __init__(self, model: BaseModel, rows: list[Continuation], size: int) -> None:
        self.rows, self._model, self._size = rows, model, size
        self._takes = inspect.signature(model.network.forward).parameters
        groups = by_prompt(rows)
        prompts, width = [group[0].prompt for group in groups.values()], max(len(row.prompt) for row in rows)
        self._tokens = model.tensor(np.stack([np.pad(each, (width - len(each), 0)) for each in prompts])).long()
        self._mask = model.tensor(np.stack([np.arange(width) >= width - len(each) for each in prompts])).long()
        self._caches: dict[str, Any] = {}
        logits = self._forward()
        sources = model.tensor([list(groups).index(row.prompt.tobytes()) for row in rows] + [0] * (size - len(rows)))
        self.first_logits, self._tokens, self._mask = logits[sources], self._tokens[sources], self._mask[sources]
        for cache in self._caches.values():
            cache.reorder_cache(sources)

    def next_logits(self) -> Tensor:
        newest = self._model.tensor([row.last_token for row in self.rows] + [0] * (self._size - len(self.rows)))
        self._tokens = torch.cat([self._tokens, newest[:, None]], 1)
        self._mask = torch.cat([self._mask, torch.ones_like(newest)[:, None]], 1)
        return self._forward()

    def _forward(self) -> Tensor:
        """A model that returns no cache reads each sequence whole again."""
        optional = {"position_ids": (self._mask.cumsum(1) - 1).clamp(min=0), "logits_to_keep": 1}
        inputs = self._model.network.prepare_inputs_for_generation(
            self._tokens,
            next_sequence_length=1 if self._caches else None,
            is_first_iteration=not self._caches,
            attention_mask=self._mask,
            use_cache=True,
            **{name: value for name, value in optional.items() if name in self._takes},
            **self._caches,
        )
        with self._model.unpacked():
            output = self._model.network(**inputs)
        self._caches = {name: value for name, value in output.items() if isinstance(value, Cache)}
        logits: Tensor = output.logits[:, -1]
        return logits


class PlainDecoder:
    """Seeded rows share a cohort only if they share their prompt, and it is padded to one size."""

    def __init__(self, model: BaseModel, extend: Extend, seeded_rows: Callable[[], int], *, pads: bool) -> None:
        """Without `pads`, for a model that ignores a mask, a cohort's prompts are equally long."""
        self._model, self._extend, self._seeded_rows, self._pads = model, extend, seeded_rows, pads
        self._admitted: set[Continuation] = set()
        self._cohorts: list[_Cohort] = []

    def admit(self, row: Continuation) -> bool:
        """Only while no cohort runs. Else each row that ends would let in a cohort of one."""
        if row.images:
            raise RefusedError(
                f"{self._model.name} failed its trial of packed sampling here, so it answers text only. "
                "Upgrade torch and transformers, or use another device."
            )
        if self._cohorts or len(self._admitted) >= MAX_ROWS:
            return False
        self._admitted.add(row)
        return True

    def release(self, row: Continuation) -> None:
        self._admitted.remove(row)
        self._cohorts = [each for each in self._cohorts if not self._admitted.isdisjoint(each.rows)]

    def prefill(self, rows: Sequence[Continuation]) -> Sequence[Continuation]:
        if rows[0].params.seed is not None and (size := min(self._seeded_rows(), MAX_ROWS)):
            members = by_prompt(row for row in rows if row.params.seed is not None)[rows[0].prompt.tobytes()][:size]
        else:
            members = self._fitting([row for row in rows if row.params.seed is None or not self._seeded_rows()])
            size = len(members)
        for row in members:
            score_alone(self._model, row)
        self._cohorts.append(cohort := _Cohort(self._model, members, size))
        self._extend(members, cohort.first_logits)
        return members

    def decode(self, rows: Sequence[Continuation]) -> None:
        for cohort in self._cohorts:
            self._extend(cohort.rows, cohort.next_logits())

    def _fitting(self, rows: list[Continuation]) -> list[Continuation]:
        """Every row grows as long as the longest prompt plus the longest answer."""
        rows = [row for row in rows if self._pads or len(row.prompt) == len(rows[0].prompt)]
        prompts = np.maximum.accumulate([len(row.prompt) for row in rows])
        answers = np.maximum.accumulate([row.params.max_tokens for row in rows])
        return rows[: max(1, int((prompts + answers <= self._model.limits.context).sum()))]
