"""Finds the fastest decoder that is right for a model, by trials, and keeps the memory that outlasts a batch."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from crucible_hydra.local.engine.adapter import Adapter
from crucible_hydra.local.engine.continuation import Continuation, Extend, extend
from crucible_hydra.local.engine.decoders.cache import (
    FixedCache,
    FlashStepLayout,
    PrefillLayout,
    RowByRowStepLayout,
    StepLayout,
)
from crucible_hydra.local.engine.decoders.draws import extend_on_device, try_drawing_on_device
from crucible_hydra.local.engine.decoders.packed import PackedDecoder
from crucible_hydra.local.engine.decoders.plain import PlainDecoder
from crucible_hydra.local.engine.decoders.protocol import Decoder
from crucible_hydra.local.engine.decoders.steps import GraphSteps, Steps
from crucible_hydra.local.engine.hardware import DETERMINISTIC_VARIABLE, is_out_of_memory, too_large
from crucible_hydra.local.engine.lora import LoraFactors
from crucible_hydra.local.engine.model import BaseModel
from crucible_hydra.local.engine.native.decoder import NativeDecoder
from crucible_hydra.local.engine.native.network import NativeNetwork, runs_natively
from crucible_hydra.local.engine.packing import pack_sequences
from crucible_hydra.local.engine.trials import MismatchError, passes, require_close_logits
from crucible_hydra.local.values import LoraShape, SampleJob, SamplerWeights
from crucible_hydra.tinker.values import SamplingParams

Factors = Mapping[str, LoraFactors]
_PROMPTS = ([5, 6, 7, 8, 9], [5, 6, 10, 11], [12])
_LONG_PROMPT = 70
_TRIAL_TOKENS = 3


class Decoders:
    def __init__(self, model: BaseModel) -> None:
        self.model = model
        self._kept: dict[float, Steps] = {}
        self._layout: type[StepLayout] = RowByRowStepLayout if model.is_plain_cpu else StepLayout
        self._steps: type[Steps] = Steps
        self._extend: Extend = extend
        self._native = runs_natively(model)
        self._packed = not self._native and model.packs and self._try_packed()
        self._pads = not (self._native or self._packed) and self._try_padding()
        if model.profile.cuda:
            self._try_cuda()

    def open(self, factors: Factors, share: float) -> Decoder:
        """`share` is its part of the profile's memory. Only one decoder with that share may be in use at a time."""
        if self._native:
            return NativeDecoder(NativeNetwork(self.model, factors), self.model.profile, share)
        return self._with_torch(factors, partial(self._steps_for, share), lambda: self._seeded_rows)

    def close(self, share: float) -> None:
        """Graphs are worth keeping, and hold the cache's address. Without them its memory is given back."""
        if self._steps is not GraphSteps:
            self._kept.pop(share, None)

    def free_memory(self) -> None:
        self._kept.clear()

    def _with_torch(self, factors: Factors, steps_for: Callable[[int], Steps], seeded: Callable[[], int]) -> Decoder:
        if self._packed:
            return PackedDecoder(steps_for, factors, self._extend, seeded)
        return PlainDecoder(self.model, self._extend, seeded, pads=self._pads)

    def _steps_for(self, share: float, least_slots: int) -> Steps:
        if share not in self._kept or self._kept[share].cache.slots < least_slots:
            self._kept.pop(share, None)
            cache = self._allocate(int(share * self.model.profile.cache_bytes), least_slots)
            self._kept[share] = self._steps(self.model, cache, self._layout)
        return self._kept[share]

    def _allocate(self, budget: int, least_slots: int) -> FixedCache:
        """Other models, or other programs, may hold the memory that the budget counts on."""
        model, probe = self.model, self._probe
        while True:
            seats = max(1, min(model.profile.max_rows, budget // (2 * probe.seat_bytes or 1)))
            slots = min((budget - seats * probe.seat_bytes) // probe.slot_bytes, seats * model.limits.context)
            try:
                return FixedCache(max(slots, least_slots), seats, probe.tensors)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            if slots <= least_slots:
                what = f"A cache of {least_slots * probe.slot_bytes / 1e9:.1f} GB for {least_slots:,} tokens"
                raise too_large(what, model.device, model.dtype, "Lower max_tokens, shorten the prompt")
            budget //= 2

    @cached_property
    def _probe(self) -> FixedCache:
        """A small cache with every tensor that the model writes."""
        model, cache = self.model, FixedCache(2, 1, {})
        (pack,) = pack_sequences([np.array([5, 6], np.int32)], 2)
        model.hidden_states(pack, PrefillLayout(pack, model.device, cache, [(0, 0)], flash=False))
        return cache

    def _try_packed(self) -> bool:
        return passes(
            partial(self._try_steps, Steps, self._layout),
            f"{self.model.name} is sampled by its own code, in small batches, which is slow.",
        )

    def _try_padding(self) -> bool:
        def trial() -> None:
            self._compare(lambda record: PlainDecoder(self.model, record, lambda: 0, pads=True), {})

        return passes(trial, f"{self.model.name} batches only prompts of one length, which is slow.")

    def _try_cuda(self) -> None:
        name = self.model.name
        if passes(partial(try_drawing_on_device, self.model), f"{name} draws its tokens on the CPU, which is slower."):
            self._extend = extend_on_device
        if self._packed:
            flash = partial(self._try_steps, Steps, FlashStepLayout)
            if self.model.flash and passes(flash, f"{name} is sampled without flash attention, which is slower."):
                self._layout = FlashStepLayout
            graphs = partial(self._try_steps, GraphSteps, self._layout)
            if passes(graphs, f"{name} is sampled without CUDA graphs, which is several times slower."):
                self._steps = GraphSteps
        _ = self._seeded_rows

    def _try_steps(self, kind: type[Steps], layout: type[StepLayout]) -> None:
        """Graphs must also follow a change of adapter."""
        steps = kind(self.model, FixedCache(64, len(_PROMPTS), self._probe.tensors), layout)
        for seed in range(2 if kind is GraphSteps else 1):
            factors = self._trial_factors(seed)
            self._compare(partial(PackedDecoder, lambda _: steps, factors, seeded_rows=lambda: 0), factors)

    def _compare(self, open_decoder: Callable[[Extend], Decoder], factors: Factors) -> None:
        """Each step's logits against those of one pass over the whole sequence."""
        seen: dict[Continuation, list[Tensor]] = {}

        def record(rows: Sequence[Continuation], logits: Tensor) -> None:
            for row, own in zip(rows, logits, strict=False):
                seen.setdefault(row, []).append(own.clone())
            extend(rows, logits)

        for row in self._generate(open_decoder(record), factors, _PROMPTS):
            with self.model.adapted(factors):
                states, logits = self.model.read_alone(np.array([*row.prompt, *row.tokens[:-1]], np.int32))
                require_close_logits(torch.stack(seen[row]), logits(states[-_TRIAL_TOKENS:]), self.model.dtype)

    @cached_property
    def _seeded_rows(self) -> int:
        size = self.model.profile.seeded_rows
        way_out = f" Set {DETERMINISTIC_VARIABLE}=0 to batch them all the same." if self.model.profile.cuda else ""
        slow = f"Seeded answers of {self.model.name} are decoded one at a time, which is slow.{way_out}"
        return size if size == 0 or passes(partial(self._try_fixed_size, size), slow) else 1

    def _try_fixed_size(self, size: int) -> None:
        """A seeded row must get the same bits alone, and at every place in a batch of other rows."""
        factors, own = self._trial_factors(0), _PROMPTS[0]
        long = [5 + index % 8 for index in range(min(_LONG_PROMPT, self.model.limits.context - _TRIAL_TOKENS))]
        crowd = [long, *_PROMPTS[1:], *[own] * size]

        def steps_for(_: int) -> Steps:
            slots = sum(len(prompt) + _TRIAL_TOKENS for prompt in crowd)
            return self._steps(self.model, FixedCache(slots, len(crowd), self._probe.tensors), self._layout)

        seen = set()
        for prompts in ([own], crowd):
            rows = self._generate(self._with_torch(factors, steps_for, lambda: size), factors, prompts)
            seen |= {(*row.tokens, *row.logprobs) for row in rows if row.prompt.tolist() == own}
        if len(seen) > 1:
            raise MismatchError("in a trial, an answer depended on its batch")

    def _trial_factors(self, seed: int) -> Factors:
        adapter = Adapter.create(self.model, LoraShape(8, True, True, False), seed)
        generator = torch.Generator().manual_seed(seed)
        for each in adapter.factors.values():
            each.b.copy_(torch.randn(each.b.shape, generator=generator) * 0.02)
        return adapter.for_sampling()

    def _generate(self, decoder: Decoder, factors: Factors, prompts: Sequence[list[int]]) -> list[Continuation]:
        """Greedy answers to as many of the prompts as the decoder admits."""
        params = SamplingParams(_TRIAL_TOKENS, temperature=0, seed=0, stop=[])
        jobs = [SampleJob(SamplerWeights(self.model.name, None), np.array(each, np.int32), params) for each in prompts]
        rows = [Continuation(self.model, job, 0, lambda: None) for job in jobs]
        unread = rows = [row for row in rows if decoder.admit(row)]
        with self.model.adapted(factors):
            while unread:
                ready = decoder.prefill(unread)
                unread = [row for row in unread if row not in ready]
            while not rows[0].ended:
                decoder.decode(rows[::-1])  # In a real batch too, the rows are not in the order of their slots.
        return rows
