"""A Tinker server that computes nothing and takes set times, and notes when each model was busy."""

import itertools
import json
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor, TimeoutError
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import numpy as np

from crucible_hydra.tinker.codec import SampleOutput, decode_loss_request, encode_loss_output, encode_sample_output
from crucible_hydra.tinker.values import LossOutput, SampledSequence

MODEL, KEY = "HuggingFaceTB/SmolLM2-135M-Instruct", "tml-simulated"
ANSWER = [100, 2]


@dataclass(frozen=True)
class Times:
    row: float = 0.0
    """For a pass over one sequence, so that splitting a batch into more requests gains no busy time."""
    save: float = 0.0
    sample: float = 0.0
    round_trip: float = 0.0


class Work(NamedTuple):
    kind: str
    rows: int
    began: float
    ended: float


class Model:
    """Runs its requests one at a time, in `seq_id` order."""

    def __init__(self):
        self.work, self._waiting, self._arrived = [], {}, threading.Condition()
        threading.Thread(target=self._run, daemon=True).start()

    def queue(self, seq_id, kind, seconds, result, rows=0):
        with self._arrived:
            self._waiting[seq_id] = (kind, rows, seconds, result, future := Future())
            self._arrived.notify()
        return future

    def _run(self):
        for seq_id in itertools.count(1):
            with self._arrived:
                while seq_id not in self._waiting:
                    self._arrived.wait()
                kind, rows, seconds, result, future = self._waiting.pop(seq_id)
            began = time.perf_counter()
            time.sleep(seconds)
            self.work.append(Work(kind, rows, began, time.perf_counter()))
            future.set_result(result)

    def done(self, kind):
        return [work for work in self.work if work.kind == kind]

    def busy_share(self, start, end):
        return sum(work.ended - work.began for work in self.work if start <= work.began < end) / (end - start)


class Simulation(ThreadingHTTPServer):
    """Models run beside each other and beside the samplers. Any number of answers are sampled at once.

    Prompt log-probabilities wait in one queue, at a pass's time a row, so a reference model takes equally long through
    a sampler and through a second training client.
    """

    request_queue_size = 1024

    def __init__(self, times):
        super().__init__(("127.0.0.1", 0), Handler)
        self.times, self.url = times, f"http://127.0.0.1:{self.server_port}"
        self.results, self.models, self.ids = {}, {}, map(str, itertools.count())
        self.reader = ThreadPoolExecutor(1)

    def handle_error(self, request, client_address):
        pass  # Clients drop their connections when they exit.

    def promise(self, future):
        self.results[request_id := next(self.ids)] = future
        return {"request_id": request_id}

    def trained_model(self):
        [model] = [model for model in self.models.values() if model.done("update")]
        return model


def later(seconds, result):
    future = Future()
    threading.Timer(seconds, future.set_result, [result]).start()
    return future


def logprobs_of(tokens):
    """Made from the tokens, so that equal losses show that two clients sent the same ones."""
    return (-(np.asarray(tokens) % 97) / 10).astype(np.float32)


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
        server = self.server
        if route == "forward_backward":
            return server.promise(self.loss(decode_loss_request(body)))
        fields = json.loads(body or "{}")
        if route == "retrieve_future":
            result = server.results[fields["request_id"]].result(30)
            del server.results[fields["request_id"]]
            return result
        if route == "create_model":
            server.models[name := f"{fields['session_id']}:train:{fields['model_seq_id']}"] = Model()
            return server.promise(later(0, {"model_id": name}))
        if route == "optim_step":
            result = {"metrics": {"unclipped_grad_l2:mean": 1.0}}
            return server.promise(server.models[fields["model_id"]].queue(fields["seq_id"], "update", 0, result))
        if route in ("save_weights", "save_weights_for_sampler"):
            return server.promise(self.save("weights" if route == "save_weights" else "sampler_weights", fields))
        if route == "asample":
            ids = [next(server.ids) for _ in range(fields.get("num_samples", 1))]
            return server.promise(self.sample(fields, len(ids))) | {"sample_sequence_ids": ids}
        if route.startswith("training_runs/") and route.count("/") == 1:
            return {"training_run_id": route.removeprefix("training_runs/")}
        if route.startswith("samplers/"):
            return {"sampler_id": route.removeprefix("samplers/"), "base_model": MODEL}
        return {
            "get_server_capabilities": {"supported_models": [{"model_name": MODEL}]},
            "create_session": {"type": "create_session", "session_id": f"session{next(server.ids)}"},
            "create_sampling_session": {"sampling_session_id": f"sampler{next(server.ids)}"},
            "get_info": {"model_id": fields.get("model_id"), "model_data": {"model_name": MODEL}},
            "checkpoints": {"checkpoints": []},
        }.get(route.rpartition("/")[2], {})

    def loss(self, request):
        outputs = [{"logprobs": logprobs_of(datum.loss_inputs["target_tokens"])} for datum in request.data]
        result, rows = encode_loss_output(LossOutput(outputs, {"loss:sum": 1.0})), len(request.data)
        kind = "forward" if request.forward_only else "gradient"
        model = self.server.models[request.model_id]
        return model.queue(request.seq_id, kind, rows * self.server.times.row, result, rows)

    def save(self, kind, fields):
        server, name = self.server, fields.get("path")
        named = {"path": f"tinker://{fields['model_id']}/{kind}/{name}"}
        result = named if name else {"sampling_session_id": f"sampler{next(server.ids)}"}
        return server.models[fields["model_id"]].queue(fields["seq_id"], "save", server.times.save, result)

    def sample(self, fields, count):
        times, answers = self.server.times, [SampledSequence(ANSWER, logprobs_of(ANSWER).tolist(), "stop")] * count
        if not fields.get("prompt_logprobs"):
            return later(times.sample, encode_sample_output(SampleOutput(answers)))
        logprobs = logprobs_of([token for chunk in fields["prompt"]["chunks"] for token in chunk["tokens"]])
        logprobs[0] = np.nan

        def read():
            time.sleep(times.row)
            return encode_sample_output(SampleOutput(answers, logprobs))

        return self.server.reader.submit(read)


@contextmanager
def simulated_service(**times):
    with Simulation(Times(**times)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
