"""One step's sampled and scored batch, and the file in which a checkpoint keeps it."""

import io
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from crucible_hydra.files import check_format
from crucible_hydra.methods.rl.episodes import Episode
from crucible_hydra.methods.rl.traces import Trace
from crucible_hydra.training.learner import Table

STATE_FORMAT = 2
"""Format 1 is JSON, with the arrays as lists under `traces`."""
GROUPS_SHOWN = 4
_LISTS: dict[str, Any] = {"tokens": np.int32, "sampled": np.int32, "logprobs": np.float32, "advantages": np.float32}


@dataclass(frozen=True)
class Batch:
    traces: Sequence[Trace]
    metrics: Mapping[str, float]
    shown: Table
    """Some whole groups, for people to read."""
    idle_cause: str | None = None
    """Why there is nothing to learn from it, and what to do about that."""


@dataclass(frozen=True)
class State:
    """What a resume needs beside the weights."""

    idle_steps: int = 0
    step: int = 0
    batch: Batch | None = None
    """That of `step`, if it was sampled ahead."""

    def dump(self) -> bytes:
        header: dict[str, Any] = {"format": STATE_FORMAT, "idle_steps": self.idle_steps, "step": self.step}
        arrays: dict[str, Any] = {}
        if self.batch:
            traces = [vars(trace) for trace in self.batch.traces]
            header |= vars(self.batch) | {"traces": [{name: len(x) for name, x in one.items()} for one in traces]}
            arrays = {name: np.concatenate([one[name] for one in traces]) for name in (traces[0] if traces else ())}
        file = io.BytesIO()
        np.savez_compressed(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)
        return file.getvalue()

    @classmethod
    def load(cls, stored: str | bytes) -> "State":
        arrays = {} if isinstance(stored, str) else dict(np.load(io.BytesIO(stored)))
        header = json.loads(stored if isinstance(stored, str) else arrays["header"].tobytes())
        check_format(header["format"], STATE_FORMAT, "The batch that was sampled ahead")
        if "traces" not in header:
            return cls(header["idle_steps"])
        listed = header["traces"]
        if arrays:  # Each holds one field of all the traces, and the header has the lengths.
            names = list(listed[0] if listed else ())
            pieces = [np.split(arrays[name], np.cumsum([one[name] for one in listed]))[:-1] for name in names]
            traces = [Trace(**dict(zip(names, fields, strict=True))) for fields in zip(*pieces, strict=True)]
        else:
            traces = [Trace(**{name: np.array(one[name], kind) for name, kind in _LISTS.items()}) for one in listed]
        batch = Batch(traces, header["metrics"], header["shown"], header.get("idle_cause"))
        return cls(header.get("idle_steps", 0), header["step"], batch)


def answer_figures(episodes: Sequence[Episode]) -> dict[str, float]:
    lengths = [episode.answer_tokens for episode in episodes]
    cut_off = float(sum(episode.cut_off for episode in episodes))
    return {"answer_tokens": sum(lengths) / len(lengths), "cut_off": cut_off} if episodes else {}


def sampling_figures(episodes: Sequence[Episode]) -> dict[str, float]:
    logprobs = [np.asarray(turn.answer.logprobs) for episode in episodes for turn in episode.turns]
    total, tokens = sum(float(found.sum(dtype=np.float64)) for found in logprobs), sum(map(len, logprobs))
    return answer_figures(episodes) | ({"entropy": -total / tokens} if tokens else {})


def shown_row(step: int, episode: Episode, figures: Mapping[str, Any]) -> dict[str, Any]:
    messages = episode.transcript.completion
    answer = episode.reply.text if len(messages) == 1 else json.dumps(messages, ensure_ascii=False)
    rounded = {name: round(value, 4) if isinstance(value, float) else value for name, value in figures.items()}
    texts = {
        "prompt": episode.case.prompt,
        "answer": answer,
        "tokens": episode.answer_tokens,
        "cut_off": episode.cut_off,
    }
    return {"step": step, "row": episode.case.row, **rounded, **texts}
