"""The messages that `sample` sends, written as the run's training rows were."""

import zlib
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from crucible_hydra.chat.messages import Message
from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.files.json_rows import read_json
from crucible_hydra.data.files.pictures import Picture
from crucible_hydra.data.files.rows import MAX_MESSAGES, check_limits
from crucible_hydra.data.files.text_files import open_text
from crucible_hydra.data.shapes.columns import PromptTemplate, UnknownShapeError, find_shape
from crucible_hydra.data.shapes.conversations import Conversation, with_shots, with_system
from crucible_hydra.data.shapes.fields import Fields
from crucible_hydra.data.shapes.messages import normalize_messages, with_pictures
from crucible_hydra.data.shapes.reading import read_row
from crucible_hydra.data.shots import with_chosen_shots
from crucible_hydra.errors import BrokenRowError, DataError

_EXPECTED = 'It must hold one chat: a JSON list of messages, or an object with "messages" and, optionally, "tools".'


def messages_for_prompt(text: str, data: DataConfig) -> list[Message]:
    if data.prompt_template is not None and len((template := PromptTemplate(data.prompt_template)).fields) == 1:
        text = template.fill({template.fields[0]: text})
    return with_context([{"role": "user", "content": text}], data)


def with_context(messages: list[Message], data: DataConfig) -> list[Message]:
    """With the run's system prompt and examples."""
    return with_shots(with_system(messages, data.system), with_chosen_shots(data))


def read_messages(path: Path, data: DataConfig) -> tuple[list[Message], list[Any] | None]:
    try:
        with open_text(path) as file:
            records = list(islice(read_json(file, str(path)), MAX_MESSAGES + 1))
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise DataError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    for line, value in records:
        if isinstance(value, BrokenRowError):
            raise DataError(f"{path}, line {line}: {value}.")
    try:
        chat = _one_chat([value for _, value in records])
        opened = partial(Picture.of, max_side=data.max_image_side, folder=path.parent, fetch=data.fetch_images)
        chat.messages = with_pictures(chat.messages, opened)
    except BrokenRowError as error:
        raise DataError(f"{path}: {error}. {_EXPECTED}") from None
    if chat.messages[-1]["role"] == "assistant":
        raise DataError(f"{path} ends with an assistant message. Remove it, so that the model has a turn to write.")
    return with_context(chat.messages, data), chat.tools


def _one_chat(values: list[Any]) -> Conversation:
    check_limits(values)
    rows = [Fields(value, "each entry") for value in values]
    if not rows or not rows[0].keys().isdisjoint(("role", "from", "content")):
        chat = Conversation(normalize_messages(values))
    elif len(rows) > 1:
        raise BrokenRowError("it has several rows")
    else:
        try:
            chat = read_row(find_shape(rows[0], DataConfig()), rows[0])
        except UnknownShapeError:
            raise BrokenRowError(f"its fields are {', '.join(rows[0]) or 'all empty'}") from None
    if not chat.messages:
        raise BrokenRowError("it has no messages")
    return chat
