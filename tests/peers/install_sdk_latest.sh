#!/bin/sh
# Keeps the newest release of the official SDK in .venv-sdk-latest.
set -eu
cd "$(dirname "$0")/../.."
[ -x .venv-sdk-latest/bin/python ] || .venv/bin/python -m venv .venv-sdk-latest
.venv-sdk-latest/bin/python -m pip install --quiet --disable-pip-version-check --upgrade tinker
