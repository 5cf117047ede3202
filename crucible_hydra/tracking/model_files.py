"""The few small files that make a checkpoint's record a pyfunc model. They name the checkpoint, and hold no secret."""

import json
import os
import platform
import tempfile
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import yaml

from crucible_hydra.files import check_format
from crucible_hydra.redaction import redacted
from crucible_hydra.tracking.artifacts import Artifacts
from crucible_hydra.tracking.checkpoint_records import LOCAL, Checkpoint
from crucible_hydra.tracking.connection import SQLITE, Connection

FORMAT = 1
LOADER = "crucible_hydra.pyfunc"
REFERENCE_FILE = "checkpoint.json"
TEXTS = json.dumps([{"type": "string", "required": True}])
PARAMS = json.dumps(
    [{"name": "max_tokens", "type": "long", "default": 0}, {"name": "details", "type": "boolean", "default": False}]
)
"""MLflow drops any that the signature lacks. A `max_tokens` of 0 means the run's own limit."""


@dataclass(frozen=True)
class ModelReference:
    checkpoint: str
    output_dir: str
    tracking_uri: str


def write_model_files(connection: Connection, checkpoint: Checkpoint) -> None:
    """Written directly: MLflow's own `log_model` takes seconds to work out the requirements."""
    import mlflow

    python, requirement = platform.python_version(), f"crucible-hydra{'[local]' * (checkpoint.service == LOCAL)}"
    flavor = {"loader_module": LOADER, "data": REFERENCE_FILE, "python_version": python}
    model = {
        "flavors": {"python_function": flavor | {"env": {"conda": "conda.yaml", "virtualenv": "python_env.yaml"}}},
        "signature": {"inputs": TEXTS, "outputs": TEXTS, "params": PARAMS},
        "mlflow_version": mlflow.__version__,
        "model_id": checkpoint.record_id,
        "model_uuid": checkpoint.record_id,
        "run_id": checkpoint.run_id,
        "utc_time_created": f"{datetime.fromtimestamp(checkpoint.created_at, UTC):%Y-%m-%d %H:%M:%S.%f}",
    }
    reference = ModelReference(checkpoint.name, str(connection.output_dir), redacted(connection.uri))
    conda = {"channels": ["conda-forge"], "dependencies": [f"python={python}", "pip", {"pip": [requirement]}]}
    files = {
        "MLmodel": yaml.safe_dump(model),
        REFERENCE_FILE: json.dumps({"format": FORMAT, **vars(reference)}, indent=2),
        "requirements.txt": requirement + "\n",
        "python_env.yaml": yaml.safe_dump({"python": python, "dependencies": ["-r requirements.txt"]}),
        "conda.yaml": yaml.safe_dump(conda),
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        Artifacts(connection).add_to_checkpoint(checkpoint.record_id, Path(folder))


def read_reference(file: Path) -> ModelReference:
    """The store is the one that MLflow is set to in this process, or else the one that the model was saved in."""
    import mlflow

    stored = json.loads(file.read_bytes())
    check_format(stored["format"], FORMAT, file)
    output_dir, uri = Path(stored["output_dir"]), stored["tracking_uri"]
    was_inside = uri == f"{SQLITE}{output_dir / 'mlflow.db'}"
    if mlflow.is_tracking_uri_set():
        uri = mlflow.get_tracking_uri()
    elif was_inside:  # A model that is loaded by its path shows where its folder has moved to.
        stores = (folder / "mlflow.db" for folder in file.absolute().parents[4:5])
        uri = next((f"{SQLITE}{store}" for store in stores if store.is_file()), uri)
    if was_inside and uri.startswith(SQLITE):
        output_dir = Path(uri.removeprefix(SQLITE)).absolute().parent
    return ModelReference(stored["checkpoint"], str(output_dir) if os.access(output_dir, os.X_OK) else "outputs", uri)
