"""One request's answers, from their first token to their last."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.chat.reply import Reply
from crucible_hydra.tinker.values import SampledSequence, TopLogprobs


@dataclass
class Choice:
    chat: ChatFormat
    prompt: Sequence[int]
    stop_texts: Sequence[str] = ()
    tools: Sequence[Any] | None = None
    most_calls: int | None = None
    tokens: list[int] = field(default_factory=list)
    """So far. A sampler that streams appends to it, on a thread of its own."""
    sampled: SampledSequence | None = None
    """Set once the answer is complete."""
    scores: TopLogprobs | None = None
    """Of the prompt and the answer, if the request needs more than the sampler gives."""

    def finish(self, sampled: SampledSequence) -> None:
        """A server that is given stop texts may run past the token that ends a turn."""
        tokens, logprobs = list(map(int, sampled.tokens)), sampled.logprobs
        end = next((at + 1 for at, token in enumerate(tokens) if token in self.chat.stop_tokens), None)
        self.tokens, logprobs = tokens[:end], None if logprobs is None else list(map(float, logprobs[:end]))
        self.sampled = SampledSequence(self.tokens, logprobs, "stop" if end else sampled.stop_reason)

    def reply(self) -> Reply:
        """While it is unfinished, only what cannot change any more."""
        finished = self.sampled is not None and self.sampled.stop_reason == "stop"
        found = self.chat.reply(self.prompt, list(self.tokens), self.tools, finished=finished, partial=not self.sampled)
        content, reasoning = map(self._before_stop, (found.content.removeprefix(found.begun), found.reasoning))
        return replace(found, content=content, reasoning=reasoning, calls=found.calls[: self.most_calls])

    def text(self) -> str:
        """The prompt's continuation, as a plain completion. Half a character is held back."""
        tokens = list(self.tokens)
        written = tokens[:-1] if tokens and tokens[-1] in self.chat.stop_tokens else tokens
        text = decode_after(self.chat, self.prompt[-4:], written)
        return self._before_stop(text if self.sampled else text.rstrip("\ufffd"))

    def _before_stop(self, text: str) -> str:
        end = min((text.index(stop) for stop in self.stop_texts if stop in text), default=len(text))
        if self.sampled is None:  # The last characters may turn out to begin a stop text.
            end = min(end, max(len(text) + 1 - max(map(len, self.stop_texts), default=1), 0))
        return text[:end]


class Generation:
    """Where a model puts a request's choices, and tells a stream that they have grown."""

    def __init__(self, *, is_retry: bool) -> None:
        self.is_retry = is_retry
        self.choices: list[Choice] = []
        self.prompt_tokens = 0
        self.changed, self._loop = asyncio.Event(), asyncio.get_running_loop()

    def add(self, choices: Sequence[Choice]) -> None:
        """The answers to one prompt."""
        self.choices += choices
        self.prompt_tokens += len(choices[0].prompt)

    def note(self, choices: Sequence[Choice], index: int, token: int) -> None:
        """May run on any thread."""
        choices[index].tokens.append(token)
        with suppress(RuntimeError):  # The loop is closed when the server stops.
            self._loop.call_soon_threadsafe(self.changed.set)

    @property
    def usage(self) -> dict[str, int]:
        read, written = self.prompt_tokens, sum(len(choice.tokens) for choice in self.choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def decode_after(chat: ChatFormat, before: Sequence[int], tokens: Sequence[int]) -> str:
    """Decoded behind other tokens, since SentencePiece drops a space at the start of a text."""
    return chat.decode([*before, *tokens])[len(chat.decode(before).rstrip("\ufffd")) :]
