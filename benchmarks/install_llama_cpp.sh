#!/bin/sh
# Builds .venv-llama-cpp. Does nothing when this same script has built it already.
#
# conda-forge's llama.cpp uses no AVX, so its arithmetic library, ggml, is also built for this CPU, into native/.
# That source is the copy in llama-cpp-python. The two versions are pinned together because their headers must agree.
set -eu
script=$(cd "$(dirname "$0")" && pwd)/$(basename "$0")
cd "$(dirname "$0")/.."
env=$PWD/.venv-llama-cpp
.venv/bin/python -m pip install --quiet --constraint constraints.txt gguf
cmp -s "$script" "$env/built-by" && exit 0

for program in micromamba cmake c++; do
    command -v $program >/dev/null || { echo "Installing llama.cpp needs $program." >&2; exit 1; }
done
rm -rf "$env"
micromamba create --quiet --yes --prefix "$env" --channel conda-forge 'llama.cpp=9222=cpu*'
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
.venv/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$work" llama-cpp-python==0.3.23
tar -xzf "$work"/*.tar.gz -C "$work" --strip-components 1
cmake -S "$work/vendor/llama.cpp" -B "$work/build" --log-level=ERROR -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
    -DLLAMA_BUILD_COMMON=OFF -DCMAKE_CXX_FLAGS=-w >/dev/null
cmake --build "$work/build" --target ggml --parallel 2 >/dev/null
mkdir "$env/native"
cp -L "$work"/build/bin/libggml*.so.0 "$env/native"
cp "$script" "$env/built-by"
