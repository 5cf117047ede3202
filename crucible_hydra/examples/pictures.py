"""Drawings of machine parts, for `+experiment=pictures`."""

import random
from collections.abc import Iterator
from typing import Any

from PIL import Image, ImageDraw

SIDE = 96
CORNERS = {"washer": 60, "wedge": 3, "plate": 4, "spring": 0}
COLOURS = ("black", "red", "blue", "green", "orange", "purple")


def training_parts() -> Iterator[dict[str, Any]]:
    return _parts(48, seed=0)


def held_out_parts() -> Iterator[dict[str, Any]]:
    return _parts(16, seed=1)


def _parts(count: int, seed: int) -> Iterator[dict[str, Any]]:
    chance = random.Random(seed)
    for number in range(count):
        name = list(CORNERS)[number % len(CORNERS)]
        draw = ImageDraw.Draw(image := Image.new("RGB", (SIDE, SIDE), "white"))
        radius, colour = chance.randint(20, 36), chance.choice(COLOURS)
        x, y = (chance.randint(radius + 4, SIDE - radius - 4) for _ in "xy")
        if name == "spring":
            draw.line([(x + radius * turn / 3, y + radius / 2 * (-1) ** turn) for turn in range(-3, 4)], colour, 4)
        else:
            draw.regular_polygon((x, y, radius), CORNERS[name], chance.randint(0, 359), colour)
        if name == "washer":
            draw.regular_polygon((x, y, radius // 2), CORNERS[name], fill="white")
        yield {"image": image, "label": name}
