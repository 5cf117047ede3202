"""Answers that have been paid for, kept on disk by their request until the whole job is done."""

import hashlib
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from crucible_hydra.errors import CrucibleError
from crucible_hydra.files import check_format
from crucible_hydra.inference.prediction import Prediction
from crucible_hydra.spending.prices import Usage

FORMAT = 2
"""Format 1 has only the table `answers`, without its last three columns."""
_TO_FORMAT_2 = """
    ALTER TABLE answers ADD COLUMN confidence; ALTER TABLE answers ADD COLUMN reasoning;
    ALTER TABLE answers ADD COLUMN cached;
    CREATE TABLE outputs (job PRIMARY KEY, digest); CREATE TABLE unrecorded (key PRIMARY KEY); PRAGMA user_version = 2;
"""


class JournalError(CrucibleError):
    pass


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.keep = True
        """Whether the file outlasts the block that opened it."""

    def get(self, key: bytes) -> Prediction | None:
        query = "SELECT text, problem, cut_off, confidence, reasoning FROM answers WHERE key = ?"
        found = self._database.execute(query, (key,)).fetchone()
        return Prediction(*found) if found and found[:2] != (None, None) else None

    def put(self, key: bytes, found: Prediction, usage: Usage, *, recorded: bool = True) -> None:
        """`recorded` says whether MLflow knows of its cost."""
        earlier = "SELECT total(prefill), total(cached), total(sample) FROM answers WHERE key = ?"
        usage += _usage(self._database.execute(earlier, (key,)).fetchone())  # A failed attempt was paid for too.
        values = (key, *found[:3], usage.prefill, usage.sample, *found[3:], usage.cached)
        if not recorded:
            self._database.execute("INSERT OR IGNORE INTO unrecorded VALUES (?)", (key,))
        self._database.execute("REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", values)

    def paid(self, among: str = "job") -> Usage:
        """For this job alone: the file may also hold the answers of another."""
        totals = "total(prefill), total(cached), total(sample)"
        query = f"SELECT {totals} FROM answers JOIN job USING (key) WHERE key IN {among}"
        return _usage(self._database.execute(query).fetchone())

    def unrecorded(self) -> Usage:
        return self.paid("unrecorded")

    def note_recorded(self) -> None:
        self._database.execute("DELETE FROM unrecorded WHERE EXISTS (SELECT 1 FROM job WHERE key = unrecorded.key)")

    def note_output(self, job: str, output: Path) -> None:
        self._database.execute("REPLACE INTO outputs VALUES (?, ?)", (job, _digest(output)))

    def wrote(self, job: str, output: Path) -> bool:
        """Whether the file is an earlier attempt's at this very job, and unchanged since."""
        found = self._database.execute("SELECT digest FROM outputs WHERE job = ?", (job,)).fetchone()
        return bool(found and found[0] == _digest(output))


@contextmanager
def open_journal(path: Path | None, keys: Iterable[bytes] = ()) -> Iterator[Journal]:
    """For the job with these keys, one process at a time. With no path, nothing is kept. Refusals are asked again."""
    if path and not path.exists():  # Closing a file drops this process's SQLite locks on it.
        path.touch(0o600)  # The answers are as private as their output may be.
    try:
        with closing(sqlite3.connect(path or "", timeout=0, isolation_level=None)) as database:
            database.executescript("PRAGMA locking_mode=EXCLUSIVE; PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL")
            check_format(found := database.execute("PRAGMA user_version").fetchone()[0], FORMAT, path)
            database.executescript(
                "BEGIN; CREATE TABLE IF NOT EXISTS answers (key PRIMARY KEY, text, problem, cut_off, prefill, sample);"
                f"{_TO_FORMAT_2 if found < 2 else ''} UPDATE answers SET problem = NULL WHERE text IS NULL;"
                "CREATE TEMP TABLE job (key PRIMARY KEY)"
            )
            database.executemany("INSERT OR IGNORE INTO job VALUES (?)", ((key,) for key in keys))
            database.commit()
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


def _usage(totals: Iterable[float]) -> Usage:
    prefill, cached, sample = map(int, totals)
    return Usage(prefill=prefill, cached=cached, sample=sample)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
