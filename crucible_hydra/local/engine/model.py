"""Loads a frozen base model, and finds out whether it can take the packed fast path."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging as transformers_logging

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine.attention import PACKED_ATTENTION, AttentionLayout, PackLayout
from crucible_hydra.local.engine.hardware import (
    choose_device,
    choose_dtype,
    choose_profile,
    is_out_of_memory,
    too_large,
)
from crucible_hydra.local.engine.lora import LoraFactors, attach_lora
from crucible_hydra.local.engine.mixers import MODULE_NAMES, attach_mixers
from crucible_hydra.local.engine.packing import Indices, Pack, TokenIds, pack_sequences
from crucible_hydra.local.engine.trials import MismatchError, passes, require_close
from crucible_hydra.local.stored_model import skeleton
from crucible_hydra.local.values import ModelLimits

_CONTEXT_WHEN_UNSTATED = 32_768


def load_network(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    """Never with the model's own code. On a card, each tensor goes there as it is read."""
    place = {"device_map": {"": device}} if device.type == "cuda" else {}
    load = partial(AutoModelForCausalLM.from_pretrained, name, dtype=dtype, trust_remote_code=False, **place)
    try:
        return _from_cache_or_hub(name, "model", load).to(device).eval().requires_grad_(False)
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    size = skeleton(name).num_parameters() * dtype.itemsize
    raise too_large(f"{name}, with {size / 1e9:.1f} GB of weights,", device, dtype, "Use a smaller model or Tinker")


def load_tokenizer(name: str) -> Any:
    def load(local_files_only: bool) -> Any:
        tokenizer = AutoTokenizer.from_pretrained(name, local_files_only=local_files_only, trust_remote_code=False)
        # Given a model's config and no tokenizer files, transformers makes up an empty tokenizer.
        if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
            raise FileNotFoundError("It has no tokenizer files.")
        return tokenizer

    return _from_cache_or_hub(name, "tokenizer", load)


def _from_cache_or_hub(name: str, what: str, load: Callable[..., Any]) -> Any:
    """What is cached costs no round trip to the hub."""
    transformers_logging.disable_progress_bar()
    if Path(name).is_absolute() and not Path(name).is_dir():
        raise RefusedError(f"Could not load the {what} {name!r}: there is no such folder. Check the path.")
    try:
        if Path(name).is_dir():
            return load(local_files_only=True)
        with suppress(OSError, ValueError):
            return load(local_files_only=True)
        print(f"Downloading the {what} {name} ...", flush=True)
        transformers_logging.enable_progress_bar()
        with redirect_stderr(sys.stdout):  # The launcher shows stdout, and keeps stderr for a report of a crash.
            return load(local_files_only=False)
    except Exception as error:  # transformers raises many kinds for a wrong name or a damaged file.
        if is_out_of_memory(error):
            raise
        raise RefusedError(
            f"Could not load the {what} {name!r}. Give the hub id or the folder of a causal language model "
            f"that needs no remote code. {type(error).__name__}: {error}"
        ) from error


class BaseModel:
    def __init__(self, name: str, device: str = "auto", dtype: str = "auto") -> None:
        self.name = name
        self.device = choose_device(device)
        self.dtype = choose_dtype(dtype, self.device)
        self.network = load_network(name, self.device, self.dtype)
        self.config = self.network.config.get_text_config()
        self.layer_types: list[str] = getattr(self.config, "layer_types", None) or []
        self.layers, self.mixers = attach_lora(self.network), attach_mixers(self.network)
        self._stated_end_tokens = getattr(self.network.generation_config, "eos_token_id", None)
        context = getattr(self.config, "max_position_embeddings", None) or _CONTEXT_WHEN_UNSTATED
        self.limits = ModelLimits(self.config.vocab_size, context)
        self.profile = choose_profile(self.device, sum(each.nbytes for each in self.network.parameters()))
        self.is_plain_cpu = self.device.type == "cpu" and not self.profile.cuda
        self.flash = self.deterministic = False
        """Turned on by their trials on a CUDA card."""
        self.halvings = 0
        """How often running out of memory has halved the micro-batches."""
        self.packs = passes(self._switch_to_packing, f"{name} takes the slow path, and trains one sequence at a time.")

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.name)

    @cached_property
    def end_tokens(self) -> list[int]:
        ends = self.tokenizer.eos_token_id if self._stated_end_tokens is None else self._stated_end_tokens
        return [ends] if isinstance(ends, int) else list(ends or [])

    @contextmanager
    def adapted(self, factors: Mapping[str, LoraFactors]) -> Iterator[None]:
        outer = [layer.factors for layer in self.layers.values()]
        for path, layer in self.layers.items():
            layer.factors = factors.get(path)
        try:
            yield
        finally:
            for layer, own in zip(self.layers.values(), outer, strict=True):
                layer.factors = own

    @contextmanager
    def recomputing(self) -> Iterator[None]:
        """Blocks that run within keep only their input, and run again in the backward pass."""
        blocks = [module for module in self.network.modules() if isinstance(module, GradientCheckpointingLayer)]
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        try:
            yield
        finally:
            for block in blocks:
                del block.forward

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def plain_logits(self, tokens: TokenIds) -> Tensor:
        """[tokens, vocabulary] for one sequence, by the model's own code."""
        logits: Tensor = self.network(input_ids=self.tensor(tokens).long()[None], use_cache=False).logits
        return logits.squeeze(0)

    def read_alone(self, tokens: TokenIds) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """A state for each token of one sequence, on either path, and what turns some of them into logits."""
        if not self.packs:
            return self.plain_logits(tokens), lambda logits: logits
        (pack,) = pack_sequences([tokens], len(tokens))
        return self.hidden_states(tokens, pack.positions, self.layout(pack), pack.paths[0]), self.logits

    def layout(self, pack: Pack) -> PackLayout:
        return PackLayout(pack, self.device, flash=self.flash)

    def hidden_states(self, tokens: TokenIds, positions: Indices, layout: AttentionLayout, wanted: Indices) -> Tensor:
        """The output layer's input for the `wanted` tokens of a packed row."""
        chosen = self.tensor(wanted)  # First, since a copy to a card waits for all that is queued there.
        return self.all_hidden_states(self.tensor(tokens), self.tensor(positions), layout).index_select(0, chosen)

    def all_hidden_states(self, tokens: Tensor, positions: Tensor, layout: AttentionLayout) -> Tensor:
        inputs = {"input_ids": tokens.long()[None], "position_ids": positions[None]}
        states: Tensor = self.network.base_model(**inputs, use_cache=False, layout=layout).last_hidden_state
        return states.squeeze(0)

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = self.network.get_output_embeddings()(hidden_states)
        return logits

    def _unpackable(self) -> list[str]:
        """What a short trial cannot reveal, since it only shows on long sequences or large logits."""
        kinds = [kind for kind in self.layer_types if kind != "full_attention"]
        are_mixers = len(kinds) == self.mixers and set(kinds) <= MODULE_NAMES.keys()
        rope = (getattr(self.config, "rope_parameters", None) or {}).get("rope_type")
        oddities = ("sliding_window", "attention_chunk_size", "final_logit_softcapping", "index_topk", "conv_bias")
        return [
            *([] if self.mixers or self.network.is_backend_compatible() else ["attention code of its own"]),
            *([] if are_mixers else sorted(set(kinds)) or ["recurrent layers"]),
            *(name for name in oddities if getattr(self.config, name, None)),
            *([f"{rope} rotary scaling"] if rope in ("dynamic", "longrope") else []),
        ]

    def _switch_to_packing(self) -> None:
        """Raises, and leaves the model as it was, unless a packed trial gives the logits of its own code."""
        if reasons := self._unpackable():
            raise MismatchError(f"it has {', '.join(reasons)}")
        sequences = [np.array(tokens, np.int32) for tokens in ([5, 6, 7, 8, 9, 10], [5, 6, 9, 10, 11])]
        expected = self.plain_logits(sequences[1])
        original = self.network.config._attn_implementation
        try:
            self.network.set_attn_implementation(PACKED_ATTENTION)
            (pack,) = pack_sequences(sequences, max_tokens=16)
            states = self.hidden_states(pack.tokens, pack.positions, self.layout(pack), pack.paths[1])
            require_close(self.logits(states), expected, self.dtype)
        except Exception:
            self.network.set_attn_implementation(original)
            raise
