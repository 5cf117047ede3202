"""OpenAI's dialect, through the `openai` package. tests/local/test_openai.py has a real model behind it."""

import json

import openai
import pytest

from crucible_hydra.config.schema import ModelConfig
from crucible_hydra.errors import BudgetError, ServiceError
from crucible_hydra.gateway.model import cached_format
from tests.chat.templates import FOLDER, ids, load, turn_ids
from tests.gateway.scripted import TOOLS, Scripted, calling

ASKED = [{"role": "user", "content": "Where is order 7?"}]
# The package's stream helper takes only strict tools.
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
THINKERS = ["qwen3", "qwen3_5_think", "gptoss", "glm4moe"]


def writing(family, message, tools=STRICT):
    """A model that writes the message as its template does, from wherever the prompt leaves off."""
    chat = load(family)
    prompt, answer = turn_ids(chat, [*ASKED, message], tools)
    return Scripted(lambda given: answer[max(len(given) - len(prompt), 0) :], chat)


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]


@pytest.mark.parametrize("family", THINKERS)
def test_calls_and_reasoning_have_their_own_fields_whole_and_streamed(family):
    model = writing(family, calling(7, reasoning_content="I must look it up."))
    whole = model.ask(ASKED, tools=STRICT).choices[0]
    streamed, deltas = model.stream(ASKED, tools=STRICT)
    for choice in (whole, streamed):
        assert (choice.finish_reason, calls_of(choice.message)) == ("tool_calls", [("track", {"order": 7})])
        assert (choice.message.content or None, choice.message.reasoning_content) == (None, "I must look it up.")
    assert whole.message.tool_calls[0].id == streamed.message.tool_calls[0].id
    assert sum(hasattr(delta, "reasoning_content") for delta in deltas) > 5


@pytest.mark.parametrize("family", THINKERS)
def test_an_answer_streams_after_its_reasoning_with_no_half_character(family):
    model = writing(family, {"role": "assistant", "reasoning_content": "Easy.", "content": "Né <b>你</b> here."})
    streamed, deltas = model.stream(ASKED, tools=STRICT)
    assert (streamed.message.content, streamed.message.reasoning_content) == ("Né <b>你</b> here.", "Easy.")
    assert streamed.finish_reason == "stop"
    assert sum(bool(delta.content) for delta in deltas) > 5


def test_a_thought_that_was_never_opened_does_not_cost_a_stream_its_answer():
    chat = load("qwen3")
    streamed, _ = Scripted(lambda _: ids(chat, "Let me see.\n</think>\n\nHere.<|im_end|>"), chat).stream(ASKED)
    assert streamed.message.content.endswith("Here.")


def test_a_reply_can_be_sent_back_with_its_results():
    model = writing("qwen3", calling(7, 8))
    reply = model.ask(ASKED, tools=STRICT).choices[0].message
    assert len({call.id for call in reply.tool_calls}) == 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "lost"} for call in reply.tool_calls]
    model.ask([*ASKED, reply, *results], tools=STRICT)
    expected = [*ASKED, calling(7, 8), *[{"role": "tool", "content": "lost"}] * 2]
    assert model.asked[-1][0] == model.chat.prompt_tokens(expected, STRICT)
    assert calls_of(model.ask(ASKED, tools=STRICT, parallel_tool_calls=False).choices[0].message) == [
        ("track", {"order": 7})
    ]


@pytest.mark.parametrize(
    ("choice", "begun"),
    [("required", '{"name": "'), ({"type": "function", "function": {"name": "cancel"}}, '"cancel", "arguments": {')],
)
def test_a_demanded_call_is_begun_for_the_model(choice, begun):
    model = writing("qwen3", calling(7, name="cancel"))
    answer = model.ask(ASKED, tools=STRICT, tool_choice=choice, extra_body={"return_token_ids": True})
    assert model.chat.decode(answer.prompt_token_ids).endswith(begun)
    assert calls_of(answer.choices[0].message) == [("cancel", {"order": 7})]


def test_a_last_assistant_message_is_continued_only_on_request():
    chat, begun = load("llama3_2"), [*ASKED, {"role": "assistant", "content": "It is"}]
    model = Scripted(lambda _: ids(chat, " lost.<|eot_id|>"), chat)
    assert model.ask(begun, extra_body={"continue_final_message": True}).choices[0].message.content == " lost."
    model.ask(begun)
    assert [chat.decode(prompt).endswith("It is") for prompt, _ in model.asked] == [True, False]


def test_with_tool_choice_none_no_tool_is_offered():
    model = writing("qwen3", {"role": "assistant", "content": "No idea."}, None)
    assert model.ask(ASKED, tools=TOOLS, tool_choice="none").choices[0].message.content == "No idea."
    assert model.asked[0][0] == model.chat.prompt_tokens(ASKED)


def test_a_call_that_is_cut_off_is_not_passed_off_as_a_call_or_a_finished_answer():
    choice = writing("qwen3", calling(7)).ask(ASKED, tools=STRICT, max_tokens=45).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)


@pytest.mark.parametrize("stream", [False, True])
def test_stop_texts_reach_the_sampler_with_the_end_of_turn_and_cut_the_answer(stream):
    chat = load("qwen3")
    model = Scripted(lambda _: ids(chat, "Act. Obs: none<|im_end|>more"), chat)
    choice = model.stream(ASKED, stop="Obs:")[0] if stream else model.ask(ASKED, stop="Obs:").choices[0]
    assert (choice.message.content.strip(), choice.finish_reason) == ("Act.", "stop")
    assert model.asked[0][1].stop[:2] == ["Obs:", "<|im_end|>"]
    assert model.ask(ASKED, stop="never").choices[0].message.content == "Act. Obs: none"


def test_ids_and_log_probabilities_follow_vllms_convention():
    chat = load("qwen3")
    model = Scripted(lambda _: ids(chat, "Né<|im_end|>"), chat)
    settings = {"logprobs": True, "top_logprobs": 0, "extra_body": {"return_token_ids": True}}
    answer = model.ask(ASKED, **settings)
    assert answer.prompt_token_ids == chat.prompt_tokens(ASKED)
    for choice in (answer.choices[0], model.stream(ASKED, **settings)[0]):
        assert [(entry.logprob, entry.bytes) for entry in choice.logprobs.content] == [
            (-0.5, spelt) for spelt in ([78], None, None, list(b"<|im_end|>"))
        ]
    assert answer.choices[0].token_ids == ids(chat, "Né<|im_end|>")


@pytest.mark.parametrize(
    ("template", "effort", "written"),
    [("qwen3", "none", "<think>\n\n</think>"), ("{{ reasoning_effort }}!", "low", "low!"), ("qwen3", "low", None)],
)
def test_reasoning_effort_goes_to_a_template_that_has_it(tiny_model, tmp_path, template, effort, written):
    source = (FOLDER / "qwen3.jinja").read_text()
    (tmp_path / "template.jinja").write_text(template.replace("qwen3", "") + source)
    model = Scripted(lambda _: [5], config=ModelConfig(name=tiny_model, chat_template=str(tmp_path / "template.jinja")))
    if written is None:
        with pytest.raises(openai.BadRequestError, match="no reasoning_effort of 'low'"):
            model.ask(ASKED, reasoning_effort=effort)
        return
    tokens = [model.ask(ASKED, **given).usage.prompt_tokens for given in ({}, {"reasoning_effort": effort})]
    assert tokens[0] < tokens[1]
    assert written in cached_format(model.config).decode(model.asked[-1][0])


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        *(({name: 0.5}, name) for name in ("min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")),
        ({"functions": [{"name": "a"}]}, "Send tools instead"),
        ({"response_format": {"type": "json_object"}}, "name it in tool_choice"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"temprature": 0}, "'temprature' is not supported"),
        ({"stream_options": {"continuous_usage_stats": True}}, "continuous_usage_stats"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "pay"}}}, "not in tools"),
        ({"stop": ""}, "stop"),
        ({"max_tokens": 0}, "max_tokens"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused_before_sampling(settings, cause):
    model = Scripted(None, load("qwen3"))
    with pytest.raises(openai.BadRequestError, match=cause):
        model.ask(ASKED, extra_body=settings)
    assert not model.asked


def test_a_setting_that_asks_for_no_change_is_accepted():
    neutral = {"min_p": 0, "repetition_penalty": 1.0, "logit_bias": {}, "functions": None, "user": "ann", "n": None}
    assert writing("qwen3", calling(7)).ask(ASKED, extra_body=neutral).choices


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("error", "status"), [(BudgetError("Spent."), 402), (ServiceError("Down."), 502)])
def test_a_failure_has_its_status_also_for_a_stream_and_is_not_retried(error, status, stream):
    def fail(_):
        raise error

    model = Scripted(fail, load("qwen3"))
    with pytest.raises(openai.APIStatusError, match=str(error)) as caught:
        model.client.with_options(max_retries=2).chat.completions.create(model="any", messages=ASKED, stream=stream)
    assert (caught.value.status_code, len(model.asked)) == (status, 1)


def test_frameworks_can_tell_a_prompt_that_is_too_long_and_a_route_that_is_missing():
    model = Scripted(None, load("qwen3"))
    with pytest.raises(openai.BadRequestError) as caught:
        model.ask([{"role": "user", "content": "a" * 8000}])
    assert caught.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="chat completions model"):
        model.client.responses.create(model="any", input="Hello")
    assert model.http.get("/v1/models", headers={"Origin": "http://127.0.0.1:1"}).status_code == 403
