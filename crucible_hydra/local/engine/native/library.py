"""Builds `kernel.c` for this CPU, once, and mirrors its structs."""

import ctypes
import hashlib
import os
import shlex
import subprocess
import tempfile
from ctypes import Structure, c_float, c_long, c_void_p
from functools import cache
from pathlib import Path

from crucible_hydra.local.engine.trials import say

_SOURCE = Path(__file__).with_name("kernel.c")
# Left to itself, the compiler would fuse a multiplication and an addition in one loop and not in another.
_FLAGS = ("-O3", "-march=native", "-ffp-contract=off", "-fno-math-errno", "-fopenmp", "-fPIC")


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class CLinear(Structure):
    _fields_ = _fields(c_void_p, "weight bias a b") + _fields(c_long, "inputs outputs rank")


class CBlock(Structure):
    _fields_ = (
        *_fields(CLinear, "query key value output gate up down"),
        *_fields(c_void_p, "attention_norm mlp_norm query_norm key_norm"),
    )


class CNetwork(Structure):
    _fields_ = (
        ("blocks", ctypes.POINTER(CBlock)),
        ("final_norm", c_void_p),
        ("unembed", CLinear),
        *_fields(c_long, "depth head_size padded_head largest_rank threads"),
        *_fields(c_float, "epsilon attention_scale"),
    )


class CStep(Structure):
    _fields_ = _fields(c_void_p, "states cache rotations positions starts paths") + _fields(c_long, "tokens slots")


@cache
def load_library() -> ctypes.CDLL | None:
    """None where it cannot be built, which is said once."""
    try:
        library = ctypes.CDLL(str(_build()))
    except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
        reason = error.stderr.decode(errors="replace") if isinstance(error, subprocess.CalledProcessError) else error
        say(
            "Sampling will be slower, since its kernel could not be built. That takes a CPU with AVX2, "
            "a cache folder that can be written (XDG_CACHE_HOME), "
            f"and a C compiler with OpenMP, such as gcc, as `cc` or in CC. {str(reason).strip()[:300]}"
        )
        return None
    library.hidden_states.argtypes = (ctypes.POINTER(CNetwork), ctypes.POINTER(CStep))
    library.logits.argtypes = (ctypes.POINTER(CNetwork), c_long, c_void_p, c_void_p)
    return library


def _build() -> Path:
    compiler = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS]
    # The predefined macros name the compiler's version and the CPU's features, and machines may share a home folder.
    macros = subprocess.run([*compiler, "-dM", "-E", "-x", "c", os.devnull], capture_output=True, check=True).stdout
    sources = b"".join(file.read_bytes() for file in sorted(_SOURCE.parent.glob("*.[ch]")))
    digest = hashlib.sha256(shlex.join(compiler).encode() + macros + sources).hexdigest()
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "crucible_hydra").expanduser()
    built = folder / f"kernel-{digest[:24]}.so"
    if not built.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            partial = Path(scratch, built.name)
            subprocess.run([*compiler, "-shared", _SOURCE, "-o", partial, "-lm"], capture_output=True, check=True)
            partial.replace(built)
    return built
