"""What the scheduler asks of a decoder."""

from collections.abc import Sequence
from typing import Protocol

from crucible_hydra.local.engine.continuation import Continuation

PREFILL_TOKENS = 1024


class Decoder(Protocol):
    """Runs one model with one adapter, which the scheduler activates around each call."""

    def admit(self, row: Continuation) -> bool:
        """Reserves room for the row's longest answer. A decoder with no other row makes the room, or raises."""

    def prefill(self, rows: Sequence[Continuation]) -> Sequence[Continuation]:
        """Reads about `PREFILL_TOKENS` of these rows' prompts, and returns the rows that are ready to decode."""

    def decode(self, rows: Sequence[Continuation]) -> None:
        """Adds a token to each. They are all the rows that are ready and not released."""

    def release(self, row: Continuation) -> None: ...
