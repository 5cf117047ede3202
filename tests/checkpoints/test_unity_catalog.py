"""MLflow's real client for Unity Catalog, in front of a mock of its server."""

import json
import re
from types import SimpleNamespace

import pytest
from mlflow.exceptions import RestException
from mlflow.protos.databricks_uc_registry_messages_pb2 import ModelVersion
from mlflow.store._unity_catalog.registry.rest_store import UcModelRegistryStore
from mlflow.tracking._model_registry import utils

from crucible_hydra import CheckpointError, CheckpointNotFoundError, TrackingError

NAME = "main.models.router"


class Catalog(UcModelRegistryStore):
    """It searches only by a model's name, and tells nothing to the tracking store."""

    def __init__(self, tracking_uri):
        self.tracking_uri, self.spark, self.versions = tracking_uri, None, {}

    def _get_run_and_headers(self, run_id):
        return None, None

    def _get_artifact_repo(self, *_):
        return SimpleNamespace(log_artifacts=lambda **_: None)

    def _call_endpoint(self, api, json_body, extra_headers=None):
        asked, reply = json.loads(json_body), self._get_response_from_method(api)
        if api.__name__ == "SearchModelVersionsRequest":
            if not (name := re.fullmatch(r"name ?= ?'(.+)'", asked.get("filter", ""))):
                raise RestException({"error_code": "INVALID_PARAMETER_VALUE", "message": "Filter by name."})
            reply.model_versions.extend(one for one in self.versions.values() if one.name == name[1])
        elif api.__name__ == "GetModelVersionByAliasRequest":
            raise RestException({"error_code": "PERMISSION_DENIED", "message": "Not for you."})
        elif api.__name__ == "CreateModelVersionRequest":
            number = str(len(self.versions) + 1)
            self.versions[number] = ModelVersion(name=asked["name"], version=number, source=asked["source"], status=3)
            reply.model_version.CopyFrom(self.versions[number])
        elif api.__name__ in ("GetModelVersionRequest", "FinalizeModelVersionRequest"):
            if asked["version"] not in self.versions:
                raise RestException({"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "No such version."})
            reply.model_version.CopyFrom(self.versions[asked["version"]])
        return reply


def test_versions_are_added_once_found_and_protected(lab, new_run, monkeypatch):
    catalog = Catalog(lab.store.connection.uri)
    monkeypatch.setattr(utils, "_get_store", lambda *_, **__: catalog)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", lab.store.connection.uri)
    with new_run() as (run_id, save):
        first, second, _ = (save(step, {"eval/loss": step}) for step in (1, 2, 3))
    with lab.checkpoints(run=run_id) as manager:
        with pytest.raises(CheckpointNotFoundError):
            manager.get(f"models:/{NAME}/latest")
        with pytest.raises(TrackingError, match="Not for you"):  # A refusal must not pass for an alias that is free.
            manager.register(first.name, NAME, "champion", if_better=True)
        addresses = [manager.register(one.name, NAME) for one in (first, second, second)]
        assert addresses == [f"models:/{NAME}/{number}" for number in (1, 2, 2)]
        assert manager.get(f"models:/{NAME}/latest").name == second.name
        assert manager.prune(0) == 1
        with pytest.raises(CheckpointError, match=f"registered as models:/{NAME}/1"):
            manager.delete(first.name)
        del catalog.versions["1"]
        assert manager.prune(0) == 1 and [one.name for one in manager.list()] == [second.name]
