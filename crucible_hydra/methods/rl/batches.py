"""One step's sampled and scored batch, and the file in which a checkpoint keeps it."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from crucible_hydra.files import check_format
from crucible_hydra.methods.rl.episodes import Episode
from crucible_hydra.methods.rl.traces import Trace
from crucible_hydra.tinker.images import ImageChunk
from crucible_hydra.training.learner import Table

STATE_FORMAT = 2
"""Format 1 is JSON, with the arrays as lists under `traces`."""
GROUPS_SHOWN = 4
_LISTS: dict[str, Any] = {"tokens": np.int32, "sampled": np.int32, "logprobs": np.float32, "advantages": np.float32}
_ARRAYS = (*_LISTS, "top_tokens", "top_weights")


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
        """An .npz file."""
        header: dict[str, Any] = {"format": STATE_FORMAT, "idle_steps": self.idle_steps, "step": self.step}
        file = io.BytesIO()
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, array in _packed(header, self.batch):  # One at a time, since each may be large.
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
        return file.getvalue()

    @classmethod
    def load(cls, stored: str | bytes) -> "State":
        arrays = {} if isinstance(stored, str) else dict(np.load(io.BytesIO(stored)))
        header = json.loads(stored if isinstance(stored, str) else arrays["header"].tobytes())
        check_format(header["format"], STATE_FORMAT, "The batch that was sampled ahead")
        if "traces" not in header:
            return cls(header["idle_steps"])
        listed = header["traces"]
        traces = _unpacked(listed, arrays) if arrays else [Trace(**_from_lists(one)) for one in listed]
        batch = Batch(traces, header["metrics"], header["shown"], header.get("idle_cause"))
        return cls(header.get("idle_steps", 0), header["step"], batch)


def _from_lists(trace: Mapping[str, Any]) -> dict[str, Any]:
    return {name: np.array(trace[name], kind) for name, kind in _LISTS.items()}


def _packed(header: Mapping[str, Any], batch: Batch | None) -> Iterator[tuple[str, Any]]:
    """An array for each field of all the traces, and one for each image. The header says which part is whose."""
    traces, listed = batch.traces if batch else [], []
    for trace in traces:
        images = [[image.digest.hex(), len(image)] for image in trace.images]
        listed.append({name: len(getattr(trace, name)) for name in _ARRAYS} | {"images": images})
    whole = {**header, **vars(batch), "traces": listed} if batch else header
    yield "header", np.frombuffer(json.dumps(whole).encode(), np.uint8)
    for name in _ARRAYS if traces else ():
        yield name, np.concatenate([getattr(trace, name) for trace in traces])
    for digest, image in {image.digest: image for trace in traces for image in trace.images}.items():
        yield digest.hex(), np.frombuffer(image.read(), np.uint8)


def _unpacked(listed: Sequence[Mapping[str, Any]], arrays: Mapping[str, Any]) -> list[Trace]:
    parts = {name: np.split(arrays[name], np.cumsum([one[name] for one in listed])) for name in _ARRAYS if listed}
    return [
        Trace(
            **{name: pieces[at] for name, pieces in parts.items()},
            images=[ImageChunk(bytes.fromhex(key), length, arrays[key].tobytes) for key, length in one["images"]],
        )
        for at, one in enumerate(listed)
    ]


def sampling_figures(episodes: Sequence[Episode]) -> dict[str, float]:
    logprobs = [np.asarray(turn.answer.logprobs) for episode in episodes for turn in episode.turns]
    total, tokens = sum(float(found.sum(dtype=np.float64)) for found in logprobs), sum(map(len, logprobs))
    figures = {"cut_off": float(sum(episode.cut_off for episode in episodes))}
    return figures | ({"answer_tokens": tokens / len(episodes), "entropy": -total / tokens} if tokens else {})


def shown_row(step: int, episode: Episode, figures: Mapping[str, Any]) -> dict[str, Any]:
    messages = episode.transcript.completion
    answer = (
        episode.reply.text
        if len(messages) == 1
        else json.dumps(messages, ensure_ascii=False, default=lambda _: "a picture")
    )
    rounded = {name: round(value, 4) if isinstance(value, float) else value for name, value in figures.items()}
    texts = {
        "prompt": episode.case.prompt,
        "answer": answer,
        "tokens": episode.answer_tokens,
        "cut_off": episode.cut_off,
    }
    return {"step": step, "row": episode.case.row, **rounded, **texts}
