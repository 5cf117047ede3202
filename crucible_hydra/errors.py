"""Every error that we raise on purpose. A message names the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager

from crucible_hydra.redaction import redacted


class CrucibleError(Exception):
    exit_status = 1

    def __str__(self) -> str:
        """Messages quote users' code and servers, and are stored with the run."""
        return redacted(super().__str__())


class ConfigError(CrucibleError):
    exit_status = 2


class DataError(CrucibleError):
    exit_status = 2


class BrokenRowError(DataError):
    """One row cannot be used. Whoever catches this adds the file and line."""


class BudgetError(CrucibleError):
    exit_status = 3


class GateError(CrucibleError):
    """A comparison did not show what was required."""

    exit_status = 4


class TrackingError(CrucibleError):
    """MLflow could not be reached, or does not hold what was asked for."""


class DivergedError(CrucibleError):
    """A loss or a gradient norm was not finite."""


class PluginError(CrucibleError):
    """The user's own scorer, reward or environment raised, hung, or returned something unusable."""


class ServiceError(CrucibleError):
    """The training service failed or refused."""


class AuthenticationError(ServiceError):
    """The service rejected the API key."""


class RefusedError(ServiceError):
    """A request that the caller has to change, with the HTTP status that says so."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class StalledError(ServiceError):
    """The service made no progress for `service.stall_timeout_s`."""


class NoSamplerError(ServiceError):
    """Sampling was asked for before a sampler was created."""


class CheckpointError(CrucibleError):
    pass


class CheckpointNotFoundError(CheckpointError):
    pass


class NoCheckpointsError(CheckpointError):
    pass


class MetricNotFoundError(CheckpointError):
    pass


class NotDownloadedError(CheckpointError):
    pass


class Interrupted(KeyboardInterrupt):
    """A signal ended the work. It is no `CrucibleError`, so that `except Exception` does not swallow a Ctrl-C."""

    def __init__(self, signal_number: int, message: str = "Interrupted.") -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextmanager
def noting_problems(problems: list[str], prefix: str = "") -> Iterator[None]:
    """Adds an error in the config or the data to `problems`, so that the other checks still run."""
    try:
        yield
    except (ConfigError, DataError) as error:
        problems.append(f"{prefix}{error}")


def raise_problems(problems: list[str]) -> None:
    if len(problems) == 1:
        raise ConfigError(problems[0])
    if problems:
        lines = "".join("\n  - " + problem.replace("\n", "\n    ") for problem in problems)
        raise ConfigError(f"{len(problems)} problems:{lines}")
