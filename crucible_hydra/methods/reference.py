"""The starting weights' score for each pair: paid for once, and kept on disk for every run that starts from them."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
from filelock import BaseFileLock, FileLock

from crucible_hydra.checkpoints.services import address_of
from crucible_hydra.errors import CrucibleError
from crucible_hydra.evaluation.results import Floats
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.methods.datums import PairedRows, Pairs
from crucible_hydra.spending.budget import Budget
from crucible_hydra.spending.prices import Usage
from crucible_hydra.tinker.session import Session
from crucible_hydra.training.updates import require_finite

FORMAT = 1
ROWS_AT_ONCE = 256


class Reference:
    """A pair is known by its tokens, and scored in a request of its own, so that no batch can change its rounding."""

    def __init__(self, setup: Setup, rows: PairedRows, one_token: Usage, *, needed: bool) -> None:
        self._setup, self.rows, self._one_token, self._needed = setup, rows, one_token, needed
        self._path = setup.config.cache_dir / f"{_identity(setup)}.v{FORMAT}.reference" if self._needed else Path()
        self._digests: dict[int, bytes] = {}

    def unpaid(self, rows: Sequence[int]) -> Mapping[Hashable, Usage]:
        missing = self._missing(rows) if self._needed else {}
        return {(self._path, digest): self._usage(row) for digest, row in missing.items()}

    @contextmanager
    def scoring(self, session: Session, budget: Budget, rows: Sequence[int]) -> Iterator[Callable[[], Floats]]:
        """Queues the pairs that are not known yet, and yields a function that waits for the scores of all the rows."""
        if not self._needed:
            yield lambda: np.zeros((len(rows), 2))
        elif not self._missing(rows):
            yield lambda: self._scores(rows)
        else:
            with self._lock():
                yield self._queue(session, budget, rows)

    def score_ahead(self, session: Session, budget: Budget, rows: Sequence[int]) -> None:
        """Scores the rows before the first update, when that needs no second training client.

        A budget that could not go on to train on them is kept for training, and pays for scores as they are needed.
        """
        if self._needed and session.is_at(self._setup.start.state_path):
            with self._lock():
                if budget.reserve(sum(self.unpaid(rows).values(), Usage()) * 2):
                    for first in range(0, len(rows), ROWS_AT_ONCE):
                        self._queue(session, budget, rows[first : first + ROWS_AT_ONCE])()

    def _lock(self) -> BaseFileLock:
        """A sweep's other trials wait for the scores, and do not pay."""
        return FileLock(self._path.with_suffix(".lock"))

    def _queue(self, session: Session, budget: Budget, rows: Sequence[int]) -> Callable[[], Floats]:
        config, missing, queued = self._setup.config, self._missing(rows), {}
        if missing:
            start = self._setup.start.state_path
            frozen = (
                session if session.is_at(start) else session.companion(config.model.name, config.lora, state_path=start)
            )
            budget.charge(sum(map(self._usage, missing.values()), Usage()))
            queued = {digest: Pairs.of(self.rows, [row]).queue_scores(frozen) for digest, row in missing.items()}

        def finish() -> Floats:
            found = {digest: scores()[0].tolist() for digest, scores in queued.items()}
            require_finite(0, {"The reference's log-probability": float(np.sum(list(found.values())))})
            with self._database() as database:
                database.executemany(
                    "INSERT OR IGNORE INTO scores VALUES (?, ?, ?)", [(key, *x) for key, x in found.items()]
                )
            return self._scores(rows)

        return finish

    def _usage(self, row: int) -> Usage:
        return self._one_token * int(self.rows.sent_tokens[row])

    def _missing(self, rows: Sequence[int]) -> dict[bytes, int]:
        return {self._digest(row): row for row, found in zip(rows, self._stored(rows), strict=True) if found is None}

    def _scores(self, rows: Sequence[int]) -> Floats:
        return np.array(self._stored(rows), np.float64)

    def _stored(self, rows: Sequence[int]) -> list[tuple[float, float] | None]:
        with self._database() as database:
            query = "SELECT chosen, rejected FROM scores WHERE digest = ?"
            return [database.execute(query, [self._digest(row)]).fetchone() for row in rows]

    def _digest(self, row: int) -> bytes:
        if row not in self._digests:
            parts = [array.tobytes() for one in self.rows.examples(row) for array in (one.tokens, one.weights)]
            self._digests[row] = hashlib.sha256(b"".join(parts) + len(parts[0]).to_bytes(8)).digest()[:16]
        return self._digests[row]

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, timeout=60)) as database, database:
                database.execute(
                    "CREATE TABLE IF NOT EXISTS scores (digest BLOB PRIMARY KEY, chosen REAL, rejected REAL)"
                )
                yield database
        except sqlite3.Error as error:
            raise CrucibleError(
                f"The reference scores in {self._path} cannot be used: {error}. "
                "Free some disk space, or delete that file to have them scored again."
            ) from None


def _identity(setup: Setup) -> str:
    config = setup.config
    # A model in a folder can be replaced under the same name.
    folder = Path(config.model.name)
    files = sorted((file.name, file.stat().st_mtime_ns) for file in folder.glob("*")) if folder.is_dir() else []
    parts = [address_of(config.service), config.model.name, files, setup.start.state_path]
    if config.service.kind == "local" and config.service.dtype != "auto":
        parts.append(config.service.dtype)
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
