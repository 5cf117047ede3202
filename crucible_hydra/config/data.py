"""The `data` section of the config, and the sources that it names."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, ValidationInfo, model_serializer

from crucible_hydra.config.fields import (
    Adjustable,
    Companion,
    Count,
    Earlier,
    Fraction,
    Inherited,
    Paths,
    Positive,
    Section,
    Text,
    Whole,
)
from crucible_hydra.config.keys import Trait

MAX_IMAGE_SIDE = 1024
SCHEMES = ("hf:", "python:")
"""A source that starts with one of these is no path."""


class SourceConfig(Section):
    """Files with settings of their own. One that is left out is that of `data`; null turns it off."""

    path: Paths
    name: str | None = None
    weight: Positive | None = None
    max_rows: Count | None = None
    prompt_field: str | None = None
    completion_field: str | None = None
    chosen_field: str | None = None
    rejected_field: str | None = None
    label_field: str | None = None
    image_field: str | None = None
    prompt_template: str | None = None
    system: str | None = None
    ignore_fields: list[str] = []
    encoding: str | None = None
    delimiter: str | None = None

    @model_serializer
    def _as_written(self) -> dict[str, Any]:
        return {key: value for key, value in self if key in self.model_fields_set}

    def own_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self._as_written().items() if key in DataConfig.model_fields}


Sources = str | SourceConfig | list[str | SourceConfig] | dict[str, Paths | SourceConfig]
"""One source, a list of them, or a mapping from their names."""


def source_list(sources: Any) -> list[SourceConfig]:
    """`Sources`, validated or as plain values, in one form. Raises ValueError with the cause."""
    if isinstance(sources, Mapping) and "path" not in sources:
        if misplaced := [key for key in sources if key in ("weight", "max_rows", "name")]:
            raise ValueError(f"a source with {misplaced[0]} needs a path")
        # By name, so that the rows' order does not depend on how a mapping was written or stored.
        found = [
            _source(sources[name], name=str(name)) for name in sorted(sources, key=str) if sources[name] is not None
        ]
    else:
        found = [*map(_source, sources if isinstance(sources, list | tuple) else [sources])]
    names = [source.name for source in found if source.name is not None]
    for name in names:
        # A name is part of metric names, where eval/reward/NAME is taken.
        if not re.fullmatch(r"\w[\w-]{0,63}", name, re.ASCII) or name == "reward":
            raise ValueError(f"{name!r} cannot name a source; use up to 64 letters, digits, _ and -, but not 'reward'")
        if names.count(name) > 1:
            raise ValueError(f"two sources are named {name}; rename one")
    if len({source.weight is None for source in found}) > 1:
        raise ValueError("give a weight to every source, or to none")
    return found


def _source(value: Any, **name: str) -> SourceConfig:
    written = value.model_dump() if isinstance(value, SourceConfig) else value
    written = dict(written) if isinstance(written, Mapping) else {"path": written}
    if name and written.get("name") not in (None, name["name"]):
        raise ValueError(f"{name['name']} is also named {written['name']}; keep one name")
    try:
        return SourceConfig.model_validate(written | name)
    except ValidationError as error:
        detail = error.errors()[0]
        key, known = detail["loc"][0], ", ".join(SourceConfig.model_fields)
        if detail["type"] == "extra_forbidden":
            raise ValueError(f"a source has no setting {key}; it has {known}") from None
        raise ValueError(f"a source's {key} is wrong ({detail['msg']})") from None


def _checked_sources(value: Any, info: ValidationInfo) -> Any:
    """One plain error, in place of one for each member of the union."""
    if value is not None and any(source.weight for source in source_list(value)) and info.field_name != "train":
        raise ValueError("a weight has an effect only in data.train; use max_rows")
    if not isinstance(value, Mapping):
        return value
    if "path" in value:
        return _source(value)
    return {str(name): source for name, source in value.items() if source is not None} or None


def absolute_path(path: str, cwd: Path | None = None) -> str:
    return path if path.startswith(SCHEMES) else os.path.normpath((cwd or Path.cwd()) / Path(path).expanduser())


def map_paths(sources: Any, change: Callable[[str], str]) -> Any:
    """A path, or `Sources` as plain values, with `change` applied to every path."""
    if isinstance(sources, Mapping):
        keys = ["path"] if "path" in sources else sources
        return {**sources, **{key: map_paths(sources[key], change) for key in keys}}
    return [map_paths(source, change) for source in sources] if isinstance(sources, list) else change(sources)


CheckedSources = Annotated[Sources | None, BeforeValidator(_checked_sources)]


class Shot(Section):
    prompt: str
    answer: str


class DataConfig(Section):
    # Files may move between a run and its resume, since their content is compared.
    train: Annotated[Adjustable[CheckedSources], Trait.PATH] = None
    """A file, a glob, a folder of pictures, `hf:ID[:SUBSET]@SPLIT`, `python:MODULE.FUNCTION`, or several of these."""
    eval: Annotated[Companion[Adjustable[CheckedSources]], Trait.PATH] = None
    """Held-out rows, given as `train` is. They rank the checkpoints."""
    test: Annotated[Companion[Adjustable[CheckedSources]], Trait.PATH] = None
    """Rows that are scored only at the end, on the starting weights and the best checkpoint."""
    eval_fraction: Fraction = 0.1
    """The share of `train` that is held out when `eval` is null."""
    prompt_field: Companion[Text[str | None]] = None
    """The prompt's column, where it is not detected."""
    completion_field: Companion[Text[str | None]] = None
    """The answer's column, where it is not detected."""
    chosen_field: Companion[Text[str | None]] = None
    """The column of a pair's better answer."""
    rejected_field: Companion[Text[str | None]] = None
    """The column of a pair's worse answer."""
    label_field: Companion[Text[str | None]] = None
    """The column that says whether the answer is good."""
    image_field: Companion[Text[str | None]] = None
    """The column of pictures, where it is not detected."""
    max_image_side: Inherited[Count] = MAX_IMAGE_SIDE
    """Larger pictures are scaled down until their longer side has this many pixels."""
    fetch_images: Adjustable[bool] = False
    """Download the pictures that rows give as URLs."""
    prompt_template: Inherited[Companion[Text[str | None]]] = None
    """Builds the prompt from columns: `Translate to {language}: {text}`."""
    system: Inherited[Companion[Text[str | None]]] = None
    """A system prompt for rows that have none."""
    shots: Inherited[Companion[Whole | list[Shot]]] = 0
    """How many training rows to show before every prompt. A run stores them here, each with `prompt` and `answer`."""
    ignore_fields: Adjustable[list[str]] = []
    """Columns to read as absent."""
    encoding: Adjustable[Text[str | None]] = None
    """Any Python codec, such as `cp1252` or `shift_jis`. Null takes UTF-8, UTF-16 or UTF-32."""
    delimiter: Adjustable[Text[str | None]] = None
    """`tab`, `comma`, `semicolon`, `pipe`, `space` or one character. Null detects it."""
    shuffle: bool = True
    """A new order each epoch, from `seed`."""
    skip_broken_rows: bool = False
    """Drop and name broken rows instead of stopping."""
    overlong: Annotated[Literal["drop", "truncate", "error"] | None, Earlier("drop")] = None
    """For rows over `model.max_length`. Null drops them, but they count towards `max_dropped`."""
    max_dropped: Annotated[Adjustable[float], Field(ge=0, le=1), Earlier(1.0)] = 0.05
    """The share of a source that may be dropped without your asking."""
    overlap: Annotated[Literal["drop", "keep"], Earlier("keep")] = "drop"
    """For training rows that are also in `eval` or `test`."""
    allow_templated_text: Annotated[bool, Earlier(True)] = False
    """Train documents that start with chat markers, such as `[INST]`, as they stand."""
    rules: Annotated[Literal[1, 2], Earlier(1)] = 2
    """The version of the rules that turn files into rows. A stored run keeps its own, and so resumes on its rows."""

    def for_source(self, source: SourceConfig) -> Self:
        """These settings under the source's own. Its way of giving the prompt replaces either of ours."""
        own = source.own_settings()
        if own.get("prompt_field") or own.get("prompt_template"):
            own = {"prompt_field": None, "prompt_template": None} | own
        return self.model_copy(update=own | {"ignore_fields": [*self.ignore_fields, *source.ignore_fields]})
