"""What to run in place of a sweep over a pipeline."""

import shlex
from collections.abc import Sequence
from dataclasses import replace

from crucible_hydra.config.compose import Composer
from crucible_hydra.config.keys import differences, is_under
from crucible_hydra.config.overrides import key_of, spelled
from crucible_hydra.config.schema import Config
from crucible_hydra.evaluation.setup import INIT_FROM
from crucible_hydra.pipeline.definition import compose_pipeline, reads
from crucible_hydra.pipeline.status import status_of
from crucible_hydra.run.advice import PROGRAM


def sweep_advice(composer: Composer, fixed: Sequence[str], swept: Sequence[str]) -> str:
    """The same sweep over the last stage that reads all of its keys."""
    whole, keys = composer.load(fixed, trial=True), [key_of(word) for word in swept]
    pipeline = compose_pipeline(composer, fixed, whole)
    able = [stage for stage in pipeline.stages if all(reads(stage.config, key) for key in keys)]
    stage = (able or pipeline.stages)[-1]
    own_folder = composer.user_conf not in (None, (composer.cwd / "conf").resolve())
    flags = ["--config-dir", str(composer.user_conf)] if own_folder else []
    settings = whole.flatten() | ({"sweep.budget_usd": pipeline.budget_usd} if not whole.sweep.budget_usd else {})
    in_file = [f"{key}={settings[key]}" for key in differences(Config().flatten(), settings) if is_under(key, "sweep")]
    words = [*(word for word in (*stage.overrides, *in_file) if key_of(word) not in keys), *swept]

    def command(*arguments: str) -> str:
        return f"\n  {PROGRAM} {shlex.join([*flags, *arguments])}"

    refusal = f"A sweep cannot cover a pipeline. Sweep stage {stage.number} ({stage.experiment}) alone"
    if stage.predict:
        return f"{refusal}, with data.train set to the rows that `predict --samples` writes."
    if not (earlier := pipeline.stages[: stage.number - 1]):
        return f"{refusal}:{command('-m', *words)}"
    overall = status_of(replace(pipeline, stages=earlier), will_train=False)
    best = None if overall.waiting else overall.stages[-1].best
    sweep = command("-m", *words, f"{INIT_FROM}={best.name if best else 'CKPT'}")
    if best:
        return f"{refusal}, from the best checkpoint of the stage before:{sweep}"
    count = len(earlier) + sum(bool(one.predict) for one in earlier)
    start = command(*fixed, spelled("pipeline.stages", whole.pipeline.model_dump()["stages"][:count]))
    return f"{refusal}. First train what comes before it:{start}\nThen, with its best checkpoint as CKPT:{sweep}"
