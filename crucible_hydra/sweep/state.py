"""A sweep's trials and their evaluations, in an Optuna journal that several processes can share."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import optuna
from optuna.storages.journal import JournalStorage
from optuna.trial import FrozenTrial, TrialState

from crucible_hydra.config.schema import Config
from crucible_hydra.files import check_format
from crucible_hydra.methods.criteria import criterion_of
from crucible_hydra.sweep.journal import Journal, fullest, journal_in, keep_copy
from crucible_hydra.sweep.search import direction, running_trial
from crucible_hydra.sweep.space import Point, Space
from crucible_hydra.training.steering import Outcome

FORMAT = 1

optuna.logging.set_verbosity(optuna.logging.WARNING)


def stored_header(folder: Path) -> dict[str, Any]:
    """What the sweep in this folder was started with; empty if there is none. It writes nothing."""
    studies = JournalStorage(Journal(fullest(folder))).get_all_studies()
    header = dict(studies[0].user_attrs.get("header", {})) if studies else {}
    check_format(header.get("format", FORMAT), FORMAT, folder)
    return header


class SweepState:
    def __init__(self, folder: Path, config: Config) -> None:
        self._folder, self._storage = folder, JournalStorage(Journal(journal_in(folder)))
        self._criterion = criterion_of(config)
        self._study = optuna.create_study(
            storage=self._storage,
            study_name="sweep",
            direction=direction(self._criterion.mode),
            sampler=optuna.samplers.RandomSampler(),
            # A trial reports its evaluations by count, so the rungs are the 1st, the 4th, the 16th and so on.
            pruner=optuna.pruners.SuccessiveHalvingPruner(1, config.sweep.reduction_factor),
            load_if_exists=True,
        )
        check_format(self.header.get("format", FORMAT), FORMAT, folder)

    @property
    def header(self) -> dict[str, Any]:
        """What the sweep was started with; empty for a new one."""
        return dict(self._study.user_attrs.get("header", {}))

    def begin(self, header: dict[str, Any]) -> None:
        self._study.set_user_attr("header", {"format": FORMAT, **header})
        keep_copy(self._folder)

    @property
    def trials(self) -> list[FrozenTrial]:
        return self._study.get_trials()

    def add(self, space: Space, point: Point) -> FrozenTrial:
        self._study.add_trial(running_trial(space, point))
        keep_copy(self._folder)
        return self.trials[-1]

    def live(self, number: int) -> optuna.Trial:
        study_id = self._storage.get_study_id_from_name("sweep")
        return optuna.Trial(self._study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number))

    def end(self, number: int, state: TrialState, metrics: Mapping[str, float] | None = None) -> None:
        """`metrics` are those of a complete trial's best checkpoint."""
        scalar = self.note_value(self.live(number), metrics or {}) if state == TrialState.COMPLETE else None
        self._study.tell(number, scalar, state)
        keep_copy(self._folder)

    def note_value(self, trial: optuna.Trial, metrics: Mapping[str, float]) -> float:
        """Keeps the metric as it is, and returns the number that Optuna ranks by. It always needs one."""
        trial.set_user_attr("value", value := self._criterion.value(metrics))
        return 0.0 if value is None else self._criterion.scalar(metrics)


class Halving:
    """Stops a trial that is not among the best at a rung."""

    outcome: ClassVar[Outcome] = "pruned"

    def __init__(self, state: SweepState, number: int, every: int) -> None:
        self._state, self._trial, self._every = state, state.live(number), every
        self._reported = set(state.trials[number].intermediate_values)

    def wants_stop(self, step: int, metrics: Mapping[str, float]) -> bool:
        count = step // self._every
        if count not in self._reported:
            self._trial.report(self._state.note_value(self._trial, metrics), count)
            if self._trial.should_prune():
                self._trial.set_user_attr("pruned_at", step)  # So that a resumed trial gets the same answer.
        return step == self._trial.user_attrs.get("pruned_at")
