"""`sample` and `chat`: replies from a checkpoint or from the base model."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from crucible_hydra.chat.messages import Message
from crucible_hydra.data.shapes.prompts import messages_for_prompt, read_messages
from crucible_hydra.errors import BrokenRowError, PluginError
from crucible_hydra.inference.model import Answer, Model
from crucible_hydra.tinker.failures import RequestFailedError, StatusError
from crucible_hydra.tinker.values import SamplingParams

NEW_CHAT, END_CHAT = "/new", "/exit"

log = logging.getLogger(__name__)


def sample(model: Model, prompt: str | Path, params: SamplingParams) -> dict[str, Any]:
    """A path names a JSON chat to continue."""
    data = model.config.data
    chat = read_messages(prompt, data) if isinstance(prompt, Path) else (messages_for_prompt(prompt, data), None)
    case = model.case_of(*chat)
    with model:
        reply = model.answer(case, params)
    return {"checkpoint": model.name, **reply.to_json(), **model.spending()}


def chat(model: Model, lines: Iterable[str], params: SamplingParams) -> Iterator[Answer]:
    """A reply to each line, in one conversation. A line that cannot be answered is left out of it."""
    history: list[Message] = []
    _ = model.episodes  # Code that is missing is reported before the first line is typed.
    with model:
        for line in filter(None, map(str.strip, lines)):
            if line == END_CHAT:
                return
            if line == NEW_CHAT:
                history = []
                continue
            asked = messages_for_prompt(line, model.config.data)
            messages = [*history, asked[-1]] if history else asked
            try:
                reply = model.answer(model.case_of(messages), params)
            except (BrokenRowError, PluginError, RequestFailedError, StatusError) as error:
                log.warning("%s If the conversation has grown too long, type %s.", error, NEW_CHAT)
                continue
            history = [*messages, *reply.messages]
            yield reply
