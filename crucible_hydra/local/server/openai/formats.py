"""The chat formats of the served models."""

import asyncio
import json
from array import array
from collections.abc import Callable, Mapping
from datetime import date
from functools import lru_cache
from typing import Any, TypeVar

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.errors import CrucibleError, RefusedError
from crucible_hydra.tinker.values import CHAT_SETTINGS

T = TypeVar("T")
LoadFormat = Callable[[ModelConfig], ChatFormat]


class Formats:
    def __init__(self, load: LoadFormat) -> None:
        self._load = lru_cache(maxsize=8)(lambda model: load(ModelConfig.model_validate_json(model)))

    async def plain(self, base_model: str) -> ChatFormat:
        return await in_thread(lambda: self._load(json.dumps({"name": base_model})))

    async def chat(self, base_model: str, run_metadata: Mapping[str, Any], arguments: Mapping[str, Any]) -> ChatFormat:
        """The format that the run trained with, with the request's `arguments` on top."""

        def load() -> ChatFormat:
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


def text_tokens(plain: ChatFormat, text: str) -> list[int]:
    """As training writes the start of a text row: control tokens that the text spells stay text."""
    return array("i", plain.encoder.encode(plain.start_of_text + plain.encoder.escape(text, []))).tolist()


async def in_thread(work: Callable[[], T]) -> T:
    """Loading and tokenizing take long enough to hold up other requests. What they object to is the caller's to fix."""
    try:
        return await asyncio.to_thread(work)
    except (CrucibleError, ValueError) as error:
        raise RefusedError(str(error)) from error
