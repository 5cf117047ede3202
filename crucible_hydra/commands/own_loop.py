"""`prepare` and `connect`: the tokenized rows and the client that a user's own training loop needs."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.compose import with_absolute_paths
from crucible_hydra.config.schema import Config
from crucible_hydra.data.prepare import prepare_data
from crucible_hydra.data.split import Example, Split
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.methods.datums import to_datum
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.values import Datum

log = logging.getLogger(__name__)


class TokenizedRows:
    """A row is a list of sequences, each with `tokens` and `weights`. They are read from the cache when asked for."""

    def __init__(self, split: Split) -> None:
        self._split = split

    def __len__(self) -> int:
        return len(self._split)

    def __getitem__(self, row: int) -> list[Example]:
        return self._split.examples(row)

    def __iter__(self) -> Iterator[list[Example]]:
        return map(self._split.examples, range(len(self)))

    def datums(self, rows: Iterable[int]) -> list[Datum]:
        """One batch for `cross_entropy`, weighted so that its loss is the mean per trained token."""
        examples = [example for row in rows for example in self[row]]
        trained_tokens = sum(float(example.weights.sum()) for example in examples)
        return [to_datum(example, trained_tokens or 1.0) for example in examples]


@dataclass(frozen=True)
class TokenizedData:
    train: TokenizedRows
    eval: TokenizedRows | None
    test: TokenizedRows | None
    stop_tokens: Sequence[int]
    decode: Callable[[Sequence[int]], str]


def prepare(config: Config, *, rows: Any = None, eval_rows: Any = None) -> TokenizedData:
    """Reads the rows as the config's method does. `rows` and `eval_rows` stand in for files. Calls no service."""
    config = with_absolute_paths(config)
    chat, kind = load_chat_format(config.model), method_of(config).rows
    data = prepare_data(
        config.data, chat, config.model.max_length, config.cache_dir, rows=rows, eval_rows=eval_rows, kind=kind
    ).with_held_out_at_most(config.eval.max_rows)
    for warning in data.report.warnings:
        log.warning("%s", warning)
    held_out, test = (TokenizedRows(split) if split else None for split in (data.eval, data.test))
    return TokenizedData(TokenizedRows(data.train), held_out, test, list(chat.stop_tokens), chat.decode)


@contextmanager
def connect(config: Config) -> Iterator[Client]:
    """A client of the configured service, for a `Session`. The local service runs for as long as this is open."""
    with Services(config.weights_dir, config.service) as services, services.connect(config) as client:
        yield client
