"""Declarative LoRA fine-tuning on the Tinker API. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from crucible_hydra.commands.checkpoints import CheckpointManager, open_checkpoints
    from crucible_hydra.commands.compare import compare
    from crucible_hydra.commands.configure import load_config
    from crucible_hydra.commands.evaluate import evaluate
    from crucible_hydra.commands.own_loop import connect, prepare
    from crucible_hydra.commands.predict import predict
    from crucible_hydra.commands.train import Trainer, train
    from crucible_hydra.config.schema import Config
    from crucible_hydra.errors import (
        BudgetError,
        CheckpointError,
        CheckpointNotFoundError,
        ConfigError,
        CrucibleError,
        DataError,
        GateError,
        MetricNotFoundError,
        NoCheckpointsError,
        NoSamplerError,
        NotDownloadedError,
        ServiceError,
        TrackingError,
    )
    from crucible_hydra.pipeline.procedure import run_pipeline
    from crucible_hydra.pipeline.results import PipelineResult
    from crucible_hydra.run.record import TrainResult
    from crucible_hydra.tinker.session import Session
    from crucible_hydra.tinker.values import AdamParams, Datum, SamplingParams
    from crucible_hydra.tracking.checkpoint_records import Checkpoint
    from crucible_hydra.tracking.collector import MetricsCollector
    from crucible_hydra.training.callbacks import Callback

__all__ = [
    "AdamParams",
    "BudgetError",
    "Callback",
    "Checkpoint",
    "CheckpointError",
    "CheckpointManager",
    "CheckpointNotFoundError",
    "Config",
    "ConfigError",
    "CrucibleError",
    "DataError",
    "Datum",
    "GateError",
    "MetricNotFoundError",
    "MetricsCollector",
    "NoCheckpointsError",
    "NoSamplerError",
    "NotDownloadedError",
    "PipelineResult",
    "SamplingParams",
    "ServiceError",
    "Session",
    "TrackingError",
    "TrainResult",
    "Trainer",
    "compare",
    "connect",
    "evaluate",
    "load_config",
    "open_checkpoints",
    "predict",
    "prepare",
    "run_pipeline",
    "train",
]

# Searched in order, and only on first use, so that `--help` and the local service import none of them.
_MODULES = (
    *("errors", "config.schema", "tinker.values", "tinker.session", "tracking.collector"),
    *("tracking.checkpoint_records", "training.callbacks", "commands.configure"),
    *("commands.checkpoints", "commands.train", "commands.predict", "commands.own_loop"),
    *("commands.evaluate", "commands.compare", "pipeline.results", "pipeline.procedure"),
)


def __getattr__(name: str) -> Any:
    for module in _MODULES if name in __all__ else ():
        if found := getattr(import_module(f"{__name__}.{module}"), name, None):
            return found
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
