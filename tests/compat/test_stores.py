"""What each release stored opens whole and continues. The release's own code writes it."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
import yaml
from mlflow import MlflowClient

from crucible_hydra import open_checkpoints
from crucible_hydra.tracking.store import Store
from tests.compat.releases import FIRST, LAST, unpack
from tests.lab import ANIMALS, reported, rows, write_rows

both = pytest.mark.parametrize("old", [FIRST, LAST], indirect=True)
last = pytest.mark.parametrize("old", [LAST], indirect=True)

REWARD = "def vowels(completions, api_key, **_):\n    return [sum(map(t.count, api_key)) for t in completions]\n"
STAGES = {
    "answers": {"data": {"completion_field": "chosen"}},
    "choices": {"defaults": [{"override /method": "dpo"}]},
    "staged": {"pipeline": {"stages": ["answers", "choices"]}},
}
PRICES = ("train", "prefill", "sample")
PAIRS = ("data.train=pairs.jsonl", "data.eval=pairs_eval.jsonl")
AS_READ_THEN = ("data.train=table.csv", "data.eval=table.csv", "model.max_length=64")
"""Today its encoding, its context, its long rows and its held-out duplicates are each treated differently."""
QUESTIONS = (
    "best",
    "checkpoints list",
    "runs --experiment finished",
    "evaluate best",
    "sample best Which? --temperature 0 --max-tokens 4",
)
PREDICT = ("predict", "best", "eval.jsonl", "--experiment", "finished", "--output", "answers.jsonl")


def jobs_of(release, model):
    """Rates, the metric and the expiry are left to their defaults, which have changed since."""
    base = ("service=tinker", f"model.name={model}", "lora.rank=2", "trainer.batch_size=2", "eval.max_tokens=3")
    base += ("data.train=train.jsonl", "data.eval=eval.jsonl", *(f"model.price.{kind}=1e3" for kind in PRICES))
    run, short = (*base, "trainer.max_steps=4", "eval.every=2"), (*base, "trainer.max_steps=2", "eval.every=1")
    scored = ("eval.scorers=[exact_match]",)
    preferences = ("method=dpo", *PAIRS) if release == LAST else ()
    jobs = {
        "finished": ((*run, *scored, "name=finished", "data.test=eval.jsonl", "data.system=Name it."), None),
        "download": (("checkpoints", "download", "best", "adapter"), None),
        **{question: (question.split(), None) for question in QUESTIONS},
        "sft": ((*run, *scored, "name=sft", "optimizer.schedule=cosine", *AS_READ_THEN), 2),
        "sweep": (("-m", *short, *scored, *preferences, "name=sweep", "sweep.name=old", "lora.rank=1,2,3"), 4),
    }
    if release == LAST:
        sampling = ("method.lag=1", "method.group_size=2", "method.max_tokens=3")
        reward = "method.rewards=[{name: old_reward.vowels, api_key: '${oc.env:OLD_KEY}'}]"
        jobs |= {
            "predict": ((*PREDICT, "--budget-usd", "0.1"), None),
            "distill": ((*run, "method=distill", *sampling, "method.teacher=best", "name=distill"), 2),
            "dpo": ((*run, *preferences, "name=dpo"), 2),
            "rl": ((*run, "method=rl", *sampling, reward, "name=rl"), 2),
            "pipeline": (("+experiment=staged", *short, *PAIRS, *scored), 4),
        }
    return jobs


@dataclass
class Stored:
    folder: Path
    jobs: dict
    failure: str | None

    def printed(self, job):
        return json.loads((self.folder / f"{job}.json").read_text())

    def runs(self, experiment):
        runs = Store(self.folder / "outputs").runs
        return list(runs.search([key for key, name in runs.experiments().items() if name == experiment]))

    def updates(self):
        """How many each run has sent."""
        files = self.folder.glob("outputs/runs/*/events.jsonl")
        events = [json.loads(line) for file in files for line in file.read_text().splitlines()]
        return Counter(e["run_id"] for e in events if (e.get("name"), e.get("phase")) == ("optim_step", "start"))

    def points(self, run_id, metric):
        """By step, every value that was ever recorded."""
        found = defaultdict(list)
        for point in MlflowClient(f"sqlite:///{self.folder}/outputs/mlflow.db").get_metric_history(run_id, metric):
            found[point.step].append(point.value)
        return found


@pytest.fixture(scope="module")
def stored_by(tmp_path_factory, service, tiny_model):
    @cache
    def store(release):
        code, folder = unpack(release, tmp_path_factory.mktemp(release)), tmp_path_factory.mktemp("user")
        for name, found in {"train": rows(0, 8), "eval": rows(100, 4)}.items():
            write_rows(folder / f"{name}.jsonl", found)
            pairs = [
                {"prompt": row["prompt"], "chosen": row["completion"], "rejected": ANIMALS[0] * 2} for row in found
            ]
            write_rows(folder / ("pairs.jsonl" if name == "train" else "pairs_eval.jsonl"), pairs)
        table = "".join(
            f"Déjà vu {'? ' * 80 * (number > 6)}{number},ici,{ANIMALS[number % 4]}\n" for number in range(9)
        )
        (folder / "table.csv").write_text(f"question,context,answer\n{table}", encoding="cp1252")
        (folder / "old_reward.py").write_text(REWARD)
        (folder / "conf/experiment").mkdir(parents=True)
        for name, content in STAGES.items():
            (folder / f"conf/experiment/{name}.yaml").write_text("# @package _global_\n" + yaml.safe_dump(content))
        (folder / "jobs.json").write_text(json.dumps(jobs := jobs_of(release, tiny_model)))
        argv = [sys.executable, Path(__file__).with_name("run_release.py"), "jobs.json"]
        variables = os.environ | {"PYTHONPATH": str(code)}
        child = subprocess.run(argv, cwd=folder, env=variables, capture_output=True, text=True)
        statuses = {name: -signal.SIGKILL if fatal else 3 * (name == "predict") for name, (_, fatal) in jobs.items()}
        failure = None if json.loads(child.stdout or "{}") == statuses else child.stdout + child.stderr
        return Stored(folder, {name: words for name, (words, _) in jobs.items()}, failure)

    return store


@pytest.fixture
def old(request, stored_by, service, monkeypatch):
    """In the folder where the release ran."""
    monkeypatch.setenv("TINKER_BASE_URL", service.base_url)
    monkeypatch.setenv("TINKER_API_KEY", service.api_key)
    monkeypatch.setenv("OLD_KEY", "e")
    monkeypatch.chdir((stored := stored_by(request.param)).folder)
    if stored.failure:
        pytest.fail(stored.failure)
    return stored


def lost(before, after, place=""):
    """What `before` has and `after` lacks or changed. New keys in a mapping are no loss."""
    if isinstance(before, list) and isinstance(after, list) and len(before) == len(after):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict):
        return [line for key in before for line in lost(before[key], after.get(key, "gone"), f"{place}/{key}")]
    same = after == (pytest.approx(before, rel=1e-4) if isinstance(before, float) else before)
    return [] if same else [f"{place} was {before!r}, and is {after!r}"]


def settings(run):
    """Those whose defaults have changed."""
    config = Store("outputs").runs.config(run)
    return config.optimizer.learning_rate, config.checkpoint.metric, config.checkpoint.ttl_seconds


@both
def test_a_finished_run_gives_the_same_answers_and_is_repeated(old):
    before = old.printed("finished")
    for question in QUESTIONS:
        assert lost(old.printed(question), reported(*question.split(), "--experiment", "finished"), question) == []
    again = reported("rerun", before["run_id"], "name=repeated")
    assert (
        lost({name: before[name] for name in ("steps", "mean_loss", "baseline", "test", "train_tokens")}, again) == []
    )


@both
def test_a_downloaded_adapter_answers_after_its_service_lost_it(old, service, tmp_path, caplog):
    with open_checkpoints(experiment="finished") as checkpoints:
        best = checkpoints.best()
        saved = list(Path(service.weights_dir).rglob(f"{best.sampler_path.rpartition('/')[2]}*"))
        assert saved and Path(best.local_path) == old.folder / "adapter"
        for number, path in enumerate(saved):
            path.rename(tmp_path / str(number))
        try:
            with checkpoints.load_for_sampling(best.name) as model:
                answer = model.sample("Which?", temperature=0, max_tokens=4).text
        finally:
            for number, path in enumerate(saved):
                (tmp_path / str(number)).rename(path)
    assert answer == old.printed(QUESTIONS[-1])["text"] and best.local_path in caplog.text


@pytest.mark.parametrize(
    ("old", "method"), [(FIRST, "sft"), *((LAST, name) for name in ("sft", "dpo", "rl", "distill"))], indirect=["old"]
)
def test_a_killed_run_resumes_from_the_checkpoint_in_its_outbox(old, method):
    (run,), before = old.runs(method), old.updates()
    assert reported("resume", run.id)["steps"] == 4
    assert (old.updates() - before)[run.id] <= 2 and settings(run)[::2] == (5e-4, 7 * 86400)
    # The release had recorded the steps that are now repeated. At lag 1, the first one's answers were stored.
    figures = {"rl": "train/reward", "distill": "train/kl"}
    points = old.points(run.id, figures.get(method, "train/loss"))
    assert [len(points[step]) for step in (1, 2, 3, 4)] == [1, 1, 2, 2]
    for step in (3,) if method in figures else (3, 4):
        assert points[step][0] == pytest.approx(points[step][1], rel=1e-4, abs=1e-6)


@both
def test_a_killed_sweep_continues_with_the_defaults_that_it_had(old):
    before = old.updates()
    trials = sorted(reported(*old.jobs["sweep"])["trials"], key=lambda trial: trial["number"])
    assert [(old.updates() - before)[trial["run_id"]] for trial in trials] == [0, 1, 2]
    runs = {run.id: run for run in old.runs("sweep")}
    assert len(runs) == 4
    assert {settings(runs[trial["run_id"]]) for trial in trials} == {(5e-4, "eval/loss", 7 * 86400)}


@last
def test_a_killed_pipeline_continues_with_the_defaults_that_it_had(old):
    before, runs = old.updates(), old.runs("staged")
    reported(*old.jobs["pipeline"])
    assert old.updates() - before == {runs[0].id: 1} and all(run.finished for run in old.runs("staged"))
    assert settings(runs[0]) == (5e-4, "eval/loss", 7 * 86400)


@last
def test_answers_in_a_journal_are_not_paid_for_again(old):
    def answers():
        return [json.loads(line)["prediction"] for line in Path("answers.jsonl").read_text().splitlines()]

    paid = [answer for answer in answers() if answer is not None]
    report = reported(*PREDICT, "--overwrite")  # The release did not note which output was its own.
    assert 0 < len(paid) < 4 and answers()[: len(paid)] == paid and None not in answers()
    assert report["cost_usd"] < reported(*PREDICT, "--overwrite")["cost_usd"]
