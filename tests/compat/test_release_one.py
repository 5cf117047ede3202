"""Today's code against release 1. One file, so that one test worker pays for running release 1."""

import json
from collections import Counter
from pathlib import Path

import pytest
from mlflow import MlflowClient

from crucible_hydra import open_checkpoints
from tests.compat import surface
from tests.compat.conftest import SHARED_FILES
from tests.compat.surface import reported
from tests.compat.wire import requests_of

WEIGHTS = "adapter_model.safetensors"


def lost(before, after, place="", *, values=True):
    """What `before` has and `after` lacks or changed. New keys in a mapping are no loss."""
    if isinstance(before, dict) and isinstance(after, dict):
        gone = [f"{place}/{key} is gone" for key in before if key not in after]
        pairs = [(key, before[key], after[key]) for key in before if key in after]
    elif isinstance(before, list) and isinstance(after, list) and (len(before) == len(after) or not values):
        gone, pairs = [], zip(range(len(before)), before, after, strict=False)
    else:
        same = before == after if values else not isinstance(before, dict | list)
        return [] if same else [f"{place} was {before!r}, and is {after!r}"]
    return gone + [line for key, old, new in pairs for line in lost(old, new, f"{place}/{key}", values=values)]


def history(old, run_id, metric):
    client = MlflowClient(f"sqlite:///{old.folder}/outputs/mlflow.db")
    points = sorted(client.get_metric_history(run_id, metric), key=lambda point: point.timestamp)
    return {point.step: point.value for point in points}


def updates_sent(old):
    files = old.folder.glob("outputs/runs/*/events.jsonl")
    events = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    return Counter(e["run_id"] for e in events if (e.get("name"), e.get("phase")) == ("optim_step", "start"))


def test_public_names_keep_their_arguments_and_fields(old):
    assert lost(old.seen["names"], surface.names()) == []


def test_commands_keep_their_flags(old):
    assert "-m" in old.seen["flags"][""] and "min" in old.seen["flags"]["best"]["--mode"]
    assert lost(old.seen["flags"], surface.flags()) == []


def test_config_keys_keep_their_defaults_and_presets_their_values(old):
    assert lost(old.seen["defaults"], surface.settings()) == []
    for preset, settings in old.seen["presets"].items():
        changes = lost(settings, surface.settings(preset), preset)
        changes = [line for line in changes if "/conf/data/" not in line]  # Packaged files lie beside the code.
        is_hosted = not settings["model"]["name"].startswith("HuggingFaceTB/")  # Each has its own rate.
        assert [line for line in changes if not (is_hosted and "/optimizer/learning_rate " in line)] == []


def test_a_finished_run_gives_the_same_answers(old):
    for question, answer in old.seen["answers"].items():
        assert lost(answer, reported(*question.split()), question) == []


def test_a_finished_run_is_repeated_exactly(old):
    before = old.seen["result"]
    again = reported("rerun", before["run_id"], "name=repeated")
    assert lost(before, again, values=False) == []
    figures = ("outcome", "steps", "epochs", "mean_loss", "final_loss", "baseline", "test", "train_tokens")
    assert lost({name: before[name] for name in figures}, again) == []


def test_a_downloaded_adapter_answers_after_its_service_lost_it(old, service, tmp_path, caplog):
    with open_checkpoints(sweep="whole") as checkpoints:
        best = checkpoints.best()
        assert Path(best.local_path) == old.folder / "winner"
        with checkpoints.load_for_sampling(best.name) as model:
            served = model.sample("Which animal?", temperature=0, max_tokens=6)
        saved = list(Path(service.weights_dir).rglob(f"{best.sampler_path.rpartition('/')[2]}*"))
        assert saved
        for number, path in enumerate(saved):
            path.rename(tmp_path / str(number))
        try:
            with checkpoints.load_for_sampling(best.name) as model:
                assert model.sample("Which animal?", temperature=0, max_tokens=6).text == served.text
        finally:
            for number, path in enumerate(saved):
                (tmp_path / str(number)).rename(path)
    assert best.local_path in caplog.text


def test_a_killed_run_with_an_unsent_outbox_resumes_to_the_same_weights(old, tmp_path):
    (run,) = reported("runs", "--experiment", "killed")
    run_id, unbroken = run["run_id"], old.seen["result"]
    assert old.unsent[run_id] > 0
    before = updates_sent(old)[run_id]

    result = reported("resume", run_id)
    assert updates_sent(old)[run_id] - before == 6  # Only the outbox knew of the checkpoint of step 6.
    reported("checkpoints", "download", result["checkpoints"][0]["name"], str(tmp_path))
    assert (tmp_path / WEIGHTS).read_bytes() == (old.folder / "adapter" / WEIGHTS).read_bytes()
    assert lost({name: unbroken[name] for name in ("steps", "mean_loss", "train_tokens", "test")}, result) == []
    for metric in ("train/loss", "train/learning_rate", "tokens/train", "epoch/loss", "eval/loss"):
        assert history(old, run_id, metric) == history(old, unbroken["run_id"], metric) != {}


def test_a_killed_sweep_continues(old):
    before = updates_sent(old)
    report = reported(*old.orders["sweep"], "name=killed-sweep", "sweep.name=killed")
    assert lost(old.seen["sweep"], report, values=False) == []
    results = [{name: trial[name] for name in ("settings", "state", "value")} for trial in old.seen["sweep"]["trials"]]
    assert lost(results, report["trials"]) == []
    sent = updates_sent(old) - before
    by_number = sorted(report["trials"], key=lambda trial: trial["number"])
    assert [sent[trial["run_id"]] for trial in by_number] == [0, 2, 6]


@pytest.mark.parametrize("name", ["own rows", *SHARED_FILES])
def test_supervised_training_sends_the_same_requests(old, name):
    if name not in old.requests:
        pytest.skip("the folder of real data files is absent")
    fresh = ("output_dir=today", "tracking.uri=sqlite:///outputs/mlflow.db", "name=today")  # Not release 1's cache.
    old.proxies[name].calls.clear()
    reported(*old.orders["recorded"][name], *fresh)
    kinds = {request["type"] for request in old.requests[name]["training"].values()}
    assert kinds == {"forward", "forward_backward", "optim_step", "save_weights", "save_weights_for_sampler"}
    assert requests_of(old.proxies[name].calls) == old.requests[name]

    before, plan = old.seen["plans"][name], reported("plan", *old.orders["plans"][name], *fresh)
    assert lost(before, plan, values=False) == []
    assert (plan["steps"], plan["train_tokens"]) == (before["steps"], before["train_tokens"])
