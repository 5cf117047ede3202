"""How many positions a picture takes in each family's input, by the arithmetic of its processor in transformers."""

import math
from abc import ABC, abstractmethod
from functools import lru_cache
from typing import Any

from crucible_hydra.chat.model_files import ModelFiles, load_image_settings
from crucible_hydra.config.hosted import reads_no_images
from crucible_hydra.errors import BrokenRowError, ConfigError

Size = tuple[int, int]
"""Width and height."""


class ImageLayout(ABC):
    token: str
    """What the chat template writes for a picture."""

    def __init__(self, files: ModelFiles) -> None:
        self._settings = load_image_settings(files.name)
        self._count = lru_cache(maxsize=256)(lambda text: len(files.tokenizer.encode(text, add_special_tokens=False)))

    @abstractmethod
    def text(self, size: Size) -> str:
        """What takes the place of `token`."""

    def length(self, size: Size) -> int:
        return self._count(self.text(size))

    def options(self, size: Size) -> dict[str, Any]:
        """The arguments with which the image processor of transformers gives this layout."""
        return {}


class QwenLayout(ImageLayout):
    """One position for each square of merged patches, once the picture is scaled into the allowed area."""

    token = "<|image_pad|>"
    MOST_ASPECT_RATIO = 200

    def text(self, size: Size) -> str:
        return self.token * self.length(size)

    def length(self, size: Size) -> int:
        if max(size) / min(size) > self.MOST_ASPECT_RATIO:
            raise BrokenRowError(
                f"a picture of {size[0]} by {size[1]} pixels is over {self.MOST_ASPECT_RATIO} times as long as it is "
                "wide, which the model refuses; crop it"
            )
        settings, limits = self._settings, self._settings.get("size") or {}
        side = settings.get("patch_size", 14) * settings.get("merge_size", 2)
        least = settings.get("min_pixels") or limits.get("shortest_edge", 56 * 56)
        most = settings.get("max_pixels") or limits.get("longest_edge", 28 * 28 * 1280)
        squares, area = math.prod(round(edge / side) for edge in size), math.prod(size)
        if squares * side**2 > most:
            return math.prod(max(1, math.floor(edge / math.sqrt(area / most) / side)) for edge in size)
        if squares * side**2 < least:
            return math.prod(math.ceil(edge * math.sqrt(least / area) / side) for edge in size)
        return int(squares)


class SmolLayout(ImageLayout):
    """A grid of tiles and then the whole picture as one more, or only that one if the picture fits it.

    The processor's default first enlarges every picture to the largest grid, which adds cost and no detail.
    """

    token = "<image>"
    EDGE = "<fake_token_around_image>"

    def options(self, size: Size) -> dict[str, Any]:
        tile, limit = self._settings["max_image_size"]["longest_edge"], self._settings["size"]["longest_edge"]
        tiles = math.ceil(min(max(size), limit) / tile) if self._settings.get("do_image_splitting", True) else 1
        return {"size": {"longest_edge": tiles * tile}}

    def text(self, size: Size) -> str:
        rows, columns = self._grid(size)
        tile = self.token * int(self._settings["image_seq_len"])
        whole = f"{self.EDGE}<global-img>{tile}{self.EDGE}"
        lines = [
            "".join(f"{self.EDGE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        return whole if rows * columns == 1 else "\n".join([*lines, "", whole])

    def _grid(self, size: Size) -> tuple[int, int]:
        """The processor scales twice, and rounds the shorter side each time."""
        tile, longer = self._settings["max_image_size"]["longest_edge"], self.options(size)["size"]["longest_edge"]
        ratio, is_wide = size[0] / size[1], size[0] >= size[1]
        shorter = int(longer / ratio if is_wide else longer * ratio)
        shorter = max(1, shorter + shorter % 2)
        shorter = int(longer / (longer / shorter)) if is_wide else int(longer * (shorter / longer))
        across, along = max(1, math.ceil(shorter / tile)), longer // tile
        return (across, along) if is_wide else (along, across)


_LAYOUTS: dict[str, type[ImageLayout]] = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), QwenLayout),
    **dict.fromkeys(("idefics3", "smolvlm"), SmolLayout),
}


def image_layout(files: ModelFiles) -> ImageLayout:
    family = str(files.settings.get("model_type"))
    if family in _LAYOUTS:
        return _LAYOUTS[family](files)
    if not any("vision" in key or "image" in key for key in files.settings):
        raise ConfigError(reads_no_images(files.name))
    raise ConfigError(
        f"{files.name} reads images, but their tokens cannot be counted for its family, {family}. "
        "Choose a Qwen-VL, Qwen3.5 or SmolVLM model."
    )
