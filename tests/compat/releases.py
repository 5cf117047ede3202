"""The released code, taken from the git history."""

import subprocess
from pathlib import Path

import pytest

FIRST, LAST = "1348a8e", "f208400"
REPOSITORY = Path(__file__).resolve().parents[2]


def unpack(release, folder):
    archive = subprocess.run(["git", "archive", release], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"the release {release} is not in this clone; `git fetch --unshallow` gets it")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=folder, check=True)
    return folder
