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
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Store


class StoredRun:
    """The run that `resume` or `rerun` names, in the store that their overrides name."""

    def __init__(self, composer: Composer, run_id: str, overrides: Sequence[str]) -> None:
        self.composer, self.overrides = composer, overrides
        self._place = composer.load([word for word in overrides if key_of(word) in ("output_dir", "tracking.uri")])
        self.store = Store(self._place.output_dir, self._place.tracking.uri, patient=True)
        self.run = self.store.runs.get(run_id)
        self.is_pipeline = Tag.PIPELINE in self.run.tags

    def to_resume(self) -> Config:
        ended_run(self.store, self.run.id)
        self.refuse_sweep_keys(but="sweep.budget_usd" if Tag.TRIAL in self.run.tags else None)
        return self._config()

    def to_rerun(self) -> Config:
        if Tag.SWEEP_NAME in self.run.tags:
            raise ConfigError(f"Run {self.run.id} is a sweep. Give the id of one of its trials.")
        self.refuse_sweep_keys()
        self.store.deliver_waiting(self.run)
        return self._config().with_values({"sweep": SweepConfig()})

    def amended(self, stored: Config, overrides: Sequence[str], *, checked: bool = True) -> Config:
        """A config that was stored with the run, in this store and with overrides on top."""
        place, store = self._place, self.store
        # A store elsewhere says nothing about where the run's files are, but the run does.
        is_unknown = "output_dir" not in place.overridden and store.connection.file != store.output_dir / "mlflow.db"
        output_dir = stored.output_dir if is_unknown and os.access(stored.output_dir, os.W_OK) else place.output_dir
        placed = stored.with_values({"output_dir": output_dir, "tracking.uri": place.tracking.uri})
        config = self.composer.amend(placed, overrides, checked=checked)
        if "service.base_url" not in config.overridden:
            Services(config.weights_dir).require_trusted(address_of(config.service), f"Run {self.run.id}")
        return config

    def refuse_sweep_keys(self, but: str | None = None) -> None:
        idle = [key for key in map(key_of, self.overrides) if is_under(key, "sweep") and key != but]
        budget = "pipeline.budget_usd" if self.is_pipeline else "trainer.budget_usd"
        raise_problems([f"{key} has no effect on one run. Remove it; this run's budget is {budget}." for key in idle])

    def _config(self) -> Config:
        config = self.amended(stored := self.store.runs.config(self.run), self.overrides)
        # What the user once set against a parent's settings stays set.
        named = {key for key in stored.overridden if has_trait(key, Trait.INHERITED)}
        return config.model_copy(update={"overridden": config.overridden | named})
