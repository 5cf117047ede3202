"""Every error that we raise on purpose. A message names the cause and the fix."""


class CrucibleError(Exception):
    exit_status = 1


class ConfigError(CrucibleError):
    exit_status = 2


class DataError(CrucibleError):
    exit_status = 2


class BudgetError(CrucibleError):
    exit_status = 3


class TrackingError(CrucibleError):
    """MLflow could not be reached, or does not hold what was asked for."""


class DivergedError(CrucibleError):
    """A loss or a gradient norm was not finite."""


class ServiceError(CrucibleError):
    """The training service failed or refused."""


class AuthenticationError(ServiceError):
    """The service rejected the API key."""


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
