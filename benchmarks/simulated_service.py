"""A Tinker server that computes nothing and takes set times, and notes when it was busy."""

import itertools
import json
import threading
import time
from concurrent.futures import Future, TimeoutError
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from crucible_hydra.tinker.codec import SampleOutput, decode_loss_request, encode_loss_output, encode_sample_output
from crucible_hydra.tinker.values import LossOutput, SampledSequence

MODEL, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", "tml-simulated"
CANNED = {
    "get_server_capabilities": {"supported_models": [{"model_name": MODEL}]},
    "create_session": {"type": "create_session", "session_id": "session"},
    "create_sampling_session": {"sampling_session_id": "sampler"},
    "samplers/sampler": {"sampler_id": "sampler", "base_model": MODEL},
    "get_info": {"model_id": "session:train:0", "model_data": {"model_name": MODEL}},
}


@dataclass(frozen=True)
class Times:
    step: float = 0.0
    save: float = 0.0
    sample: float = 0.0
    round_trip: float = 0.0


class Simulation(ThreadingHTTPServer):
    """It holds one model, whose requests run in `seq_id` order. Samples run beside them and do not count as busy."""

    request_queue_size = 1024

    def __init__(self, times):
        super().__init__(("127.0.0.1", 0), Handler)
        self.times, self.url = times, f"http://127.0.0.1:{self.server_port}"
        self.results, self.work = {}, []
        self.first_training_request = Future()
        self._ids, self._waiting, self._arrived = itertools.count(), {}, threading.Condition()

    def handle_error(self, request, client_address):
        pass  # Clients drop their connections when they exit.

    def promise(self, result, seconds=0.0, seq_id=None, kind=None):
        request_id, future = str(next(self._ids)), Future()
        self.results[request_id] = future
        if seq_id is None:
            threading.Timer(seconds, future.set_result, [result]).start()
        else:
            with self._arrived:
                self._waiting[seq_id] = (kind, seconds, future, result)
                self._arrived.notify()
        return {"request_id": request_id}

    def run_in_order(self):
        for seq_id in itertools.count(1):
            with self._arrived:
                while seq_id not in self._waiting:
                    self._arrived.wait()
                kind, seconds, future, result = self._waiting.pop(seq_id)
            began = time.perf_counter()
            time.sleep(seconds)
            self.work.append((kind, began, time.perf_counter()))
            future.set_result(result)

    def busy_share(self):
        steps = [(began, ended) for kind, began, ended in self.work if kind == "step"]
        first, last = steps[0][0], steps[-1][1]
        return sum(ended - began for _, began, ended in self.work if first <= began < last) / (last - first)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        time.sleep(self.server.times.round_trip / 2)
        status, result = 200, {"type": "try_again"}
        try:
            result = self.answer(self.path.removeprefix("/api/v1/"), body)
        except TimeoutError:
            status = 408
        time.sleep(self.server.times.round_trip / 2)
        protobuf = isinstance(result, bytes)
        content = result if protobuf else json.dumps(result).encode()
        self.send_response_only(status)
        self.send_header("Content-Type", "application/x-protobuf" if protobuf else "application/json")
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_PUT = do_DELETE = do_POST

    def answer(self, route, body):
        server, times = self.server, self.server.times
        if route == "forward_backward":
            return self.loss(decode_loss_request(body))
        fields = json.loads(body or "{}")
        if route == "retrieve_future":
            result = server.results[fields["request_id"]].result(30)
            del server.results[fields["request_id"]]
            return result
        if route == "create_model":
            return server.promise({"model_id": "session:train:0"})
        if route == "optim_step":
            return server.promise({"metrics": {"unclipped_grad_l2:mean": 1.0}}, 0, fields["seq_id"], "step")
        if route in ("save_weights", "save_weights_for_sampler"):
            kind = "weights" if route == "save_weights" else "sampler_weights"
            named = {"path": f"tinker://session:train:0/{kind}/{fields.get('path')}"}
            result = named if fields.get("path") else {"sampling_session_id": "sampler"}
            return server.promise(result, times.save, fields["seq_id"], "save")
        if route == "asample":
            output = encode_sample_output(SampleOutput([SampledSequence([100, 2], [-1.0, -1.0], "stop")]))
            return server.promise(output, times.sample) | {"sample_sequence_ids": ["0"]}
        return {"checkpoints": []} if route.endswith("checkpoints") else CANNED.get(route, {})

    def loss(self, request):
        if not request.forward_only and not self.server.first_training_request.done():
            self.server.first_training_request.set_result(time.perf_counter())
        # Made from the request, so that equal losses show that two clients sent the same tokens.
        targets = [datum.loss_inputs["target_tokens"] for datum in request.data]
        outputs = [{"logprobs": (-(tokens % 97) / 10).astype(np.float32)} for tokens in targets]
        result = encode_loss_output(LossOutput(outputs, {"loss:sum": 1.0}))
        kind = "evaluation" if request.forward_only else "step"
        return self.server.promise(result, self.server.times.step, request.seq_id, kind)


@contextmanager
def simulated_service(**times):
    with Simulation(Times(**times)) as server:
        for work in (server.serve_forever, server.run_in_order):
            threading.Thread(target=work, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
