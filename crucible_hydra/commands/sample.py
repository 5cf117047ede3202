"""`sample` and `chat`: replies from a checkpoint or from the base model."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from crucible_hydra.chat.messages import Message
from crucible_hydra.checkpoints.sampling import ModelReply
from crucible_hydra.data.prompts import messages_for_prompt, read_messages
from crucible_hydra.errors import BrokenRowError
from crucible_hydra.inference.responder import Responder
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.failures import RequestFailedError, StatusError
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import SamplingParams

NEW_CHAT, END_CHAT = "/new", "/exit"

log = logging.getLogger(__name__)


def sample(responder: Responder, prompt: str | Path, params: SamplingParams) -> dict[str, Any]:
    """A path names a JSON chat to continue."""
    data = responder.config.data
    chat = read_messages(prompt, data) if isinstance(prompt, Path) else (messages_for_prompt(prompt, data), None)
    tokens = responder.chat.prompt_tokens(*chat)
    with responder.open() as session:
        reply = _reply(responder, session, tokens, params)
    return {"checkpoint": responder.name, **asdict(reply), **responder.spending()}


def chat(responder: Responder, lines: Iterable[str], params: SamplingParams) -> Iterator[ModelReply]:
    """A reply to each line, in one conversation. A line that cannot be answered is left out of it."""
    history: list[Message] = []
    with responder.open() as session:
        for line in filter(None, map(str.strip, lines)):
            if line == END_CHAT:
                return
            if line == NEW_CHAT:
                history = []
                continue
            asked = messages_for_prompt(line, responder.config.data)
            messages = [*history, asked[-1]] if history else asked
            try:
                reply = _reply(responder, session, responder.chat.prompt_tokens(messages), params)
            except (BrokenRowError, RequestFailedError, StatusError) as error:
                log.warning("%s If the conversation has grown too long, type %s.", error, NEW_CHAT)
                continue
            history = [*messages, {"role": "assistant", "content": reply.text}]
            responder.record()
            yield reply


def _reply(responder: Responder, session: Session, prompt: Sequence[int], params: SamplingParams) -> ModelReply:
    sequence = session.sample(prompt, params).result()[0]
    responder.budget.charge(Usage(prefill=len(prompt), sample=len(sequence.tokens)))
    return ModelReply(responder.chat.decode_answer(sequence.tokens), sequence.stop_reason, len(sequence.tokens))
