"""`evaluate` and `compare`. Neither writes to MLflow, so neither can disturb a ranking."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from crucible_hydra.checkpoints.services import Services
from crucible_hydra.checkpoints.targets import BASE, Target, find_target
from crucible_hydra.data.chat.chat_format import ChatFormat, load_chat_format
from crucible_hydra.data.prepare import prepare_data, prepare_split
from crucible_hydra.data.split import RowKind, Split
from crucible_hydra.errors import CheckpointNotFoundError, DataError, raise_problems
from crucible_hydra.evaluation.comparison import compare_results, metrics_of
from crucible_hydra.evaluation.evaluator import Evaluator
from crucible_hydra.evaluation.materials import Materials
from crucible_hydra.evaluation.results import Evaluation, ExampleResult
from crucible_hydra.evaluation.scorers import load_scorers
from crucible_hydra.evaluation.stored import stored_examples
from crucible_hydra.methods.catalog import method_of
from crucible_hydra.prices import Meter
from crucible_hydra.run.checks import held_out_identity
from crucible_hydra.run.scoring import score_weights
from crucible_hydra.run.start import models_of, other_weights
from crucible_hydra.tracking.runs import Tag
from crucible_hydra.tracking.store import Selection, Store

log = logging.getLogger(__name__)


def evaluate(store: Store, services: Services, selection: Selection, name: str, data: str | None) -> dict[str, Any]:
    target = find_target(store, services, selection, name)
    evaluation = _score(services, target, *_evaluator(store, target, data))
    return {
        "checkpoint": target.name,
        "rows": len(evaluation.examples),
        "metrics": evaluation.named("eval"),
        "tables": evaluation.tables,
        "examples": [asdict(example) for example in evaluation.examples],
    }


def compare(
    store: Store, services: Services, selection: Selection, first: str, second: str, data: str | None
) -> dict[str, Any]:
    if first == BASE:
        b = find_target(store, services, selection, second)
        a = find_target(store, services, selection, first, like=b)
    else:
        a = find_target(store, services, selection, first)
        b = find_target(store, services, selection, second, like=a)
    results_a, results_b = _paired_results(store, services, a, b, data)
    shared = [name for name in metrics_of(results_a) if name in metrics_of(results_b) and name != "perplexity"]
    differences = [compare_results(results_a, results_b, metric) for metric in shared]
    changed = differences[1 if len(differences) > 1 else 0].changed  # By the first scorer, or else by the loss.
    return {
        "a": a.name,
        "b": b.name,
        "rows": len(results_a),
        "differences": {
            found.metric: {
                **{name: getattr(found, name) for name in ("a", "b", "difference", "low", "high", "within_noise")},
                "changed": len(found.changed),
            }
            for found in differences
        },
        "changed": [{"a": asdict(results_a[row]), "b": asdict(results_b[row])} for row in changed],
    }


def recorded_results(store: Store, target: Target) -> Sequence[ExampleResult] | None:
    """What the run measured on these weights. Its step 0 is the base model unless it began from a checkpoint."""
    if target.checkpoint is None and target.config.trainer.init_from:
        return None
    return stored_examples(store.runs, target.run.id, target.checkpoint.step if target.checkpoint else 0)


def _paired_results(
    store: Store, services: Services, a: Target, b: Target, data: str | None
) -> tuple[Sequence[ExampleResult], Sequence[ExampleResult]]:
    if data is None and a.run.tags.get(Tag.HELD_OUT) == b.run.tags.get(Tag.HELD_OUT):
        recorded_a, recorded_b = recorded_results(store, a), recorded_results(store, b)
        if recorded_a and recorded_b and metrics_of(recorded_a) == metrics_of(recorded_b):
            return recorded_a, recorded_b
    if a.run.tags.get(Tag.HELD_OUT, "").partition("/")[2] != b.run.tags.get(Tag.HELD_OUT, "").partition("/")[2]:
        log.warning("The two sides may use different tokenizers, and then their losses are not comparable.")
    scorers = {"eval.scorers": list(dict.fromkeys([*a.config.eval.scorers, *b.config.eval.scorers]))}
    a, b = (replace(side, config=side.config.with_values(scorers)) for side in (a, b))
    evaluators = [_evaluator(store, side, data) for side in (a, b)]
    if len({tuple(case.reference for case in evaluator.cases) for evaluator, _ in evaluators}) > 1:
        raise DataError(f"{a.name} and {b.name} have different held-out rows. Score both on one file with --data FILE.")
    return _score(services, a, *evaluators[0]).examples, _score(services, b, *evaluators[1]).examples


def _score(services: Services, target: Target, evaluator: Evaluator, models: Sequence[str]) -> Evaluation:
    if target.checkpoint and target.checkpoint.expired:
        raise CheckpointNotFoundError(f"{target.name} has expired. Pin checkpoints that must last.")
    return score_weights(target.client(services, *models), target.config, evaluator, target.checkpoint, Meter())


def _evaluator(store: Store, target: Target, data: str | None) -> tuple[Evaluator, list[str]]:
    """Also gives the base models that it needs."""
    config = target.config.with_values({"tracking.uri": store.connection.uri})
    method, chat = method_of(config), load_chat_format(config.model)
    if data is None:
        split = _held_out(target, chat, method.rows)
    else:
        source = data if data.startswith("hf:") else str(Path(data).expanduser().absolute())
        split = prepare_split(source, config.data, chat, config.model.max_length, config.cache_dir, kind=method.rows)
        for warning in split.warnings:
            log.warning("%s", warning)
    weights = other_weights(config, None)
    evaluator = method.evaluator(Materials(config, chat, load_scorers(config.eval.scorers), weights), split)
    raise_problems(evaluator.problems())
    return evaluator, models_of(config, weights)


def _held_out(target: Target, chat: ChatFormat, kind: RowKind) -> Split:
    config, split = target.config, None
    if config.data.eval:
        split = prepare_split(config.data.eval, config.data, chat, config.model.max_length, config.cache_dir, kind=kind)
    elif config.data.train:
        without_test = config.data.model_copy(update={"test": None})
        split = prepare_data(without_test, chat, config.model.max_length, config.cache_dir, kind=kind).eval
    if split is None:
        raise DataError(f"Run {target.run.id} has no held-out file to score on. Give --data FILE.")
    if held_out_identity(split, chat) != target.run.tags.get(Tag.HELD_OUT):
        log.warning("The held-out data has changed since run %s, so these figures differ from its own.", target.run.id)
    return split
