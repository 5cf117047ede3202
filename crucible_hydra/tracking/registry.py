"""MLflow's model registry: which checkpoints are in it, however they got there, and adding one."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from typing import TYPE_CHECKING, Any

from crucible_hydra.errors import CheckpointNotFoundError, ConfigError, TrackingError
from crucible_hydra.tracking.connection import Connection, NotFoundError, UnreachableError, error_code

if TYPE_CHECKING:
    from crucible_hydra.tracking.checkpoint_records import Checkpoint

REGISTRY_SCHEME = "models:/"
VERSIONS_TAG = "mlflow.modelVersions"
"""On a logged model: a JSON list of the name and number of each version that was made from it."""
ABSENT = ("RESOURCE_DOES_NOT_EXIST", "NOT_FOUND", "INVALID_PARAMETER_VALUE")
"""The last is how MLflow reports an alias that is not set."""
RECORD_ID = re.compile(r"\bm-[0-9a-f]{32}\b")
ADDRESS = re.compile(r"models:/(?P<name>[^/]+?)(?:/(?P<version>[0-9]{1,9}|latest)|@(?P<alias>[\w-]+))/?")
MODEL_NAME = re.compile(r"[^\s/:@][^/:@]{0,254}")
ALIAS = re.compile(r"(?!latest\Z|v[0-9]+\Z)[a-z0-9_-]{1,255}", re.IGNORECASE | re.ASCII)


def check_names(name: str, alias: str | None) -> None:
    if not MODEL_NAME.fullmatch(name):
        raise ConfigError(f"{name!r} cannot name a registered model. Use up to 255 characters, without / : or @.")
    if alias is not None and not ALIAS.fullmatch(alias):
        raise ConfigError(f"{alias!r} cannot be an alias. Use letters, digits, _ and -, and not `latest` or v1, v2...")


class Registry:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def addresses(self, checkpoints: Sequence["Checkpoint"]) -> dict[str, str]:
        """A `models:/` address of each of these that is registered, by record id."""
        self._connection.open()  # A store that will not open must not pass for one with nothing registered.
        try:
            found = {self._reference(version): _address(version) for version in self._candidates(checkpoints)}
        except UnreachableError:
            raise
        except TrackingError:  # Unity Catalog searches only within one model.
            noted = (each.record_id for each in checkpoints if each.once_registered)
            found = {record_id: self._noted_address(record_id) for record_id in noted}
        pairs = ((each.record_id, found.get(each.record_id) or found.get(each.name)) for each in checkpoints)
        return {record_id: address for record_id, address in pairs if address}

    def resolve(self, address: str) -> str:
        """The record id or the name of what the address points at."""
        if RECORD_ID.fullmatch(record_id := address.removeprefix(REGISTRY_SCHEME)):
            return record_id
        parts = ADDRESS.fullmatch(address)
        if parts is None:
            raise ConfigError(f"{address!r} is no registry address. Use models:/NAME/VERSION or models:/NAME@ALIAS.")
        api = self._connection.api
        try:
            if parts["alias"]:
                return self._reference(api.get_model_version_by_alias(parts["name"], parts["alias"]))
            number = parts["version"]
            if number == "latest":  # Unity Catalog leaves a model's `latest_versions` empty.
                number = str(max((int(version.version) for version in self._versions(parts["name"])), default=1))
            return self._reference(api.get_model_version(parts["name"], number))
        except TrackingError as error:
            if error_code(error) not in ABSENT:
                raise
            fix = "`checkpoints register CKPT NAME` adds a version, and the MLflow UI lists them."
            raise CheckpointNotFoundError(f"The registry has no {address}. {fix} ({error.__cause__})") from error

    def add(self, checkpoint: "Checkpoint", name: str, alias: str | None) -> str:
        """Returns the version's address. A checkpoint that is a version of that model already gets no second one."""
        from mlflow.tracking._tracking_service.utils import _use_tracking_uri

        api = self._connection.api
        try:
            api.create_registered_model(name)
        except TrackingError as error:
            if error_code(error) != "RESOURCE_ALREADY_EXISTS":
                raise
        own = [found for found in self._versions(name) if self._reference(found) == checkpoint.record_id]
        # Unity Catalog's client looks the model's id up in the process's default store.
        with nullcontext() if self._connection.is_database else _use_tracking_uri(self._connection.uri):
            version = next(iter(own), None) or api.create_model_version(
                name,
                # Not models:/ID, which MLflow would look up in the process's default store and not in this one.
                api.get_logged_model(checkpoint.record_id).artifact_location,
                checkpoint.run_id,
                description=f"Checkpoint {checkpoint.name} of {checkpoint.base_model}, at step {checkpoint.step}.",
                model_id=checkpoint.record_id,
            )
        noted, entry = self._noted(checkpoint.record_id), {"name": version.name, "version": version.version}
        if entry not in noted:
            api.set_logged_model_tags(checkpoint.record_id, {VERSIONS_TAG: json.dumps([*noted, entry])})
        if alias:
            api.set_registered_model_alias(name, alias, version.version)
        return _address(version)

    def _noted(self, record_id: str) -> list[dict[str, Any]]:
        tags = self._connection.backend.get_logged_model(record_id, allow_deleted=True).tags
        return list(json.loads(tags.get(VERSIONS_TAG, "[]")))

    def _noted_address(self, record_id: str) -> str:
        """Of a version that the record names and that still exists, or else empty."""
        for entry in self._noted(record_id):
            with suppress(NotFoundError):
                return _address(self._connection.api.get_model_version(entry["name"], str(entry["version"])))
        return ""

    def _versions(self, name: str) -> Iterator[Any]:
        if re.search(r"['\\]", name):  # MLflow's filters cannot quote every name.
            return (version for version in self._search("") if version.name == name)
        return self._search(f"name='{name}'")

    def _candidates(self, checkpoints: Sequence["Checkpoint"]) -> Iterator[Any]:
        """A version need not name its run, and a copy of a version does not name its checkpoint."""
        queries = [""] if checkpoints else []
        if len(checkpoints) == 1:
            queries = [f"run_id = '{checkpoints[0].run_id}'", f"source_path LIKE '%{checkpoints[0].record_id}%'"]
        for query in queries:
            yield from self._search(query)

    def _search(self, query: str) -> Iterator[Any]:
        return self._connection.pages(lambda api, token: api.search_model_versions(query, 1000, None, token))

    def _reference(self, version: Any) -> str:
        source = str(version.model_id or version.source)
        if source.startswith(REGISTRY_SCHEME) and not RECORD_ID.search(source):
            source = self._connection.api.get_model_version_download_uri(version.name, version.version)
        found = RECORD_ID.search(source)
        return found[0] if found else source.rstrip("/").rpartition("/")[2]  # runs:/RUN/NAME


def _address(version: Any) -> str:
    return f"{REGISTRY_SCHEME}{version.name}/{version.version}"
