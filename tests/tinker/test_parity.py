from functools import partial

import pytest
import tinker

from crucible_hydra.tinker.http.transport import PROTOCOL_VERSION
from tests.tinker import sdk_workflow
from tests.tinker.parity import assert_parity, our_workflow


def test_we_send_what_the_official_sdk_sends(service, tiny_model, monkeypatch):
    if tinker.__version__ != PROTOCOL_VERSION:
        pytest.skip(f"we declare SDK {PROTOCOL_VERSION}; `make test-peers` compares with the newest release")
    monkeypatch.setenv("TINKER_PROJECT_ID", "project-1")
    monkeypatch.setenv("TINKER_TAGS", "team-a")
    assert_parity(service, tiny_model, sdk_workflow.run)


def test_the_comparison_notices_one_changed_field(service, tiny_model):
    with pytest.raises(AssertionError, match=r"0\.0\.1"):
        assert_parity(service, tiny_model, sdk_workflow.run, partial(our_workflow, sdk_version="0.0.1"))
