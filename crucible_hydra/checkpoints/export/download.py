"""A checkpoint as a folder that loads without us: the weights, how to prompt them, and where they came from."""

import hashlib
import json
import logging
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import groupby
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory
from typing import Any

from filelock import FileLock, Timeout

from crucible_hydra.chat.chat_format import ChatFormat, load_chat_format
from crucible_hydra.chat.images import image_layout
from crucible_hydra.chat.model_files import load_model_files
from crucible_hydra.checkpoints.export.adapter import Finished, adapts_embeddings, finish_adapter
from crucible_hydra.checkpoints.export.model_card import model_card, public_name
from crucible_hydra.checkpoints.export.tensor_file import DamagedAdapterError
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import CheckpointError, ConfigError
from crucible_hydra.files import check_format
from crucible_hydra.tinker.adapter_files import ADAPTER_CONFIG, ADAPTER_FILES, published_name
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.download import Progress as Progress
from crucible_hydra.tinker.download import fetch_adapter
from crucible_hydra.tinker.paths import TinkerPath, parse_path
from crucible_hydra.tinker.values import CheckpointPaths
from crucible_hydra.tracking.checkpoint_records import Checkpoint

FORMAT = 1
MANIFEST = "crucible.json"
TEMPLATE = "chat_template.jinja"
CARD, CARD_BESIDE_A_README = "README.md", "MODEL_CARD.md"
VLLM_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)

log = logging.getLogger(__name__)


def download_bare_adapter(
    client: Client, base_model: str, path: str, target: Path, overwrite: bool, on_progress: Progress
) -> list[str]:
    """For weights of no run, of which no model card can be written. Returns notes on where it will not load.

    A service that exports from training state needs that to have been saved under the same name.
    """
    check_target(target, overwrite=overwrite)
    given = parse_path(path)
    paths = (str(TinkerPath(given.model_id, kind, given.name)) for kind in ("weights", "sampler_weights"))
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=target.parent, prefix=".") as scratch:
        fetch_adapter(client, base_model, CheckpointPaths(*paths), Path(scratch), on_progress)
        notes = finish_adapter(Path(scratch), base_model=published_name(base_model)).notes
        target.mkdir(exist_ok=True)
        for file in Path(scratch).iterdir():
            file.replace(target / file.name)
    return notes


def check_target(target: Path, *, overwrite: bool) -> None:
    if target.exists() and not target.is_dir():
        raise CheckpointError(f"{target} is a file. Name a folder to download into.")
    if target.exists() and any(target.iterdir()) and not overwrite:
        raise CheckpointError(f"{target} is not empty. Name another folder, or replace its files with --overwrite.")


def download(
    client: Client, checkpoint: Checkpoint, config: Config, target: Path, *, merge: bool, on_progress: Progress | None
) -> None:
    """Built beside the target and moved in at the end, so that a failure never leaves the target half written."""
    chat, base_model = load_chat_format(config.model), published_name(checkpoint.base_model)
    with _staging(target, checkpoint) as (fetched, scratch):
        if not all((fetched / name).exists() for name in ADAPTER_FILES):
            paths = CheckpointPaths(checkpoint.state_path, checkpoint.sampler_path)
            fetch_adapter(client, checkpoint.base_model, paths, fetched, on_progress)
        folder = shutil.copytree(fetched, scratch / "adapter", ignore=shutil.ignore_patterns(".*"))
        try:
            finished = finish_adapter(folder, base_model=base_model)
        except DamagedAdapterError:
            shutil.rmtree(fetched)
            raise
        if merge and not finished.loads_in_peft:
            raise CheckpointError(f"The adapter cannot be merged. {finished.notes[0]} Download it without --merge.")
        if merge:
            folder, finished = _merge(base_model, config, chat, folder, scratch / "merged"), Finished([])
        _describe(folder, checkpoint, config, chat, target, finished)
        if target.exists() and any(target.iterdir()):
            _remove_listed_files(target)
            for file in folder.iterdir():
                file.replace(target / file.name)
        else:
            folder.replace(target)


@contextmanager
def _staging(target: Path, checkpoint: Checkpoint) -> Iterator[tuple[Path, Path]]:
    """A folder for the service's files, which outlives a failure unless it is empty, and one that never does."""
    root = target.with_name(f".{target.name}.unfinished")
    fetched, scratch = root / hashlib.sha256(checkpoint.state_path.encode()).hexdigest()[:16], root / "scratch"
    root.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root / "lock", timeout=0).acquire()
    except Timeout:
        raise CheckpointError(f"Another download into {target} is running. Wait, or name another folder.") from None
    with lock:
        shutil.rmtree(scratch, ignore_errors=True)  # Left by a process that was killed.
        fetched.mkdir(exist_ok=True)
        try:
            yield fetched, scratch
        except BaseException:
            shutil.rmtree(scratch, ignore_errors=True)
            if any(root.glob("*/*")):
                log.warning("What has arrived is kept in %s. Repeat the download to continue from it.", root)
            else:
                shutil.rmtree(root)
            raise
        shutil.rmtree(root)


def _merge(base_model: str, config: Config, chat: ChatFormat, adapter: Path, merged: Path) -> Path:
    from crucible_hydra.local.merge import merge_adapter

    tokenizer, template = published_name(config.model.tokenizer or base_model), chat.full_template
    merge_adapter(base_model, adapter, merged, tokenizer=tokenizer, template=template, stop_tokens=chat.stop_tokens)
    return merged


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


def _describe(
    folder: Path, checkpoint: Checkpoint, config: Config, chat: ChatFormat, target: Path, finished: Finished
) -> None:
    (folder / TEMPLATE).write_text(chat.full_template, encoding="utf-8")
    manifest: dict[str, Any] = {
        "format": FORMAT,
        "checkpoint": checkpoint.name,
        "run_id": checkpoint.run_id,
        "step": checkpoint.step,
        "base_model": checkpoint.base_model,
        "metrics": checkpoint.metrics,
        "merged": not (folder / ADAPTER_CONFIG).exists(),
        "system": config.data.system,
        "prompt_template": config.data.prompt_template,
        "shots": config.data.model_dump(mode="json")["shots"] or [],
        "pictures": _picture_settings(config),
        "template_args": config.model.model_dump(mode="json")["template_args"],
        "stop_tokens": list(chat.stop_tokens),
        "notes": finished.notes,
    }
    base_model = published_name(checkpoint.base_model)
    portable = manifest["vllm"] = "# vLLM cannot serve this folder; its notes say what to do."
    if finished.loads_in_vllm:
        portable = _vllm_line(folder, manifest, public_name(base_model), PurePath())
        manifest["vllm"] = _vllm_line(folder, manifest, base_model, target)
    has_own_readme = (target / CARD).exists() and CARD not in read_manifest(target).get("files", [])
    card = folder / (CARD_BESIDE_A_README if has_own_readme else CARD)
    card.write_text(model_card(manifest, config, portable), encoding="utf-8")
    manifest["files"] = sorted(file.name for file in folder.iterdir())
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _picture_settings(config: Config) -> dict[str, Any] | None:
    """None for a model that is given no pictures."""
    try:
        layout = image_layout(load_model_files(config.model.tokenizer or config.model.name))
    except ConfigError:
        return None
    sides = range(1, config.data.max_image_side + 1)
    groups = groupby(sides, lambda side: layout.options((side, side)))
    arguments = [{"longer_side_up_to": max(group), "arguments": options} for options, group in groups if options]
    return {"max_side": config.data.max_image_side, "processor": arguments}


def _vllm_line(folder: Path, manifest: Mapping[str, Any], base_model: str, target: PurePath) -> str:
    """Serves what is now in `folder`, once it is at `target`."""
    template = ["--chat-template", str(target / TEMPLATE)]
    if arguments := {name: value for name, value in manifest["template_args"].items() if value is not None}:
        template += ["--default-chat-template-kwargs", json.dumps(arguments)]
    if manifest["merged"]:
        return shlex.join(["vllm", "serve", str(target), *template])
    adapter = json.loads((folder / ADAPTER_CONFIG).read_text(encoding="utf-8"))
    rank = max([adapter["r"], *(adapter.get("rank_pattern") or {}).values()])
    limit = next((allowed for allowed in VLLM_RANKS if allowed >= rank), rank)
    lora = ["--enable-lora", "--max-lora-rank", str(limit), "--lora-modules", f"{manifest['checkpoint']}={target}"]
    if adapts_embeddings(folder):
        lora.append("--enable-lora-embedding-modules")
    return shlex.join(["vllm", "serve", base_model, *lora, *template])
