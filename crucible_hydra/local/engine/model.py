"""Loads a frozen base model, and finds out whether it can take the packed fast path."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.image_processing_auto import AutoImageProcessor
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
from crucible_hydra.local.engine.packing import Pack, TokenIds, pack_sequences
from crucible_hydra.local.engine.trials import MismatchError, passes, require_close_logits, say
from crucible_hydra.local.engine.vision import EncodedImage, Vision, pack_inputs
from crucible_hydra.local.stored_model import VISION_FAMILIES, skeleton
from crucible_hydra.local.values import ModelLimits
from crucible_hydra.tinker.images import ImageChunk

_CONTEXT_WHEN_UNSTATED = 32_768


def load_network(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    """Never with the model's own code. On a card, each tensor goes there as it is read."""
    place = {"device_map": {"": device}} if device.type == "cuda" else {}

    def load(**where: bool) -> Any:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False, **where)
        kind = AutoModelForImageTextToText if config.model_type in VISION_FAMILIES else AutoModelForCausalLM
        return kind.from_pretrained(name, dtype=dtype, trust_remote_code=False, **place, **where)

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


def _load_image_processor(name: str) -> Any:
    load = partial(AutoImageProcessor.from_pretrained, name, backend="pil", trust_remote_code=False)
    return _from_cache_or_hub(name, "image processor", load)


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
        say(f"Downloading the {what} {name} ...")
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
        has_encoder = self.network.config.model_type in VISION_FAMILIES
        self.body = self.network.get_decoder() if has_encoder else self.network.base_model
        """The language model, up to its output layer."""
        self._vision = Vision(name, self.network, partial(_load_image_processor, name)) if has_encoder else None
        self._language = self.body if has_encoder else self.network
        self.layers, self.mixers = attach_lora(self.network, self._language), attach_mixers(self.body)
        self._stated_end_tokens = getattr(self.network.generation_config, "eos_token_id", None)
        context = getattr(self.config, "max_position_embeddings", None) or _CONTEXT_WHEN_UNSTATED
        self.profile = choose_profile(self.device, sum(each.nbytes for each in self.network.parameters()))
        self.is_plain_cpu = self.device.type == "cpu" and not self.profile.cuda
        self.flash = self.deterministic = False
        """Turned on by their trials on a CUDA card."""
        self.halvings = 0
        """How often running out of memory has halved the micro-batches."""
        self._own_attention = self._language.config._attn_implementation
        self.packs = passes(self._switch_to_packing, f"{name} takes the slow path, and trains one sequence at a time.")
        self.limits = ModelLimits(self.config.vocab_size, context, reads_images=has_encoder and self.packs)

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
        blocks = [module for module in self._language.modules() if isinstance(module, GradientCheckpointingLayer)]
        for block in blocks:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        try:
            yield
        finally:
            for block in blocks:
                del block.forward

    @contextmanager
    def unpacked(self) -> Iterator[None]:
        """Within, `network` takes padded batches and its own cache, as it did before it switched to packing."""
        if not self.packs:
            yield
            return
        self._language.set_attn_implementation(self._own_attention)
        try:
            yield
        finally:
            self._language.set_attn_implementation(PACKED_ATTENTION)

    def tensor(self, values: Any) -> Tensor:
        return torch.tensor(values, device=self.device)

    def plain_logits(self, tokens: TokenIds) -> Tensor:
        """[tokens, vocabulary] for one sequence, by the model's own code."""
        logits: Tensor = self.network(input_ids=self.tensor(tokens).long()[None], use_cache=False).logits
        return logits.squeeze(0)

    def encoded(self, images: Sequence[ImageChunk]) -> list[EncodedImage]:
        return [self._vision.encoded(image) for image in images] if self._vision else []

    def count_unseen(self, images: Sequence[ImageChunk]) -> int:
        return sum(not self._vision.has_encoded(image) for image in images) if self._vision else 0

    def read_alone(
        self, tokens: TokenIds, images: Sequence[EncodedImage] = ()
    ) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """A state for each token of one sequence, on either path, and what turns some of them into logits."""
        if not self.packs:
            return self.plain_logits(tokens), lambda logits: logits
        (pack,) = pack_sequences([tokens], len(tokens))
        return self.hidden_states(pack, self.layout(pack), [images]), self.logits

    def layout(self, pack: Pack) -> PackLayout:
        return PackLayout(pack, self.device, flash=self.flash)

    def hidden_states(
        self, pack: Pack, layout: AttentionLayout, images: Sequence[Sequence[EncodedImage]] = (), padding: int = 0
    ) -> Tensor:
        """The output layer's input for each token. `images` has those of each member."""
        if any(images):
            return self._run(layout, **pack_inputs(pack, images, self.body.get_input_embeddings(), padding))
        tokens, positions = (self.tensor(np.pad(each, (0, padding))) for each in (pack.tokens, pack.positions))
        return self.states_of(tokens, positions, layout)

    def states_of(self, tokens: Tensor, positions: Tensor, layout: AttentionLayout) -> Tensor:
        return self._run(layout, input_ids=tokens.long()[None], position_ids=positions[None])

    def _run(self, layout: AttentionLayout, **inputs: Any) -> Tensor:
        states: Tensor = self.body(**inputs, use_cache=False, layout=layout).last_hidden_state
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
            *([] if self.mixers or self._language.is_backend_compatible() else ["attention code of its own"]),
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
        try:
            self._language.set_attn_implementation(PACKED_ATTENTION)
            (pack,) = pack_sequences(sequences, max_tokens=16)
            states = self.hidden_states(pack, self.layout(pack))[self.tensor(pack.paths[1])]
            require_close_logits(self.logits(states), expected, self.dtype)
        except Exception:
            self._language.set_attn_implementation(self._own_attention)
            raise
