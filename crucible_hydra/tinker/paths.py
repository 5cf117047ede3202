"""`tinker://MODEL/KIND/NAME` addresses. A model id may hold colons, so a URL parser cannot read them."""

import re
from dataclasses import dataclass
from pathlib import PureWindowsPath
from typing import Literal
from urllib.parse import quote

from crucible_hydra.errors import CheckpointError

_PATH = re.compile(r"tinker://([^/\s]+)/(weights|sampler_weights|external_weights)/([^/\n]+)")
_NAME = re.compile(r"[A-Za-z0-9_-]{1,255}")
_CONTENTS = {
    "weights": "training state",
    "sampler_weights": "weights for sampling",
    "external_weights": "files for download",
}


@dataclass(frozen=True)
class TinkerPath:
    model_id: str
    kind: str
    name: str

    def __str__(self) -> str:
        return f"tinker://{self.model_id}/{self.kind}/{self.name}"

    @property
    def route(self) -> str:
        return f"training_runs/{segment(self.model_id)}/checkpoints/{self.kind}/{segment(self.name)}"


def parse_path(path: str, expect: Literal["weights", "sampler_weights"] | None = None) -> TinkerPath:
    match = _PATH.fullmatch(path)
    if match is None or {".", ".."} & set(match.groups()):
        raise CheckpointError(
            f"{path!r} is not a Tinker checkpoint path. Use the form tinker://MODEL/{expect or 'weights'}/NAME."
        )
    parsed = TinkerPath(*match.groups())
    if expect is not None and parsed.kind != expect:
        raise CheckpointError(
            f"{path} holds {_CONTENTS[parsed.kind]}, but this needs {_CONTENTS[expect]}. "
            f"Use the checkpoint's other path, usually {TinkerPath(parsed.model_id, expect, parsed.name)}."
        )
    return parsed


def segment(text: str) -> str:
    """Keeps `text` one part of a URL's path."""
    return quote(text, safe=":") if text.strip(".") else text.replace(".", "%2E")


def check_name(name: str) -> None:
    """Holds a new checkpoint's name to what every known server accepts."""
    if not _NAME.fullmatch(name):
        raise CheckpointError(f"{name!r} cannot name a checkpoint. Use up to 255 letters, digits, '-' and '_'.")


def check_file_name(name: str) -> None:
    """Refuses a name from a server that would leave the folder that it is joined to, on any system."""
    path = PureWindowsPath(name)
    if path.anchor or ".." in path.parts:
        raise CheckpointError(
            f"The service offered a file named {name!r}, outside the download folder. Nothing was kept."
        )
