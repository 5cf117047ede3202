"""Sampling, on threads and connections of its own so that it never holds up training."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Any

import httpx
import numpy as np
from numpy.typing import NDArray

from crucible_hydra.tinker.codec import SampleOutput, decode_sample_output
from crucible_hydra.tinker.failures import ResultLostError
from crucible_hydra.tinker.http import replies
from crucible_hydra.tinker.http.polling import Channel, Job, protobuf_of
from crucible_hydra.tinker.http.rest import segment
from crucible_hydra.tinker.http.transport import PROTOBUF, Request, Transport, without_nulls
from crucible_hydra.tinker.interface import Sampler
from crucible_hydra.tinker.threads import Workers, then, transform
from crucible_hydra.tinker.values import SamplingParams

RESUBMISSIONS = 3
_SCORING = SamplingParams(max_tokens=1, temperature=1.0, top_p=1.0)


class Sampling:
    """Submissions do not wait for polls, so the server soon has every request and can batch them."""

    def __init__(self, transport: Transport) -> None:
        self.channel = Channel(transport)
        self.numbers = count()
        self._senders = Workers("tinker-sample-send", 32)
        self._pollers = Workers("tinker-sample-poll", 64)
        self._slots = threading.Semaphore(transport.config.sample_max_concurrent_requests)

    def sampler(self, sampling_session_id: str, model: str) -> Sampler:
        ask = partial(self._ask, sampling_session_id, count())
        return Sampler(
            model,
            lambda prompt, params, n: transform(ask(prompt, params, n, False), lambda output: list(output.sequences)),
            lambda tokens: transform(ask(tokens, _SCORING, 1, True), _prompt_logprobs),
            partial(self._free, sampling_session_id),
        )

    def _free(self, sampling_session_id: str) -> None:
        if self.channel.transport.config.crucible_frees_samplers:
            request = Request("DELETE", f"samplers/{segment(sampling_session_id)}")
            self._senders.submit(partial(self.channel.call, request, replies.ignore))

    def _ask(
        self,
        sampling_session_id: str,
        seq_ids: Iterator[int],
        prompt: list[int],
        params: SamplingParams,
        samples: int,
        score_prompt: bool,
    ) -> Future[SampleOutput]:
        body = {
            "type": "sample",
            "sampling_session_id": sampling_session_id,
            "num_samples": samples,
            "prompt": {"chunks": [{"type": "encoded_text", "tokens": prompt}]},
            "sampling_params": without_nulls(**asdict(params)),
            "prompt_logprobs": score_prompt,
            "topk_prompt_logprobs": 0,
            "topk_sample_logprobs": 0,
            "prompt_alt_tokens_k": 0,
            "record_stability_info": False,
        }

        def collect(wait_for_result: Callable[[], SampleOutput]) -> SampleOutput:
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

    def _submit_in_a_slot(self, body: dict[str, Any], seq_id: int) -> Callable[[], SampleOutput]:
        self._slots.acquire()
        try:
            return self._submit(body, seq_id)
        except Exception:
            self._slots.release()
            raise

    def _submit(self, body: dict[str, Any], seq_id: int) -> Callable[[], SampleOutput]:
        request = Request.json("asample", {**body, "seq_id": seq_id}, headers={"X-Tinker-Sampling-Backpressure": "1"})
        return self.channel.submit(Job(request, partial(_read_samples, body), PROTOBUF))


def _read_samples(asked: dict[str, Any], response: httpx.Response) -> SampleOutput:
    output = decode_sample_output(protobuf_of(response))
    if len(output.sequences) != asked["num_samples"]:
        raise ValueError(f"{len(output.sequences)} sequences for {asked['num_samples']} samples")
    length = len(asked["prompt"]["chunks"][0]["tokens"])
    if asked["prompt_logprobs"] and (output.prompt_logprobs is None or len(output.prompt_logprobs) != length):
        raise ValueError(f"it does not hold the log-probabilities of the {length} given tokens")
    return output


def _prompt_logprobs(output: SampleOutput) -> NDArray[np.float32]:
    logprobs = np.array(output.prompt_logprobs, np.float32)
    logprobs[0] = np.nan  # Nothing predicts the first token, and some servers write 0 there.
    return logprobs
