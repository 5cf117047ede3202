"""What `mlflow.pyfunc.load_model` loads for a checkpoint. Stored models name this module, so it must not move."""

from pathlib import Path
from typing import Any

import crucible_hydra
from crucible_hydra.tracking.model_files import ModelReference, read_reference


class CheckpointModel:
    def __init__(self, reference: ModelReference) -> None:
        self._name = reference.checkpoint
        self._place: dict[str, Any] = {"output_dir": reference.output_dir, "tracking_uri": reference.tracking_uri}
        with crucible_hydra.open_checkpoints(**self._place) as manager:
            manager.get(self._name)  # One that is gone fails the load, and not the first request.

    def predict(self, model_input: Any, params: dict[str, Any] | None = None) -> list[Any]:
        """MLflow has checked the input against the signature, and made it a DataFrame of one column."""
        options = {name: value for name, value in (params or {}).items() if value}  # 0 tokens is the run's own limit.
        return list(crucible_hydra.predict(self._name, model_input.iloc[:, 0].tolist(), **self._place, **options))


def _load_pyfunc(path: str) -> CheckpointModel:
    return CheckpointModel(read_reference(Path(path)))
