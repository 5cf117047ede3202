"""A checkpoint as a folder that loads without us: the weights, how to prompt them, and where they came from."""

import json
import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from crucible_hydra.checkpoints.export.adapter import finish_adapter
from crucible_hydra.config.schema import Config
from crucible_hydra.data.chat.chat_format import load_chat_format
from crucible_hydra.errors import CheckpointError
from crucible_hydra.files import check_format
from crucible_hydra.tinker.adapter_files import ADAPTER_CONFIG
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.download import fetch_adapter
from crucible_hydra.tinker.values import CheckpointPaths
from crucible_hydra.tracking.checkpoint_records import Checkpoint

FORMAT = 1
MANIFEST = "crucible.json"
TEMPLATE = "chat_template.jinja"
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)

Progress = Callable[[int, int | None], None]


def check_target(target: Path, *, overwrite: bool) -> None:
    if target.exists() and not target.is_dir():
        raise CheckpointError(f"{target} is a file. Name a folder to download into.")
    if target.exists() and any(target.iterdir()) and not overwrite:
        raise CheckpointError(f"{target} is not empty. Name another folder, or replace its files with --overwrite.")


def download(
    client: Client, checkpoint: Checkpoint, config: Config, target: Path, *, merge: bool, on_progress: Progress | None
) -> None:
    """Built beside the target and moved in at the end, so that a failure leaves nothing behind."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as scratch:
        folder = Path(scratch, "adapter")
        folder.mkdir()
        paths = CheckpointPaths(checkpoint.state_path, checkpoint.sampler_path)
        fetch_adapter(client, checkpoint.base_model, paths, folder, on_progress)
        notes = finish_adapter(folder, base_model=checkpoint.base_model)
        if merge:
            from crucible_hydra.local.merge import merge_adapter

            merge_adapter(checkpoint.base_model, folder, Path(scratch, "merged"))
            folder, notes = Path(scratch, "merged"), []
        _describe(folder, checkpoint, config, target, notes)
        if target.exists() and any(target.iterdir()):
            _remove_listed_files(target)
            for file in folder.iterdir():
                file.replace(target / file.name)
        else:
            folder.replace(target)


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty for a folder that holds no download of ours."""
    try:
        manifest = dict(json.loads((folder / MANIFEST).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return {}
    check_format(manifest.get("format", FORMAT), FORMAT, folder)
    return manifest


def downloaded_copy(checkpoint: Checkpoint) -> Path | None:
    folder = checkpoint.local_path and Path(checkpoint.local_path)
    return folder if folder and read_manifest(folder).get("checkpoint") == checkpoint.name else None


def remove_download(folder: Path) -> None:
    """Only the files that we wrote; the folder goes too if that empties it."""
    _remove_listed_files(folder)
    if not any(folder.iterdir()):
        folder.rmdir()


def _remove_listed_files(folder: Path) -> None:
    listed = {MANIFEST, *read_manifest(folder).get("files", [])}
    for file in folder.iterdir():
        if file.name in listed and file.is_file():
            file.unlink()


def _describe(folder: Path, checkpoint: Checkpoint, config: Config, target: Path, notes: list[str]) -> None:
    (folder / TEMPLATE).write_text(load_chat_format(config.model).template, encoding="utf-8")
    merged = not (folder / ADAPTER_CONFIG).exists()
    manifest = {
        "format": FORMAT,
        "checkpoint": checkpoint.name,
        "run_id": checkpoint.run_id,
        "step": checkpoint.step,
        "base_model": checkpoint.base_model,
        "metrics": checkpoint.metrics,
        "merged": merged,
        "system": config.data.system,
        "prompt_template": config.data.prompt_template,
        "template_args": config.model.model_dump(mode="json")["template_args"],
        "vllm": shlex.join(_vllm_command(folder, checkpoint, target, merged)),
        "notes": notes,
        "files": sorted(file.name for file in folder.iterdir()),
    }
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _vllm_command(folder: Path, checkpoint: Checkpoint, target: Path, merged: bool) -> list[str]:
    template = ["--chat-template", str(target / TEMPLATE)]
    if merged:
        return ["vllm", "serve", str(target), *template]
    adapter = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
    rank = max([adapter["r"], *(adapter.get("rank_pattern") or {}).values()])
    limit = next((allowed for allowed in VLLM_RANKS if allowed >= rank), rank)
    lora = ["--enable-lora", "--max-lora-rank", str(limit), "--lora-modules", f"{checkpoint.name}={target}"]
    return ["vllm", "serve", checkpoint.base_model, *lora, *template]
