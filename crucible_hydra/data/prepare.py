"""From the data settings to training, held-out and test rows, with an account of every row read."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.config.data import DataConfig, Sources
from crucible_hydra.data.batches import Batches, MixedBatches
from crucible_hydra.data.classes import ClassCount, class_warnings, count_classes
from crucible_hydra.data.files.rows import plain_name
from crucible_hydra.data.files.sources import idle_settings
from crucible_hydra.data.kinds import ANSWERS, RowKind
from crucible_hydra.data.shots import with_chosen_shots
from crucible_hydra.data.split import Split
from crucible_hydra.data.tokens.findings import count_rows
from crucible_hydra.data.tokens.loading import Loaded, Loader, OpenSource, open_group, open_rows
from crucible_hydra.errors import ConfigError, DataError, raise_problems

OVER_THE_HELD_OUT_CAP = "over eval.max_rows"


@dataclass(frozen=True)
class DataReport:
    """Over data.train and data.eval, `read == train + eval + dropped`."""

    read: int
    train: int
    eval: int
    dropped: int
    drops: Mapping[str, int]
    warnings: Sequence[str]
    classes: Mapping[str, ClassCount] = field(default_factory=dict)
    """For classification data, the largest first."""
    images: int = 0
    image_tokens: int = 0
    """For one look at each of those."""


@dataclass(frozen=True, eq=False)
class TrainingSource:
    name: str
    """Its path, if it was given no name."""
    rows: NDArray[np.intp]
    """Its rows in `PreparedData.train`."""
    tokens: int
    """Sent in one pass over those rows."""
    weight: float | None
    share: float
    """Of the rows trained."""
    repeats: float
    """Passes over its rows in one epoch."""


@dataclass(frozen=True)
class PreparedData:
    train: Split
    eval: Split | None
    test: Split | None
    report: DataReport
    sources: Sequence[TrainingSource]
    _loader: Loader
    _groups: Mapping[str, Loaded]

    def batches(self, batch_size: int, seed: int, shuffle: bool) -> Batches:
        if len(weights := [source.weight for source in self.sources if source.weight]) > 1:
            return MixedBatches([source.rows for source in self.sources], weights, batch_size, seed, shuffle)
        return Batches(len(self.train), batch_size, seed, shuffle)

    def with_held_out_at_most(self, limit: int | None) -> "PreparedData":
        """Surplus rows that were split off data.train go back to it, unless a kept row has their prompt."""
        return self if limit is None else _divide(self._loader, self._groups, limit)

    def preview_rows(self, count: int = 3) -> list[int]:
        """Training rows of middling, short and long length, with different labels, and one of each source at least."""
        chosen: list[int] = []
        sources = [source.rows for source in self.sources if len(source.rows)]
        for turn in range(max(count, len(sources))):
            rows = np.setdiff1d(sources[turn % len(sources)], chosen)
            fresh = rows[~np.isin(self.train.class_hashes[rows], self.train.class_hashes[chosen])]
            if len(rows := fresh if len(fresh) else rows):
                by_length = rows[np.argsort(self.train.sent_tokens[rows], kind="stable")]
                chosen.append(int(by_length[int(len(rows) * (0.5, 0.1, 0.9)[turn // len(sources) % 3])]))
        return sorted(chosen)


def prepare_split(
    sources: Sources, data: DataConfig, chat: ChatFormat, max_length: int, cache_dir: Path, *, kind: RowKind = ANSWERS
) -> Split:
    loader = Loader(with_chosen_shots(data), chat, max_length, cache_dir, kind)
    loaded = loader.load(open_group("--data", sources, data), held_out=True)
    return Split(loaded.pool, loaded.rows, loaded.warnings)


def prepare_data(
    data: DataConfig,
    chat: ChatFormat,
    max_length: int,
    cache_dir: Path,
    *,
    rows: Iterable[Mapping[str, Any]] | None = None,
    eval_rows: Iterable[Mapping[str, Any]] | None = None,
    kind: RowKind = ANSWERS,
) -> PreparedData:
    """`rows` and `eval_rows` stand in for data.train and data.eval."""
    loader = Loader(with_chosen_shots(data), chat, max_length, cache_dir, kind)
    groups, problems = {}, []
    for key, sources in _open_groups(data, {"train": rows, "eval": eval_rows}).items():
        try:
            groups[key] = loader.load(sources, held_out=key != "train")
        except DataError as error:
            problems.append(str(error))
    if problems:
        raise DataError("\n".join(dict.fromkeys(problems)))
    if data.system and not any(
        findings.given_system and not source.config.system
        for group in groups.values()
        for source, findings in zip(group.sources, group.findings, strict=True)
    ):
        raise ConfigError(
            "data.system can have no effect: every row has its own system message or is plain text. "
            "Set data.system=null, or remove the rows' system messages."
        )
    return _divide(loader, groups, None)


def _open_groups(data: DataConfig, in_memory: Mapping[str, Any]) -> dict[str, list[OpenSource]]:
    groups = {}
    for key, sources in (("train", data.train), ("eval", data.eval), ("test", data.test)):
        if in_memory.get(key) is not None:
            groups[key] = open_rows(f"The list of {key} rows", in_memory[key])
        elif sources is not None:
            groups[key] = open_group(f"data.{key}", sources, data)
    if "train" not in groups:
        raise ConfigError("There is no training data. Set data.train=FILE.")
    opened = [source for group in groups.values() for source in group]
    problems = idle_settings(data, [file for source in opened for file in source.files])
    for key, value in data:
        if value and key != "ignore_fields" and all(key in source.config.own_settings() for source in opened):
            problems.append(f"data.{key} can have no effect, because every source has its own. Remove it.")
    raise_problems(problems)
    return groups


def _divide(loader: Loader, groups: Mapping[str, Loaded], held_out_limit: int | None) -> PreparedData:
    training = groups["train"]
    counted = [group for key, group in groups.items() if key != "test"]
    drops = sum((group.drops for group in counted), Counter[str]())
    warnings = _reading_warnings(loader, groups.values())
    whole = {key: Split(group.pool, group.rows, group.warnings) for key, group in groups.items() if key != "train"}
    held_out, test = whole.get("eval") or _hold_out(training, loader.data.eval_fraction, warnings), whole.get("test")
    train_rows = training.rows
    if held_out:
        candidates = len(held_out) if "eval" in groups else len(train_rows)
        held_out = held_out.at_most(held_out_limit or len(held_out))
        if "eval" not in groups:
            train_rows = train_rows[~np.isin(training.pool.index["prompt_hash"][train_rows], held_out.prompt_hashes)]
            candidates -= len(train_rows)
        if surplus := candidates - len(held_out):
            drops[OVER_THE_HELD_OUT_CAP] = surplus
            warnings.append(f"Dropped {count_rows(surplus)} of the held-out data, {OVER_THE_HELD_OUT_CAP}.")
    if loader.data.overlap == "drop":
        train_rows = _without_overlap(training, train_rows, whole, drops, warnings)
    sources = _training_sources(training, train_rows)
    mixing = [(len(source.rows), round(source.share, 12)) for source in sources if source.weight]
    train = Split(training.pool, train_rows, training.warnings, str(mixing) if len(mixing) > 1 else "")
    classes = {} if loader.kind.answers == 2 else count_classes(train, held_out)
    warnings += _overlaps({"training": train, "held-out": held_out, "test": test}, loader.kind)
    warnings += class_warnings(classes)
    found = [findings for group in counted for findings in group.findings]
    read, *images = (sum(getattr(one, name) for one in found) for name in ("read", "images", "image_tokens"))
    report = DataReport(
        read, len(train), len(held_out or ()), drops.total(), dict(drops), [*dict.fromkeys(warnings)], classes, *images
    )
    return PreparedData(train, held_out, test, report, sources, loader, groups)


def _reading_warnings(loader: Loader, groups: Collection[Loaded]) -> list[str]:
    warnings = [line for group in groups for line in group.warnings]
    if loader.chat.is_plain:
        warnings.append("The model has no chat template, so chats are written as plain 'User:' and 'Assistant:' text.")
    silenced = {name for group in groups for findings in group.findings for name in findings.silenced}
    own = [name for group in groups for source in group.sources for name in source.config.ignore_fields]
    if idle := [name for name in (*loader.data.ignore_fields, *own) if plain_name(name) not in silenced]:
        warnings.append(f"ignore_fields has no effect on {', '.join(idle)}: no such column or unread field was found.")
    return warnings


def _hold_out(group: Loaded, fraction: float, warnings: list[str]) -> Split | None:
    """A row's side depends on its prompt alone: not on the seed, its position, or the other rows."""
    held = group.pool.index["prompt_hash"][group.rows] < np.uint64(fraction * 2**64)
    if held.all():
        raise DataError(
            f"data.eval_fraction={fraction} holds out every row, because equal prompts stay together and there are "
            "few different ones. Set data.eval_fraction=0, give data.eval, or add rows."
        )
    if held.any():
        return Split(group.pool, group.rows[held])
    if fraction:
        warnings.append(
            f"data.eval_fraction={fraction} holds out none of the {count_rows(len(held))}, so nothing is "
            "evaluated. Raise it, give data.eval, or add rows with other prompts."
        )
    return None


def _training_sources(group: Loaded, train_rows: NDArray[np.intp]) -> list[TrainingSource]:
    numbers, sent = group.pool.sources_of(train_rows), group.pool.index["sent"][train_rows]
    total_weight = sum(source.config.weight or 0 for source in group.sources)
    found = []
    for number, source in enumerate(group.sources):
        rows, weight = np.flatnonzero(numbers == number), source.config.weight
        if weight and not len(rows):
            raise DataError(
                f"Every row of {source.name} is held out or in the test data, so it cannot have its weight. "
                "Set data.eval_fraction=0, give data.eval, or add rows."
            )
        share = weight / total_weight if weight else len(rows) / len(train_rows)
        repeats = share * len(train_rows) / len(rows) if weight else 1.0
        found.append(TrainingSource(source.name, rows, int(sent[rows].sum()), weight, share, repeats))
    return found


def _without_overlap(
    group: Loaded, rows: NDArray[np.intp], others: Mapping[str, Split], drops: Counter[str], warnings: list[str]
) -> NDArray[np.intp]:
    for key, other in others.items():
        shared = np.isin(group.pool.index["question_hash"][rows], other.question_hashes)
        if shared.all():
            raise DataError(
                f"Every training row is also in data.{key}, so none is left to train on. Give data.{key} other rows, "
                "or set data.overlap=keep to measure on what is trained."
            )
        if count := int(shared.sum()):
            drops[f"also in data.{key}"] = count
            warnings.append(f"Dropped {count_rows(count)} of the training data, also in data.{key}.")
        rows = rows[~shared]
    return rows


def _overlaps(splits: Mapping[str, Split | None], kind: RowKind) -> list[str]:
    hashes = {name: s.prompt_hashes if kind.answers else s.question_hashes for name, s in splits.items() if s}
    return [
        f"The {name} data overlaps the {other} data: {shared:,} of its {count_rows(len(hashes[name]))} "
        "repeat a prompt, which may flatter its scores."
        for other, name in combinations(hashes, 2)
        if (shared := np.isin(hashes[name], hashes[other]).sum())
    ]
