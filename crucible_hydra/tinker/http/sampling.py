"""Sampling, on threads and connections of its own so that it never holds up training."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Any

import httpx

from crucible_hydra.tinker.codec import decode_sample_output
from crucible_hydra.tinker.failures import ResultLostError
from crucible_hydra.tinker.http.polling import Channel, Job, protobuf_of
from crucible_hydra.tinker.http.transport import PROTOBUF, Request, Transport, without_nulls
from crucible_hydra.tinker.interface import Sampler
from crucible_hydra.tinker.threads import Workers, then
from crucible_hydra.tinker.values import SampledSequence, SamplingParams

RESUBMISSIONS = 3
Samples = list[SampledSequence]


class Sampling:
    """Submissions do not wait for polls, so the server soon has every request and can batch them."""

    def __init__(self, transport: Transport) -> None:
        self.channel = Channel(transport)
        self.numbers = count()
        self._senders = Workers("tinker-sample-send", 32)
        self._pollers = Workers("tinker-sample-poll", 64)
        self._slots = threading.Semaphore(transport.config.sample_max_concurrent_requests)

    def sampler(self, sampling_session_id: str, model: str) -> Sampler:
        return Sampler(model, partial(self._sample, sampling_session_id, count()))

    def _sample(
        self, sampling_session_id: str, seq_ids: Iterator[int], prompt: list[int], params: SamplingParams, samples: int
    ) -> Future[Samples]:
        body = {
            "type": "sample",
            "sampling_session_id": sampling_session_id,
            "num_samples": samples,
            "prompt": {"chunks": [{"type": "encoded_text", "tokens": prompt}]},
            "sampling_params": without_nulls(**asdict(params)),
            "prompt_logprobs": False,
            "topk_prompt_logprobs": 0,
            "topk_sample_logprobs": 0,
            "prompt_alt_tokens_k": 0,
            "record_stability_info": False,
        }

        def collect(wait_for_result: Callable[[], Samples]) -> Samples:
            try:
                for _ in range(RESUBMISSIONS):
                    try:
                        return wait_for_result()
                    except ResultLostError:  # Sampling changes nothing, so it can safely run again.
                        wait_for_result = self._submit(body, next(seq_ids))
                return wait_for_result()
            finally:
                self._slots.release()

        sent = self._senders.submit(partial(self._submit_in_a_slot, body, next(seq_ids)))
        return then(sent, lambda wait_for_result: self._pollers.submit(partial(collect, wait_for_result)))

    def _submit_in_a_slot(self, body: dict[str, Any], seq_id: int) -> Callable[[], Samples]:
        self._slots.acquire()
        try:
            return self._submit(body, seq_id)
        except Exception:
            self._slots.release()
            raise

    def _submit(self, body: dict[str, Any], seq_id: int) -> Callable[[], Samples]:
        request = Request.json("asample", {**body, "seq_id": seq_id}, headers={"X-Tinker-Sampling-Backpressure": "1"})
        return self.channel.submit(Job(request, partial(_read_samples, body["num_samples"]), PROTOBUF))


def _read_samples(expected: int, response: httpx.Response) -> Samples:
    sequences = list(decode_sample_output(protobuf_of(response)).sequences)
    if len(sequences) != expected:
        raise ValueError(f"{len(sequences)} sequences for {expected} samples")
    return sequences
