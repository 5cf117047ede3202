import functools
import json
import math
import sys
import threading
from statistics import fmean

import numpy as np
import pytest
from sklearn.metrics import f1_score

from crucible_hydra.chat.reply import Reply
from crucible_hydra.config.schema import Config
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError, CrucibleError
from crucible_hydra.evaluation.labels import Labels
from crucible_hydra.evaluation.results import row_scores
from crucible_hydra.evaluation.scorers import BUILT_IN_SCORERS, Answer, load_scorers
from tests.chat.templates import load, turn_ids

ARGUMENTS = {
    "city": "Oslo\nNorway",
    "zip": "0150",
    "days": 3,
    "code": "150",
    "metric": True,
    "unit": None,
    "at": {"hours": [6, 18.5]},
}
FORECAST = {"name": "forecast", "arguments": ARGUMENTS}
CLOCK = {"name": "clock", "arguments": {}}


def answer(reply, reference, calls=(), **case):
    return Answer.of(Case(0, [], "", reference, calls, **case), reply)


def mean(scores):
    return fmean(scores.per_example)


def score(spec, *answers):
    return load_scorers([spec])[0].score(answers)


@pytest.mark.parametrize(
    ("scorer", "text", "reference", "expected"),
    [
        ("exact_match", " billing\n", "billing", 1),
        ("exact_match", "Billing", "billing", 0),
        ("contains", "That is for Billing.", "billing", 1),
        ("contains", "bill", "billing", 0),
        ("contains", "anything", "", 0),
        ("contains", "<think>billing?</think>sales", "billing", 0),
        ("contains", "<think>billing, or perhaps", "billing", 0),
        ("contains", "<|channel|>analysis<|message|>billing, or perhaps", "billing", 0),
        ("exact_match", "Write <think>x</think> first", "Write <think>y</think> first", 0),
        ("numeric", "2 boxes cost $1,250.00.", "2 * 625 = <<2*625=1250>>1250\n#### 1,250", 1),
        ("numeric", "18, or rather 19", "#### 18", 0),
        ("numeric", "It falls to -$4", "-4", 1),
        ("numeric", "It falls to \u22124", "4", 0),
        ("numeric", "pages 3-4", "4", 0),
        ("numeric", "1,2,3", "3", 0),
        ("numeric", "about .5", "1/2", 1),
        ("numeric", r"\boxed{-\dfrac{1}{2}}", "-0.5", 1),
        ("numeric", r"\boxed{1{,}250}", "1250", 1),
        ("numeric", r"$1,\!250\,000$", "1250000", 1),
        ("numeric", "So...5", "5", 1),
        ("numeric", "1.5e3", "1500", 1),
        ("numeric", "7/0", "0", 0),
        ("numeric", "12345678901234567891", "12345678901234567890", 0),
        ("numeric", "none", "none", None),
        ("json_match", '```json\n{"b": [1.0, null], "a": "x"}\n```', '{"a": "x", "b": [1, null]}', 1),
        ("json_match", '{"a": [true]}', '{"a": [1]}', 0),
        ("json_match", "[1, 2]", "[2, 1]", 0),
        ("json_match", '{"a": 1, "b": 2}', '{"a": 1}', 0),
        ("json_match", "not JSON", "not JSON", 0),
    ],
)
def test_one_answer(scorer, text, reference, expected):
    assert score(scorer, answer(text, reference)).per_example == [expected]


@pytest.mark.parametrize("scorer", [name for name in BUILT_IN_SCORERS if name != "judge"])
@pytest.mark.parametrize(
    "reasoning",
    [
        "<think>\nIs it 8? <tool_call>\n</think>\n\n",
        "The prompt opened this block: 8.\n</think>\n\n",
        "<|channel|>final<|message|>",
        "<|channel|>analysis<|message|>Is it 8?<|end|><|start|>assistant<|channel|>final<|message|>",
    ],
)
def test_reasoning_is_ignored_on_either_side(scorer, reasoning):
    assert mean(score(scorer, answer(reasoning + "7", "7"), answer("7", reasoning + "7"))) == 1


@pytest.mark.parametrize("scorer", ["exact_match", "contains", "numeric", "math", "rouge_l", "token_f1"])
def test_any_of_a_list_of_references_is_right(scorer):
    answers = [answer(text, '["12", "13"]', references=["12", " 13"]) for text in ("12", "13", "14", '["12"]')]
    assert score(scorer, *answers[:3]).per_example == [1, 1, 0]
    assert load_scorers([scorer])[0].problem(answers) is None
    assert mean(score(scorer, answers[3])) < 1


def test_an_answer_that_is_a_list_is_held_to_the_whole_list():
    whole = answer('["a", "b"]', '["a", "b"]', references=["a", "b"])
    assert [mean(score(name, whole)) for name in ("exact_match", "json_match", "token_f1")] == [1, 1, 1]
    assert "exact_match accepts any" in load_scorers(["macro_f1"])[0].problem([whole])


@pytest.mark.parametrize(
    ("scorer", "begun", "written", "reference", "expected"),
    [
        ("numeric", "Step 1:", " no idea", "1", 0),
        ("numeric", "Step 1:", " 24", "24", 1),
        ("numeric", "So \\boxed{", "24}, in 2 ways", "24", 1),
        ("contains", "Billing or sales? It is", " sales", "billing", 0),
        ("exact_match", "The team is", " sales", "sales", 1),
        ("json_match", '{"a":', " 1}", '{"a": 1}', 1),
    ],
)
def test_only_what_the_model_adds_to_a_begun_turn_earns_a_score(scorer, begun, written, reference, expected):
    assert mean(score(scorer, answer(Reply(begun + written, begun=begun), reference))) == expected


def test_a_stored_run_goes_on_without_its_formula_references():
    [numeric] = load_scorers(["numeric"])
    answers, stored = [Answer("9", "6+9i"), Answer("9", "9")], Config().with_values({"data.rules": 1})
    assert "math" in numeric.configured(Config(), 1).problem(answers)
    assert numeric.configured(stored, 1).problem(answers) is None
    scores = numeric.score(answers)
    assert (scores.per_example, scores.faults) == ([None, 1], {"formula_references": [0]})


def test_invalid_json_is_counted():
    scores = score("json_match", *(Answer(text, "[]") for text in ("[]", "[1]", "NaN", "[" * 100_000)))
    assert (mean(scores), scores.faults) == (0.25, {"invalid_json": [2, 3]})


def test_numeric_reads_every_gsm8k_answer(shared_data):
    solutions = [json.loads(line)["answer"] for line in (shared_data / "gsm8k_test.jsonl").read_text().splitlines()]
    results = [int(solution.rpartition("####")[2].replace(",", "")) for solution in solutions]
    for error, expected in ((0, 1), (1, 0)):
        answers = [Answer(f"So it is {n + error}.", text) for n, text in zip(results, solutions, strict=True)]
        assert mean(score("numeric", *answers)) == expected


def test_macro_f1_agrees_with_scikit_learn():
    generator = np.random.default_rng(0)
    references = generator.choice(list("abcd"), 200, p=[0.6, 0.2, 0.15, 0.05]).tolist()
    texts = generator.choice(["a", "b", "c", "no such label"], 200).tolist()
    scores = score("macro_f1", *map(Answer, texts, references))

    per_class = f1_score(references, texts, labels=list("abcd"), average=None)
    assert Labels(texts, references).macro_f1(np.ones(200)) == pytest.approx(per_class.mean())
    table = Labels(texts, references).table()
    assert [row["f1"] for row in table] == pytest.approx(sorted(per_class))
    assert table[0] == {"label": "d", "precision": None, "recall": 0, "f1": 0, "support": references.count("d")}
    assert len(scores.faults["invalid_labels"]) == texts.count("no such label")
    assert scores.per_example == [text == reference for text, reference in zip(texts, references, strict=True)]


def generation(template, calls):
    """What a model that follows this real chat template writes for these calls."""
    turn = {"role": "assistant", "content": "", "tool_calls": [{"function": call} for call in calls]}
    return load(template).reply(*turn_ids(load(template), [{"role": "user", "content": "Well?"}, turn]), [])


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "qwen3_6", "qwen3_8", "gptoss"])
def test_tool_calls_as_real_templates_write_them(template):
    wrong = [
        [],
        [FORECAST, FORECAST],
        [{**FORECAST, "name": "other"}],
        *([{**FORECAST, "arguments": ARGUMENTS | change}] for change in ({"days": 4}, {"metric": 1}, {"extra": 1})),
    ]
    text = generation(template, [FORECAST])
    scores = score("tool_call_match", *(answer(text, "", calls) for calls in ([FORECAST], *wrong)))
    assert scores.per_example == [1] + [0] * len(wrong)
    assert scores.faults == {"invalid_tool_calls": []}


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think"])
def test_parallel_calls_match_in_any_order(template):
    text = generation(template, [CLOCK, FORECAST])
    assert score("tool_call_match", answer(text, "", [FORECAST, CLOCK]), answer(text, "", [CLOCK])).per_example == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "clock", "arguments": {}}',
        '{"name": "clock",}</tool_call>',
        '["clock"]</tool_call>',
        '{"name": "clock", "arguments": []}</tool_call>',
        "<function=clock><parameter=zone>UTC</function></tool_call>",
    ],
)
def test_a_malformed_call_is_wrong_and_counted(body):
    scores = score("tool_call_match", answer(f"<tool_call>{body}", "", [CLOCK]), answer(f"<tool_call>{body}", ""))
    assert (mean(scores), scores.faults) == (0, {"invalid_tool_calls": [0, 1]})


def length_ratio(answer, reference):
    return len(answer) / len(reference)


@pytest.mark.parametrize("spec", [length_ratio, "tests.evaluation.test_scorers.length_ratio"])
def test_own_function(spec):
    [scorer] = load_scorers([spec])
    scores = scorer.score([answer("<think>Hm.</think>a", "ab"), Answer("ab", "ab")])
    assert (scorer.name, mean(scores), scores.per_example) == ("length_ratio", 0.75, [0.5, 1])
    with pytest.raises(CrucibleError, match=r"length_ratio raised ZeroDivisionError.* row 41 \('Why\?'\)"):
        scorer.score([Answer("a", "a", row=7), Answer("a", "", row=41, prompt="Why?")])


@pytest.mark.parametrize("result", [math.nan, math.inf, "1", [1]])
def test_own_function_must_return_a_finite_number(result):
    with pytest.raises(CrucibleError, match=r"lambda returned .* row 0"):
        score(lambda answer, reference: result, Answer("a", "a"))


@pytest.mark.parametrize("result", [True, np.True_, np.float32(1), 1])
def test_own_function_may_return_any_kind_of_number(result):
    assert json.dumps(score(lambda answer, reference: result, Answer("a", "a")).per_example) == "[1.0]"


@pytest.mark.parametrize(
    ("function", "given"),
    [
        (lambda prediction, answer: (prediction, answer), ("text", "gold")),
        (lambda text, expected=None, strict=False: (text, expected, strict), ("text", "gold", False)),
        (lambda *texts, **others: (*texts, *others), ("text", "gold")),
        (lambda answer: (answer,), ("text",)),
        (lambda prompt, answer, strict=False: (prompt, answer, strict), ("Why?", "text", False)),
        (lambda answer, row, gold: (answer, row, gold), ("text", {"id": 3}, "gold")),
        (lambda answer, limit, strict=1, prompt="": (answer, limit, strict, prompt), ("text", "gold", 1, "Why?")),
        (lambda *, row, reference, answer: (row, reference, answer), ({"id": 3}, "gold", "text")),
    ],
)
def test_own_function_gets_what_its_parameters_ask_for(function, given):
    @functools.wraps(function)
    def gets_them(*arguments, **keywords):
        return function(*arguments, **keywords) == given

    [scorer] = load_scorers([gets_them])
    assert mean(scorer.score([Answer("text", "gold", prompt="Why?", columns={"id": 3})])) == 1
    assert bool(scorer.problem([Answer("", "", has_reference=False)])) == ("gold" in given)


def test_none_means_that_a_scorer_does_not_apply():
    scores = score(lambda answer: len(answer) or None, Answer("abc", ""), Answer("", ""), Answer("a", ""))
    assert scores.per_example == [3, None, 1] and row_scores("own", scores.per_example, 1) == {"own": 2}
    assert score(lambda answer: None, Answer("a", "")).per_example == [None]


def test_a_scorer_that_hangs_or_exits_is_an_error():
    released, config = threading.Event(), Config().with_values({"trainer.plugin_timeout_s": 0.01})
    [hanging] = load_scorers([lambda answer: released.wait()])
    with pytest.raises(CrucibleError, match=r"did not return .* row 5.*trainer.plugin_timeout_s"):
        hanging.configured(config, 1).score([Answer("a", "a", row=5)])
    released.set()
    with pytest.raises(CrucibleError, match=r"raised SystemExit\(3\) on row 5"):
        score(lambda answer: sys.exit(3), Answer("a", "a", row=5))


@pytest.mark.parametrize(
    ("text", "reference", "rouge_l", "token_f1"),
    [
        ("The cat sat, on the mat!", "the cat sat on the mat", 1, 1),
        ("mat on cat", "cat on mat", 1 / 3, 1),
        ("a a a b", "a c", 1 / 3, 1 / 3),
        ("\u041a\u043e\u0442 \u0441\u043f\u0438\u0442", "\u043a\u043e\u0442 \u0435\u0441\u0442", 0.5, 0.5),
        ("\u732b\u5728\u7761\u89c9", "\u72d7\u5728\u7761\u89c9", 0.75, 0.75),
        ("\u0915\u093f\u0924\u093e\u092c", "\u0915\u093e\u0924\u093f\u092c", 0, 0),
        ("cafe\u0301", "caf\u00e9", 1, 1),
        ("caf\u00e8", "caf\u00e9", 0, 0),
        ("", "anything", 0, 0),
        ("+", "-", 0, 0),
        ("+", "+", 1, 1),
    ],
)
def test_word_overlap(text, reference, rouge_l, token_f1):
    found = [mean(score(name, Answer(text, reference))) for name in ("rouge_l", "token_f1")]
    assert found == pytest.approx([rouge_l, token_f1])


def loss(answer, reference):
    return 0


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["exact"], "unknown. Use one of exact_match"),
        (["numeric", "numeric"], "two scorers are named numeric"),
        (["perplexity"], "always measured"),
        ([loss], "Rename"),
        (["math.pi"], "not a function"),
        (["os.getcwd"], r"takes \(answer, reference\)"),
    ],
)
def test_bad_specs(specs, message):
    with pytest.raises(ConfigError, match=f"eval.scorers: .*{message}"):
        load_scorers(specs)


@pytest.mark.parametrize(
    ("name", "good", "message"),
    [
        ("numeric", Answer("", "#### 4"), "2 of 2 have none (first: row 0, 'prose'); the scorer math"),
        ("json_match", Answer("", "{}"), "first: row 0, 'prose'"),
        ("tool_call_match", Answer("", "", [CLOCK]), "calls a tool"),
    ],
)
def test_unusable_references_are_found_up_front(name, good, message):
    [scorer] = load_scorers([name])
    assert scorer.problem([good]) is None
    assert message in scorer.problem([Answer("", "prose")] * 2)
