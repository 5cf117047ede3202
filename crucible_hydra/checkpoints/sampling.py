"""Talking to a checkpoint the way its run did."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.checkpoints.export.download import downloaded_copy, read_manifest
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.schema import Config
from crucible_hydra.data.prompts import messages_for_prompt
from crucible_hydra.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    ConfigError,
    NotDownloadedError,
    ServiceError,
)
from crucible_hydra.local.launcher import require_local_extra
from crucible_hydra.tinker.adapter_files import published_name
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.values import SamplingParams
from crucible_hydra.tracking.checkpoint_records import Checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelReply:
    text: str
    stop_reason: str
    tokens: int


class LoadedModel:
    def __init__(self, session: Session, config: Config) -> None:
        self.session, self.config = session, config
        self._chat = load_chat_format(config.model)

    def sample(
        self,
        prompt: str | Sequence[dict[str, Any]],
        *,
        tools: Sequence[Any] | None = None,
        temperature: float = 0.7,
        top_p: float = 0.95,
        max_tokens: int = 512,
    ) -> ModelReply:
        """`prompt` is the user's text, which gets the run's system prompt and template, or a list of messages."""
        check_sampling(temperature, top_p, max_tokens)
        messages = messages_for_prompt(prompt, self.config.data) if isinstance(prompt, str) else prompt
        stop = list(self._chat.stop_tokens)
        params = SamplingParams(max_tokens=max_tokens, temperature=temperature, top_p=top_p, stop=stop)
        sequence = self.session.sample(self._chat.prompt_tokens(messages, tools), params).result()[0]
        return ModelReply(self._chat.decode_answer(sequence.tokens), sequence.stop_reason, len(sequence.tokens))


def check_sampling(temperature: float, top_p: float, max_tokens: int) -> None:
    if not (0 <= temperature < float("inf") and 0 < top_p <= 1 and max_tokens >= 1):
        raise ConfigError(
            "Sampling needs a temperature of 0 or more, a top-p above 0 and up to 1, and 1 token or more."
        )


@contextmanager
def on_service(client: Client, config: Config, sampler_path: str | None, model: str = "") -> Iterator[LoadedModel]:
    """A sampler on the service. With no path, it is the untuned model."""
    with Session(client, model or config.model.name, lora=None) as session:
        session.create_sampler(sampler_path).result()
        yield LoadedModel(session, config)


@contextmanager
def load_checkpoint(services: Services, checkpoint: Checkpoint, config: Config) -> Iterator[LoadedModel]:
    """On its service or, if that fails, from its downloaded copy on this machine."""
    with ExitStack() as stack:
        copy = downloaded_copy(checkpoint)
        try:
            if checkpoint.expired:
                raise CheckpointNotFoundError("Its weights have expired.")
            client = services.client_for(checkpoint, with_model=True)
            model = stack.enter_context(on_service(client, config, checkpoint.sampler_path))
        except (ServiceError, CheckpointNotFoundError, ConfigError) as error:
            if copy is None and isinstance(error, ConfigError):
                raise
            if copy is None:
                raise NotDownloadedError(
                    f"{checkpoint.name} cannot be loaded on its service, and has no downloaded copy. {error}"
                ) from error
            log.warning("%s Turning to the copy in %s.", error, copy)
            model = stack.enter_context(_from_copy(copy, config))
        yield model


@contextmanager
def _from_copy(folder: Path, config: Config) -> Iterator[LoadedModel]:
    require_local_extra()
    from crucible_hydra.local.memory import available_bytes, bytes_to_load
    from crucible_hydra.local.weights import import_adapter

    manifest = read_manifest(folder)
    model = str(folder) if manifest["merged"] else published_name(config.model.name)
    needed, available = bytes_to_load(model), available_bytes()
    memory = f"about {needed / 1e9:.1f} GB of memory on this machine, which has {available / 1e9:.1f} GB available"
    if needed > available:
        raise CheckpointError(
            f"The copy in {folder} would need {memory}. Serve it on a machine with room:\n  {manifest['vllm']}"
        )
    log.warning("Loading %s, which takes %s.", model, memory)
    with TemporaryDirectory() as scratch, Services(Path(scratch)) as services:
        client = services.local_client(Path(scratch), model)
        path = None if manifest["merged"] else import_adapter(folder, model, Path(scratch))
        with on_service(client, config, path, model) as loaded:
            yield loaded
