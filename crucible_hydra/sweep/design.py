"""What a sweep will run. Its trials are composed and checked here, before the first is paid for."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from hydra.types import RunMode
from optuna.trial import FrozenTrial

from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.config.compose import Composer
from crucible_hydra.config.keys import Trait, differences, is_under, public
from crucible_hydra.config.overrides import normalize
from crucible_hydra.config.rates import supervised_rate
from crucible_hydra.config.schema import RATE, Config, has_trait
from crucible_hydra.config.stored import kept_defaults
from crucible_hydra.errors import ConfigError, DataError, raise_problems
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.methods.criteria import AUTO, criterion_of, scale_keys
from crucible_hydra.run.plan import Plan, make_plan
from crucible_hydra.run.record import sweep_folder
from crucible_hydra.run.sizing import EVERY, choice, choice_notes, is_open, with_chosen
from crucible_hydra.run.start import require_fixed_weights
from crucible_hydra.sweep.search import next_point, running_trial
from crucible_hydra.sweep.space import Point, Space
from crucible_hydra.sweep.state import stored_header

DEFAULT_TRIALS = 16
CHECKED_WHOLE_UP_TO = 64
PER_TOKEN = ("loss", "perplexity", "kl")
METRIC = "checkpoint.metric"


@dataclass(frozen=True)
class Design:
    composer: Composer
    space: Space
    first: Config
    """The config of one trial, which stands for the settings that all share."""
    _composed: dict[tuple[str, ...], Config] = field(default_factory=dict, repr=False, compare=False)
    """By overrides. Composing is slow, and a trial must run as it was checked even if a file changes meanwhile."""

    @classmethod
    def of(cls, composer: Composer, overrides: Sequence[str]) -> "Design":
        overrides = normalize(overrides, sweeping=True)
        from_files = composer.composition(overrides, RunMode.MULTIRUN).swept_in_files()
        given = [override for override in overrides if not override.lstrip("+~").startswith("hydra")]
        space = Space.parse([*normalize(from_files, sweeping=True), *given], composer.loader)
        first = composer.load(words := space.overrides(space.extremes()[0]), trial=True)
        design = cls(composer, space, first, {tuple(words): first})
        raise_problems(design._problems())
        return design

    @property
    def trial_count(self) -> int:
        sweep = self.first.sweep
        return int(
            min(self.space.size, sweep.trials or (self.space.size if sweep.method == "grid" else DEFAULT_TRIALS))
        )

    @cached_property
    def chosen(self) -> dict[str, int]:
        """The evaluation settings that the user left open, chosen on the longest trial for all of them."""
        if self._header:
            return dict(self._header.get("chosen", {}))
        if is_open(self.first, EVERY):
            with suppress(ConfigError, DataError):  # `check` reports these, together with the other trials'.
                plans = ((config, make_plan(config)) for config in map(self._compose, self.space.extremes()))
                config, plan = max(plans, key=lambda pair: pair[1].steps)
                return choice(config, plan.method.config)
        return {}

    @property
    def shared(self) -> Config:
        """`first` as the sweep runs it, with what was chosen for all trials."""
        return self._as_started(self.first)

    def config(self, point: Point) -> Config:
        # All trials belong to one MLflow experiment, even when the experiment file is what varies.
        return self._as_started(self._compose(point).with_values({"name": self.first.name}))

    def identity(self) -> dict[str, Any]:
        """What may not change when the sweep is continued."""
        settings = self.shared.flatten()
        kept = {key: value for key, value in settings.items() if not has_trait(key, Trait.SWEEP_MAY_CHANGE)}
        return public(kept | self.space.identity())

    def check(self) -> Plan:
        """Check every trial, or in a large space every listed value and range end. Returns the plan of one."""
        whole = self.first.sweep.method == "grid" or self.space.size <= CHECKED_WHOLE_UP_TO
        count = self.trial_count if self.first.sweep.method == "grid" else None
        points = itertools.islice(self.space.grid(), count) if whole else self.space.extremes()
        return next(iter(self._plans(points, will_train=True, keep=1)))

    def plans(self) -> list[Plan]:
        """A plan for each trial. Where results steer the search, these are its random starting points, unpruned."""
        method, mode = self.first.sweep.method, criterion_of(self.shared).mode
        trials: list[FrozenTrial] = []
        for _ in range(self.trial_count):
            trials.append(running_trial(self.space, next_point(self.space, method, mode, self.first.seed, trials)))
        return self._plans((trial.params for trial in trials), will_train=False, keep=len(trials))

    @cached_property
    def _header(self) -> dict[str, Any]:
        return stored_header(sweep_folder(self.first)) if self.first.sweep.name else {}

    def _compose(self, point: Point) -> Config:
        if (words := tuple(self.space.overrides(point))) not in self._composed:
            self._composed[words] = self.composer.load(words, trial=True)
        return self._composed[words]

    def _as_started(self, config: Config) -> Config:
        values, started = dict(self._in_place_of_defaults), self._header.get("identity", {})
        # The second release, which had no `data.rules`, gave each trial its own model's supervised rate.
        was_default = "data.rules" not in started and started.get(RATE) == supervised_rate(self.first.model.name)
        if was_default and not config.states_rate:
            values[RATE] = supervised_rate(config.model.name)
        return with_chosen(config.with_values(values), self.chosen)

    @cached_property
    def _in_place_of_defaults(self) -> dict[str, Any]:
        """What a stored sweep began with, or a metric that no swept setting rescales, where that is left open."""
        if self._header:
            return kept_defaults(self.first, self._header["identity"])
        criterion = criterion_of(self.first)
        if self.first.checkpoint.metric != AUTO or self.first.checkpoint.mode or not self._rescaled:
            return {}
        own = ["eval/accuracy"] if "accuracy" in method_of(self.first).directions else []
        wanted = [part.metric for part in (criterion, criterion.tie_break) if part]
        fair = [metric for metric in (*wanted, *own) if not self._rescaler(metric)]
        return {METRIC: fair[0]} if fair and any(map(self._rescaler, wanted)) else {}

    @cached_property
    def _rescaled(self) -> dict[str, str]:
        """By a metric's bare name, a key that differs between trials and changes its scale."""
        found: dict[str, str] = {}
        for point in self.space.extremes()[1:]:
            with suppress(ConfigError, DataError):  # `check` reports these.
                pair = self.first, self._compose(point)
                changed = differences(*(config.flatten() for config in pair))
                for config in pair:
                    scales = scale_keys(config).items()
                    found |= {name: key for name, keys in scales for key in changed if is_under(key, *keys)}
                if "method.name" in changed:
                    found["loss"] = "method.name"
                models = sorted({"model.name", "model.tokenizer"} & changed.keys())
                if models and len({load_chat_format(config.model).tokenizer_fingerprint for config in pair}) > 1:
                    found |= dict.fromkeys(PER_TOKEN, models[0])
        return found

    def _rescaler(self, metric: str) -> str | None:
        return self._rescaled.get(metric.rpartition("/")[2])

    def _plans(self, points: Iterator[Point] | Sequence[Point], *, will_train: bool, keep: int) -> list[Plan]:
        plans: list[Plan] = []
        problems: dict[str, None] = {}
        warnings = dict.fromkeys(choice_notes(self.chosen))
        for point in points:
            try:
                require_fixed_weights(config := self.config(point), "trials")
                plan = make_plan(config, will_train=will_train, size_evaluation=False)
                problems |= dict.fromkeys(_trial_problems(plan, plans[0] if plans else plan))
                warnings |= dict.fromkeys(plan.warnings)
                plans += [plan] if len(plans) < keep else []
            except (ConfigError, DataError) as error:
                problems[str(error)] = None
        metric = criterion_of(self.shared).metric
        if plans and plans[0].method.held_out and (key := self._rescaler(metric)):
            # A sweep that an earlier release began can still be finished.
            (warnings if self._header else problems)[
                f"{key} changes the scale of {metric}, so it cannot rank these trials. Add a scorer, such as "
                "'eval.scorers=[token_f1]', and set checkpoint.metric=auto."
            ] = None
        raise_problems(list(problems))
        return [replace(plan, warnings=list(warnings)) for plan in plans]

    def _problems(self) -> list[str]:
        sweep = self.first.sweep
        problems = [
            f"{dimension.name} must be the same in all trials of a sweep. Give it one value."
            for dimension in self.space.dimensions
            if dimension.name == "name" or has_trait(dimension.name, Trait.SHARED_BY_TRIALS)
        ]
        if sweep.method == "grid" and not all(dimension.is_listable for dimension in self.space.dimensions):
            problems.append("A grid cannot cover an interval. List the values, or add sweep=tpe or sweep=asha.")
        if sweep.method != "asha" and "sweep.reduction_factor" in self.first.overridden:
            problems.append("sweep.reduction_factor has no effect on this sweep. Add sweep=asha.")
        return problems


def _trial_problems(plan: Plan, first: Plan) -> list[str]:
    config, evaluator = plan.method.config, plan.method.held_out
    changed = differences(first.method.config.flatten(), config.flatten())
    problems = [
        f"All trials must share {line}." for key, line in changed.items() if has_trait(key, Trait.SHARED_BY_TRIALS)
    ]
    if criterion_of(config).metric != (metric := criterion_of(first.method.config).metric):
        problems.append(f"The trials would be ranked by different metrics. Name one, such as {METRIC}={metric}.")
    if config.sweep.method != "grid" and not evaluator:
        problems.append(f"sweep={config.sweep.method} ranks by held-out data. Give data.eval or data.eval_fraction.")
    if config.sweep.method == "asha" and not 0 < config.eval.every < plan.steps - plan.method.schedule.lookahead:
        problems.append(f"sweep=asha prunes at evaluations, but {plan.steps} steps leave no room. Lower eval.every.")
    if _held_out(plan) != _held_out(first):
        problems.append("The trials would be ranked on different held-out rows. Give them all one data.eval=FILE.")
    return problems


def _held_out(plan: Plan) -> object:
    """The rows, whatever system prompt or template each trial puts around them."""
    evaluator = plan.method.held_out
    return evaluator and (
        [case.reference for case in evaluator.cases if case.has_reference] or evaluator.split.fingerprint
    )
