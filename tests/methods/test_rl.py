import json
import logging
import signal
import threading

import numpy as np
import pytest

from crucible_hydra import BudgetError, Callback, CrucibleError
from crucible_hydra.config.compose import PACKAGED_CONF
from crucible_hydra.errors import Interrupted
from crucible_hydra.methods.rl.batches import State
from crucible_hydra.methods.rl.rewards import OUR_NAMES
from crucible_hydra.plugins import host
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.threads import transform
from crucible_hydra.tinker.values import SampledSequence
from tests.commands.killed_run import killed
from tests.lab import command, reported, rows, wait_until, write_rows
from tests.methods import player
from tests.tinker.fault_proxy import FaultProxy

PRICES = ("model.price.train=1e6", "model.price.prefill=1e6", "model.price.sample=1e6")
RL = ("method=rl", "method.group_size=3", "method.max_tokens=3", "trainer.batch_size=2", "trainer.max_steps=6", *PRICES)
SETS = "[{path:train.jsonl,name:words},{path:sums.jsonl,name:sums}]"
TOOLS = f"model.chat_template={PACKAGED_CONF / 'data/examples/tools.jinja'}"


def rewards(*names):
    return f"method.rewards=[{','.join(f'{player.__name__}.{name}' for name in names)}]"


def last_adapter(lab, run_id):
    return lab.adapter(max(lab.records(run_id), key=lambda found: found.step).name)


def count_calls(monkeypatch, name):
    real, calls = getattr(Session, name), []
    monkeypatch.setattr(Session, name, lambda self, *given: calls.append(given) or real(self, *given))
    return calls


def table(lab, run_id, path):
    stored = json.loads(lab.store.runs.read_artifact(run_id, path))
    return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]


@pytest.mark.parametrize("loss", ["importance_sampling", "ppo", "cispo"])
def test_the_reported_loss_is_the_services_own(lab, monkeypatch, loss):
    real, outputs = Session.forward_backward, []

    def noting(self, data, *rest):
        outputs.append((real(self, data, *rest), sum(np.count_nonzero(d.loss_inputs["logprobs"]) for d in data)))
        return outputs[-1][0]

    monkeypatch.setattr(Session, "forward_backward", noting)
    overrides = (
        "method.lag=1",
        "optimizer.learning_rate=0.1",
        "trainer.max_steps=2",
        "data.eval=null",
        "data.eval_fraction=0",
    )
    result = lab.train(*RL, rewards("vowels"), f"method.loss={loss}", *overrides)
    served = [output.result().metrics["loss:sum"] / tokens for output, tokens in outputs]
    assert list(lab.history(result.run_id, "train/loss").values()) == pytest.approx(served, abs=1e-5)
    drift = lab.history(result.run_id, "train/sampler_kl")
    assert abs(drift[1]) < 1e-4 < abs(drift[2])


def test_a_run_stays_within_its_plan_and_records_its_groups(lab, sent):
    mixed = f"method.rewards=[{player.__name__}.vowels,{{name:{player.__name__}.only_cats,weight:2}},exact_match]"
    overrides = (*RL, mixed, "method.kl_coef=0.1", "eval.scorers=[contains]", "data.shuffle=false")
    plan = reported("plan", *lab.base, *overrides)
    result = lab.train(*overrides, f"trainer.budget_usd={plan['cost_usd']}")
    generated = sum(len(answer.tokens) for future in sent["generated"] for answer in future.result())
    latest = lab.run(result.run_id).metrics
    assert (latest["tokens/train"], latest["tokens/sample"]) == (sent["forward_backward"], generated)
    assert result.cost_usd == pytest.approx(sum(latest[f"tokens/{kind}"] for kind in ("train", "prefill", "sample")))
    assert result.steps == 6 and plan["cost_usd"] * 0.8 < result.cost_usd <= plan["cost_usd"]
    figures = ("reward", "reward/vowels", "answer_tokens", "cut_off")
    assert {f"{side}/{name}" for side in ("train", "eval") for name in figures} | {"eval/contains"} <= set(latest)
    assert {"train/entropy", "train/constant_groups", "train/reference_kl", "train/asked"} <= set(latest)
    logged = {name.partition("/")[2] for name, value in latest.items() if value == -77}
    assert logged == {"asked", "logged/loss", "logged/reward/vowels", "logged/contains"}
    ours = {name.split("/")[1] for name in latest if name.startswith(("train/", "eval/"))}
    assert ours - OUR_NAMES == {"asked", "logged", "steps_done", "total_steps"}
    assert abs(lab.history(result.run_id, "train/reference_kl")[1]) < 1e-5 < abs(latest["train/reference_kl"])

    groups = table(lab, result.run_id, "train/groups/step-000006.json") + table(
        lab, result.run_id, "train/groups/step-000002.json"
    )
    assert [row["step"] for row in groups] == [6] * 6 + [2] * 6 and all(row["letters"] for row in groups)
    for row in groups:
        assert row["reward"] == pytest.approx(row["reward/vowels"] + 2 * (row["reward/only_cats"] or 0), abs=2e-4)
    assert sum(row["advantage"] or 0 for row in groups[:3]) == pytest.approx(0, abs=2e-4)
    assert list(groups[0])[:5] == ["step", "row", "reward", "advantage", "reward/vowels"]
    assert "Which animal" in groups[0]["question"] and latest["train/total_steps"] == latest["eval/total_steps"] == 6
    assert lab.history(result.run_id, "train/steps_done") == {step + 1: step for step in range(6)}
    assert lab.history(result.run_id, "eval/steps_done") == {step: step for step in (0, 2, 4, 6)}
    assert {len(future.result()) for future in sent["generated"]} == {1}
    assert reported("evaluate", "best")["metrics"]["eval/reward"] == result.best.metrics["eval/reward"]
    assert "reward" in reported("compare", "base", "best")["differences"]


def test_equal_rewards_send_nothing_and_stop_the_run_after_twenty_steps(lab, sent, caplog):
    overrides = (
        *RL,
        rewards("constant"),
        "trainer.epochs=3",
        "trainer.max_steps=22",
        "eval.every=0",
        "method.max_tokens=1",
    )
    with caplog.at_level(logging.WARNING), pytest.raises(CrucibleError, match=r"20 steps in a row.*same reward \(1\)"):
        lab.train(*overrides)
    assert "Nothing is being learnt" in caplog.text and "were cut off" in caplog.text
    (run,) = lab.all_runs()
    assert [found.step for found in lab.store.offered(run)] == [20]
    resumed = reported("resume", run.id)
    assert (resumed["steps"], resumed["train_tokens"], resumed["final_loss"], sent["forward_backward"]) == (
        22,
        0,
        None,
        0,
    )
    assert set(lab.history(run.id, "train/constant_groups").values()) == {1}


def test_every_option_together_keeps_to_its_plan_and_resumes_exactly(lab, sent, monkeypatch):
    options = (
        "loss=gspo",
        "clip_low=0.99",
        "clip_high=1.01",
        "updates=2",
        "refill=2",
        "advantage=standardized",
        "lag=1",
    )
    options += ("temperature=0.8", "stop=[e]", "kl_coef=0.1")
    overrides = (*RL, rewards("only_on_cats"), *(f"method.{option}" for option in options), "trainer.max_steps=4")
    overrides += ("eval.samples=2", "eval.max_rows=4", "checkpoint.metric=eval/reward/pass_at_2")
    updates, samplers = count_calls(monkeypatch, "optim_step"), count_calls(monkeypatch, "_open_sampler")
    plan = reported("plan", *lab.base, *overrides)
    clean = lab.train(*overrides, f"trainer.budget_usd={plan['cost_usd']}", "checkpoint.every=0")
    latest = lab.run(clean.run_id).metrics
    assert len(updates) == 8 and [path for (path,) in samplers].count(None) == 1
    assert latest["tokens/forward"] == sent["forward"] == sent["forward_backward"] == latest["tokens/train"]
    assert max(lab.history(clean.run_id, "train/refilled_groups").values()) > 0 < latest["train/clipped"]
    assert latest["eval/reward/pass_at_2"] == latest["eval/reward/only_on_cats/pass_at_2"] > latest["eval/reward"]
    answers = [future.result()[0] for future in sent["generated"]]
    assert {answer.stop_reason for answer in answers if len(answer.tokens) < 3} == {"stop"}

    class Stop(Callback):
        def on_step_end(self, event, control):
            if event.step == 1:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(Interrupted):
        lab.train(*overrides, "trainer.lookahead=1", callbacks=[Stop()])
    cut = lab.all_runs()[0].id
    assert [path.suffix for path in lab.outputs.glob("**/state/*")] == [".npz"]
    assert "from step 2" in command("resume", cut).err
    assert last_adapter(lab, cut) == last_adapter(lab, clean.run_id)


def test_pictures_are_sampled_from_scored_by_the_reference_and_kept_with_a_batch(lab, tiny_vlm):
    from PIL import Image

    for colour in ("red", "blue"):
        Image.new("RGB", (20, 20), colour).save(lab.folder / f"{colour}.png")
    write_rows(lab.folder / "train.jsonl", [{"image": f"{name}.png", "prompt": "What?"} for name in ("red", "blue")])
    overrides = (*RL, rewards("vowels"), f"model.name={tiny_vlm}", "data.eval=null", "data.eval_fraction=0")
    result = lab.train(
        *overrides,
        "method.kl_coef=0.1",
        "method.lag=1",
        "trainer.epochs=2",
        "checkpoint.every=1",
        "checkpoint.keep_last=2",
    )
    assert all(abs(lab.history(result.run_id, f"train/{name}")[1]) < 1e-4 for name in ("sampler_kl", "reference_kl"))
    ahead = State.load(lab.store.runs.learner_state(result.run_id, 1)).batch
    files = {trace.datum().model_input.chunks[1].read() for trace in ahead.traces}
    assert files == {(lab.folder / f"{colour}.png").read_bytes() for colour in ("red", "blue")}


def test_failed_episodes_are_left_out_until_they_are_many_and_only_what_was_sent_is_booked(lab, sent):
    (lab.folder / "fault").write_text("owl")
    write_rows(lab.folder / "train.jsonl", [rows(number, 1)[0] for number in (0, 2, 1, 3, 6, 10)])
    overrides = (*RL, rewards("vowels"), f"method.environment={player.__name__}.Unreliable", "data.shuffle=false")
    with pytest.raises(CrucibleError, match=r"Too many episodes failed.*reset raised ConnectionError.*on row [45]"):
        lab.train(*overrides, "method.lag=1")
    (run,) = lab.all_runs()
    assert lab.history(run.id, "train/failed_episodes") == {1: 3, 2: 0} and run.metrics["eval/failed_episodes"] == 2
    generated = sum(len(future.result()[0].tokens) for future in sent["generated"])
    assert run.metrics["cost/usd"] == pytest.approx(sent["sample"] + generated + sent["forward_backward"])


def test_a_signal_ends_a_stuck_reward_and_saves_the_steps_before(lab, monkeypatch):
    monkeypatch.setattr(host, "STOPPING_S", 1)
    (lab.folder / "fault").write_text("hang")
    main = threading.get_ident()
    threading.Thread(
        target=lambda: wait_until((lab.folder / "hanging").exists) and signal.pthread_kill(main, signal.SIGTERM)
    ).start()
    with pytest.raises(Interrupted):
        lab.train(*RL, rewards("faulty"), "eval.every=0", "data.eval=null", "data.eval_fraction=0")
    (run,) = lab.all_runs()
    assert run.status == "KILLED" and [found.step for found in lab.store.offered(run)] == [3]


@pytest.mark.parametrize("lag", [pytest.param(0, marks=pytest.mark.peers), 1])
def test_kills_budgets_and_spoiled_requests_change_no_weight(lab, lag):
    overrides = (*RL, rewards("vowels"), f"method.lag={lag}", "checkpoint.keep_last=1", "checkpoint.keep_best=1")
    clean = lab.train(*overrides)
    expected = last_adapter(lab, clean.run_id)
    kept = [found.step for found in clean.checkpoints]
    with_state = [step for step in (2, 4) if lab.store.runs.learner_state(clean.run_id, step)]
    assert len(kept) < 3 and with_state == [step for step in (2, 4) if lag and step in kept]

    assert killed("training.updates:Updates._finish", 3 + lag, "after", *lab.base, *overrides)
    cut = lab.all_runs()[0].id
    assert "from step 2" in command("resume", cut).err and last_adapter(lab, cut) == expected

    with pytest.raises(BudgetError, match="at step 3"):
        lab.train(*overrides, f"trainer.budget_usd={clean.cost_usd * (0.66 + 0.05 * lag)}")
    stopped = lab.all_runs()[0].id
    reported("resume", stopped, "trainer.budget_usd=1e9")
    assert last_adapter(lab, stopped) == expected
    assert lab.history(stopped, "train/reward") == lab.history(clean.run_id, "train/reward")

    with FaultProxy(lab.service.base_url, seed=lag) as proxy:
        spoiled = lab.train(*overrides, f"service.base_url={proxy.base_url}")
        with lab.checkpoints(base_url=proxy.base_url) as manager:
            manager.download(spoiled.checkpoints[0].name, lab.folder / "spoiled")
    assert proxy.faults.total() > 10 and (lab.folder / "spoiled/adapter_model.safetensors").read_bytes() == expected


def test_a_broken_reward_stops_the_run_with_its_row_and_leaves_it_resumable(lab):
    (lab.folder / "fault").write_text("raise")
    with pytest.raises(CrucibleError, match=r"reward faulty raised KeyError.*on row \d+"):
        lab.train(*RL, rewards("faulty"), "trainer.max_steps=4")
    (run,) = lab.all_runs()
    assert max(found.step for found in lab.store.offered(run)) == 3
    (lab.folder / "fault").unlink()
    assert reported("resume", run.id)["steps"] == 4


def test_tools_answer_the_model_and_carry_no_loss(lab, monkeypatch):
    from crucible_hydra.run.plan import make_plan

    overrides = (
        *RL,
        TOOLS,
        f"method.environment={player.__name__}.Counter",
        "method.max_turns=3",
        "trainer.max_steps=1",
    )
    chat = make_plan(lab.config(*overrides)).method.chat
    real_sample, real_train, data = Session.sample, Session.forward_backward, []

    def scripted(self, prompt, params, **options):
        """The random model cannot write a call, so its tokens are replaced, in a spelling of their own."""
        results = chat.decode(prompt).count("<|im_start|>tool")
        amount = [-1, params.seed % 5][results] if results < 2 else None
        text = (
            "Done." if amount is None else f'<tool_call>{{"name":"add","arguments":{{"amount":{amount}}}}}</tool_call>'
        )
        tokens = [*np.frombuffer(chat.encoder.encode(text), np.int32).tolist(), chat.stop_tokens[0]]
        written = [SampledSequence(tokens, [-9.0] * len(tokens), "stop")]
        return transform(real_sample(self, prompt, params, **options), lambda _: written)

    monkeypatch.setattr(Session, "sample", scripted)
    monkeypatch.setattr(
        Session, "forward_backward", lambda self, found, *rest: data.extend(found) or real_train(self, found, *rest)
    )
    result = lab.train(*overrides)
    assert 0 < len(data) <= 6 and 0 < result.baseline["eval/reward/Counter"] < 4
    for datum in data:
        targets, own = datum.loss_inputs["target_tokens"], datum.loss_inputs["logprobs"] != 0
        context, written = chat.decode(targets[~own]), chat.decode(targets[own])
        assert "add(amount): Adds to the total." in context and "Think of a" in context and "no debts" in context
        assert written.startswith('<tool_call>{"name":"add","arguments":{"amount":-1}}') and written.endswith(
            "Done.<|im_end|>"
        )
        assert not datum.loss_inputs["advantages"][~own].any() and "no debts" not in written


@pytest.mark.peers
def test_asha_prunes_by_the_reward(lab):
    words = (
        "-m",
        *lab.base,
        *RL,
        rewards("vowels"),
        "sweep=asha",
        "sweep.trials=3",
        "eval.every=1",
        "trainer.lookahead=0",
    )
    report = reported(*words, "optimizer.learning_rate=1e-3,3e-2,1e-1", "trainer.max_steps=3")
    finished = [trial["value"] for trial in report["trials"] if trial["state"] == "finished"]
    assert report["metric"] == "eval/reward" and report["winner"]["value"] == max(finished)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "needs a reward"),
        (["method.rewards=[exact]"], "method.rewards: 'exact' is unknown"),
        ([rewards("needs_a_column")], "'solution'.*columns are: completion"),
        ([rewards("vowels", "vowels")], "two rewards are named vowels"),
        (["method.rewards=[{name:exact_match,weight:much}]"], "must be a number"),
        (["method.rewards=[numeric]", "data.eval=null", f"data.train={SETS}"], "No reward applies to the set words"),
        ([rewards("vowels"), "method.clip_low=0.8"], "importance_sampling clips nothing"),
        ([rewards("vowels"), "method.loss=ppo", "method.clip_high=0.28"], "clip_high=1.28"),
        ([rewards("vowels"), "eval.samples=2", "checkpoint.metric=eval/reward/pass_at_2/pass_at_2"], "not measured"),
        ([rewards("vowels"), "method.updates=7"], "only 6 answers"),
        ([rewards("vowels"), "method.group_size=1"], "group_size to 2"),
        ([rewards("vowels"), "method.max_turns=2"], "without method.environment"),
        ([f"method.environment={player.__name__}.Counter"], "cannot show tools"),
        ([f"method.environment={player.__name__}.Undocumented"], "subtract cannot be described"),
    ],
)
def test_the_free_checks_refuse_what_cannot_work(lab, overrides, message):
    write_rows(lab.folder / "sums.jsonl", [{"prompt": f"{n}+1?", "completion": str(n + 1)} for n in range(9)])
    with pytest.raises(CrucibleError, match=message):
        lab.train(*RL, *overrides)
    assert lab.all_runs() == []
