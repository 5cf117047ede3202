"""Picture files as rows, each labelled with the name of its folder."""

import re
from collections.abc import Sequence
from pathlib import Path

# With those that cannot be read, so that such a picture breaks its row and is not passed over.
_SUFFIXES = re.compile(r"\.(png|jpe?g|jfif|gif|webp|bmp|tiff?|avif|hei[cf]|jp2|jxl|p[pg]m|svg)", re.IGNORECASE)
_NOT_CLASSES = frozenset(("train", "test", "val", "valid", "validation", "dev", "data", "images"))


def is_picture(path: Path) -> bool:
    return bool(_SUFFIXES.fullmatch(path.suffix))


def folder_problems(folder: Path) -> list[str]:
    if deeper := _pictures(folder, "*/*/*"):
        return [
            f"has pictures more than one folder down, such as {deeper[0]}. Name the folder that holds a folder for "
            f"each class, or the pictures, such as {folder / '**' / f'*{deeper[0].suffix}'}."
        ]
    if folder_rows(folder):
        return []
    files = next((pattern for pattern in ("*.parquet", "*/*.parquet") if any(folder.glob(pattern))), "*.jsonl")
    return [
        f"is a folder. Name its files, such as {folder / files}, or a folder that holds a folder of pictures for each "
        "class."
    ]


def folder_rows(folder: Path) -> list[dict[str, str]]:
    """With paths that are relative to the folder."""
    return _labelled(sorted(_pictures(folder, "*") + _pictures(folder, "*/*")))


def picture_rows(paths: Sequence[Path]) -> list[dict[str, str]]:
    """Pictures that all lie in one folder have no label."""
    return _labelled(paths) if len({path.parent for path in paths}) > 1 else [{"image": str(path)} for path in paths]


def _labelled(paths: Sequence[Path]) -> list[dict[str, str]]:
    are_classes = not {path.parent.name.lower() for path in paths} <= {"", *_NOT_CLASSES}
    return [
        {"image": path.as_posix()} | ({"label": path.parent.name} if path.parent.name and are_classes else {})
        for path in paths
    ]


def _pictures(folder: Path, pattern: str) -> list[Path]:
    paths = (path.relative_to(folder) for path in folder.glob(pattern) if is_picture(path))
    return [path for path in paths if not any(part.startswith(".") for part in path.parts)]
