"""A session over HTTP: its models, its samplers and its heartbeat."""

import logging
import os
import threading
import time
from itertools import count

from crucible_hydra.config.schema import LoraConfig
from crucible_hydra.tinker import replies
from crucible_hydra.tinker.failures import looking_for
from crucible_hydra.tinker.http.model import HttpModel
from crucible_hydra.tinker.http.polling import Channel
from crucible_hydra.tinker.http.sampling import Sampling
from crucible_hydra.tinker.http.transport import Request, Transport, without_nulls
from crucible_hydra.tinker.interface import Client, RemoteModel, RemoteSession, Sampler, session_metadata
from crucible_hydra.tinker.paths import segment

HEARTBEAT_S = 10.0
SILENCE_WARNING_S = 120.0
FAREWELL_ATTEMPTS = 3

log = logging.getLogger(__name__)


class HttpSession(RemoteSession):
    def __init__(self, client: Client, transport: Transport, run_id: str | None) -> None:
        self.client = client
        self.transport = transport
        self.session_id = self._create(run_id)
        self.channel = Channel(transport)
        self.sampling = Sampling(transport)
        self._model_numbers = count()
        threading.Thread(target=self._beat, name="tinker-heartbeat", daemon=True).start()

    def create_model(
        self, base_model: str, lora: LoraConfig, seed: int | None, metadata: dict[str, str] | None
    ) -> RemoteModel:
        body = without_nulls(
            type="create_model",
            session_id=self.session_id,
            model_seq_id=next(self._model_numbers),
            base_model=base_model,
            lora_config=without_nulls(**lora.model_dump(), seed=seed),
            optimizer_config={"type": "adamw"},
            user_metadata=metadata,
        )
        model_id = self.channel.submit(Request.json("create_model", body), replies.text_field("model_id")).wait()
        return self.attach(model_id, base_model)

    def load_model(
        self, base_model: str, path: str, with_optimizer: bool, metadata: dict[str, str] | None
    ) -> RemoteModel:
        number = next(self._model_numbers)
        body = without_nulls(
            type="load_weights",
            session_id=self.session_id,
            model_seq_id=number,
            base_model=base_model,
            path=path,
            optimizer=with_optimizer,
            user_metadata=metadata,
        )
        self.channel.submit(Request.json("load_weights", body), replies.ignore).wait()
        return self.attach(f"{self.session_id}:train:{number}", base_model)

    def attach(self, model_id: str, base_model: str) -> RemoteModel:
        return HttpModel(model_id, base_model, self.channel, self.client, self.sampling)

    def open_sampler(self, base_model: str, path: str | None) -> Sampler:
        body = {
            "type": "create_sampling_session",
            "session_id": self.session_id,
            "sampling_session_seq_id": next(self.sampling.numbers),
            **({"model_path": path} if path else {"base_model": base_model}),
        }
        request = Request.json("create_sampling_session", body)
        with looking_for(path):
            sampler_id = self.sampling.channel.submit(request, replies.text_field("sampling_session_id")).wait()
        return self.sampling.sampler(sampler_id, path or base_model)

    def abandon(self) -> None:
        self.channel.close()
        self.sampling.channel.close()

    def finish(self, reason: str) -> None:
        body = {"reason": {"type": reason}, "detail": None}
        self.farewell(Request.json(f"sessions/{segment(self.session_id)}/finish", body, timeout_s=3))

    def farewell(self, request: Request) -> None:
        """The user is waiting to leave, so this neither backs off nor outlasts its request's timeout by much."""
        deadline = time.monotonic() + request.timeout_s
        for _ in range(FAREWELL_ATTEMPTS):
            status = self.transport.try_once(request)
            if (status is not None and status < 429) or time.monotonic() >= deadline:
                break

    def _create(self, run_id: str | None) -> str:
        tags = [*os.environ.get("TINKER_TAGS", "").split(","), run_id]
        body = without_nulls(
            type="create_session",
            tags=list(dict.fromkeys(filter(None, tags))),
            user_metadata=session_metadata(run_id),
            sdk_version=self.transport.protocol_version,
            project_id=os.environ.get("TINKER_PROJECT_ID") or None,
        )
        created = self.transport.call(Request.json("create_session", body), replies.reader(replies.SessionCreated))
        notes = {
            logging.INFO: created.info_message,
            logging.WARNING: created.warning_message,
            logging.ERROR: created.error_message,
        }
        for level, note in notes.items():
            if note:
                log.log(level, "The service says: %s", self.transport.quote(note))
        return created.session_id

    def _beat(self) -> None:
        body = {"type": "session_heartbeat", "session_id": self.session_id}
        quiet_since = time.monotonic()
        while not self.channel.closed.wait(HEARTBEAT_S):
            status = self.transport.try_once(Request.json("session_heartbeat", body, timeout_s=10))
            if status == 410:
                break
            if status is not None and status < 300:
                quiet_since = time.monotonic()
            elif time.monotonic() - quiet_since > SILENCE_WARNING_S:
                log.warning("The service has missed our heartbeats for minutes, and may end this session.")
                quiet_since = time.monotonic()
