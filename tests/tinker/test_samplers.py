import gc
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest

from crucible_hydra.errors import NoSamplerError, ServiceError
from crucible_hydra.tinker.interface import Sampler
from crucible_hydra.tinker.samplers import SamplerUses
from crucible_hydra.tinker.threads import resolved
from crucible_hydra.tinker.values import SampledSequence
from tests.tinker.helpers import GREEDY, LORA, PROMPT, batch, logprobs, train, wait_until


def test_a_sampler_scores_tokens_as_the_trainer_does(either_client, start, events):
    datum = batch(rows=1)[0]
    tokens = np.append(datum.tokens, datum.loss_inputs["target_tokens"][-1])
    with start(either_client) as session:
        train(session, 2)
        session.create_sampler()
        scored = session.logprobs(tokens).result()
        expected = logprobs(session.forward([datum]))
    assert scored.dtype == np.float32
    assert np.isnan(scored[0])
    assert scored[1:] == pytest.approx(expected, abs=1e-4)
    assert "sample" not in [event.type for event in events.seen]


def test_a_companion_is_made_once_stays_quiet_and_ends_with_its_parent(client, start, proxy, events, tiny_model):
    with start(client, user_metadata={"team": "a"}) as session:
        with ThreadPoolExecutor(4) as threads:
            (reference,) = set(threads.map(lambda _: session.companion(tiny_model, LORA), range(4)))
        teacher = session.companion(tiny_model)
        heard = len(events.seen)
        untrained = logprobs(reference.forward(batch()))
        teacher.create_sampler()
        teacher.sample(PROMPT, GREEDY).result()
        assert len(events.seen) == heard
        train(session, 1)
        assert logprobs(reference.forward(batch())) == untrained != logprobs(session.forward(batch()))
    assert (reference.status, teacher.status) == ("completed", "completed")
    assert len(proxy.seen("finish")) == 3
    assert [call.json["user_metadata"] for call in proxy.seen("create_model")] == [{"team": "a"}] * 2
    with pytest.raises(ServiceError, match="not open"):
        session.companion(tiny_model)


def test_a_released_sampler_first_answers_its_open_requests(client, start, proxy):
    held = threading.Event()
    proxy.on("asample", lambda call: held.wait() and call.deliver())
    with start(client) as session:
        sampler = session.create_sampler().result()
        sampled = session.sample(PROMPT, GREEDY)
        session.release(sampler)
        session.release(sampler)
        with pytest.raises(NoSamplerError, match="released"):
            session.sample(PROMPT, GREEDY)
        held.set()
        assert len(sampled.result()) == 1
        wait_until(lambda: [call for call in proxy.seen("samplers/") if call.reply])
        (freeing,) = proxy.seen("samplers/")
        freeing.method = "GET"
        assert freeing.deliver().status == 404


def test_an_answer_is_freed_without_a_collection():
    pending, uses = [Future()], SamplerUses()
    gc.disable()
    try:
        request = uses.use(resolved(Sampler("model", lambda _: pending[0])), None)
        pending.pop().set_result(SampledSequence([1], None, "stop"))
        answer = weakref.ref(request.result())
        del request
        assert answer() is None
    finally:
        gc.enable()
