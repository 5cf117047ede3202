"""`resume` and `rerun`: a run's stored config, with overrides on top."""

import os
from collections.abc import Sequence

from crucible_hydra.checkpoints.services import Services, address_of
from crucible_hydra.config.compose import Composer
from crucible_hydra.config.keys import Trait, is_under
from crucible_hydra.config.overrides import key_of
from crucible_hydra.config.schema import Config, SweepConfig, has_trait
from crucible_hydra.errors import ConfigError, raise_problems
from crucible_hydra.run.resumption import ended_run
from crucible_hydra.tracking.runs import Run, Tag
from crucible_hydra.tracking.store import Store


def to_resume(composer: Composer, run_id: str, overrides: Sequence[str]) -> tuple[Config, Run]:
    store, place = _store(composer, overrides)
    run = ended_run(store, run_id)
    _refuse_sweep_keys(overrides, but="sweep.budget_usd" if Tag.TRIAL in run.tags else None)
    return _amended(composer, store, run, place, overrides), run


def to_rerun(composer: Composer, run_id: str, overrides: Sequence[str]) -> tuple[Config, Run]:
    store, place = _store(composer, overrides)
    run = store.runs.get(run_id)
    if Tag.SWEEP_NAME in run.tags:
        raise ConfigError(f"Run {run.id} is a sweep. Give the id of one of its trials.")
    _refuse_sweep_keys(overrides)
    store.deliver_waiting(run)
    config = _amended(composer, store, run, place, overrides)
    return config.with_values({"sweep": SweepConfig()}), run


def _refuse_sweep_keys(overrides: Sequence[str], but: str | None = None) -> None:
    keys = [key for key in map(key_of, overrides) if is_under(key, "sweep") and key != but]
    raise_problems(
        [f"{key} has no effect on one run. Remove it; a run's budget is trainer.budget_usd." for key in keys]
    )


def _store(composer: Composer, overrides: Sequence[str]) -> tuple[Store, Config]:
    place = composer.load([override for override in overrides if key_of(override) in ("output_dir", "tracking.uri")])
    return Store(place.output_dir, place.tracking.uri, patient=True), place


def _amended(composer: Composer, store: Store, run: Run, place: Config, overrides: Sequence[str]) -> Config:
    stored = store.runs.config(run)
    # A store elsewhere says nothing about where the run's files are, but the run does.
    store_is_elsewhere = store.connection.file != store.output_dir / "mlflow.db"
    keeps_folder = "output_dir" not in place.overridden and store_is_elsewhere and os.access(stored.output_dir, os.W_OK)
    output_dir = stored.output_dir if keeps_folder else place.output_dir
    config = composer.amend(
        stored.with_values({"output_dir": output_dir, "tracking.uri": place.tracking.uri}), overrides
    )
    if "service.base_url" not in config.overridden:
        Services(config.weights_dir).require_trusted(address_of(config.service), f"Run {run.id}")
    # What the user once set against a parent's settings stays set.
    named = {key for key in stored.overridden if has_trait(key, Trait.INHERITED)}
    return config.model_copy(update={"overridden": config.overridden | named})
