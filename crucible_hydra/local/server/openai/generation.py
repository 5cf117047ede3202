"""One request's answers, as pieces of text that come while the engine writes them."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from crucible_hydra.local.server.worker import Worker
from crucible_hydra.local.values import SampleJob, SamplerWeights
from crucible_hydra.tinker.codec import decode_sample_output
from crucible_hydra.tinker.values import SamplingParams

DISCONNECT_CHECK_S = 1.0
Decode = Callable[[NDArray[np.int32], Sequence[int]], str]
"""The text of the tokens that follow a prompt."""


@dataclass(frozen=True)
class TextPiece:
    choice: int
    text: str
    finish_reason: str | None


@dataclass
class _Choice:
    prompt: NDArray[np.int32]
    stop_texts: Sequence[str]
    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    sent: str = ""

    def unsent(self, decode: Decode) -> str:
        """Holds back what may turn out to be half a character or the start of a stop text."""
        text = decode(self.prompt, list(self.tokens))
        text = text[: min((text.index(stop) for stop in self.stop_texts if stop in text), default=len(text))]
        if self.finish_reason is None:
            text = text.rstrip("\ufffd")
            text = text[: max(len(text) + 1 - max(map(len, self.stop_texts), default=1), len(self.sent))]
        piece, self.sent = text[len(self.sent) :], text
        return piece


class Generation:
    def __init__(self, worker: Worker, weights: SamplerWeights, decode: Decode, *, stream: bool) -> None:
        self._worker, self._weights, self._decode, self._stream = worker, weights, decode, stream
        self._choices: list[_Choice] = []
        self._jobs: list[tuple[SampleJob, list[_Choice]]] = []
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()

    def add(self, prompt: NDArray[np.int32], params: SamplingParams, samples: int) -> None:
        stop_texts = [stop for stop in params.stop or () if isinstance(stop, str)]
        choices = [_Choice(prompt, stop_texts) for _ in range(samples)]
        job = SampleJob(self._weights, prompt, params, samples, False, Future())
        job.future.add_done_callback(lambda _: self._wake())
        self._choices += choices
        self._jobs.append((replace(job, on_token=partial(self._note, choices)) if self._stream else job, choices))

    @property
    def usage(self) -> dict[str, int]:
        read, written = sum(len(job.prompt) for job, _ in self._jobs), sum(len(each.tokens) for each in self._choices)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def pieces(self, client_left: Callable[[], Awaitable[bool]]) -> AsyncGenerator[TextPiece, None]:
        """Runs the jobs. Each choice's last piece has a finish reason; without streaming it is the only one."""
        unfinished = dict(enumerate(self._choices))
        try:
            for job, _ in self._jobs:
                self._worker.sample(job)
            while unfinished and not await client_left():
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), DISCONNECT_CHECK_S)
                self._changed.clear()
                self._read_results()
                for index, choice in list(unfinished.items()):
                    if (text := choice.unsent(self._decode) if choice.tokens else "") or choice.finish_reason:
                        yield TextPiece(index, text, choice.finish_reason)
                    if choice.finish_reason:
                        del unfinished[index]
        finally:
            for job, _ in self._jobs:
                job.future.cancel()

    def _read_results(self) -> None:
        for job, choices in self._jobs:
            if job.future.done() and choices[0].finish_reason is None:
                for choice, sequence in zip(choices, decode_sample_output(job.future.result()).sequences, strict=True):
                    choice.tokens, choice.finish_reason = list(sequence.tokens), sequence.stop_reason

    def _note(self, choices: list[_Choice], index: int, token: int) -> None:
        """Runs on the engine's thread."""
        choices[index].tokens.append(token)
        self._wake()

    def _wake(self) -> None:
        with suppress(RuntimeError):  # The loop is closed when the server stops.
            self._loop.call_soon_threadsafe(self._changed.set)
