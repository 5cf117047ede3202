from concurrent.futures import Future
from types import SimpleNamespace

import pytest

from crucible_hydra.errors import ServiceError
from crucible_hydra.evaluation.sampling import sample_each
from crucible_hydra.tinker.values import SampledSequence, SamplingParams


@pytest.mark.parametrize(("fault", "charged"), [("refused", (3, 100)), ("failed", (9, 2 + 100 + 100))])
def test_a_failure_is_charged_for_what_was_sent(fault, charged):
    def sample(prompt, params, sampler):
        future = Future()
        if prompt[0] and fault == "refused":
            raise ServiceError("refused")
        future.set_exception(ServiceError("failed")) if prompt[0] else future.set_result(
            [SampledSequence([1, 2], None, "stop")]
        )
        return future

    charges, requests = [], [([bad, 0, 0], SamplingParams(100, 0.0)) for bad in (0, 1, 0)]
    with pytest.raises(ServiceError, match=fault):
        sample_each(SimpleNamespace(sample=sample), None, requests, charges.append)
    assert [(usage.prefill, usage.sample) for usage in charges] == [charged]
