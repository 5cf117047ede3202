"""Images inside a flat sequence of token ids.

An image's positions hold negative ids that are made from its digest. So whatever measures, cuts, compares or hashes
token ids also counts an image, by its content. Only the wire needs the image itself.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Literal

import numpy as np

from crucible_hydra.errors import DataError

IMAGES_KEPT = 128
"""A step sends one picture several times: in two passes, or once for each answer of a group."""
_SIGNATURES: dict[Literal["png", "jpeg"], bytes] = {"png": b"\x89PNG", "jpeg": b"\xff\xd8\xff"}


@dataclass(frozen=True)
class ImageChunk:
    digest: bytes
    """At least 16 bytes, which stand for what `read` gives."""
    length: int
    """The positions that it takes. The server counts them too, and refuses another number."""
    read: Callable[[], bytes] = field(compare=False, repr=False)
    """Gives a PNG or JPEG file. It is called only when the image is sent."""

    @classmethod
    def of(cls, content: bytes, length: int) -> "ImageChunk":
        return cls(hashlib.sha256(content).digest(), length, partial(bytes, content))

    def __len__(self) -> int:
        return self.length

    def ids(self) -> list[int]:
        words = -1 - (np.frombuffer(self.digest[:16], "<u4") >> 1).astype(np.int64)
        first, *rest = np.resize(words, self.length).tolist()
        start = ImageStart(first)
        start.image = self
        return [start, *rest]

    def file(self) -> tuple[bytes, Literal["png", "jpeg"]]:
        content = _content(self)
        for name, signature in _SIGNATURES.items():
            if content.startswith(signature):
                return content, name
        raise DataError("An image can be sent only as PNG or JPEG. Convert it.")


class ImageStart(int):
    """An image's first id. It carries the image through operations on lists, but not into an array or `int`."""

    image: ImageChunk


def images_in(tokens: Iterable[int]) -> list[ImageChunk]:
    return [token.image for token in tokens if isinstance(token, ImageStart)]


def with_images(tokens: Sequence[int], images: Iterable[ImageChunk]) -> list[int]:
    """Plain ids, with each image put back on its first id. Images that they do not hold are ignored."""
    restored, runs, at = list(tokens), [image.ids() for image in images], 0
    while runs and at < len(restored):
        if restored[at] >= 0:
            at += 1
        elif run := next((run for run in runs if restored[at : at + len(run)] == run), None):
            restored[at], at = run[0], at + len(run)
        else:
            raise DataError(f"The tokens hold an image at position {at} that is unknown, or cut short.")
    return restored


@lru_cache(IMAGES_KEPT)
def _content(image: ImageChunk) -> bytes:
    return image.read()
