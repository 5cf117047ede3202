"""From the name that a user typed to the weights that it means."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from crucible_hydra.checkpoints.ranking import Ranking
from crucible_hydra.checkpoints.services import Services
from crucible_hydra.config.schema import Config, ServiceConfig
from crucible_hydra.errors import CheckpointNotFoundError, ConfigError, NoCheckpointsError, TrackingError
from crucible_hydra.spending.prices import HOSTED_PRICES
from crucible_hydra.tinker.client import Client
from crucible_hydra.tinker.paths import parse_path
from crucible_hydra.tracking.checkpoint_records import Checkpoint
from crucible_hydra.tracking.connection import UnreachableError
from crucible_hydra.tracking.registry import RECORD_ID, REGISTRY_SCHEME
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.spending import SpendingEntry
from crucible_hydra.tracking.store import Selection, Store

BASE = "base"


@dataclass(frozen=True)
class Weights:
    """A model on a service. With no paths it is untuned."""

    config: Config
    """Its service, base model and prompt settings: those of its run, if it has one."""
    state_path: str | None = None
    sampler_path: str | None = None
    checkpoint: Checkpoint | None = None
    run: Run | None = None
    """The run that saved it or that it takes its settings from. What it costs is recorded there."""
    untuned_name: str = BASE

    @property
    def name(self) -> str:
        return self.checkpoint.name if self.checkpoint else self.state_path or self.sampler_path or self.untuned_name

    @property
    def base_model(self) -> str:
        return self.config.model.name

    @property
    def is_untuned(self) -> bool:
        return not (self.state_path or self.sampler_path)

    @property
    def only_samples(self) -> bool:
        """A sampler's path gives answers, but no loss."""
        return bool(self.sampler_path and not self.state_path)

    def client(self, services: Services, *models: str) -> Client:
        """`models` are those that the service must also hold."""
        if self.checkpoint:
            return services.client_for(self.checkpoint, with_model=True, others=models)
        return services.client_for_stored(self.config, f"Run {self.run.id}" if self.run else self.name, *models)


@dataclass
class Resolver:
    """Resolves names in one store and scope. The store is opened on first use, since some names need none."""

    output_dir: str | Path
    tracking_uri: str | None
    services: Services
    selection: Selection
    patient: bool = False

    @cached_property
    def store(self) -> Store:
        return Store(self.output_dir, self.tracking_uri, patient=self.patient)

    def resolve(self, name: str, like: Weights | None = None, *, ask: bool = True) -> Weights:
        """`base`, `base:MODEL` and a path that no run here saved take their settings from `like`.

        Without `like`, `base` is the model of the scope's newest run. Without `ask`, no service is called, and such
        a path is taken to fit `like`.
        """
        if name == BASE:
            like = like or Weights(self._config_of(run := self._newest_run()), run=run)
            return Weights(like.config, run=like.run)
        if name.startswith(f"{BASE}:"):
            return self._untuned(name, like)
        if self.is_foreign(name):
            return self._foreign(name, like.config if like else self.services.config_for(name), ask)
        checkpoint = self.checkpoint(name)
        run = self.store.runs.get(checkpoint.run_id)
        return Weights(self._config_of(run), checkpoint.state_path, checkpoint.sampler_path, checkpoint, run)

    def checkpoint(self, name: str) -> Checkpoint:
        """By its name or path, a run's id, `best`, or an address in the registry."""
        if name == "best":
            return Ranking(self.store, self.store.scope(self.selection)).verdict().best
        if name.startswith(REGISTRY_SCHEME):
            return self._registered(name)
        if name.startswith("tinker://"):
            found = self.named(parse_path(name).name)
            found = found if found and name in (found.state_path, found.sampler_path) else None
        elif not (found := self.named(name)) and (run := self.store.runs.find(name)):
            found = Ranking(self.store, self.store.run_scope(run)).verdict().best
        if found is None:
            raise not_found(name)
        return found

    def named(self, name: str) -> Checkpoint | None:
        found = self.store.records.search(self.store.runs.experiments(), name=name)
        return next((checkpoint for checkpoint in found if checkpoint.state == "offered"), None)

    def spending_entry(self, weights: Weights, command: str) -> SpendingEntry | None:
        """Where a command records what it spends on these weights. None if they belong to no run."""
        return SpendingEntry(self.store.connection, weights.run, command, weights.name) if weights.run else None

    def is_foreign(self, name: str) -> bool:
        """Whether another tool saved it. A store that is out of reach is an error, since it may know the run."""
        if not name.startswith("tinker://"):
            return False
        try:
            self.checkpoint(name)
        except UnreachableError:
            raise
        except (CheckpointNotFoundError, TrackingError):
            return True
        return False

    def _untuned(self, name: str, like: Weights | None) -> Weights:
        """A model that Tinker hosts is asked there. Any other is asked on the service of `like`, or the user's."""
        from crucible_hydra.config.presets import model_settings  # OmegaConf is slow to import.

        if not (typed := name.removeprefix(f"{BASE}:")):
            raise ConfigError("base: needs a model, as in base:Qwen/Qwen3-8B.")
        model, config = model_settings(typed), like.config if like else self.services.default_config()
        if not like or model.name != like.base_model:
            model = model.model_copy(update={"template_date": config.model.template_date})
            config = config.with_values({"model": model, "trainer.init_from": None})
        if model.name in HOSTED_PRICES and config.service.kind == "local":
            config = config.with_values({"service": self.services.remote})
        return Weights(config, run=like.run if like else None, untuned_name=name)

    def _foreign(self, path: str, config: Config, ask: bool) -> Weights:
        if ask:
            info = self.services.client_for_stored(config, path).weights_info(path)
            shape = {name: getattr(info, name) for name in ("train_attn", "train_mlp", "train_unembed")}
            shape["rank"] = info.lora_rank
            known = {f"lora.{key}": value for key, value in shape.items() if value is not None}
            config = config.with_values({"model.name": info.base_model, **known})
        return Weights(config, path) if parse_path(path).kind == "weights" else Weights(config, None, path)

    def _config_of(self, run: Run) -> Config:
        return self.store.config_as_trained(run.id).with_values({"tracking.uri": self.tracking_uri})

    def _registered(self, address: str) -> Checkpoint:
        reference = self.store.records.registry.resolve(address)
        record = self.store.records.get(reference) if RECORD_ID.fullmatch(reference) else None
        if found := self.named(record.name if record else reference):
            return found
        raise CheckpointNotFoundError(f"{address} is no checkpoint of crucible_hydra, or one that was deleted.")

    def _newest_run(self) -> Run:
        scope = self.store.scope(self.selection)
        for run in self.store.runs_in(scope, "tags"):
            if Tag.TRAIN_DATA in run.tags:
                return self.store.runs.get(run.id)
        raise NoCheckpointsError(f"There is no run in {scope.label} to say which model `base` means. Train first.")


@contextmanager
def open_resolver(
    output_dir: str | Path,
    tracking_uri: str | None,
    base_url: str | None,
    selection: Selection | None = None,
    client: str = "http",
) -> Iterator[Resolver]:
    """`base_url` is the self-hosted server that the user trusts with the API key."""
    service = ServiceConfig.model_validate({"kind": "tinker", "base_url": base_url, "client": client})
    with Services(Path(output_dir).expanduser().absolute() / "weights", service) as services:
        yield Resolver(output_dir, tracking_uri, services, selection or Selection())


def not_found(name: str) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(f"There is no checkpoint {name!r}. `checkpoints list` shows their names.")
