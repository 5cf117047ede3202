"""Choices in OpenAI's JSON, whole or as the pieces of a stream."""

import hashlib
import json
import math
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar, Generic, TypeVar

from crucible_hydra.chat.encoder import pack
from crucible_hydra.chat.reply import Reply
from crucible_hydra.errors import ServiceError
from crucible_hydra.gateway.choices import Choice, Generation, decode_after
from crucible_hydra.gateway.requests import ChatCompletion, Completion, TextCompletion

Json = dict[str, Any]
B = TypeVar("B", bound=Completion, covariant=True)

_IMPOSSIBLE = -9999.0
"""OpenAI's log-probability for minus infinity, which JSON lacks."""


class Writer(ABC, Generic[B]):
    """Remembers what it has sent of each choice, so a whole answer is simply a stream's only piece."""

    kinds: ClassVar[tuple[str, str]]
    """The names of a whole response and of a piece."""

    def __init__(self, body: B, model: str, generation: Generation) -> None:
        self.body, self.generation = body, generation
        self._heading = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": self.kinds[body.stream],
            "created": int(time.time()),
            "model": model,
        }
        self._sent: dict[tuple[int, str], str] = {}
        self._begun: set[int] = set()
        self._ended: set[int] = set()

    def whole(self) -> Json:
        return self.response(list(self._news())) | {"usage": self.generation.usage}

    def pieces(self) -> list[Json]:
        """What has been written since the last call."""
        return [self.response([choice]) for choice in self._news()]

    def response(self, choices: list[Json]) -> Json:
        return {**self._heading, "choices": choices}

    @abstractmethod
    def _fields(self, index: int, choice: Choice) -> Json | None:
        """None if there is nothing new."""

    def _news(self) -> Iterator[Json]:
        for index, choice in enumerate(self.generation.choices):
            due = index not in self._ended and (choice.tokens or choice.sampled)
            if due and (fields := self._fields(index, choice)):
                self._begun.add(index)
                if choice.sampled:
                    self._ended.add(index)
                yield {"index": index, "logprobs": None, "finish_reason": None} | fields

    def _unsent(self, index: int, field: str, text: str) -> str:
        """The text starts again if it turns out that the model was in a thought, which it closed but never opened."""
        sent = self._sent.get((index, field), "")
        if sent.startswith(text):
            return ""
        self._sent[index, field] = text
        return text.removeprefix(sent)


class ChatWriter(Writer[ChatCompletion]):
    kinds = ("chat.completion", "chat.completion.chunk")
    _sent_prompt = False

    def response(self, choices: list[Json]) -> Json:
        response = super().response(choices)
        if self.body.return_token_ids and not self._sent_prompt:
            response["prompt_token_ids"], self._sent_prompt = list(self.generation.choices[0].prompt), True
        return response

    def _fields(self, index: int, choice: Choice) -> Json | None:
        reply = choice.reply()
        texts = {"content": reply.content, "reasoning_content": reply.reasoning}
        news: Json = {field: new for field, text in texts.items() if (new := self._unsent(index, field, text))}
        if not news and not choice.sampled:
            return None
        if choice.sampled and reply.calls:
            calls = _calls(choice, reply)
            news["tool_calls"] = [{"index": at} | call for at, call in enumerate(calls)] if self.body.stream else calls
        if index not in self._begun:  # Clients join the pieces of every field, so the role comes once.
            news = {"role": "assistant", "content": None if "tool_calls" in news else ""} | news
        return {"delta" if self.body.stream else "message": news} | self._ending(choice, reply)

    def _ending(self, choice: Choice, reply: Reply) -> Json:
        if not choice.sampled:
            return {}
        ending: Json = {"finish_reason": "tool_calls" if reply.calls and reply.finished else choice.sampled.stop_reason}
        if self.body.return_token_ids:
            ending["token_ids"] = choice.tokens
        if self.body.logprobs:
            ending["logprobs"] = {
                "content": [
                    _entry(token.text, token.logprob) | {"top_logprobs": [_entry(*other) for other in token.top]}
                    for token in _scored(choice, len(choice.prompt))
                ]
            }
        return ending


class TextWriter(Writer[TextCompletion]):
    kinds = ("text_completion", "text_completion")

    def _fields(self, index: int, choice: Choice) -> Json | None:
        body, given = self.body, self.body.prompts[index // self.body.n]
        echoed = "" if not body.echo else given if isinstance(given, str) else choice.chat.decode(given)
        fields: Json = {"text": self._unsent(index, "text", echoed + choice.text())}
        if not choice.sampled:
            return fields if fields["text"] else None
        if body.return_token_ids:
            fields |= {"prompt_token_ids": list(choice.prompt), "token_ids": choice.tokens}
        if body.logprobs is not None:
            tokens = _scored(choice, 0 if body.echo else len(choice.prompt))
            fields["logprobs"] = {
                "tokens": [token.text for token in tokens],
                "token_logprobs": [token.logprob for token in tokens],
                "top_logprobs": [token.by_text() for token in tokens],
                "text_offset": list(accumulate((len(token.text) for token in tokens), initial=0))[:-1],
            }
        return fields | {"finish_reason": choice.sampled.stop_reason}


@dataclass(frozen=True)
class _Token:
    text: str
    logprob: float | None
    """None for the first of a prompt, which nothing predicts."""
    top: Sequence[tuple[str, float]]

    def by_text(self) -> dict[str, float] | None:
        """Of tokens that share a text, as halves of characters do, the likeliest stands."""
        if self.logprob is None:
            return None
        return dict(sorted([*self.top, (self.text, self.logprob)], key=lambda pair: pair[1]))


def _scored(choice: Choice, start: int) -> list[_Token]:
    """The tokens of the prompt and the answer, from position `start` on."""
    tokens, scores = [*choice.prompt, *choice.tokens], choice.scores
    assert choice.sampled is not None
    if scores is None and choice.sampled.logprobs is None:
        raise ServiceError("The service sampled tokens without their log-probabilities.")
    logprobs = scores.logprobs.tolist() if scores else [0.0] * len(choice.prompt) + list(choice.sampled.logprobs or ())

    def text(at: int, token: int) -> str:
        before = [] if at == 0 or "\ufffd" in choice.chat.decode(tokens[at - 1 : at]) else tokens[at - 1 : at]
        return decode_after(choice.chat, before, [token])

    def top(at: int) -> list[tuple[str, float]]:
        pairs = zip(scores.top_tokens[at].tolist(), scores.top_logprobs[at].tolist(), strict=True) if scores else ()
        return [(text(at, token), _finite(logprob)) for token, logprob in pairs]

    return [
        _Token(text(at, tokens[at]), _finite(logprobs[at]), top(at)) if at else _Token(text(0, tokens[0]), None, [])
        for at in range(start, len(tokens))
    ]


def _finite(logprob: float) -> float:
    return float(logprob) if math.isfinite(logprob) else _IMPOSSIBLE


def _entry(text: str, logprob: float | None) -> Json:
    return {"token": text, "logprob": logprob, "bytes": None if "\ufffd" in text else list(text.encode())}


def _calls(choice: Choice, reply: Reply) -> list[Json]:
    """An id follows from the tokens, so that a repeated episode is the same. Mistral demands nine characters."""
    tokens = pack([*choice.prompt, *choice.tokens])
    return [
        call_json(call.id or hashlib.sha256(tokens + pack([at])).hexdigest()[:9], call.name, call.arguments)
        for at, call in enumerate(reply.calls)
    ]


def call_json(call_id: str, name: str, arguments: Any) -> Json:
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": call_id, "type": "function", "function": function}
