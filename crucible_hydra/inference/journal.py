"""Answers that have been paid for, kept on disk by their request until the whole job is done."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

from crucible_hydra.errors import CrucibleError
from crucible_hydra.files import check_format
from crucible_hydra.spending.prices import Usage

FORMAT = 1


class JournalError(CrucibleError):
    pass


class Prediction(NamedTuple):
    text: str | None
    problem: str | None = None
    """Why there is no text."""
    cut_off: bool = False

    @property
    def error(self) -> str | None:
        return self.problem or ("the answer was cut off at the limit on its tokens" if self.cut_off else None)


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.keep = True
        """Whether the file outlasts the block that opened it."""

    def get(self, key: bytes) -> Prediction | None:
        found = self._database.execute("SELECT text, problem, cut_off FROM answers WHERE key = ?", (key,)).fetchone()
        return found and Prediction(*found)

    def put(self, key: bytes, prediction: Prediction, usage: Usage) -> None:
        values = (key, *prediction, usage.prefill, usage.sample)
        self._database.execute("INSERT INTO answers VALUES (?, ?, ?, ?, ?, ?)", values)

    def paid(self, keys: Iterable[bytes]) -> Usage:
        """For these requests alone: the file may also hold those of another job."""
        self._database.execute("CREATE TEMP TABLE wanted (key PRIMARY KEY)")
        self._database.executemany("INSERT OR IGNORE INTO wanted VALUES (?)", ((key,) for key in keys))
        totals = self._database.execute("SELECT total(prefill), total(sample) FROM answers JOIN wanted USING (key)")
        return Usage(**dict(zip(("prefill", "sample"), map(int, totals.fetchone()), strict=True)))

    def note_output(self, job: str, output: Path) -> None:
        self._database.execute("REPLACE INTO outputs VALUES (?, ?)", (job, _digest(output)))

    def wrote(self, job: str, output: Path) -> bool:
        """Whether the file is an earlier attempt's at this very job, and unchanged since."""
        found = self._database.execute("SELECT digest FROM outputs WHERE job = ?", (job,)).fetchone()
        return bool(found and found[0] == _digest(output))


@contextmanager
def open_journal(path: Path | None) -> Iterator[Journal]:
    """One process at a time. With no path, nothing outlasts the block. Earlier refusals are asked again."""
    if path and not path.exists():  # Closing a file drops this process's SQLite locks on it.
        path.touch(0o600)  # The answers are as private as their output may be.
    try:
        with closing(sqlite3.connect(path or "", timeout=0, isolation_level=None)) as database:
            database.executescript("PRAGMA locking_mode=EXCLUSIVE; PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")
            check_format(database.execute("PRAGMA user_version").fetchone()[0], FORMAT, path)
            database.executescript(
                "CREATE TABLE IF NOT EXISTS answers (key PRIMARY KEY, text, problem, cut_off, prefill, sample);"
                "CREATE TABLE IF NOT EXISTS outputs (job PRIMARY KEY, digest);"
                f"DELETE FROM answers WHERE text IS NULL; PRAGMA user_version = {FORMAT}"
            )
            yield (journal := Journal(database))
    except sqlite3.Error as error:
        fixes = {
            "SQLITE_BUSY": "Another process is making the same predictions. Wait for it.",
            "SQLITE_NOTADB": "Delete that file to start afresh.",
            "SQLITE_CORRUPT": "Delete that file to start afresh.",
        }
        fix = fixes.get(error.sqlite_errorname, "Check the folder and the disk, then repeat the command.")
        raise JournalError(f"The answers cannot be kept in {path} ({error}). {fix}") from None
    if path and not journal.keep:
        path.unlink(missing_ok=True)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
