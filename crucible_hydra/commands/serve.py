"""`serve CKPT`: OpenAI's routes in front of one checkpoint, on whatever service holds it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import replace
from functools import partial
from typing import TypeVar

from crucible_hydra.chat.messages import Message
from crucible_hydra.chat.template import PICTURE
from crucible_hydra.data.shapes.columns import PromptTemplate
from crucible_hydra.data.shapes.prompts import messages_for_prompt, with_context
from crucible_hydra.errors import BudgetError
from crucible_hydra.gateway.model import Models, OnToken, ServedModel, result_of
from crucible_hydra.gateway.routes import PREFIX, gateway_app
from crucible_hydra.gateway.server import describe_access, listen, required_key, serving, url_of
from crucible_hydra.inference.model import Model
from crucible_hydra.spending.budget import RECORD_EVERY_S
from crucible_hydra.tinker.threads import when_done
from crucible_hydra.tinker.values import SampledSequence, SamplingParams, TopLogprobs

T = TypeVar("T")

LONGEST_ANSWER = 4096
"""For a chat without `max_tokens`. The budget must cover the longest answer, so this is less than the context."""
_UNKNOWN_CONTEXT = 2**20
_MARK = "\0"


def serve_checkpoint(model: Model, host: str, port: int, announce: Callable[[str], object]) -> None:
    """Serves until a signal handler of the calling thread raises."""
    api_key = required_key()
    with listen(host, port, api_key) as listener, model:
        with serving(gateway_app(ServedCheckpoint(model), api_key), listener) as running:
            announce(f"Serving {model.name} at {url_of(host, listener)}{PREFIX} ({describe_access(api_key)})")
            while not wait([running], RECORD_EVERY_S).done:
                model.budget.record()
        running.result()


class ServedCheckpoint(ServedModel, Models):
    """It answers whatever model a request names, so that a client written for another needs no change."""

    def __init__(self, model: Model) -> None:
        config = model.config
        longest = max(LONGEST_ANSWER, config.eval.max_tokens or 0)
        super().__init__(model.name, config.model, model.context_length() or _UNKNOWN_CONTEXT, longest)
        self._model, self.max_image_side = model, config.data.max_image_side
        self._admitting, self._open = asyncio.Lock(), set[asyncio.Future[None]]()

    def listing(self, key: str) -> Mapping[str, float]:
        return {self.name: 0}

    async def find(self, name: str, key: str) -> ServedModel:
        return self

    def prepared(self, messages: list[Message]) -> list[Message]:
        """An agent wrote its own prompts in training. Other users' turns get the run's prompt template, once."""
        if getattr(self._model.config.method, "agent", None):
            return messages
        data = self._model.config.data
        template = PromptTemplate(data.prompt_template or "")
        before, _, after = messages_for_prompt(_MARK, data)[-1]["content"].partition(_MARK)

        def written(message: Message) -> Message:
            if message["role"] != "user":
                return message
            text = message["content"].lstrip(PICTURE)  # In training, pictures came before the template's text.
            pictures = message["content"].removesuffix(text)
            if pictures and not text and not template.fields:
                text = template.fill({})
            elif not (text.startswith(before) and text.endswith(after.split(_MARK)[-1])):
                text = messages_for_prompt(text, data)[-1]["content"]
            return message | {"content": pictures + text}

        return with_context(list(map(written, messages)), data)

    async def sample(
        self, prompt: Sequence[int], params: SamplingParams, count: int, on_token: OnToken | None
    ) -> Sequence[SampledSequence]:
        params = self._model.with_stops(params)
        seeds = [None if params.seed is None else (params.seed + index) % 2**63 for index in range(count)]
        sent = [await self._send(partial(self._model.submit, prompt, replace(params, seed=seed))) for seed in seeds]
        return [await result_of(future) for future in sent]

    async def score(self, tokens: Sequence[int], alternatives: int) -> TopLogprobs:
        return await result_of(await self._send(partial(self._model.score, tokens, alternatives)))

    async def _send(self, submit: Callable[[], Future[T]]) -> Future[T]:
        """Open requests hold the cost of their longest answers, so the budget is spent only once they have ended."""
        async with self._admitting:
            while True:
                open_before = set(self._open)
                try:
                    sent = await asyncio.to_thread(submit)  # It may write to MLflow.
                    break
                except BudgetError:
                    if not open_before:
                        raise BudgetError(
                            "The budget does not cover this request's longest answer. "
                            "Send a lower max_tokens, or start `serve` with a higher --budget-usd."
                        ) from None
                    await asyncio.wait(open_before, return_when=asyncio.FIRST_COMPLETED)
        ended = asyncio.wrap_future(when_done(sent, lambda _: None))
        self._open.add(ended)
        ended.add_done_callback(self._open.discard)
        return sent
