"""A model behind the real gateway whose answers are given, and come a token at a time."""

import asyncio

import openai
from starlette.testclient import TestClient

from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.gateway.model import Models, ServedModel
from crucible_hydra.gateway.routes import gateway_app
from crucible_hydra.tinker.values import SampledSequence

PARAMETERS = {"type": "object", "properties": {"order": {"type": "integer", "description": "Its number."}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": f"{name}s an order.", "parameters": PARAMETERS}}
    for name in ("track", "cancel")
]


def calling(*orders, name="track", **fields):
    calls = [{"type": "function", "function": {"name": name, "arguments": {"order": order}}} for order in orders]
    return {"role": "assistant", "content": "", "tool_calls": calls} | fields


class Scripted(ServedModel, Models):
    def __init__(self, answer, chat=None, config=None):
        """`answer` takes a prompt's tokens and gives the answer's."""
        super().__init__("scripted", config or ModelConfig(name="none"), 8000)
        self.answer, self.chat, self.asked = answer, chat, []
        self.http = TestClient(gateway_app(self, None), base_url="http://127.0.0.1")
        self.client = openai.OpenAI(base_url="http://127.0.0.1/v1", api_key="any", http_client=self.http, max_retries=0)

    def listing(self, key):
        return {self.name: 0}

    async def find(self, name, key):
        return self

    def chat_format(self, body):
        return self.chat or super().chat_format(body)

    async def complete_chat(self, body, generation):
        self._generation = generation
        await super().complete_chat(body, generation)

    async def sample(self, prompt, params, count, on_token):
        self.asked.append((list(prompt), params))
        whole = self.answer(list(prompt))
        tokens = whole[: params.max_tokens]
        for token in tokens if on_token else ():
            on_token(0, token)
            await asyncio.sleep(0)
            while self._generation.changed.is_set():  # Until the stream has looked at it.
                await asyncio.sleep(0.001)
        return [SampledSequence(tokens, [-0.5] * len(tokens), "stop" if tokens == whole else "length")] * count

    async def score(self, tokens, alternatives):
        raise NotImplementedError

    def ask(self, messages, **settings):
        return self.client.chat.completions.create(model="any", messages=messages, **settings)

    def stream(self, messages, **settings):
        """The choice that the client puts together, and the deltas that it came in."""
        with self.client.chat.completions.stream(model="any", messages=messages, **settings) as stream:
            chunks = [event.chunk for event in stream if event.type == "chunk"]
            return stream.current_completion_snapshot.choices[0], [chunk.choices[0].delta for chunk in chunks]
