"""Creates models, and queues their passes, optimizer steps and saves."""

import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from fastapi import APIRouter, Request, Response

from crucible_hydra.errors import RefusedError
from crucible_hydra.gateway.server import parse, require_whole
from crucible_hydra.local.server import messages
from crucible_hydra.local.server.bodies import place_in_order, read, read_start, reply
from crucible_hydra.local.server.checks import check_loss_request
from crucible_hydra.local.server.sessions import Model, OpenSampler, Promise, Sessions
from crucible_hydra.local.server.worker import Work, Worker
from crucible_hydra.local.values import LoraShape, ModelLimits, SamplerWeights
from crucible_hydra.local.weights import Address, ModelOrigin, StoredWeights, WeightStore
from crucible_hydra.tinker.codec import CodecError, decode_loss_request, encode_loss_output
from crucible_hydra.tinker.values import AdamParams

if TYPE_CHECKING:
    from crucible_hydra.local.engine.engine import Engine

Planner = Callable[[bytes, Model, ModelLimits], Work]
"""Checks a request's body and returns the work that it asks for."""


class TrainingRoutes:
    def __init__(self, sessions: Sessions, worker: Worker, store: WeightStore) -> None:
        self._sessions, self._worker, self._store = sessions, worker, store

    def add_to(self, router: APIRouter) -> None:
        router.post("/create_model")(self.create_model)
        router.post("/load_weights")(self.load_weights)
        router.post("/get_info")(self.get_info)
        router.post("/forward_backward")(self._in_order(_plan_loss))
        router.post("/optim_step")(self._in_order(_plan_optim_step))
        router.post("/save_weights")(self._in_order(partial(self._plan_save, "weights")))
        router.post("/save_weights_for_sampler")(self._in_order(partial(self._plan_save, "sampler_weights")))
        router.post("/save_weights_external")(self._in_order(partial(self._plan_save, "external_weights")))

    async def create_model(self, request: Request) -> Response:
        body = await read(request, messages.CreateModel)
        lora = body.lora_config
        if not (lora.train_attn or lora.train_mlp or lora.train_unembed):
            raise RefusedError("Nothing would be trained. Set train_attn, train_mlp or train_unembed.")
        shape = LoraShape(lora.rank, lora.train_attn, lora.train_mlp, lora.train_unembed)

        def create(engine: "Engine") -> dict[str, str]:
            engine.create(_model_id(body), body.base_model, shape, lora.seed, body.user_metadata or {})
            return {"type": "create_model", "model_id": _model_id(body)}

        return self._add_model(body, body.base_model, shape, create)

    async def load_weights(self, request: Request) -> Response:
        body = await read(request, messages.LoadWeights)
        saved = self._store.get(Address.parse(body.path))
        if body.base_model not in (None, saved.base_model):
            raise RefusedError(f"{body.path} was trained on {saved.base_model}, not on {body.base_model}.")
        if body.optimizer and saved.address.kind != "weights":
            raise RefusedError(f"{body.path} holds no optimizer state. Load a .../weights/... path.")
        folder = self._store.folder(saved.address)

        def load(engine: "Engine") -> dict[str, str]:
            engine.load(_model_id(body), saved.base_model, folder, body.optimizer, body.user_metadata or {})
            return {"type": "load_weights", "model_id": _model_id(body), "path": body.path}

        return self._add_model(body, saved.base_model, saved.shape, load)

    async def get_info(self, request: Request) -> Response:
        model = self._sessions.model((await read(request, messages.OfModel)).model_id)
        names = {"model_name": model.base_model, "tokenizer_id": model.base_model}
        return reply({"model_id": model.id, "model_data": names, "is_lora": True, "lora_rank": model.shape.rank})

    def _add_model(self, body: messages.NewModel, base_model: str, shape: LoraShape, work: Work) -> Response:
        self._worker.require_served(base_model)
        session, model_id = self._sessions.live(body.session_id), _model_id(body)
        request_id = f"{model_id}:0"
        if model_id not in session.models:
            session.models[model_id] = Model(model_id, base_model, shape, self._worker)
            self._store.remember(ModelOrigin(model_id, base_model, shape.rank, body.user_metadata))
            session.results[request_id] = result = Promise()
            self._worker.submit(work, result.future)
        return reply({"request_id": request_id, "model_id": model_id})

    def _in_order(self, plan: Planner) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            body = await read_start(request)
            place = place_in_order(body)
            if place is None:
                require_whole(body)
                raise RefusedError("The body is malformed, or lacks a model_id and a seq_id of 1 or more.")
            limits = await self._worker.loaded_limits(self._sessions.model(place.model_id).base_model)
            return self._queue_once(place, lambda model: plan(body, model, limits))

        return endpoint

    def _queue_once(self, place: messages.InOrder, plan: Callable[[Model], Work]) -> Response:
        """A repeated request gets the first one's answer, be it a request id or a refusal."""
        model, results = self._sessions.model(place.model_id), self._sessions.live(place.model_id).results
        request_id = f"{model.id}:{place.seq_id}"
        if not model.has_seen(place.seq_id):
            results[request_id] = result = Promise(model=model, seq_id=place.seq_id)
            try:
                model.queue(place.seq_id, (plan(model), result.future))
            except RefusedError as error:
                model.queue(place.seq_id, None)
                # A copy, since the original's traceback holds the whole body.
                result.refusal, result.delivered_at = RefusedError(str(error), error.status), self._sessions.clock()
                result.future.set_exception(result.refusal)
        if (first := results.get(request_id)) and first.refusal:
            return reply({"detail": str(first.refusal)}, first.refusal.status)
        return reply({"request_id": request_id, "model_id": model.id})

    def _plan_save(self, kind: str, body: bytes, model: Model, _: ModelLimits) -> Work:
        asked = parse(body, messages.Save)
        if asked.path is None and kind == "sampler_weights" and asked.sampling_session_seq_id is not None:
            return self._plan_snapshot(model, asked.sampling_session_seq_id)
        address = Address(model.id, kind, f"seq-{asked.seq_id}" if asked.path is None else asked.path)

        def save(engine: "Engine") -> dict[str, Any]:
            checkpoint = StoredWeights(address, model.base_model, model.shape, asked.user_metadata or {})
            write = partial(engine.learner(model.id).save, with_optimizer=kind == "weights")
            saved = self._store.save(checkpoint.expiring_in(asked.ttl_seconds), write, overwrite=asked.overwrite)
            return {"path": str(address), "size_bytes": saved.size_bytes}

        return save

    def _plan_snapshot(self, model: Model, number: int) -> Work:
        """An unnamed sampler. Its weights wait on disk, so that many of them cost no memory."""
        session, folder = self._sessions.live(model.id), self._store.scratch_path()
        sampler_id = f"{session.id}:sample:{number}"
        if sampler_id in session.samplers:
            raise RefusedError(f"sampling_session_seq_id {number} is already in use. Send a new number.")
        self._sessions.make_room_for_snapshot(session)
        weights = SamplerWeights(model.base_model, folder)
        session.samplers[sampler_id] = sampler = OpenSampler(weights, None, math.inf, is_snapshot=True)

        def save(engine: "Engine") -> dict[str, str]:
            folder.mkdir()
            engine.learner(model.id).save(folder, with_optimizer=False)
            sampler.used_at = self._sessions.clock()  # Its idle time starts only now.
            return {"sampling_session_id": sampler_id}

        return save


def _model_id(body: messages.NewModel) -> str:
    return f"{body.session_id}:train:{body.model_seq_id}"


def _plan_loss(body: bytes, model: Model, limits: ModelLimits) -> Work:
    try:
        request = decode_loss_request(require_whole(body))
    except CodecError as error:
        raise RefusedError(f"The body is not a valid forward_backward request: {error}") from error
    check_loss_request(request, limits)
    return lambda engine: encode_loss_output(engine.learner(model.id).forward_backward(request))


def _plan_optim_step(body: bytes, model: Model, _: ModelLimits) -> Work:
    params = AdamParams(**parse(body, messages.OptimStep).adam_params.model_dump())
    return lambda engine: {"metrics": engine.learner(model.id).optim_step(params)}
