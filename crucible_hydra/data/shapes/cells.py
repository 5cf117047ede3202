"""What a cell holds, where its column's name does not settle that."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from crucible_hydra.chat.messages import Message
from crucible_hydra.data.kinds import verdict
from crucible_hydra.data.shapes import spellings
from crucible_hydra.data.shapes.columns import Shape
from crucible_hydra.data.shapes.fields import MEDIA, Fields, as_text, cached_plain_name, is_media, is_null, parsed
from crucible_hydra.data.shapes.messages import normalize_messages
from crucible_hydra.errors import BrokenRowError

_MARKED_ANSWER = re.compile(r"\\boxed\{.+\}|^#### |</answer>", re.MULTILINE)


def nested(row: Fields, name: str) -> Any:
    """The value at a dotted name such as `reward_model.ground_truth` or `output.0`, or None."""
    value: Any = row
    for key in name.split("."):
        with suppress(BrokenRowError):
            value = parsed(value, name)
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        if not isinstance(value, Mapping):
            return None
        value = next((item for written, item in value.items() if cached_plain_name(written) == key), None)
    return None if is_null(value) else value


def alternatives(value: Any) -> list[str] | None:
    """The answers in a cell that lists several, as Natural Questions, SQuAD and TriviaQA do."""
    if isinstance(value, Mapping):
        value = next((value[key] for key in spellings.ALTERNATIVES if key in value), None)
    if isinstance(value, list) and all(isinstance(item, str | int | float) for item in value):
        return [as_text(item, "an answer") for item in value]
    return None


def pictures(value: Any) -> list[Any]:
    """A cell holds none, one or a list, which a table writes as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BrokenRowError):
            value = parsed(value, "the pictures")
    found = value if isinstance(value, list) else [value]
    return [one for one in found if one is not None and not (isinstance(one, str) and not one.strip())]


def transcript(text: Any) -> list[Message] | None:
    """The turns of a text that is written as `Human:` and `Assistant:`."""
    if not isinstance(text, str) or not spellings.TRANSCRIPT_ROLE.match(text):
        return None
    pieces = spellings.TRANSCRIPT_ROLE.split(text)[1:]
    turns = zip(pieces[::2], pieces[1::2], strict=True)
    return normalize_messages([{"role": role, "content": content} for role, content in turns])


def is_begun(message: Message, references: list[str]) -> bool:
    """Whether a chat's last message is left for the model to continue, as it has not yet come to the reference."""
    text = message["content"].strip()
    if "tool_calls" in message or not text or text in map(str.strip, references):
        return False
    if text.endswith((":", "<think>", "<answer>")):
        return True
    states = any(re.search(rf"(?<!\w){re.escape(one.strip())}(?!\w)", text, re.IGNORECASE) for one in references)
    return not states and not _MARKED_ANSWER.search(text)


def objection(column: str, row: Fields, shape: Shape, messages: list[Message]) -> str:
    """Why the wrong text would be trained if this column went unread, or empty."""
    value = row[column]
    if is_media(column, value):
        return MEDIA
    # Beside an answer that names a class, 0 is more likely its number.
    is_decided = shape.label or shape.rejected or (shape.answer or "").startswith(spellings.LABELS)
    if column in spellings.MAYBE_VERDICTS and verdict(value) == 0 and not is_decided:
        return (
            f"may mark the answer as bad; to leave such answers out, set data.label_field={column}; to learn from "
            "them too, add method=kto"
        )
    is_option = column in ("a", "b") and {"a", "b", "c"} <= set(map(cached_plain_name, row.written))
    is_part = is_option or spellings.PROMPT_PART.fullmatch(column)
    if is_part and isinstance(value, str | list | dict) and not shape.template:
        text = as_text(value, repr(column)).strip()
        asked = [message["content"] for message in messages if message["role"] != "assistant"]
        # Some files also hold the whole row as one text.
        is_copy = any(text in said or said.strip().partition("\n")[0] in text for said in asked if said.strip())
        if asked and text not in ("[]", "{}") and not is_copy:
            return "seems to be part of the prompt; to use it, name it in data.prompt_template or move it into the chat"
    return ""
