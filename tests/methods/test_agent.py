"""`method.agent`: real agents, processes and gateway. Only the model's answers are given, until the last tests."""

import json
import re
import subprocess
import sys
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import httpx
import psutil
import pytest

from crucible_hydra import load_config
from crucible_hydra.chat.chat_format import load_chat_format
from crucible_hydra.commands.serve import ServedCheckpoint
from crucible_hydra.data.split import Case
from crucible_hydra.errors import PluginError, ServiceError
from crucible_hydra.methods.agent.player import AgentPlayer
from crucible_hydra.methods.agent.recorder import Recorder
from crucible_hydra.methods.rl.episodes import Policy
from crucible_hydra.tinker.session import Session
from crucible_hydra.tinker.threads import resolved
from crucible_hydra.tinker.values import SampledSequence, SamplingParams
from tests.chat.templates import FOLDER, ids
from tests.commands.killed_run import killed
from tests.gateway import agents, bare_agents
from tests.lab import command, reported, wait_until

SCRIPTED = f"{agents.__name__}.as_the_row_says"
COMMAND = f"{{command: ['{sys.executable}', '{bare_agents.__file__}']}}"
PRICES = tuple(f"model.price.{kind}=1e6" for kind in ("train", "prefill", "sample"))
RL = ("method=rl", "method.group_size=2", "method.max_tokens=3", "trainer.batch_size=2", "model.max_length=100")


def bare(name):
    return f"{bare_agents.__name__}.{name}"


class Stage:
    """An agent, and a model with Qwen3's template, which rewrites the reasoning of earlier turns."""

    def __init__(self, model, agent, *overrides):
        model = (f"model.name={model}", f"model.chat_template={FOLDER / 'qwen3.jinja'}", "model.max_length=600")
        config = load_config("method=rl", "+experiment=quickstart", *model, f"method.agent={agent}", *overrides)
        self.chat = load_chat_format(config.model)
        self.player = AgentPlayer(config, self.chat)

    def answer(self, text="<think>\nHm.\n</think>\n\nYes."):
        tokens = ids(self.chat, f"{text}<|im_end|>")
        return [SampledSequence(tokens, [-0.5] * len(tokens), "stop")]

    def play(self, send=None, **row):
        sent = []

        def noting(prompt, params):
            sent.append(params)
            return send(prompt) if send else resolved(self.answer())

        policy = Policy(self.chat, noting, SamplingParams(50, 1.0, 1.0), max_turns=3, max_length=600, seed=(0,))
        case = Case(0, [], "Where is 7?", "", [], columns=row, messages=[agents.user("Where is 7?")])
        transcript = self.player.play(case, policy)
        turns = [([*turn.result().prompt], [*turn.result().answer.tokens]) for turn in policy.asked]
        return SimpleNamespace(**vars(transcript), turns=turns, sent=sent, ran_out=policy.ran_out)


def extends(later, earlier):
    return later[0][: len(earlier[0]) + len(earlier[1])] == earlier[0] + earlier[1]


@pytest.fixture(scope="module")
def stage(tiny_model):
    return Stage(tiny_model, SCRIPTED)


def test_a_tool_loop_extends_the_sampled_ids_with_the_trainers_settings(stage):
    call = '<think>\nLook.\n</think>\n\n<tool_call>\n{"name":"track",  "arguments":{"order":7}}\n</tool_call>'
    answers = iter([call, call, "It is lost."])
    played = stage.play(lambda _: resolved(stage.answer(next(answers))), script="uses_tools")
    assert played.reward == 1
    assert extends(played.turns[1], played.turns[0]) and extends(played.turns[2], played.turns[1])
    result = "\n<|im_start|>user\n<tool_response>\nlost\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert stage.chat.decode(played.turns[1][0]).endswith(f"{call}<|im_end|>{result}")
    assert {(sent.temperature, sent.top_p, sent.max_tokens) for sent in played.sent} == {(1, 1, 50)}
    assert len({1, *(sent.seed for sent in played.sent)}) == 4
    assert [message["role"] for message in played.completion] == ["assistant", "tool"] * 2 + ["assistant"]
    assert played.completion[0]["tool_calls"][0]["function"] == {"name": "track", "arguments": {"order": 7}}


def test_a_chat_goes_on_past_another_one_and_starts_anew_if_it_is_rewritten(stage):
    first, aside, second = (played := stage.play(script="asks_aside")).turns
    assert (extends(second, first), extends(aside, first), played.reward) == (True, False, None)
    first, second = stage.play(script="summarises").turns
    assert not extends(second, first)
    assert "In short: yes." in stage.chat.decode(second[0])


@pytest.mark.parametrize("script", ["retries", "retries_by_hand"])
def test_a_retry_is_not_a_second_turn(stage, script, monkeypatch):
    answer, requests, real = Future(), [], Recorder.complete_chat

    async def answer_once_repeated(self, body, generation):
        requests.append(body)
        if len(requests) == 2:
            answer.set_result(stage.answer())
        await real(self, body, generation)

    monkeypatch.setattr(Recorder, "complete_chat", answer_once_repeated)
    played = stage.play(lambda _: answer, script=script)
    assert (len(requests) > 1, len(played.turns), len(played.completion)) == (True, 1, 1)


def test_asking_again_on_purpose_is_a_new_draw(stage):
    first, second = stage.play(script="asks_twice").sent
    assert first.seed != second.seed
    assert [sent.seed for sent in stage.play(script="asks_twice").sent] == [first.seed, second.seed]


def test_a_failure_of_the_service_is_not_blamed_on_the_agent(stage):
    (failed := Future()).set_exception(ServiceError("The service is down."))
    with pytest.raises(ServiceError, match="is down"):
        stage.play(lambda _: failed)


def test_256_episodes_wait_for_the_model_at_once(stage):
    waiting = []

    def send(_):
        waiting.append(Future())
        for future in waiting if len(waiting) == 256 else ():
            future.set_result(stage.answer())
        return waiting[-1] if len(waiting) <= 256 else resolved(stage.answer())

    with ThreadPoolExecutor(256) as pool:
        episodes = list(pool.map(lambda _: stage.play(send, script="asks_twice"), range(256)))
    assert {len(played.turns) for played in episodes} == {2}


@pytest.mark.parametrize(
    ("script", "turns", "reward"), [("overflows", 1, 1), ("never_stops", 3, None), ("ignores_refusals", 3, None)]
)
def test_an_agent_that_runs_on_is_stopped_and_keeps_its_episode(stage, script, turns, reward):
    played = stage.play(script=script)
    assert (len(played.turns), played.ran_out, played.reward) == (turns, True, reward)


@pytest.mark.parametrize(
    ("agent", "faults"),
    [
        (
            bare("faulty"),
            {
                "1 / 0": r"raised ZeroDivisionError.*bare_agents.py:\d+ on row 0",
                "sys.exit(3)": "raised SystemExit",
                "time.sleep(600)": "trainer.plugin_timeout_s",
                "os._exit(7)": "ended its process with status 7",
            },
        ),
        (bare("blocks_its_loop"), {"time.sleep(600)": "stopped answering"}),
        (COMMAND, {"1 / 0": "status 1, after 'ZeroDivisionError", "time.sleep(600)": "trainer.plugin_timeout_s"}),
    ],
    ids=["function", "async", "command"],
)
def test_an_agent_that_crashes_or_hangs_loses_only_its_own_episode(tiny_model, agent, faults, monkeypatch):
    monkeypatch.setattr("crucible_hydra.methods.agent.process._ANSWERING_S", 1)
    stage, answer = Stage(tiny_model, agent, "trainer.plugin_timeout_s=2"), Future()
    with ThreadPoolExecutor(8) as pool:
        failing = {fault: pool.submit(partial(stage.play, fault=fault)) for fault in faults}
        # It waits for the model through all of their failures, and for longer than the limit.
        bystander = pool.submit(stage.play, lambda _: answer)
        threading.Timer(2.5, answer.set_result, [stage.answer()]).start()
        for fault, cause in faults.items():
            with pytest.raises(PluginError, match=cause):
                failing[fault].result()
        assert (bystander.result().reward, len(bystander.result().turns)) == (1, 1)


def starts_a_child(note):
    return f"Path({str(note)!r}).write_text(str(subprocess.Popen(['sleep', '600']).pid))"


def wait_for_its_end(note):
    pid = int(note.read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)


def test_what_a_command_started_ends_with_it(tiny_model, tmp_path):
    stage, note = Stage(tiny_model, COMMAND, "trainer.plugin_timeout_s=2"), tmp_path / "pid"
    assert stage.play(fault=starts_a_child(note), reward="-0.25").reward == -0.25
    wait_for_its_end(note)
    with pytest.raises(PluginError, match="plugin_timeout_s"):
        stage.play(fault=f"{starts_a_child(note)}; time.sleep(600)")
    wait_for_its_end(note)


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "sys.exit()"])
def test_a_command_does_not_outlive_the_trainer(tmp_path, ending):
    note = tmp_path / "pid"
    spec = json.dumps({"command": ["sh", "-c", f"echo $$ > {note}.new; mv {note}.new {note}; sleep 600"]})
    arguments = json.dumps({"row": {}, "base_url": "", "api_key": "", "model": ""})
    program = (
        "import os, sys, time; from crucible_hydra.methods.agent import calls\n"
        "from crucible_hydra.plugins.host import Host\n"
        f"Host().submit(calls.play, {spec!r}, '', {arguments!r}, what='', where='', timeout_s=None)\n"
        f"while not os.path.exists({str(note)!r}): time.sleep(0.05)\n{ending}"
    )
    subprocess.run([sys.executable, "-c", program], timeout=60)
    wait_for_its_end(note)


@pytest.mark.parametrize("agent", [bare("faulty"), bare("reads_the_environment"), COMMAND], ids=range(3))
def test_an_agent_has_no_key_but_its_episodes_which_ends_with_it(tiny_model, tmp_path, monkeypatch, agent):
    secret = "tml-0123456789abcdef"
    variables = {"TINKER_API_KEY": secret, "MY_HEADER": f"Bearer {secret}", "TINKER_CREDENTIAL_CMD": "echo tml-other"}
    for name, value in (variables | {"KEPT": "yes", "http_proxy": "http://127.0.0.1:9"}).items():
        monkeypatch.setenv(name, value)
    assert Stage(tiny_model, agent).play(note=str(tmp_path / "note")).reward == 1
    noted = json.loads(text := (tmp_path / "note").read_text())
    assert ("tml-" in text, noted["environment"]["KEPT"]) == (False, "yes")
    afterwards = httpx.get(f"{noted['url']}/models", headers={"X-API-Key": noted["key"]}, trust_env=False)
    assert afterwards.status_code == 401


@pytest.mark.parametrize(
    ("agent", "cause"),
    [
        (bare("missing"), "has no 'missing'"),
        (bare("needs_more"), "nothing is passed as 'database'"),
        (bare("never_asks"), "sent no request"),
        (bare("has_its_own_key"), "401"),
        (bare("returns_text"), "Return one, or add method.rewards"),
        ("{command: python agent.py}", "write {command: [python, agent.py]}"),
        ("{command: [no-such-program]}", "no program 'no-such-program'"),
    ],
)
def test_an_agent_that_cannot_work_is_refused_before_anything_is_paid(lab, agent, cause):
    printed = command(*lab.base, *RL, f"method.agent={agent}")
    assert (printed.status, cause in printed.err) == (2, True), printed.err
    assert not lab.all_runs()


def test_an_agent_trains_within_its_ceiling_is_evaluated_and_resumes_exactly(lab, monkeypatch):
    overrides = (*RL, *PRICES, f"method.agent={SCRIPTED}", "method.max_turns=2", "trainer.max_steps=4")
    real, trained = Session.forward_backward, []
    with monkeypatch.context() as patch:
        patch.setattr(Session, "forward_backward", lambda *given: trained.extend(given[1]) or real(*given))
        clean = lab.train(*overrides)
    # Each episode is one sequence, in which only the two answers carry loss.
    weighed = ["".join(str(int(x != 0)) for x in datum.loss_inputs["advantages"]) for datum in trained]
    assert weighed and all(re.fullmatch("0+1{1,3}0+1{1,3}", marks) for marks in weighed)
    assert sorted(lab.history(clean.run_id, "eval/reward/agent")) == [0, 2, 4]
    assert set(lab.history(clean.run_id, "train/failed_episodes").values()) == {0}
    assert clean.cost_usd < reported("plan", *lab.base, *overrides)["cost_usd"]

    assert killed("training.updates:Updates._finish", 3, "after", *lab.base, *overrides)
    cut = lab.all_runs()[0].id
    assert "from step 2" in command("resume", cut).err
    assert lab.history(cut, "train/reward") == lab.history(clean.run_id, "train/reward")
    last = [max(lab.records(run), key=lambda found: found.step).name for run in (cut, clean.run_id)]
    assert lab.adapter(last[0]) == lab.adapter(last[1])


def test_a_command_is_trained_and_served_with_its_own_prompts(lab):
    result = lab.train(
        *RL, f"method.agent={COMMAND}", "data.system=Be brief.", "trainer.max_steps=1", "eval.max_rows=1"
    )
    assert result.steps == 1 and "eval/reward/agent" in result.best.metrics
    config = lab.store.runs.config(lab.run(result.run_id))
    served = ServedCheckpoint(SimpleNamespace(name="agent", config=config, context_length=lambda: None))
    assert served.prepared([{"role": "user", "content": "Hi"}]) == [{"role": "user", "content": "Hi"}]
