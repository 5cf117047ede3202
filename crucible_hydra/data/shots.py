"""Chooses the training rows that `data.shots` shows before every prompt."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, islice, zip_longest

from crucible_hydra.chat.messages import split_reasoning
from crucible_hydra.config.data import DataConfig, Shot, Sources
from crucible_hydra.data.classes import are_classes, as_label
from crucible_hydra.data.kinds import PROMPTS, verdict
from crucible_hydra.data.shapes import spellings
from crucible_hydra.data.shapes.columns import UnknownShapeError
from crucible_hydra.data.shapes.conversations import Conversation
from crucible_hydra.data.shapes.fields import cached_plain_name
from crucible_hydra.data.shapes.reading import SourceReader
from crucible_hydra.data.tokens.loading import open_group, optional_settings
from crucible_hydra.data.tokens.rows import prompt_hash
from crucible_hydra.errors import ConfigError

_SEARCHED_ROWS = 100_000


def with_chosen_shots(data: DataConfig) -> DataConfig:
    """With the examples themselves in place of their number, so that they outlast the training files."""
    if isinstance(data.shots, list) or not data.shots:
        return data
    if data.train is None:
        raise ConfigError("data.shots takes its examples from data.train. Set that, or set data.shots=0.")
    unseen = {prompt_hash(row) for sources in (data.eval, data.test) if sources for row in _rows(sources, data)}
    first_trained = 0 if data.eval else int(data.eval_fraction * 2**64)
    candidates = {
        key: shot
        for row in islice(_rows(data.train, data), _SEARCHED_ROWS)
        if (shot := _as_shot(row)) and (key := prompt_hash(row)) >= first_trained and key not in unseen
    }
    if len(candidates) < data.shots:
        raise ConfigError(
            f"data.shots={data.shots} needs that many training rows of one text prompt and one good answer, and there "
            f"are {len(candidates)}. Lower it."
        )
    # By content, so that neither the seed nor the order of the rows changes them.
    ordered = [candidates[key] for key in sorted(candidates, reverse=True)]
    by_class = defaultdict(list)
    for shot in ordered:
        by_class[shot.answer.strip()].append(shot)
    if all(map(as_label, by_class)) and are_classes(by_class, len(ordered)):
        ordered = list(filter(None, chain(*zip_longest(*by_class.values()))))
    return data.model_copy(update={"shots": ordered[: data.shots]})


def _rows(sources: Sources, data: DataConfig) -> Iterator[Conversation]:
    """As prompts with references, which every kind of row can be. Broken rows are reported when they are prepared."""
    for source in open_group("data.shots", sources, data):
        own = data.for_source(source.config)
        unset = [(), *(() if sources is data.train else optional_settings(source, own))]
        for file in source.files:
            for keys in unset:
                records = SourceReader(file, own.model_copy(update=dict.fromkeys(keys)), PROMPTS).conversations()
                try:
                    yield from (row for _, row in records if isinstance(row, Conversation) and row.messages)
                    break
                except UnknownShapeError:
                    if keys == unset[-1]:
                        raise


def _as_shot(row: Conversation) -> Shot | None:
    messages = [message for message in row.messages if message["role"] != "system"]
    if [message["role"] for message in messages] != ["user", "assistant"] or row.begun or row.marked_bad_by:
        return None
    question, answer = messages
    text = split_reasoning(answer)[1]
    labels = [value for name, value in row.columns.items() if cached_plain_name(name) in spellings.VERDICTS]
    is_bad = not answer.get("weight", 1) or any(verdict(label) == 0 and str(label) != text for label in labels)
    if is_bad or "images" in question or "tool_calls" in answer or not (text.strip() and question["content"].strip()):
        return None
    return Shot(prompt=question["content"], answer=text)
