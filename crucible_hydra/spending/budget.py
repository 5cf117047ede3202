"""Spending, noted on disk before the work is sent, so that a crash cannot forget it."""

import json
import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from filelock import FileLock

from crucible_hydra.config.schema import PriceConfig
from crucible_hydra.files import check_format, write_atomically
from crucible_hydra.spending.prices import FREE, Usage
from crucible_hydra.tracking.spending import SpendingEntry

FORMAT = 3
"""Format 1 lacks `used`. Formats 1 and 2 lack some kinds of token, which count as 0."""
ROUNDING_USD = 1e-12
RECORD_EVERY_S = 1.0

log = logging.getLogger(__name__)


@dataclass
class Account:
    spent: float = 0.0
    held: float = 0.0
    """The most that generations under way can cost."""
    reserved: float = 0.0
    """Set aside for the work that closes the run."""
    train_tokens: int = 0
    unpriced: Usage = field(default_factory=Usage)
    """Sent while its price was not known."""
    used: Usage = field(default_factory=Usage)

    @classmethod
    def recorded(cls, metrics: Mapping[str, float]) -> "Account":
        """As far as a run's MLflow metrics show it."""
        used = Usage(**{kind: int(metrics.get(f"tokens/{kind}", 0)) for kind in vars(Usage())})
        unpriced = Usage() if "cost/usd" in metrics else used
        return cls(metrics.get("cost/usd", 0.0), train_tokens=used.train, unpriced=unpriced, used=used)

    @property
    def cost(self) -> float | None:
        return self.spent + self.held if self.unpriced == Usage() else None

    def spend(self, usage: Usage, price: PriceConfig) -> None:
        if (cost := usage.cost(price)) is None:
            self.unpriced += usage
        else:
            self.spent += cost

    def apply(self, price: PriceConfig) -> None:
        """Prices that were given later also count for what was sent before."""
        earlier, self.unpriced = self.unpriced, Usage()
        self.spend(earlier, price)

    @property
    def committed(self) -> float:
        return self.spent + self.held + self.reserved


class Ledger:
    """One file of accounts: a single run's, or those of a sweep's trials. A copy stands in if it is damaged."""

    def __init__(self, folder: Path) -> None:
        self._path, self._copy = folder / "spending.json", folder / "spending.copy.json"
        self._lock = FileLock(folder / "spending.lock")
        self._warned = False

    def read(self) -> dict[str, Account]:
        for path in (self._path, self._copy):
            try:
                return _accounts_in(path)
            except FileNotFoundError:
                pass
            except (OSError, ValueError, LookupError, TypeError, AttributeError):
                if not self._warned:
                    log.warning("%s cannot be read. Spending is taken from its copy, or else from MLflow.", path)
                self._warned = True
        return {}

    @contextmanager
    def edit(self, *, durable: bool = False) -> Iterator[dict[str, Account]]:
        """A `durable` edit outlasts a power cut. Others only lower the total or free a reservation."""
        with self._lock:
            accounts = self.read()
            yield accounts
            text = json.dumps({"format": FORMAT, "accounts": {name: asdict(one) for name, one in accounts.items()}})
            if durable or not self._copy.exists():
                write_atomically(self._copy, text, durable=durable)
            write_atomically(self._path, text, durable=durable)


def _accounts_in(path: Path) -> dict[str, Account]:
    stored = json.loads(path.read_text())
    check_format(stored["format"], FORMAT, path)
    return {
        name: Account(**account | {key: Usage(**account.get(key, {})) for key in ("unpriced", "used")})
        for name, account in stored["accounts"].items()
    }


class Budget:
    """The account that every paid call passes. Generation is held at its longest until its real length is known.

    A run's is kept in a ledger: work that cannot be noted there is not sent. A command's is kept in an MLflow entry.
    With neither, it only counts. Safe on any thread.
    """

    def __init__(
        self,
        price: PriceConfig = FREE,
        ledger: Ledger | None = None,
        name: str = "",
        *,
        entry: SpendingEntry | None = None,
        limit: float | None = None,
        shared_limit: float | None = None,
        recorded: Mapping[str, float] | None = None,
        confirm: Callable[[], None] = lambda: None,
    ) -> None:
        """`recorded` are the run's MLflow metrics. `confirm` raises if this process may no longer spend for the run."""
        self.price, self.limit, self.confirm = price, limit, confirm
        self._ledger, self._name, self._entry, self._shared_limit = ledger, name, entry, shared_limit
        self._lock, self._recording, self._recorded_at = threading.RLock(), threading.Lock(), -math.inf
        self.reported = self._held = Usage()
        """What the entry has been told."""
        known = Account.recorded(recorded or {})
        left = ledger.read().get(name, known) if ledger else known
        # What a dead run still held may have been generated and billed. MLflow knows more if another host went on.
        self._account = replace(left, spent=max(left.spent + left.held, known.spent), held=0.0, reserved=0.0)
        self._account.apply(price)
        self.used = Usage(*map(max, vars(left.used).values(), vars(known.used).values()))
        with suppress(OSError), self._editing():
            pass

    @property
    def spent(self) -> float | None:
        return None if self.price.train is None or self._account.cost is None else self._account.spent

    @property
    def total(self) -> Usage:
        """With all that is held counted as used."""
        with self._lock:
            return self.used + self._held

    def reserve(self, usage: Usage) -> bool:
        """Set aside the cost of all that may be charged next, in place of the last reservation, if the limits allow."""
        if self.limit is None and self._shared_limit is None:
            return True
        with self._editing() as accounts:
            extra = self._cost(usage) - self._account.reserved
            totals = [
                (self._account.committed, self.limit),
                (sum(account.committed for account in accounts.values()), self._shared_limit),
            ]
            if any(limit is not None and total + extra > limit + ROUNDING_USD for total, limit in totals):
                return False
            self._account.reserved += extra
            return True

    def charge(self, usage: Usage) -> None:
        """Notes work of a known size, before it is sent."""
        self.confirm()
        with self._editing(durable=usage.cost(self.price) != 0):
            self.used += usage
            self._account.spend(usage, self.price)
            self._account.reserved = max(0.0, self._account.reserved - self._cost(usage))
            self._account.train_tokens += usage.train
        self.record()

    def hold(self, most: Usage) -> None:
        """Notes the most that some work can use, before it is sent. `settle` gives its real size."""
        self._hold(most)
        self.record()

    def hold_within_limit(self, most: Usage) -> bool:
        """`reserve` and `hold` as one step, for many small requests. The entry hears of them once a second."""
        with self._lock:
            if not self.reserve(most):
                return False
            self._hold(most)
        if time.monotonic() - self._recorded_at > RECORD_EVERY_S:
            self.record()
        return True

    def settle(self, most: Usage, used: Usage) -> None:
        """If the ledger cannot be written, the correction waits for the next write."""
        with suppress(OSError), self._editing():
            self.used, self._held = self.used + used, self._held - most
            if most.cost(self.price) is None:
                self._account.unpriced -= most
            self._account.held = max(0.0, self._account.held - self._cost(most))
            self._account.spend(used, self.price)

    def release(self) -> None:
        """Frees the reservation when the work ends. What is still held may have been generated and billed."""
        with suppress(OSError), self._editing(durable=True):
            self._account.spent += self._account.held
            self._account.held = self._account.reserved = 0.0
        self.record()

    def record(self) -> None:
        """Tells the entry the total. Free work leaves no record, so that a local model does not fill the store."""
        with self._recording:
            total = self.total
            if self._entry and total != self.reported and (cost := total.cost(self.price)) != 0:
                self._entry.update(dict.fromkeys(self.reported.counts(), 0) | total.counts(), cost)
                self.reported, self._recorded_at = total, time.monotonic()

    def token_counts(self) -> dict[str, float]:
        """The tokens paid for so far, as metrics. Each step logs `tokens/train` itself."""
        counts = vars(self.used).items()
        return {f"tokens/{kind}": n for kind, n in counts if kind in ("eval", "sample") or (n and kind != "train")}

    def metrics(self) -> dict[str, float]:
        return self.token_counts() | ({} if self.spent is None else {"cost/usd": self.spent})

    def _hold(self, most: Usage) -> None:
        self.confirm()
        with self._editing(durable=most.cost(self.price) != 0):
            self._held += most
            if most.cost(self.price) is None:
                self._account.unpriced += most
            self._account.held += self._cost(most)
            self._account.reserved = max(0.0, self._account.reserved - self._cost(most))

    def _cost(self, usage: Usage) -> float:
        """An unknown cost counts as 0. A limit is refused unless every price that the run needs is known."""
        return usage.cost(self.price) or 0.0

    @contextmanager
    def _editing(self, *, durable: bool = False) -> Iterator[dict[str, Account]]:
        with self._lock, ExitStack() as stack:
            accounts = stack.enter_context(self._ledger.edit(durable=durable)) if self._ledger else {}
            accounts[self._name] = self._account
            yield accounts
            self._account.used = self.used
