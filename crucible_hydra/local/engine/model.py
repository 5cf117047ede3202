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
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import logging as transformers_logging

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.engine.attention import PACKED_ATTENTION, AttentionLayout, PackLayout
from crucible_hydra.local.engine.lora import LoraFactors, attach_lora
from crucible_hydra.local.engine.packing import Indices, TokenIds, pack_sequences
from crucible_hydra.local.values import ModelLimits

_CONTEXT_WHEN_UNSTATED = 32_768


def choose_device(name: str) -> torch.device:
    """`auto` is the first of CUDA, MPS and the CPU that torch finds."""
    if name == "cpu":  # Without asking after an accelerator, whose driver may be the reason for this choice.
        return torch.device(name)
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        return torch.device(next(kind for kind, is_there in found.items() if is_there))
    if not found[name]:
        raise RefusedError(f"torch {torch.__version__} finds no {name} device here. Set the device to cpu or auto.")
    return torch.device(name)


def load_network(name: str) -> Any:
    """In float32, and never with the model's own code."""
    load = partial(AutoModelForCausalLM.from_pretrained, name, dtype=torch.float32, trust_remote_code=False)
    return _from_cache_or_hub(name, "model", load).eval().requires_grad_(False)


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
        raise RefusedError(
            f"Could not load the {what} {name!r}. Give the hub id or the folder of a causal language model "
            f"that needs no remote code. {type(error).__name__}: {error}"
        ) from error


def agree(logits: Tensor, expected: Tensor) -> bool:
    """Whether they differ by no more than rounding."""
    return bool((logits - expected).abs().max() <= 1e-4 * expected.abs().max())


class BaseModel:
    def __init__(self, name: str, device: str = "auto") -> None:
        self.name = name
        self.device = choose_device(device)
        self.network = load_network(name).to(self.device)
        self.config = self.network.config.get_text_config()
        self.layers = attach_lora(self.network)
        self._stated_end_tokens = getattr(self.network.generation_config, "eos_token_id", None)
        self.network.generation_config = GenerationConfig()  # Only the request decides how to sample.
        context = getattr(self.config, "max_position_embeddings", None) or _CONTEXT_WHEN_UNSTATED
        self.limits = ModelLimits(self.config.vocab_size, context)
        self.packs = self._has_plain_attention() and self._switch_to_packing()

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.name)

    @cached_property
    def end_tokens(self) -> list[int]:
        ends = self.tokenizer.eos_token_id if self._stated_end_tokens is None else self._stated_end_tokens
        return [ends] if isinstance(ends, int) else list(ends or [])

    @contextmanager
    def adapted(self, factors: Mapping[str, LoraFactors]) -> Iterator[None]:
        for path, layer in self.layers.items():
            layer.factors = factors.get(path)
        try:
            yield
        finally:
            for layer in self.layers.values():
                layer.factors = None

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

    def hidden_states(self, tokens: TokenIds, positions: Indices, layout: AttentionLayout, wanted: Indices) -> Tensor:
        """The output layer's input for the `wanted` tokens of a packed row."""
        output = self.network.base_model(
            input_ids=self.tensor(tokens).long()[None],
            position_ids=self.tensor(positions)[None],
            use_cache=False,
            layout=layout,
        )
        states: Tensor = output.last_hidden_state.squeeze(0).index_select(0, self.tensor(wanted))
        return states

    def logits(self, hidden_states: Tensor) -> Tensor:
        logits: Tensor = self.network.get_output_embeddings()(hidden_states)
        return logits

    def _has_plain_attention(self) -> bool:
        """Rules out what a short trial cannot reveal, since it only shows on long sequences or large logits."""
        layer_types = getattr(self.config, "layer_types", None) or []
        rope = getattr(self.config, "rope_parameters", None) or {}
        oddities = ("sliding_window", "attention_chunk_size", "final_logit_softcapping", "index_topk")
        return (
            self.network.is_backend_compatible()
            and all(kind == "full_attention" for kind in layer_types)
            and not any(getattr(self.config, name, None) for name in oddities)
            and rope.get("rope_type") not in ("dynamic", "longrope")
        )

    @torch.no_grad()
    def _switch_to_packing(self) -> bool:
        """Switches only if a packed trial gives the logits of the model's own code."""
        sequences = [np.array(tokens, np.int32) for tokens in ([5, 6, 7, 8], [5, 6, 9, 10, 11])]
        expected = self.plain_logits(sequences[1])
        original = self.network.config._attn_implementation
        try:
            self.network.set_attn_implementation(PACKED_ATTENTION)
            (pack,) = pack_sequences(sequences, max_tokens=16)
            states = self.hidden_states(pack.tokens, pack.positions, PackLayout(pack, self.device), pack.paths[1])
            agrees = agree(self.logits(states), expected)
        except Exception:  # An architecture that cannot take the layout may fail in any way.
            agrees = False
        if not agrees:
            self.network.set_attn_implementation(original)
        return agrees
