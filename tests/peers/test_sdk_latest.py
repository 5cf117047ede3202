"""Shows when the newest official SDK sends something that we do not."""

import subprocess
from functools import partial
from pathlib import Path

import pytest

from tests.tinker import sdk_workflow
from tests.tinker.parity import assert_parity, our_workflow

pytestmark = pytest.mark.peers

PYTHON = Path(__file__).resolve().parents[2] / ".venv-sdk-latest" / "bin" / "python"


def test_we_send_what_the_newest_sdk_sends(service, tiny_model):
    assert PYTHON.exists(), "run tests/peers/install_sdk_latest.sh first"
    newest = subprocess.check_output(
        [PYTHON, "-P", "-c", "import tinker; print(tinker.__version__)"], text=True
    ).strip()

    def run_newest(*arguments):
        subprocess.run([PYTHON, "-P", sdk_workflow.__file__, *arguments], check=True, timeout=300)

    # Passing means that PROTOCOL_VERSION can be raised to this release.
    assert_parity(service, tiny_model, run_newest, partial(our_workflow, sdk_version=newest))
