"""Sampling, on threads and connections of its own so that it never holds up training."""

import os
import threading
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from itertools import count

import httpx

from crucible_hydra.tinker import replies
from crucible_hydra.tinker.codec import SampleOutput, decode_sample_output, input_as_json
from crucible_hydra.tinker.failures import ResultLostError
from crucible_hydra.tinker.http.completions import CompletionFeed
from crucible_hydra.tinker.http.polling import Channel, Receipt, protobuf_of
from crucible_hydra.tinker.http.transport import PROTOBUF, Request, Transport, without_nulls
from crucible_hydra.tinker.interface import Sampler, SampleRequest
from crucible_hydra.tinker.paths import segment
from crucible_hydra.tinker.threads import Allowance, Workers, then, when_done


class Sampling:
    """Submissions do not wait for polls, so the server soon has every request and can batch them."""

    def __init__(self, transport: Transport) -> None:
        self.channel = Channel(transport)
        self.numbers = count()
        self._senders = Workers("tinker-sample-send", 32)
        self._config = transport.config
        # Without the feed, each request in flight needs a poll of its own, and a poll needs a file descriptor.
        polls = 32 if self._config.sample_use_retrieve_futures else max(os.sysconf("SC_OPEN_MAX") // 4, 32)
        self._pollers = Workers("tinker-sample-poll", polls)
        self._slots = threading.Semaphore(self._config.sample_max_concurrent_requests)
        self._uploads = Allowance(self._config.sample_dispatch_bytes_semaphore_size)

    def sampler(self, sampling_session_id: str, model: str) -> Sampler:
        feed = CompletionFeed(self.channel, sampling_session_id) if self._config.sample_use_retrieve_futures else None
        seq_ids = count()

        def submit(asked: SampleRequest) -> Future[SampleOutput]:
            sent = self._senders.submit(partial(self._send, sampling_session_id, next(seq_ids), asked))
            output = then(sent, partial(self._collect, feed))
            output.add_done_callback(lambda _: self._slots.release())
            return output

        return Sampler(model, submit, partial(self._free, sampling_session_id))

    def _free(self, sampling_session_id: str) -> None:
        if self._config.crucible_frees_samplers:
            request = Request("DELETE", f"samplers/{segment(sampling_session_id)}")
            self._senders.submit(partial(self.channel.call, request, replies.ignore))

    def _send(self, sampling_session_id: str, seq_id: int, asked: SampleRequest) -> Receipt[SampleOutput]:
        """Images are read only once a slot is free, so that requests which wait their turn hold none."""
        self._slots.acquire()
        body = {
            "type": "sample",
            "sampling_session_id": sampling_session_id,
            "seq_id": seq_id,
            "num_samples": asked.samples,
            "sampling_params": without_nulls(**asdict(asked.params)),
            "prompt_logprobs": asked.top_k is not None,
            "topk_prompt_logprobs": asked.top_k or 0,
            "topk_sample_logprobs": 0,
            "prompt_alt_tokens_k": 0,
            "record_stability_info": False,
            "prompt": input_as_json(asked.prompt),
        }
        request = Request.json("asample", body, headers={"X-Tinker-Sampling-Backpressure": "1"})
        with self._uploads.taking(len(request.content or b"")):
            return self.channel.submit(request, partial(_read_samples, asked), PROTOBUF)

    def _collect(self, feed: CompletionFeed | None, receipt: Receipt[SampleOutput]) -> Future[SampleOutput]:
        if feed is None or (request_id := receipt.request_id) is None:
            return self._pollers.submit(receipt.wait)

        def acknowledge(fetched: Future[SampleOutput]) -> SampleOutput:
            feed.forget(request_id, retrieved=not isinstance(fetched.exception(), ResultLostError))
            return fetched.result()

        fetched = then(feed.worth_fetching(request_id), lambda _: self._pollers.submit(receipt.wait))
        return when_done(fetched, acknowledge)


def _read_samples(asked: SampleRequest, response: httpx.Response) -> SampleOutput:
    return asked.checked(decode_sample_output(protobuf_of(response)))
