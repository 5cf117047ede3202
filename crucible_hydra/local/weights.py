"""Checkpoints on disk, as `<weights_dir>/<model id>/<kind>/<name>/`. Several processes may share the folder."""

import json
import re
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from crucible_hydra.errors import CheckpointError, RefusedError
from crucible_hydra.files import sync, write_atomically
from crucible_hydra.local.values import LoraShape
from crucible_hydra.tinker.adapter_files import ADAPTER_CONFIG, ADAPTER_FILES, ADAPTER_WEIGHTS
from crucible_hydra.tinker.paths import TinkerPath

FORMAT_VERSION = 1
RECORD_FILE = "checkpoint.json"
CHECKPOINT_TYPES = {"weights": "training", "sampler_weights": "sampler", "external_weights": "external"}

_MODEL_ID = re.compile(r"[\w-][\w:-]{0,199}", re.ASCII)
_NAME = re.compile(r"[\w-][\w.-]{0,254}", re.ASCII)


@dataclass(frozen=True)
class Address(TinkerPath):
    """A `tinker://` path whose parts are safe to use as folder names. Any other is refused."""

    def __post_init__(self) -> None:
        if not _MODEL_ID.fullmatch(self.model_id):
            raise RefusedError(f"{self.model_id!r} is not a model id.")
        if self.kind not in CHECKPOINT_TYPES:
            raise RefusedError(f"{self.kind!r} is not a kind of checkpoint. Use one of: {', '.join(CHECKPOINT_TYPES)}.")
        if not _NAME.fullmatch(self.name):
            raise RefusedError(
                f"{self.name!r} is not a checkpoint name. Use up to 255 letters, digits, '_', '-' and '.', "
                "and do not start with '.'."
            )

    @classmethod
    def parse(cls, path: str) -> "Address":
        parts = path.removeprefix("tinker://").split("/")
        if not path.startswith("tinker://") or len(parts) != 3:
            raise RefusedError(f"{path!r} does not have the form tinker://MODEL_ID/KIND/NAME.")
        return cls(*parts)


@dataclass(frozen=True)
class StoredWeights:
    address: Address
    base_model: str
    shape: LoraShape
    user_metadata: Mapping[str, str] = field(default_factory=dict)
    created_at: float = field(default_factory=time.time)
    expires_at: float | None = None
    size_bytes: int = 0

    def expiring_in(self, ttl_seconds: int | None) -> "StoredWeights":
        return replace(self, expires_at=None if ttl_seconds is None else time.time() + ttl_seconds)

    @property
    def expired(self) -> bool:
        return self.expires_at is not None and self.expires_at <= time.time()


@dataclass(frozen=True)
class ModelOrigin:
    """A training run, as the protocol calls a model. Outlives its checkpoints, to tell "deleted" from "never here"."""

    model_id: str
    base_model: str
    lora_rank: int
    user_metadata: Mapping[str, Any] | None = None
    created_at: float = field(default_factory=time.time)


class WeightStore:
    """A checkpoint appears and disappears by one rename of its folder, so a crash never leaves part of one."""

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        self._scratch = self._root / ".scratch" / uuid.uuid4().hex
        # Held for as long as this store is open, which is how others tell its scratch folder from a dead one's.
        self._scratch_lock = FileLock(self._scratch / "owner.lock", thread_local=False)
        self._thread_lock = threading.RLock()
        self._process_lock = FileLock(self._root / ".lock", thread_local=False)

    def folder(self, address: Address) -> Path:
        return self._root / address.model_id.replace(":", ".") / address.kind / address.name

    def scratch_path(self) -> Path:
        """An unused path that is removed when this store closes or its process dies."""
        with self._locked():
            if not self._scratch_lock.is_locked:
                self._scratch.mkdir(parents=True, exist_ok=True)
                self._scratch_lock.acquire()
        return self._scratch / uuid.uuid4().hex

    def save(
        self, checkpoint: StoredWeights, write: Callable[[Path], None], *, overwrite: bool = False
    ) -> StoredWeights:
        """`write` fills the empty folder that it is given. On return, the checkpoint would outlast a power cut."""
        staged, target = self.scratch_path(), self.folder(checkpoint.address)
        staged.mkdir()
        try:
            write(staged)
            checkpoint = replace(checkpoint, size_bytes=sum(file.stat().st_size for file in staged.iterdir()))
            for file in staged.iterdir():
                sync(file)
            _write_record(staged / RECORD_FILE, checkpoint)
            with self._locked():
                if self.find(checkpoint.address) and not overwrite:
                    raise RefusedError(f"{checkpoint.address} already exists. Choose another name.", 409)
                self._remove(target)
                target.parent.mkdir(parents=True, exist_ok=True)
                staged.rename(target)
                for folder in target.parents[:3]:  # Each of them may have been made just now.
                    sync(folder)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
        return checkpoint

    def find(self, address: Address) -> StoredWeights | None:
        checkpoint = _read_record(self.folder(address))
        return None if checkpoint is None or checkpoint.expired else checkpoint

    def get(self, address: Address) -> StoredWeights:
        checkpoint = self.find(address)
        if checkpoint is None:
            raise RefusedError(f"{address} was not found: it was deleted, has expired, or was never saved here.", 404)
        return checkpoint

    def checkpoints(self, model_id: str | None = None) -> list[StoredWeights]:
        """The live ones, newest first."""
        live = (checkpoint for checkpoint in self._records(model_id) if not checkpoint.expired)
        return sorted(live, key=lambda checkpoint: (-checkpoint.created_at, str(checkpoint.address)))

    def remember(self, origin: ModelOrigin) -> None:
        with suppress(OSError):  # A full or read-only disk must stop neither a deletion nor the use of a model.
            _write_record(self._origin_file(origin.model_id), origin)

    def origin(self, model_id: str) -> ModelOrigin | None:
        """Release 1 kept none, and then the checkpoints tell what they can."""
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            record = json.loads(self._origin_file(model_id).read_bytes())
            return ModelOrigin(**{name: value for name, value in record.items() if name != "version"})
        for saved in self._records(model_id):
            return ModelOrigin(model_id, saved.base_model, saved.shape.rank, None, saved.created_at)
        return None

    def delete(self, address: Address) -> None:
        with self._locked():
            self.get(address)
            self._keep_origin(address.model_id)
            self._remove(self.folder(address))

    def set_ttl(self, address: Address, ttl_seconds: int | None) -> None:
        with self._locked():
            _write_record(self.folder(address) / RECORD_FILE, self.get(address).expiring_in(ttl_seconds))

    def sweep(self) -> None:
        """Frees the disk space of expired checkpoints and of what dead processes left behind."""
        for checkpoint in self._records(None):
            if checkpoint.expired:
                with self._locked():
                    if self.find(checkpoint.address) is None:
                        self._keep_origin(checkpoint.address.model_id)
                        self._remove(self.folder(checkpoint.address))
        for scratch in self._root.glob(".scratch/*"):
            with self._locked(), suppress(Timeout, OSError), FileLock(scratch / "owner.lock", timeout=0):
                shutil.rmtree(scratch)

    def close(self) -> None:
        # Renamed first, so that a save still running in another thread cannot publish a half-deleted folder.
        with suppress(OSError):
            shutil.rmtree(self._scratch.rename(self._scratch.with_suffix(".closed")))
        self._scratch_lock.release()

    def _model_folder(self, model_id: str) -> Path:
        return self.folder(Address(model_id, "weights", "any")).parents[1]

    def _origin_file(self, model_id: str) -> Path:
        return self._root / ".origins" / f"{self._model_folder(model_id).name}.json"

    def _keep_origin(self, model_id: str) -> None:
        if not self._origin_file(model_id).exists() and (origin := self.origin(model_id)):
            self.remember(origin)

    def _records(self, model_id: str | None) -> Iterator[StoredWeights]:
        models = "[!.]*" if model_id is None else self._model_folder(model_id).name
        for record in self._root.glob(f"{models}/*/*/{RECORD_FILE}"):
            # One unreadable record must not hide the others; asking for it by name explains it.
            with suppress(RefusedError):
                if checkpoint := _read_record(record.parent):
                    yield checkpoint

    def _remove(self, folder: Path) -> None:
        if folder.exists():
            shutil.rmtree(folder.rename(self.scratch_path()))
            with suppress(OSError):  # Only empty folders can be removed this way.
                folder.parent.rmdir()
                folder.parent.parent.rmdir()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._root.mkdir(parents=True, exist_ok=True)
        with self._thread_lock, self._process_lock:
            yield


def _write_record(file: Path, record: StoredWeights | ModelOrigin) -> None:
    write_atomically(file, json.dumps({"version": FORMAT_VERSION, **asdict(record)}, indent=2))


def _read_record(folder: Path) -> StoredWeights | None:
    try:
        record = json.loads((folder / RECORD_FILE).read_bytes())
        if record.pop("version") > FORMAT_VERSION:
            raise RefusedError(f"{folder} was written by a newer crucible-hydra. Upgrade to use it.")
        return StoredWeights(
            **record | {"address": Address(**record["address"]), "shape": LoraShape(**record["shape"])}
        )
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise RefusedError(f"{folder / RECORD_FILE} is damaged ({error}). Restore or remove its folder.") from error


def import_adapter(adapter_dir: Path, base_model: str, weights_dir: Path) -> str:
    """Copies a PEFT folder into a temporary `weights_dir`, in place of any earlier one. Returns its sampler path."""

    def copy(folder: Path) -> None:
        for name in ADAPTER_FILES:
            shutil.copyfile(adapter_dir / name, folder / name)

    address = Address("imported", "sampler_weights", "adapter")
    try:
        shape = LoraShape(int(json.loads((adapter_dir / ADAPTER_CONFIG).read_bytes())["r"]))
        (adapter_dir / ADAPTER_WEIGHTS).stat()  # Now, so that a full disk is not blamed on the download.
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CheckpointError(f"{adapter_dir} does not hold a LoRA adapter ({error}). Download it again.") from error
    with closing(WeightStore(weights_dir)) as store:
        store.save(StoredWeights(address, base_model, shape), copy, overwrite=True)
    return str(address)
