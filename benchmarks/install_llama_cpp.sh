#!/bin/sh
# Builds .venv-llama-cpp, unless it is there, and installs the library that writes llama.cpp's model files.
set -eu
cd "$(dirname "$0")/.."
.venv/bin/python -m pip install --quiet --constraint constraints.txt gguf
[ -x .venv-llama-cpp/bin/llama-batched-bench ] && exit 0

command -v micromamba >/dev/null || {
    echo "llama.cpp comes from conda-forge. Install micromamba." >&2
    exit 1
}
micromamba create --quiet --yes --prefix "$PWD/.venv-llama-cpp" --channel conda-forge 'llama.cpp=9222=cpu*'
