#!/bin/sh
# Builds .venv-cookbook, which borrows torch and whatever else fits from .venv, and leaves that unchanged.
set -eu
cd "$(dirname "$0")/../.."
packages='import site; print(site.getsitepackages()[0])'
[ -x .venv-cookbook/bin/python ] || .venv/bin/python -m venv .venv-cookbook
.venv/bin/python -c "$packages" >"$(.venv-cookbook/bin/python -c "$packages")/borrowed.pth"
install=".venv-cookbook/bin/python -m pip install --quiet --disable-pip-version-check"
# Its requirement tml-renderers is left out: only the renderers of models that we do not test with import it.
$install --no-deps tinker-cookbook==0.8.1
$install aiohttp blobfile chz cloudpickle datasets pillow pyrage termcolor tiktoken
