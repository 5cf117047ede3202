"""The files of runs and checkpoints: where an experiment keeps them, and reading and writing them there."""

import logging
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from crucible_hydra.errors import ConfigError
from crucible_hydra.files import replacing
from crucible_hydra.redaction import redacted
from crucible_hydra.tracking.connection import Connection
from crucible_hydra.tracking.reader import reader_of
from crucible_hydra.tracking.relocation import artifact_root, local_path

log = logging.getLogger(__name__)


class Artifacts:
    """Local folders are handled here, so that a moved store can be read as it is and a shared folder stays shared."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def new_location(self) -> str | None:
        """For a new experiment. None leaves it to the server."""
        connection = self._connection
        if connection.artifact_location:
            return _normalised(connection.artifact_location)
        if connection.file or not connection.is_database:
            return artifact_root(connection.file).as_uri() if connection.file else None
        folder = connection.output_dir / "artifacts"
        log.warning(
            "This experiment's artifacts go to %s. If others use this store, set tracking.artifact_location to a "
            "place that all can write to, for a new experiment.",
            folder,
        )
        return folder.as_uri()

    def require_usable(self, experiment: str, location: str) -> None:
        """A run that could not store its config could never be resumed or sampled."""
        wanted, folder = self._connection.artifact_location, local_path(location)
        shown = redacted(str(folder or location))
        if wanted and _normalised(wanted) != _normalised(location):
            raise ConfigError(
                f"The experiment {experiment!r} keeps its artifacts in {shown}, and MLflow cannot change that. "
                "Remove tracking.artifact_location, or choose another name=..."
            )
        with suppress(OSError):
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
        if folder and not os.access(folder, os.W_OK | os.X_OK):
            raise ConfigError(
                f"The experiment {experiment!r} keeps its artifacts in {shown}, where you cannot write. Have it "
                "opened to you, or choose another name=... and a shared tracking.artifact_location."
            )

    def read(self, run_id: str, path: str) -> bytes | None:
        with self._connection.translated_errors():
            if folder := self._run_folder(run_id):
                return (folder / path).read_bytes() if (folder / path).is_file() else None
            if path not in self.paths(run_id, path.rpartition("/")[0]):
                return None
            with tempfile.TemporaryDirectory() as scratch:
                return Path(self._connection.api.download_artifacts(run_id, path, scratch)).read_bytes()

    def paths(self, run_id: str, within: str) -> list[str]:
        with self._connection.translated_errors():
            if folder := self._run_folder(run_id):
                return sorted(file.relative_to(folder).as_posix() for file in (folder / within).glob("[!.]*"))
            return [file.path for file in self._connection.api.list_artifacts(run_id, within or None)]

    def add_to_run(self, run_id: str, file: Path, within: str) -> None:
        self._connection.follow_move()
        with self._connection.translated_errors():
            if folder := self._run_folder(run_id):
                _copy(file, folder / within)
            else:
                self._connection.api.log_artifact(run_id, str(file), within or None)

    def delete(self, run_id: str, path: str) -> None:
        with self._connection.translated_errors():
            if folder := self._run_folder(run_id):
                (folder / path).unlink(missing_ok=True)
            else:  # The client has no call for it.
                self._connection.open()._tracking_client._get_artifact_repo(run_id).delete_artifacts(path)

    def add_to_checkpoint(self, record_id: str, source: Path) -> None:
        """Every file of the folder `source`."""
        self._connection.follow_move()
        with self._connection.translated_errors():
            if folder := local_path(self._connection.api.get_logged_model(record_id).artifact_location):
                for file in source.iterdir():
                    _copy(file, folder)
            else:
                self._connection.api.log_model_artifacts(record_id, str(source))

    def _run_folder(self, run_id: str) -> Path | None:
        file = self._connection.file
        if file and (beside := artifact_root(file) / run_id / "artifacts").is_dir():
            return beside
        return local_path(reader_of(self._connection).run(run_id).info.artifact_uri)


def _normalised(location: str) -> str:
    folder = local_path(location)
    return folder.expanduser().resolve().as_uri() if folder else location.rstrip("/")


def _copy(file: Path, folder: Path) -> None:
    """What is made takes its parent's permissions and not the user's umask, which would shut colleagues out."""
    for missing in reversed([part for part in (folder, *folder.parents) if not part.is_dir()]):
        with suppress(FileExistsError):
            missing.mkdir()
            missing.chmod(missing.parent.stat().st_mode & 0o2777)
    with replacing(folder / file.name) as partial:
        shutil.copyfile(file, partial)
        partial.chmod(folder.stat().st_mode & 0o644)
