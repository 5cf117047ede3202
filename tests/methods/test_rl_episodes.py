"""Episodes and rewards on TRL's templates, with scripted answers in place of a model."""

import hashlib
import io
import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from crucible_hydra.config.schema import Config
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.evaluation.setup import Setup
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.episodes import Episode, Transcript
from crucible_hydra.methods.rl.groups import groups_of, idle_cause
from crucible_hydra.methods.rl.instances import use_tool
from crucible_hydra.methods.rl.method import rollouts_of
from crucible_hydra.methods.rl.rewards import Rewards, _agents_rewards
from crucible_hydra.methods.rl.traces import traces_of
from crucible_hydra.spending.budget import Budget
from crucible_hydra.tinker.threads import resolved
from crucible_hydra.tinker.values import SampledSequence
from tests.chat import templates
from tests.chat.test_images import QWEN3, save

CODE = "tests.methods.rl_code"
QUESTION = [{"role": "user", "content": "Question"}]
THOUGHT = 'Perhaps <tool_call>{"name": "read", "arguments": {"page": 9}}</tool_call>'


def says(content, reasoning="", **arguments):
    calls = [{"type": "function", "function": {"name": name, "arguments": given}} for name, given in arguments.items()]
    optional = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content} | {key: value for key, value in optional.items() if value}


class Table:
    """A method's parts around one row. A script holds an episode's turns: messages, or text that is cut off."""

    def __init__(self, template, columns=(), max_length=4096, timeout_s=60, **method):
        self.chat, self.requests = templates.load(template), []
        limits = {"model": {"max_length": max_length}, "trainer": {"plugin_timeout_s": timeout_s}}
        self.config = Config(method={"name": "rl", "rewards": [f"{CODE}.shown"], **method}, **limits)
        self.case = Case(
            0, self.chat.prompt_tokens(QUESTION), "Question", "4", (), True, dict(columns), QUESTION, None, True
        )

    def play(self, *scripts):
        setup = Setup(self.config, self.chat, [], {})
        rollouts = rollouts_of(setup, len(scripts), 50, 1.0)
        places = {
            self._seed(member, turn): message
            for member, script in enumerate(scripts)
            for turn, message in enumerate(script)
        }

        def sample(prompt, params, sampler):
            self.requests.append(list(prompt))
            message = places[params.seed]
            if isinstance(message, str):
                tokens = templates.ids(self.chat, message)
            else:
                tokens = templates.turn_ids(self.chat, [*QUESTION, message])[1]
            return resolved(
                [SampledSequence(tokens, [-1.0] * len(tokens), "length" if isinstance(message, str) else "stop")]
            )

        self.sampled = rollouts.sample(SimpleNamespace(sample=sample), None, [self.case], 1, Budget())
        rewards = Rewards(setup, rollouts, SimpleNamespace(cases=lambda: [self.case], sets={}, labels=np.zeros(1)))
        self.scored = rewards.score(self.sampled.groups, 0, 1, None, None)
        return self.sampled.episodes

    def given(self, number=0):
        """What the reward got, with the reasoning under one name."""
        messages = json.loads(self.scored.extras["completion"][number])
        return [{key: value for key, value in message.items() if key != "thinking"} for message in messages]

    def _seed(self, member, turn):
        return int.from_bytes(hashlib.sha256(repr((0, 1, 0, member, turn)).encode()).digest()[:4]) >> 1


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gptoss"])
def test_a_calling_turn_is_kept_whole_and_the_episode_is_one_sequence(template):
    table = Table(template, environment=f"{CODE}.Library")
    first = says("" if template == "gptoss" else "Let me look.", THOUGHT, read={"page": 3})
    [episode] = table.play([first, says("Done.", "Enough.")])
    result = {"role": "tool", "name": "read", "content": "word "}
    assert table.given() == [first, result, says("Done.", "Enough.")]
    assert table.scored.by_name == {"shown": [3], "Library": [1]}
    [trace] = traces_of(episode)
    assert trace.tokens[: len(table.requests[1])].tolist() == table.requests[1]
    assert json.loads(table.scored.extras["ids"][0]) == trace.tokens[len(table.requests[0]) :].tolist()
    own = table.chat.decode(trace.tokens[trace.sampled])
    assert THOUGHT in own and "Done." in own and "word" not in own


@pytest.mark.parametrize(("rules", "is_continued"), [(1, False), (2, True)])
def test_a_prompts_last_assistant_turn_is_continued_except_in_a_stored_run(rules, is_continued):
    table = Table("qwen3", environment=f"{CODE}.Library")
    table.config = table.config.with_values({"data.rules": rules})
    table.case = replace(table.case, messages=[*QUESTION, says("Step 1:")])
    table.play(["Add"])
    assert table.chat.decode(table.requests[0]).endswith("Step 1:") == is_continued


def test_a_huge_result_is_cut_before_it_is_tokenized_and_the_model_goes_on(monkeypatch):
    table = Table("qwen3", environment={"name": f"{CODE}.Library", "size": 1_000_000}, max_length=2000)
    real, lengths = table.chat.encoder.encode, []
    monkeypatch.setattr(table.chat.encoder, "encode", lambda text: lengths.append(len(text)) or real(text))
    table.play([says("", read={"page": 1}), says("Done.")])
    assert max(lengths) < 40_000 and 1000 < len(table.requests[1]) < 2000
    assert table.given()[1]["content"].endswith(" [cut]") and table.given()[2]["content"] == "Done."


def test_a_tool_that_hangs_loses_only_its_episode():
    table = Table("qwen3", environment=f"{CODE}.Library")
    table.play([says("Warm.")])
    table.config = table.config.with_values({"trainer.plugin_timeout_s": 2})
    episodes = table.play(*([says("", read={"page": page}), says("Done.")] for page in (1, -1, 2)))
    assert len(episodes) == 2 and table.scored.by_name["shown"] == [1, 2]
    assert "Library.read did not return within 2 s on row 0" in table.sampled.failures[0]


def reading(*pages):
    return [*(says("", read={"page": page}) for page in pages), says("Done.")]


def test_a_tool_that_ends_the_process_loses_only_its_episode(tmp_path):
    table = Table("qwen3", {"marker": str(tmp_path / "marker")}, environment=f"{CODE}.Fragile")
    table.play(reading(1), reading(0), reading(5, 2, 4))
    assert table.scored.by_name == {"shown": [1, 11], "Fragile": [1, 3]}
    [failure] = table.sampled.failures
    assert "Fragile.read ended its process with status 7 on row 0" in failure


def test_an_episode_that_cannot_be_played_again_alike_is_not_trained(tmp_path):
    table = Table("qwen3", {"marker": str(tmp_path / "marker")}, environment=f"{CODE}.Fickle")
    assert table.play(reading(0), reading(2)) == []
    assert all("gave other results" in failure for failure in table.sampled.failures)


def test_one_object_cannot_be_the_environment_of_all_episodes():
    with pytest.raises(ConfigError, match="all episodes would share"):
        Table("qwen3", environment=f"{CODE}.library").play(reading())


def test_plain_functions_are_tools_and_errors_go_back_to_the_model():
    table = Table("qwen3", tools=[{"name": f"{CODE}.double", "times": 3}])
    table.play([says("", double={"number": 4}, halve={}), says("", double={}), says("Done.")])
    results = [message["content"] for message in table.given() if message["role"] == "tool"]
    assert results[0] == "12" and "There is no tool halve" in results[1] and "missing 1 required" in results[2]
    assert "What to multiply" in (prompt := table.chat.decode(table.requests[0])) and "times" not in prompt


def test_a_tool_may_return_a_picture(tmp_path):
    table = Table("qwen3_5_think", tools=["tests.methods.player.photograph"], rewards=["exact_match"])
    table.chat = save(tmp_path, "qwen3_5_think", {"model_type": "qwen3_5"}, {"preprocessor_config": QWEN3})
    [episode] = table.play([says("", "Hm.", photograph={"side": 64}), says("Red.", "I see.")])
    [trace] = traces_of(episode)
    before, image, after = trace.datum().model_input.chunks
    assert table.chat.decode(before.tokens).endswith("Here:<|vision_start|>") and "Red." in table.chat.decode(
        after.tokens
    )
    assert Image.open(io.BytesIO(image.read())).getpixel((63, 63)) == (255, 0, 0)


def test_any_callable_makes_an_environment_whose_reset_is_retried_and_who_answers_as_the_user():
    table = Table(
        "qwen3", environment={"name": f"{CODE}.new_game", "secret": "b"}, rewards=["exact_match"], max_turns=3
    )
    [won] = table.play([says("a", "Hm."), says("b")])
    assert [message["content"] for message in won.transcript.completion] == ["a", "Not a.", "b"]
    assert won.transcript.prompt[0]["content"] == "Question Guess." and len(traces_of(won)) == 1
    [lost] = table.play([says("x")] * 3)
    assert [message["role"] for message in lost.transcript.completion] == ["assistant", "user"] * 2 + ["assistant"]


def test_a_reward_gets_the_message_that_trl_parses_on_every_template_that_it_can_parse():
    from transformers import PreTrainedTokenizerFast
    from trl.chat_template_utils import add_response_schema, parse_response

    compared = 0
    for name in templates.NAMES:
        backend = templates.tokenizer_for(templates.source(name))
        try:
            tokenizer = add_response_schema(
                PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=templates.source(name))
            )
        except ValueError:
            continue
        table = Table(name)
        tokenizer.eos_token = table.chat.decode(table.chat.stop_tokens[:1])
        [episode] = table.play([says("It is 4.", "Two and two.")])
        theirs = parse_response(tokenizer, episode.turns[0].answer.tokens.tolist(), table.case.prompt_tokens)
        [ours] = json.loads(table.scored.extras["completion"][0])
        assert {key: ours.get(key, "") for key in theirs} == theirs, name
        compared += 1
    assert compared > 40


@pytest.mark.parametrize(("template", "tagged"), [("qwen3", 1), ("qwen2_5", 1), ("gptoss", 0)])
def test_trls_own_rewards_and_factories_work_as_they_are(template, tagged):
    punishment = {"name": "trl.rewards.get_soft_overlong_punishment", "max_completion_len": 9, "soft_punish_cache": 2}
    own = [punishment, "trl.rewards.get_repetition_penalty_reward", "trl.rewards.think_format_reward"]
    table = Table(template, rewards=[*own, {"name": f"{CODE}.longer_than", "letters": 4}])
    table.play([says("<think>\nHm.\n</think>\n\nfour") if template == "qwen2_5" else says("four", "Hm.")])
    found = {name: value for name, [value] in table.scored.by_name.items()}
    assert -1 < found.pop("repetition_penalty_reward") <= 0
    assert found == {"soft_overlong_punishment_reward": -1, "think_format_reward": tagged, "long_enough": 0}


def test_rewards_of_verl_and_verifiers_are_bound_by_name():
    names = ("verl", "verl_optional", "verifiers", "by_place")
    table = Table(
        "qwen3", {"data_source": "sums", "extra_info": {"n": 1}}, rewards=[f"{CODE}.{name}" for name in names]
    )
    table.play([says("four", "Hm.")], [says("five")])
    assert table.scored.by_name == {name: [1, 0] for name in names}


def test_a_reward_that_splits_at_the_tag_never_gets_a_thought_that_was_cut_off():
    table = Table("qwen3_5_think", rewards=["tests.methods.tagged_rewards.after_the_thought"])
    table.play(["So it is 4"], [says("4", "Hm.")], [says("5", "Or 4.")])
    assert table.scored.totals == [0, 1, 0]


def test_an_episode_that_runs_out_of_turns_is_cut_off_and_a_reward_of_verifiers_sees_all_turns():
    table, call = (
        Table("qwen3", tools=[f"{CODE}.double"], max_turns=2, rewards=[f"{CODE}.turns_taken"]),
        says("", double={"number": 1}),
    )
    episodes = table.play([call, says("Done.")], [call, call])
    assert [episode.cut_off for episode in episodes] == [False, True] and table.scored.totals == [3, 4]


@pytest.mark.parametrize(
    ("given", "alone", "expected"), [(1, True, [1, 0]), (-2, False, [-2, -2]), (None, False, [None, None])]
)
def test_an_agent_that_runs_out_before_giving_its_reward_gets_the_least(given, alone, expected):
    episodes = [Episode(None, [], Transcript([], [], reward), cut) for reward, cut in ((given, False), (None, True))]
    assert _agents_rewards(episodes, alone=alone) == expected


def test_a_tools_result_never_holds_the_tinker_key(monkeypatch):
    monkeypatch.setenv("TINKER_API_KEY", "tml-0123456789")
    assert use_tool(f"{CODE}.variables", "", "variables", {}, 100) == ["KEY=***"]


def test_a_reward_that_is_no_number_names_its_row():
    with pytest.raises(PluginError, match=r"not_a_number returned \[nan\] on row 0"):
        Table("qwen3", rewards=[f"{CODE}.not_a_number"]).play([says("4")])


def test_a_thought_that_is_cut_off_earns_nothing_and_can_be_skipped():
    table = Table("qwen3_5_think", rewards=["numeric", f"{CODE}.shown"])
    table.play(["So it is 4"], [says("4", "Hm.")], [says("5", "Hm.")])
    assert table.scored.totals == [0, 1, 0] and table.given()[0]["content"] == ""
    [scored], [skipped] = (groups_of(table.sampled, table.scored, RlConfig(cut_off=way)) for way in ("score", "skip"))
    assert scored.advantages == pytest.approx([-1 / 3, 2 / 3, -1 / 3]) and skipped.advantages == [None, 0.5, -0.5]
    assert (len(scored.traces()), len(skipped.traces())) == (3, 2)


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        (["So", "Then"], "cut off"),
        ([says("5"), says("5")], "all the same"),
        ([says("5"), says("6")], "same reward (0)"),
    ],
)
def test_a_batch_with_nothing_to_learn_names_its_cause(answers, cause):
    table = Table("qwen3", rewards=["numeric"])
    table.play(*([answer] for answer in answers))
    assert cause in idle_cause(groups_of(table.sampled, table.scored, RlConfig()), [])
