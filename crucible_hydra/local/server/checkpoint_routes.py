"""Lists, describes, expires, deletes and serves saved checkpoints. None of this needs a model."""

import hmac
import secrets
import time
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import FileResponse

from crucible_hydra.errors import RefusedError
from crucible_hydra.local.server import messages
from crucible_hydra.local.server.bodies import read, reply
from crucible_hydra.local.weights import CHECKPOINT_TYPES, Address, ModelOrigin, StoredWeights, WeightStore
from crucible_hydra.tinker.adapter_files import ADAPTER_FILES

DOWNLOADS = "/downloads"
"""The only routes that take no key: their URLs are signed."""
URL_LIFETIME_S = 3600

Offset = Annotated[int, Query(ge=0)]


class CheckpointRoutes:
    """The methods that are not `async` touch the disk, and FastAPI runs them in threads."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._signing_key = secrets.token_bytes(32)

    def add_to(self, router: APIRouter) -> None:
        checkpoint = "/training_runs/{model_id}/checkpoints/{kind}/{name}"
        router.get("/checkpoints")(self.list_all)
        router.get("/training_runs")(self.list_runs)
        router.get("/training_runs/{model_id}")(self.describe_run)
        router.get("/training_runs/{model_id}/checkpoints")(self.list_of_run)
        router.post("/weights_info")(self.weights_info)
        router.delete(checkpoint)(self.delete)
        router.put(f"{checkpoint}/ttl")(self.set_ttl)
        router.get(f"{checkpoint}/external_weights_urls")(self.signed_urls)
        router.get(DOWNLOADS + "/{model_id}/{name}/{file}")(self.download)

    def list_all(self, limit: Offset = 100, offset: Offset = 0) -> Response:
        return _page("checkpoints", [_describe(each) for each in self._store.checkpoints()], limit, offset)

    def list_of_run(self, model_id: str) -> Response:
        self._origin(model_id)
        return reply({"checkpoints": [_describe(each) for each in self._store.checkpoints(model_id)]})

    def list_runs(self, limit: Offset = 20, offset: Offset = 0) -> Response:
        runs: dict[str, list[StoredWeights]] = {}
        for checkpoint in self._store.checkpoints():
            runs.setdefault(checkpoint.address.model_id, []).append(checkpoint)
        described = [_describe_run(origin, runs[name]) for name in runs if (origin := self._store.origin(name))]
        return _page("training_runs", described, limit, offset)

    def describe_run(self, model_id: str) -> Response:
        return reply(_describe_run(self._origin(model_id), self._store.checkpoints(model_id)))

    async def weights_info(self, request: Request) -> Response:
        saved = self._store.get(Address.parse((await read(request, messages.OfCheckpoint)).tinker_path))
        shape = asdict(saved.shape)
        return reply({"base_model": saved.base_model, "is_lora": True, "lora_rank": shape.pop("rank"), **shape})

    def delete(self, model_id: str, kind: str, name: str) -> Response:
        self._store.delete(Address(model_id, kind, name))
        return reply({})

    async def set_ttl(self, request: Request, model_id: str, kind: str, name: str) -> Response:
        ttl_seconds = (await read(request, messages.SetTtl)).ttl_seconds
        await run_in_threadpool(self._store.set_ttl, Address(model_id, kind, name), ttl_seconds)
        return reply({})

    def signed_urls(self, request: Request, model_id: str, kind: str, name: str) -> Response:
        address = self._store.get(Address(model_id, kind, name)).address
        if kind != "external_weights":
            raise RefusedError(f"{address} is not an export. Load it and call save_weights_external.")
        expires = int(time.time()) + URL_LIFETIME_S
        query = f"expires={expires}&signature={self._signature(address, expires)}"
        urls = {
            file: f"{request.url_for('download', model_id=model_id, name=name, file=file)}?{query}"
            for file in ADAPTER_FILES
        }
        return reply({"urls": urls, "expires": _timestamp(expires)})

    def download(self, model_id: str, name: str, file: str, expires: int = 0, signature: str = "") -> Response:
        address = Address(model_id, "external_weights", name)
        signed = hmac.compare_digest(signature.encode(), self._signature(address, expires).encode())
        if not signed or expires < time.time() or file not in ADAPTER_FILES:
            raise RefusedError("This download URL is not valid or has expired. Ask for a new one.", 403)
        return FileResponse(self._store.folder(self._store.get(address).address) / file)

    def _origin(self, model_id: str) -> ModelOrigin:
        with suppress(RefusedError):  # An id that we could not have issued is just as unknown.
            if origin := self._store.origin(model_id):
                return origin
        raise RefusedError(f"The training run {model_id!r} was not found: it was not trained here.", 404)

    def _signature(self, address: Address, expires: int) -> str:
        return hmac.new(self._signing_key, f"{address} {expires}".encode(), "sha256").hexdigest()


def _page(key: str, items: list[dict[str, Any]], limit: int, offset: int) -> Response:
    cursor = {"offset": offset, "limit": limit, "total_count": len(items)}
    return reply({key: items[offset : offset + limit], "cursor": cursor})


def _describe(checkpoint: StoredWeights) -> dict[str, Any]:
    address = checkpoint.address
    return {
        "checkpoint_id": f"{address.kind}/{address.name}",
        "checkpoint_type": CHECKPOINT_TYPES[address.kind],
        "tinker_path": str(address),
        "time": _timestamp(checkpoint.created_at),
        "expires_at": None if checkpoint.expires_at is None else _timestamp(checkpoint.expires_at),
        "size_bytes": checkpoint.size_bytes,
        "base_model": checkpoint.base_model,
        "user_metadata": checkpoint.user_metadata,
    }


def _describe_run(origin: ModelOrigin, newest_first: list[StoredWeights]) -> dict[str, Any]:
    latest = {checkpoint.address.kind: _describe(checkpoint) for checkpoint in reversed(newest_first)}
    return {
        "training_run_id": origin.model_id,
        "base_model": origin.base_model,
        "model_owner": "local",
        "is_lora": True,
        "lora_rank": origin.lora_rank,
        "user_metadata": origin.user_metadata,
        "last_request_time": _timestamp((newest_first[0] if newest_first else origin).created_at),
        "last_checkpoint": latest.get("weights"),
        "last_sampler_checkpoint": latest.get("sampler_weights"),
    }


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
