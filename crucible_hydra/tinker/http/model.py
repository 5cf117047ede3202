"""A model's training requests: numbered and sent in call order by one thread, and polled by others."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from dataclasses import asdict, replace
from functools import partial
from itertools import count
from typing import Any, TypeVar

import httpx
import zstandard

from crucible_hydra.errors import ServiceError
from crucible_hydra.tinker import replies
from crucible_hydra.tinker.codec import LossRequest, decode_loss_output, encode_loss_request
from crucible_hydra.tinker.failures import StatusError, ignoring
from crucible_hydra.tinker.http.chunks import join_outputs, split_batch
from crucible_hydra.tinker.http.polling import Channel, protobuf_of
from crucible_hydra.tinker.http.sampling import Sampling
from crucible_hydra.tinker.http.transport import JSON, PROTOBUF, Request, without_nulls
from crucible_hydra.tinker.interface import GRAD_NORM, Client, LossConfig, RemoteModel, Sampler
from crucible_hydra.tinker.paths import TinkerPath
from crucible_hydra.tinker.retries import PATIENCE_S
from crucible_hydra.tinker.threads import Workers, flatten, gather, resolved, transform
from crucible_hydra.tinker.values import AdamParams, Datum, LossOutput, OptimOutput

T = TypeVar("T")

SAVE_LOOKUP_S = PATIENCE_S
LONGEST_LOOKUP_GAP_S = 5.0
_SAVES: dict[str, tuple[str, dict[str, Any]]] = {
    "weights": ("save_weights", {"overwrite": False}),
    "sampler_weights": ("save_weights_for_sampler", {"kind": "snapshot"}),
    "external_weights": ("save_weights_external", {}),
}


class HttpModel(RemoteModel):
    """Each request waits for the previous one's receipt, not its result: some servers run them in order of arrival."""

    grad_norm_name = GRAD_NORM

    def __init__(self, model_id: str, base_model: str, channel: Channel, client: Client, sampling: Sampling) -> None:
        self.model_id = model_id
        self.base_model = base_model
        self._channel = channel
        self._config = channel.transport.config
        self._client = client
        self._sampling = sampling
        self._sender = Workers("tinker-send", 1)
        self._uploaders = Workers("tinker-upload", 8)
        self._pollers = Workers("tinker-poll", 32)
        self._seq_ids = count(1)
        self._latest: Future[Any] = resolved(None)
        self._failed = False

    def compute_loss(
        self, data: Sequence[Datum], loss_fn: str, config: LossConfig, forward_only: bool
    ) -> Future[LossOutput]:
        def send() -> Future[LossOutput]:
            chunks = split_batch(data, self._config.fwdbwd_max_chunk_len, self._config.fwdbwd_max_chunk_bytes_count)
            first, *rest = (
                LossRequest(self.model_id, next(self._seq_ids), chunk, loss_fn, config, forward_only)
                for chunk in chunks
            )
            if self._config.parallel_fwdbwd_chunks:
                # The server holds the others until the first is there, and can then run them as one batch.
                uploads = [self._uploaders.submit(partial(self._send_chunk, chunk)) for chunk in rest]
                later = [upload.result() for upload in uploads]
                results = [self._send_chunk(first), *later]
            else:
                results = [self._send_chunk(chunk) for chunk in (first, *rest)]
            return transform(gather(results), join_outputs)

        return self._enqueue(send)

    def optim_step(self, params: AdamParams) -> Future[OptimOutput]:
        fields = {name: float(value) for name, value in asdict(params).items()}
        return self._enqueue(lambda: self._submit(self._numbered("optim_step", adam_params=fields), self._read_step))

    def save(self, path: TinkerPath, ttl_seconds: int | None) -> Future[None]:
        route, fields = _SAVES[path.kind]
        earlier = self._latest

        def send() -> Future[None]:
            request = self._numbered(route, path=path.name, ttl_seconds=ttl_seconds, **fields)
            save = replace(request, names_a_checkpoint=True)
            try:
                return self._submit(save, _read_save)
            except StatusError as error:
                if error.status != 409:
                    raise
                return self._collect(partial(self._settle_conflict, path, save, earlier, error))

        return self._enqueue(send)

    def snapshot_sampler(self) -> Future[Sampler]:
        read = replies.text_field("sampling_session_id")
        fields = {"kind": "snapshot", "sampling_session_seq_id": next(self._sampling.numbers)}
        saved = self._enqueue(lambda: self._submit(self._numbered("save_weights_for_sampler", **fields), read))
        return transform(saved, lambda sampler_id: self._sampling.sampler(sampler_id, self.base_model))

    def _enqueue(self, send: Callable[[], Future[T]]) -> Future[T]:
        def send_unless_failed() -> Future[T]:
            if self._failed:
                raise ServiceError("Not sent, because an earlier request failed.")
            return self._watch(send)

        self._latest = future = flatten(self._sender.submit(send_unless_failed))
        return future

    def _collect(self, wait_for_result: Callable[[], T]) -> Future[T]:
        return self._pollers.submit(partial(self._watch, wait_for_result))

    def _watch(self, task: Callable[[], T]) -> T:
        try:
            return task()
        except Exception:
            self._failed = True
            raise

    def _submit(self, request: Request, read: Callable[[httpx.Response], T], accept: str = JSON) -> Future[T]:
        return self._collect(self._channel.submit(request, read, accept).wait)

    def _numbered(self, route: str, **fields: Any) -> Request:
        body = without_nulls(type=route, model_id=self.model_id, seq_id=next(self._seq_ids), **fields)
        return Request.json(route, body)

    def _send_chunk(self, chunk: LossRequest) -> Future[LossOutput]:
        content, headers = encode_loss_request(chunk), {"Content-Type": PROTOBUF}
        if self._config.proto_compress_fwdbwd:
            content, headers["Content-Encoding"] = zstandard.compress(content, level=1), "zstd"
        request = Request("POST", "forward_backward", content, headers)
        return self._submit(request, partial(_read_loss, len(chunk.data)), PROTOBUF)

    def _read_step(self, response: httpx.Response) -> OptimOutput:
        reported = replies.reader(replies.Stepped)(response).metrics or {}
        # JSON has no NaN or infinity, and servers write null for them.
        metrics = {name: math.nan if value is None else value for name, value in reported.items()}
        return OptimOutput(metrics.get(self.grad_norm_name), metrics)

    def _settle_conflict(self, path: TinkerPath, save: Request, earlier: Future[Any], conflict: StatusError) -> None:
        """A 409 either passes, or comes from the save's own first try, which is listed once the server gets to it."""
        wait([earlier])
        began = time.monotonic()
        while str(path) not in self._client.checkpoint_sizes(self.model_id):
            waited = time.monotonic() - began
            if (
                self._failed
                or waited > SAVE_LOOKUP_S
                or self._channel.closed.wait(min(0.05 + waited / 2, LONGEST_LOOKUP_GAP_S))
            ):
                raise conflict
            with ignoring(409):
                self._channel.submit(save, _read_save).wait()
                return


def _read_loss(datums: int, response: httpx.Response) -> LossOutput:
    output = decode_loss_output(protobuf_of(response))
    if len(output.outputs) != datums:
        raise ValueError(f"{len(output.outputs)} outputs for {datums} datums")
    return output


def _read_save(response: httpx.Response) -> None:
    replies.text_field("path")(response)
