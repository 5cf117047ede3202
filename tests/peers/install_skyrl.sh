#!/bin/sh
# Builds .venv-skyrl (about 3 GB). Does nothing when this same script has built it already.
set -eu
script=$(cd "$(dirname "$0")" && pwd)/$(basename "$0")
env=$(cd "$(dirname "$0")/../.." && pwd)/.venv-skyrl
cmp -s "$script" "$env/built-by" && exit 0

command -v micromamba >/dev/null || {
    echo "SkyRL needs Python 3.12 and a CPU build of torch, which come from conda-forge. Install micromamba." >&2
    exit 1
}
rm -rf "$env"
micromamba create --quiet --yes --prefix "$env" --channel conda-forge python=3.12 pytorch-cpu pip
"$env/bin/python" -m pip install --quiet uv 'skyrl[tinker,jax]==0.4.0' jax==0.12.1 flax==0.12.12
cp "$script" "$env/built-by"
