#!/bin/sh
# Builds .venv-agents, with agent frameworks and benchmark harnesses. It borrows what fits from .venv, and leaves that unchanged.
set -eu
cd "$(dirname "$0")/../.."
packages='import site; print(site.getsitepackages()[0])'
[ -x .venv-agents/bin/python ] || .venv/bin/python -m venv .venv-agents
.venv/bin/python -c "$packages" >"$(.venv-agents/bin/python -c "$packages")/borrowed.pth"
.venv-agents/bin/python -m pip install --quiet --disable-pip-version-check --no-compile \
    openai-agents langchain langchain-openai inspect-ai 'lm-eval[api]'
# lm-eval's table writer brings an older chardet, which would hide ours.
.venv-agents/bin/python -m pip uninstall --quiet --yes chardet
