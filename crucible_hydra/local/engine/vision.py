"""Turns pictures into a language model's inputs. The encoder is frozen, so it sees each distinct picture once."""

import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from crucible_hydra.chat.images import ImageLayout, image_layout
from crucible_hydra.chat.model_files import load_model_files
from crucible_hydra.errors import BrokenRowError, ConfigError, RefusedError
from crucible_hydra.local.engine.packing import Indices, Pack
from crucible_hydra.local.engine.products import fastest_linear
from crucible_hydra.tinker.images import ImageChunk

KEPT_BYTES = 2 * 2**30
MOST_PIXELS = 50_000_000


@dataclass(frozen=True)
class EncodedImage:
    features: Tensor
    """[1 + layers, positions, width]: the embeddings, then what Qwen3-VL adds after each of its first layers."""
    offsets: Indices
    """[axes, positions]: rotary positions from the picture's start. Qwen has an axis each for time, row and column."""

    def __len__(self) -> int:
        return len(self.offsets[0])

    @property
    def shift(self) -> int:
        """What it adds to the rotary position of every later token, beside that token's index."""
        return int(self.offsets.max()) + 1 - len(self)


class Vision:
    def __init__(self, name: str, network: Any, load_processor: Callable[[], Any]) -> None:
        self._name, self._network, self._load_processor = name, network, load_processor
        self._kept: dict[ImageChunk, EncodedImage] = {}
        self._kept_bytes = 0
        language = {*network.get_decoder().modules(), network.get_output_embeddings()}
        for module in network.modules():
            if type(module) is nn.Linear and module not in language:
                module.forward = partial(fastest_linear, weight=module.weight, bias=module.bias)  # type: ignore[method-assign]

    def has_encoded(self, image: ImageChunk) -> bool:
        return image in self._kept

    def encoded(self, image: ImageChunk) -> EncodedImage:
        """Kept in the host's memory, where the longest unused gives way."""
        if (found := self._kept.pop(image, None)) is None:
            try:
                found = self._encode(image)
            except (ConfigError, BrokenRowError) as error:
                raise RefusedError(f"A picture cannot be read: {error}") from error
            self._kept_bytes += found.features.nbytes
            while self._kept and self._kept_bytes > KEPT_BYTES:
                self._kept_bytes -= self._kept.pop(next(iter(self._kept))).features.nbytes
        self._kept[image] = found
        return found

    @cached_property
    def _tools(self) -> tuple[Any, ImageLayout, Any]:
        files = load_model_files(self._name)
        return files.tokenizer, image_layout(files), self._load_processor()

    @torch.no_grad()
    def _encode(self, image: ImageChunk) -> EncodedImage:
        """Always alone, so that its rounding does not depend on what came with it."""
        tokenizer, layout, processor = self._tools
        picture, network = _decoded(image.read()), self._network
        ids = torch.tensor(tokenizer.encode(layout.text(picture.size), add_special_tokens=False).ids)
        if len(ids) != len(image):
            raise RefusedError(
                f"A picture of {picture.width} by {picture.height} pixels takes {len(ids)} tokens in {self._name}, "
                f"but expected_tokens is {len(image)}. Count them with this model's image processor."
            )
        inputs = processor(images=[picture], return_tensors="pt", **layout.options(picture.size)).to(network.device)
        output = network.base_model.get_image_features(**inputs, return_dict=True)
        found = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        embeddings = network.get_input_embeddings()(ids.to(network.device)).cpu()
        features = embeddings.new_zeros(len(found), *embeddings.shape)
        features[0] = embeddings
        features[:, ids == tokenizer.token_to_id(layout.token)] = torch.stack([own for (own,) in found]).cpu()
        if (grid := inputs.get("image_grid_thw")) is None:
            return EncodedImage(features, np.arange(len(ids))[None])
        _, rows, columns = (grid[0] // processor.merge_size).tolist()
        return EncodedImage(features, np.indices((1, rows, columns)).reshape(3, -1))


def _decoded(content: bytes) -> Image.Image:
    try:
        picture = Image.open(io.BytesIO(content), formats=["PNG", "JPEG"])
        if picture.width * picture.height > MOST_PIXELS:
            raise Image.DecompressionBombError(f"it has over {MOST_PIXELS:,} pixels")
        return picture.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise RefusedError(
            f"A picture cannot be read ({error}). Send a whole PNG or JPEG file of a usual size."
        ) from error


def pack_inputs(pack: Pack, images: Sequence[Sequence[EncodedImage]], embed: Any, padding: int = 0) -> dict[str, Any]:
    """The arguments of a language model. `images` has each member's, in the order of its runs of negative ids."""
    tokens, positions = np.pad(pack.tokens, (0, padding)), np.pad(pack.positions, (0, padding))
    device = embed.weight.device
    embeddings = embed(torch.as_tensor(tokens.clip(min=0), dtype=torch.long, device=device))
    if not (tokens < 0).any():
        return {"inputs_embeds": embeddings[None], "position_ids": torch.as_tensor(positions, device=device)[None]}
    some = next(image for own in images for image in own)
    axes = np.tile(positions, (len(some.offsets), 1))
    features = embeddings.new_zeros(len(some.features), *embeddings.shape)
    features[0] = embeddings
    for path, own in zip(pack.paths, images, strict=True):
        at = shift = 0
        for image in own:
            if not len(left := np.flatnonzero(tokens[path[at:]] < 0)):
                break  # The sequence was cut after its last trained token.
            start = at + int(left[0])
            places, at = path[start : start + len(image)], start + len(image)
            features[:, torch.as_tensor(places)] = image.features[:, : len(places)].to(device)
            axes[:, places] = start + shift + image.offsets[:, : len(places)]
            shift += image.shift
            axes[:, path[at:]] = np.arange(at, len(path)) + shift
    rotary = torch.as_tensor(axes, device=device)
    inputs = {"inputs_embeds": features[:1], "position_ids": rotary if len(axes) == 1 else rotary[:, None]}
    if len(features) == 1:
        return inputs
    pictured = torch.as_tensor(tokens < 0, device=device)
    return inputs | {"visual_pos_masks": pictured[None], "deepstack_visual_embeds": list(features[1:, pictured])}
