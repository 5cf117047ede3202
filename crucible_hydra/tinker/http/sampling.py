"""Sampling, on threads and connections of its own so that it never holds up training."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import asdict
from functools import partial
from itertools import count
from typing import Any

import httpx

from crucible_hydra.tinker.codec import SampleOutput, decode_sample_output, input_as_json
from crucible_hydra.tinker.failures import ResultLostError
from crucible_hydra.tinker.http import replies
from crucible_hydra.tinker.http.completions import CompletionFeed
from crucible_hydra.tinker.http.polling import Channel, Receipt, Submission, protobuf_of
from crucible_hydra.tinker.http.rest import segment
from crucible_hydra.tinker.http.transport import PROTOBUF, Request, Transport, without_nulls
from crucible_hydra.tinker.interface import SCORING, Sampler
from crucible_hydra.tinker.threads import Allowance, Workers, then, transform, when_done
from crucible_hydra.tinker.values import ModelInput, SamplingParams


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
        ask = partial(self._ask, sampling_session_id, count(), feed)
        return Sampler(
            model,
            lambda prompt, params, n: transform(ask(prompt, params, n, None), lambda output: list(output.sequences)),
            lambda tokens, k: transform(ask(tokens, SCORING, 1, k), lambda output: output.scores(len(tokens), k)),
            partial(self._free, sampling_session_id),
        )

    def _free(self, sampling_session_id: str) -> None:
        if self._config.crucible_frees_samplers:
            request = Request("DELETE", f"samplers/{segment(sampling_session_id)}")
            self._senders.submit(partial(self.channel.call, request, replies.ignore))

    def _ask(
        self,
        sampling_session_id: str,
        seq_ids: Iterator[int],
        feed: CompletionFeed | None,
        prompt: ModelInput,
        params: SamplingParams,
        samples: int,
        top_k: int | None,
    ) -> Future[SampleOutput]:
        """With a `top_k`, even 0, the prompt is scored."""
        body = {
            "type": "sample",
            "sampling_session_id": sampling_session_id,
            "seq_id": next(seq_ids),
            "num_samples": samples,
            "sampling_params": without_nulls(**asdict(params)),
            "prompt_logprobs": top_k is not None,
            "topk_prompt_logprobs": top_k or 0,
            "topk_sample_logprobs": 0,
            "prompt_alt_tokens_k": 0,
            "record_stability_info": False,
        }
        sent = self._senders.submit(partial(self._submit_in_a_slot, body, prompt))
        output = then(sent, partial(self._collect, feed))
        output.add_done_callback(lambda _: self._slots.release())
        return output

    def _submit_in_a_slot(self, body: dict[str, Any], prompt: ModelInput) -> Receipt[SampleOutput]:
        """Images are read only here, so that requests which wait their turn hold none."""
        self._slots.acquire()
        whole = body | {"prompt": input_as_json(prompt)}
        request = Request.json("asample", whole, headers={"X-Tinker-Sampling-Backpressure": "1"})
        with self._uploads.taking(len(request.content or b"")):
            return self.channel.submit(Submission(request, partial(_read_samples, body, len(prompt)), PROTOBUF))

    def _collect(self, feed: CompletionFeed | None, receipt: Receipt[SampleOutput]) -> Future[SampleOutput]:
        if feed is None or (request_id := receipt.request_id) is None:
            return self._pollers.submit(receipt)

        def acknowledge(fetched: Future[SampleOutput]) -> SampleOutput:
            feed.forget(request_id, retrieved=not isinstance(fetched.exception(), ResultLostError))
            return fetched.result()

        return when_done(then(feed.worth_fetching(request_id), lambda _: self._pollers.submit(receipt)), acknowledge)


def _read_samples(asked: dict[str, Any], length: int, response: httpx.Response) -> SampleOutput:
    output = decode_sample_output(protobuf_of(response))
    if len(output.sequences) != asked["num_samples"]:
        raise ValueError(f"{len(output.sequences)} sequences for {asked['num_samples']} samples")
    if asked["prompt_logprobs"]:
        output.scores(length, asked["topk_prompt_logprobs"])  # Raises here, where a malformed reply is asked for again.
    return output
