import json
import logging

import numpy as np
import pytest

from crucible_hydra import BudgetError, CrucibleError
from crucible_hydra.config.compose import PACKAGED_CONF
from crucible_hydra.methods.rl.episodes import Episode, Turn, centred, penalize_drift, traces_of
from crucible_hydra.methods.rl.rewards import OUR_NAMES
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.threads import transform
from crucible_hydra.tinker.values import SampledSequence
from tests.commands.killed_run import killed
from tests.lab import command, reported, write_rows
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


def table(lab, run_id, path):
    stored = json.loads(lab.store.runs.read_artifact(run_id, path))
    return [dict(zip(stored["columns"], row, strict=True)) for row in stored["data"]]


def episode(*turns):
    played = [
        Turn(prompt, SampledSequence(answer, [-token / 100 for token in answer], "stop")) for prompt, answer in turns
    ]
    return Episode(None, played, None, [], [])


def test_rewards_are_centred_and_only_sampled_tokens_carry_them():
    assert centred([1, 0, None, 2]) == [0, -1, None, 1]
    assert centred([0.1, 0.1, None]) == centred([5]) * 3 == [None] * 3
    joined, fresh = traces_of(episode(([1, 2], [3]), ([1, 2, 3, 4], [5, 6]), ([1, 9], [7])), 0.5)
    datum = joined.datum()
    assert (datum.tokens.tolist(), datum.loss_inputs["target_tokens"].tolist()) == ([1, 2, 3, 4, 5], [2, 3, 4, 5, 6])
    assert datum.loss_inputs["advantages"].tolist() == [0, 0.5, 0, 0.5, 0.5]
    assert datum.loss_inputs["logprobs"].tolist() == pytest.approx([0, -0.03, 0, -0.05, -0.06])
    assert penalize_drift([joined, fresh], [np.array([1.0, 1, 1]), np.array([5.0])], 0.1) == 2
    assert (joined.advantages, fresh.advantages) == (pytest.approx([0.6] * 3), pytest.approx([0.2]))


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
    ours = {name.split("/")[1] for name in latest if name.startswith(("train/", "eval/"))} - {"asked", "logged"}
    assert ours <= OUR_NAMES
    assert abs(lab.history(result.run_id, "train/reference_kl")[1]) < 1e-5 < abs(latest["train/reference_kl"])

    groups = table(lab, result.run_id, "train/groups/step-000006.json") + table(
        lab, result.run_id, "train/groups/step-000002.json"
    )
    assert [row["step"] for row in groups] == [6] * 6 + [2] * 6 and all(row["letters"] for row in groups)
    for row in groups:
        assert row["reward"] == pytest.approx(row["reward/vowels"] + 2 * (row["reward/only_cats"] or 0))
    assert sum(row["advantage"] or 0 for row in groups[:3]) == pytest.approx(0)
    assert {call["step"] for call in player.calls} >= set(range(6)) and "Which animal" in player.calls[-1]["prompts"][0]
    assert reported("evaluate", "best")["metrics"]["eval/reward"] == result.best.metrics["eval/reward"]
    assert "reward" in reported("compare", "base", "best")["differences"]


def test_equal_rewards_send_nothing_and_say_so(lab, sent, caplog):
    with caplog.at_level(logging.WARNING):
        result = lab.train(*RL, rewards("constant"))
    assert (result.steps, result.train_tokens, result.final_loss, sent["forward_backward"]) == (6, 0, None, 0)
    assert set(lab.history(result.run_id, "train/constant_groups").values()) == {1}
    assert "Nothing is being learnt" in caplog.text and "were cut off" in caplog.text


@pytest.mark.parametrize("lag", [pytest.param(0, marks=pytest.mark.peers), 1])
def test_kills_budgets_and_spoiled_requests_change_no_weight(lab, lag):
    overrides = (*RL, rewards("vowels"), f"method.lag={lag}")
    clean = lab.train(*overrides)
    expected = last_adapter(lab, clean.run_id)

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


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("raise", "KeyError"), ("nan", "returned .nan"), ("hang", "within 2 s"), ("exit", "SystemExit")],
)
def test_a_broken_reward_stops_the_run_with_its_row_and_leaves_it_resumable(lab, monkeypatch, fault, cause):
    overrides = (*RL, rewards("faulty"), "trainer.plugin_timeout_s=2", "trainer.max_steps=4")
    with monkeypatch.context() as patch, pytest.raises(CrucibleError, match=f"reward faulty.*{cause}.*on row \\d+"):
        patch.setitem(player.faults, 3, fault)
        lab.train(*overrides)
    (run,) = lab.all_runs()
    assert max(found.step for found in lab.store.offered(run)) == 3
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
