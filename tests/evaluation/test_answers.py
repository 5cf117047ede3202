"""Reading numbers, reasoning and tool calls from generations, against the chat templates that TRL ships."""

import random
import re
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import cache
from importlib.metadata import distribution

import pytest

from crucible_hydra.chat.dialect import Dialect
from crucible_hydra.chat.template import Template
from crucible_hydra.evaluation.answers import final_number, without_reasoning
from crucible_hydra.evaluation.tool_calls import parse_tool_calls, same_calls

TEMPLATES = distribution("trl").locate_file("trl/chat_templates")
CALLING = [
    *("llama3_1", "llama3_2", "mistral_large_4", "gemma4", "gemma4_v10", "glm4moe", "glm5_3", "laguna", "lfm2_2_5"),
    *("lfm2_2_5_vl_v2", "olmo3_instruct", "deepseekv4_1_flash", "deepseekv3", "muse_spark", "inkling", "qwen2_5"),
    *("qwen3_coder_v2", "nemotron_3_nano", "gptoss"),
]
ONE_CALL_A_TURN = ("llama3_1", "llama3_2", "gptoss")
TURN_END = re.compile(r"(<\|(eot_id|eot|im_end|call|return|content_model_end_sampling)\|>|<turn\|>|</assistant>)\s*\Z")
ARGUMENTS = {
    "text": 'it\'s (a, b=2)\n"quoted"',
    "zip": "0150",
    "days": -3,
    "metric": True,
    "at": {"hours": [6, 18.5], "zone": "UTC", "exact": False, "until": None},
}
FORECAST = {"name": "get-forecast", "arguments": ARGUMENTS}
CLOCK = {"name": "clock", "arguments": {}}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#### 72\nChecked in 2 ways.", "72"),
        ("#### $1,072 for 3 days", "1072"),
        ("#### 7\nNo, wait.\n#### 8", "8"),
        ("#### 3 + 4 = 7", "7"),
        *[(f"#### {mark}\nChecked in 2 ways.\n", "72") for mark in ("72. ", "Answer: 72", "72, since x=3")],
        ("#### Step 1\nIt is 5.", "5"),
        ("#### 2. Add them\nIt is 5.", "5"),
        (r"So \boxed{72}. Checked in 2 ways.", "72"),
        (r"\boxed{x = \frac{3}{4}}, for 2 reasons", "0.75"),
        (r"Put it in \boxed{}: 9", "9"),
        (r"\boxed{-\$4}", "-4"),
        (r"\boxed{5 \text{ cm}^2}", "5"),
        (r"\boxed{90^{\circ}}", "90"),
        ("12 m²", "12"),
        ("4 is x_1", "4"),
        ("It is **7**.", "7"),
        *[(power, "1024") for power in ("2^{10}", "2^10", "2**10", "2¹⁰", r"\boxed{2^{10}}", "#### 2^(10)")],
        ("2^{100}", str(2**100)),
        ("-2^{-2}", "-0.25"),
        (r"1.5 \times 10^{3}", "1500"),
        (r"1\frac{1}{2}", "1.5"),
        (r"\frac12", "0.5"),
        ("1/2.5", "0.4"),
        *[(formula, None) for formula in (r"3\sqrt{2}", "sqrt(2)", r"\frac{\pi}{2}", r"2\pi", r"\log_2 8", "(1+2)^2")],
        *[(formula, None) for formula in ("2^{n}", "2^{1/2}", "9^{99999}", "0^0", r"\frac{1}{0}", r"#### 2\sqrt{3}")],
        (r"\boxed{(3, 4)}", None),
        (r"Of 4 options, \boxed{B}", None),
    ],
)
def test_the_final_number(text, expected):
    assert final_number(text) == (expected and Decimal(expected))


@pytest.mark.parametrize(
    "sentence",
    ["Close it with </think> and go on.", "The tag is </think>.", "Cut at `</think>`, then trim.", "Use </think>"],
)
def test_a_mention_of_the_closing_tag_marks_no_reasoning(sentence):
    assert without_reasoning(sentence) == sentence
    for reasoning in ("<think>Hm.</think>", "Hm\n</think>\n\n", "Hm. </think> ", f"{sentence}!\n</think>\n"):
        assert without_reasoning(reasoning + sentence) == sentence


@cache
def load(family):
    template = Template((TEMPLATES / f"{family}.jinja").read_text(), {"bos_token": "", "eos_token": ""}, date.today())
    return template, Dialect.of(template)


def generation(family, **answer):
    """What a model that follows the family's template writes, without the token that it stops at."""
    template, dialect = load(family)
    chat = [{"role": "user", "content": "QUESTION"}, dialect.adapt({"role": "assistant", "content": "", **answer})]
    prompt, whole = (template.render(part, None, prompt=len(part) == 1) for part in (chat[:1], chat))
    prompt, whole = (text.rpartition("QUESTION")[2] for text in (prompt, whole))
    shared = prompt if whole.startswith(prompt) else re.match(r"(?si).*?(model|assistant)(.?>)?", whole)[0]
    return TURN_END.sub("", whole.removeprefix(shared)).removesuffix("<\uff5cend\u2581of\u2581sentence\uff5c>")


def calling(family, *calls):
    return generation(family, tool_calls=[{"id": "abcdefghi", "type": "function", "function": call} for call in calls])


@pytest.mark.parametrize(
    "family", ["gemma4_v5", "mistral_large_4", "inkling", "muse_spark", "glm5_3", "deepseekv4_1_flash", "laguna"]
)
def test_each_familys_reasoning_is_left_out(family):
    text = generation(family, content="Six.", reasoning_content="Perhaps five.")
    assert "Perhaps" in text
    assert without_reasoning(text) == "Six."


@pytest.mark.parametrize("family", CALLING)
def test_each_familys_tool_calls_are_read(family):
    calls = parse_tool_calls(without_reasoning(calling(family, FORECAST)))
    assert same_calls(calls, [FORECAST])
    for change in ({"days": 3}, {"metric": 1}, {"text": "it"}, {"extra": 1}):
        assert not same_calls(calls, [FORECAST | {"arguments": ARGUMENTS | change}])
    several = [CLOCK] if family in ONE_CALL_A_TURN else [CLOCK, FORECAST, CLOCK]
    assert same_calls(parse_tool_calls(without_reasoning(calling(family, *several))), several)
    with pytest.raises(ValueError, match=r"."):
        parse_tool_calls(calling(family, FORECAST).partition("0150")[0])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('<|python_tag|>search.call(query="a")', [{"name": "search", "arguments": {"query": "a"}}]),
        ('<|python_tag|>{"type": "function", "name": "clock", "parameters": {}}', [CLOCK]),
        ('[TOOL_CALLS] [{"name": "clock", "arguments": {}}]', [CLOCK]),
        ('{"name": "Ada", "born": 1815}', []),
        ("Call clock() for that.", []),
    ],
)
def test_other_spellings_and_answers_that_only_resemble_a_call(text, expected):
    assert same_calls(parse_tool_calls(text), expected)


def test_a_garbled_generation_raises_nothing_unexpected():
    chance = random.Random(0)
    texts = [calling(family, FORECAST) for family in CALLING]
    texts += [r"#### -1,250.5e3/7 \boxed{2\frac{1.5}{3,000}^{-2} \times 10^{4}} 0.5^2 \sqrt[3]{8} 3²"] * 10
    for text in texts * 40:
        start, end = sorted(chance.randrange(len(text)) for _ in range(2))
        garbled = text[:start] + chance.choice(["", ".", ",", "0", "{", "'", text[start:end] * 2]) + text[end:]
        assert (final_number(garbled) or Decimal(0)).is_finite()
        with suppress(ValueError):
            assert all(isinstance(call.name, str) for call in parse_tool_calls(without_reasoning(garbled)))
