"""Everything that SkyRL 0.4.0 needs done differently."""

import gc
import queue
import shutil
import tarfile
import uuid
import weakref
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

import httpx

from crucible_hydra.config.schema import Config, LoraConfig
from crucible_hydra.config.stored import is_stated
from crucible_hydra.errors import CheckpointError, ConfigError, ServiceError
from crucible_hydra.tinker import replies
from crucible_hydra.tinker.failures import not_found
from crucible_hydra.tinker.http.model import HttpModel
from crucible_hydra.tinker.http.session import HttpSession
from crucible_hydra.tinker.http.transport import FIRST_CONTACT_PATIENCE_S, Request, Transport
from crucible_hydra.tinker.interface import Client, LossConfig, RemoteModel, Sampler
from crucible_hydra.tinker.paths import TinkerPath, check_file_name, parse_path, segment
from crucible_hydra.tinker.threads import Workers, then
from crucible_hydra.tinker.values import NO_CLIPPING, AdamParams, Datum, LossOutput, OptimOutput

ARCHIVE = "checkpoint.tar.gz"
FOREIGN_ID_STATUS = 422
"""Its answer to a model id that it could not have issued."""
_FRONT_PAGE_NAME = b'"Tinker API Mock"'


def is_skyrl(transport: Transport) -> bool:
    """Its front page is the one place where it differs before anything has been created."""
    front_page = Request("GET", "/", answers=(200,))
    try:
        return transport.call(front_page, lambda page: _FRONT_PAGE_NAME in page.content, FIRST_CONTACT_PATIENCE_S)
    except ServiceError:  # Other servers need not have one.
        return False


def setting_problems(config: Config) -> list[str]:
    problems = []
    if config.optimizer.weight_decay:
        problems.append("SkyRL would decay every adapter that it holds, not only ours. Set optimizer.weight_decay=0.")
    if config.checkpoint.ttl_seconds and is_stated(config, "checkpoint.ttl_seconds"):
        problems.append("SkyRL's checkpoints never expire. Remove checkpoint.ttl_seconds, and use `checkpoints prune`.")
    return problems


def weights_info(client: Client, transport: Transport, path: str) -> replies.WeightsInfo:
    """Its own route describes training state only, but it knows the same facts of the model that wrote a checkpoint."""
    model_id = parse_path(path).model_id
    if path not in client.checkpoint_sizes(model_id):
        raise not_found(path)
    return transport.call(Request("GET", f"training_runs/{segment(model_id)}"), replies.reader(replies.WeightsInfo))


def archive_url(transport: Transport, path: str) -> str:
    parsed = parse_path(path, "sampler_weights")
    route = f"training_runs/{segment(parsed.model_id)}/checkpoints/{segment(parsed.name)}/archive"
    return transport.call(Request("GET", route, answers=(302,)), _read_location)


class SkyRLSession(HttpSession):
    """Samples from copies.

    SkyRL loads a sampler's weights into the adapter slot of the model that saved them, which would silently undo
    the steps since the save, and it cannot sample at all once that model is unloaded. So each sampler gets a model
    of its own, loaded from the training state, until the sampler is released or nothing refers to it.
    """

    def __init__(self, client: Client, transport: Transport, run_id: str | None) -> None:
        super().__init__(client, transport, run_id)
        self._loaded: set[str] = set()
        self._copies: set[TinkerPath] = set()
        self._unused: queue.SimpleQueue[TinkerPath] = queue.SimpleQueue()  # Safe to fill during garbage collection.
        self._copier = Workers("tinker-skyrl", 1)

    def create_model(
        self, base_model: str, lora: LoraConfig, seed: int | None, metadata: dict[str, str] | None
    ) -> RemoteModel:
        if (lora.train_attn, lora.train_mlp, lora.train_unembed) != (True, True, False):
            raise ConfigError(
                "SkyRL ignores the choice of layers. Set lora.train_attn=true lora.train_mlp=true "
                "lora.train_unembed=false, which is what it trains."
            )
        return super().create_model(base_model, lora, seed, metadata)

    def attach(self, model_id: str, base_model: str) -> RemoteModel:
        self._loaded.add(model_id)
        return _SkyRLModel(self, model_id, base_model)

    def load_model(
        self, base_model: str, path: str, with_optimizer: bool, metadata: dict[str, str] | None
    ) -> RemoteModel:
        """The older form: create a model of the same shape, then load into it."""
        rank = self.client.weights_info(path).lora_rank
        model = self.create_model(base_model, LoraConfig(rank=rank or 1), None, metadata)
        body = {"type": "load_weights", "model_id": model.model_id, "path": path, "optimizer": with_optimizer}
        self.channel.submit(Request.json("load_weights", body), replies.ignore).wait()
        return model

    def open_sampler(self, base_model: str, path: str | None) -> Sampler:
        if path is None:
            return super().open_sampler(base_model, None)
        return self._sample_a_copy(base_model, replace(parse_path(path), kind="weights"), path)

    def snapshot_sampler(self, model: HttpModel) -> Future[Sampler]:
        state = TinkerPath(model.model_id, "weights", f"snapshot-{uuid.uuid4().hex}")

        def copy() -> Sampler:
            try:
                return self._sample_a_copy(model.base_model, state, model.base_model)
            finally:
                self.client.delete_checkpoint(str(state))

        return then(model.save(state, None), lambda _: self._copier.submit(copy))

    def finish(self, reason: str) -> None:
        """It has no such route, and would hold our adapter slots until the session timed out."""
        for copy in list(self._copies):
            self.farewell(Request("DELETE", copy.route, timeout_s=3))
        for model_id in list(self._loaded):
            self.farewell(_unload(model_id))

    def _sample_a_copy(self, base_model: str, state: TinkerPath, label: str) -> Sampler:
        self._release_unused()
        model = self.load_model(base_model, str(state), False, None)
        copy = TinkerPath(model.model_id, "sampler_weights", "copy")
        self._copies.add(copy)
        model.save(copy, None).result()
        free = partial(self._unused.put, copy)  # Its slot is emptied before the next copy needs one.
        sampler = replace(super().open_sampler(base_model, str(copy)), model=label, free=free)
        weakref.finalize(sampler, free)
        return sampler

    def _release_unused(self) -> None:
        gc.collect()  # Futures and their callbacks form cycles, which keep an unused sampler alive.
        with suppress(queue.Empty):
            while True:
                if (copy := self._unused.get_nowait()) not in self._copies:
                    continue
                self.client.delete_checkpoint(str(copy))
                self.transport.call(_unload(copy.model_id), replies.ignore)
                self._copies.discard(copy)
                self._loaded.discard(copy.model_id)


class _SkyRLModel(HttpModel):
    grad_norm_name = "skyrl.ai/grad_norm"

    def __init__(self, session: SkyRLSession, model_id: str, base_model: str) -> None:
        super().__init__(model_id, base_model, session.channel, session.client, session.sampling)
        self._session = session

    def compute_loss(
        self, data: Sequence[Datum], loss_fn: str, config: LossConfig, forward_only: bool
    ) -> Future[LossOutput]:
        if any((datum.loss_inputs["weights"] < 0).any() for datum in data if "weights" in datum.loss_inputs):
            raise ConfigError(
                "SkyRL divides a sequence's loss by the sum of its weights, so it cannot apply the negative weights "
                "that method=dpo and method=kto send. Use service=local or hosted Tinker."
            )
        return super().compute_loss(data, loss_fn, config, forward_only)

    def optim_step(self, params: AdamParams) -> Future[OptimOutput]:
        if 0 < params.grad_clip_norm < NO_CLIPPING:
            raise ConfigError("SkyRL ignores gradient clipping. Set optimizer.grad_clip_norm=0.")
        return super().optim_step(params)

    def snapshot_sampler(self) -> Future[Sampler]:
        return self._session.snapshot_sampler(self)


def unpack_archive(archive: Path, names: Collection[str], folder: Path) -> None:
    """Copies out the contents of the named plain files, so that no entry decides where or what is written."""
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                check_file_name(member.name)
                name = str(PurePosixPath(member.name))
                if name in names and member.isfile() and (source := tar.extractfile(member)):
                    with (folder / name).open("wb") as target:
                        shutil.copyfileobj(source, target)
    except (tarfile.TarError, EOFError) as error:
        raise CheckpointError(f"The service's archive is damaged ({error}). Try the download again.") from error


def _unload(model_id: str) -> Request:
    return Request.json("unload_model", {"type": "unload_model", "model_id": model_id}, timeout_s=3)


def _read_location(response: httpx.Response) -> str:
    if "location" not in response.headers:
        raise ServiceError("SkyRL did not say where the checkpoint's archive is.")
    return str(response.url.join(response.headers["location"]))
