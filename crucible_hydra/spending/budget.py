"""Spending, noted on disk before the work is sent, so that a crash cannot forget it."""

import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from filelock import FileLock

from crucible_hydra.config.schema import PriceConfig
from crucible_hydra.files import check_format, write_atomically
from crucible_hydra.spending.prices import FREE, Usage

FORMAT = 2
"""Format 1 lacks `used`, and the kinds of token that only other methods than supervised training pay for."""
ROUNDING_USD = 1e-12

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
    def edit(self) -> Iterator[dict[str, Account]]:
        with self._lock:
            accounts = self.read()
            yield accounts
            text = json.dumps({"format": FORMAT, "accounts": {name: asdict(one) for name, one in accounts.items()}})
            write_atomically(self._copy, text)
            write_atomically(self._path, text)


def _accounts_in(path: Path) -> dict[str, Account]:
    stored = json.loads(path.read_text())
    check_format(stored["format"], FORMAT, path)
    return {
        name: Account(**account | {key: Usage(**account.get(key, {})) for key in ("unpriced", "used")})
        for name, account in stored["accounts"].items()
    }


class Budget:
    """One run's account. Generation is held at its longest until its real length is known.

    Work that cannot be noted on disk is not sent. A correction that cannot be noted waits for the next write.
    """

    def __init__(
        self,
        price: PriceConfig = FREE,
        ledger: Ledger | None = None,
        name: str = "",
        *,
        limit: float | None = None,
        shared_limit: float | None = None,
        recorded: Mapping[str, float] | None = None,
        confirm: Callable[[], None] = lambda: None,
    ) -> None:
        """`recorded` are the run's MLflow metrics. `confirm` raises if this process may no longer spend for the run."""
        self._ledger, self._name, self._price = ledger, name, price
        self._limit, self._shared_limit, self.confirm = limit, shared_limit, confirm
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
        return None if self._price.train is None or self._account.cost is None else self._account.spent

    def reserve(self, usage: Usage) -> bool:
        """Set aside the cost of all that may be charged next, in place of the last reservation, if the limits allow."""
        if self._limit is None and self._shared_limit is None:
            return True
        with self._editing() as accounts:
            extra = self._cost(usage) - self._account.reserved
            totals = [
                (self._account.committed, self._limit),
                (sum(account.committed for account in accounts.values()), self._shared_limit),
            ]
            if any(limit is not None and total + extra > limit + ROUNDING_USD for total, limit in totals):
                return False
            self._account.reserved += extra
            return True

    def charge(self, usage: Usage) -> None:
        self.confirm()
        with self._editing():
            self.used += usage
            self._account.spend(usage, self._price)
            self._account.reserved = max(0.0, self._account.reserved - self._cost(usage))
            self._account.train_tokens += usage.train

    def hold(self, most: Usage) -> None:
        self.confirm()
        with self._editing():
            if most.cost(self._price) is None:
                self._account.unpriced += most
            self._account.held += self._cost(most)
            self._account.reserved = max(0.0, self._account.reserved - self._cost(most))

    def settle(self, most: Usage, used: Usage) -> None:
        with suppress(OSError), self._editing():
            self.used += used
            if most.cost(self._price) is None:
                self._account.unpriced += most * -1
            self._account.held = max(0.0, self._account.held - self._cost(most))
            self._account.spend(used, self._price)

    def release(self) -> None:
        """Frees the reservation when a run ends. What is still held may have been generated and billed."""
        with suppress(OSError), self._editing():
            self._account.spent += self._account.held
            self._account.held = self._account.reserved = 0.0

    def token_counts(self) -> dict[str, float]:
        """The tokens paid for so far, as metrics. Each step logs `tokens/train` itself."""
        counts = vars(self.used).items()
        return {f"tokens/{kind}": n for kind, n in counts if kind in ("eval", "sample") or (n and kind != "train")}

    def _cost(self, usage: Usage) -> float:
        """An unknown cost counts as 0. A limit is refused unless every price that the run needs is known."""
        return usage.cost(self._price) or 0.0

    @contextmanager
    def _editing(self) -> Iterator[dict[str, Account]]:
        edit = self._ledger.edit if self._ledger else lambda: nullcontext(dict[str, Account]())
        with edit() as accounts:
            accounts[self._name] = self._account
            yield accounts
            self._account.used = self.used
