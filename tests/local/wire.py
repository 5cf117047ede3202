"""The real server and engine in this process, with a clock that tests can move, spoken to in raw HTTP."""

from concurrent.futures import Future
from contextlib import ExitStack
from itertools import count

from fastapi.testclient import TestClient

from crucible_hydra.local.server.app import create_app
from crucible_hydra.local.server.sessions import Sessions
from crucible_hydra.local.server.worker import Worker
from crucible_hydra.local.weights import WeightStore
from crucible_hydra.tinker.codec import LossRequest, encode_loss_request

KEY = "tml-test"


class InProcessService:
    def __init__(self, models, weights_dir, api_key=KEY, for_openai=False):
        self.models, self.weights_dir, self.now = models, weights_dir, 0.0
        self.store = WeightStore(weights_dir)
        self.worker = Worker(models, clock=count().__next__)  # Every turn seems to take equally long.
        self.sessions = Sessions(self.worker, clock=lambda: self.now)
        app = create_app(self.sessions, self.worker, self.store, api_key, for_openai)
        self.http = TestClient(app, base_url="http://127.0.0.1/api/v1/", headers={"X-API-Key": KEY})

    def __enter__(self):
        self._stack = ExitStack()
        self._stack.callback(self.store.close)
        self.worker.start()
        self._stack.callback(self.worker.stop)
        self._stack.enter_context(self.http)
        self.session_id = self.post("create_session").json()["session_id"]
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def post(self, route, **body):
        return self.http.post(route, json=body)

    def result(self, receipt):
        assert receipt.status_code == 200, receipt.text
        return self.post("retrieve_future", request_id=receipt.json()["request_id"])

    def create_model(self, number=0, seed=0):
        lora = {"rank": 2, "seed": seed}
        ids = {"session_id": self.session_id, "model_seq_id": number}
        return self.result(self.post("create_model", **ids, base_model=self.models[0], lora_config=lora)).json()

    def forward_backward(self, model_id, seq_id, data, loss_fn="cross_entropy", config=None):
        body = encode_loss_request(LossRequest(model_id, seq_id, data, loss_fn, config or {}, False))
        return self.http.post("forward_backward", content=body)

    def optim_step(self, model_id, seq_id, **adam):
        return self.post("optim_step", model_id=model_id, seq_id=seq_id, adam_params={"learning_rate": 0.01} | adam)

    def sample(self, sampler_id, seq_id, tokens, **params):
        prompt = {"chunks": [{"type": "encoded_text", "tokens": tokens}]}
        return self.post(
            "asample", sampling_session_id=sampler_id, seq_id=seq_id, prompt=prompt, sampling_params=params
        )

    def base_sampler(self):
        ids = {"session_id": self.session_id, "sampling_session_seq_id": 0}
        return self.post("create_sampling_session", **ids, base_model=self.models[0]).json()["sampling_session_id"]

    def let_pass(self, seconds):
        self.now += seconds
        self.http.portal.call(self.sessions.free_unused)
        self.worker.submit(lambda engine: None, Future()).result()
