"""Chat formats, which belong to a layer above this one and are handed in by whoever starts the service."""

import asyncio
import json
from array import array
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import lru_cache
from typing import Any, Protocol, TypeVar

from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.errors import CrucibleError
from crucible_hydra.local.values import RefusedError
from crucible_hydra.tinker.values import CHAT_SETTINGS

T = TypeVar("T")


class TextEncoder(Protocol):
    def escape(self, value: Any, found: list[str]) -> Any: ...

    def encode(self, text: str) -> bytes: ...


class TextFormat(Protocol):
    start_of_text: str

    @property
    def encoder(self) -> TextEncoder: ...

    @property
    def stop_tokens(self) -> Sequence[int]: ...

    def prompt_tokens(self, messages: Sequence[dict[str, Any]], tools: Sequence[Any] | None = None) -> list[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...

    def decode_answer(self, tokens: Sequence[int]) -> str: ...


LoadFormat = Callable[[ModelConfig], TextFormat]


class Formats:
    def __init__(self, load: LoadFormat) -> None:
        self._load = lru_cache(maxsize=8)(lambda model: load(ModelConfig.model_validate_json(model)))

    async def plain(self, base_model: str) -> TextFormat:
        return await in_thread(lambda: self._load(json.dumps({"name": base_model})))

    async def chat(self, base_model: str, run_metadata: Mapping[str, Any], arguments: Mapping[str, Any]) -> TextFormat:
        """The format that the run trained with, with the request's `arguments` on top."""

        def load() -> TextFormat:
            trained = json.loads(run_metadata.get(CHAT_SETTINGS, "{}"))
            if trained.get("own_template"):
                raise RefusedError(
                    "These weights were trained with a model.chat_template file, which this service does not have. "
                    "Use the `chat` or `predict` command, or send token ids to /completions."
                )
            model = {
                "name": base_model,
                "template_args": {**trained.get("template_args", {}), **arguments},
                "template_date": trained.get("template_date") or date.today().isoformat(),
            }
            return self._load(json.dumps(model, sort_keys=True))

        return await in_thread(load)


def text_tokens(plain: TextFormat, text: str) -> list[int]:
    """As training writes the start of a text row: control tokens that the text spells stay text."""
    return array("i", plain.encoder.encode(plain.start_of_text + plain.encoder.escape(text, []))).tolist()


async def in_thread(work: Callable[[], T]) -> T:
    """Loading and tokenizing take long enough to hold up other requests. What they object to is the caller's to fix."""
    try:
        return await asyncio.to_thread(work)
    except (CrucibleError, ValueError) as error:
        raise RefusedError(str(error)) from error
