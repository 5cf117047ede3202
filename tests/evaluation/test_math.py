import json
from concurrent.futures import ThreadPoolExecutor

from crucible_hydra.evaluation import formulas
from crucible_hydra.evaluation.scorers import Answer, load_scorers

[MATH] = load_scorers(["math"])
EQUAL = [
    *(("4 + 3i", r"So \boxed{3i+4}."), ("t^2 - 1", "(t-1)(t+1)"), ("t^2 - 1", "It expands to $t^2-1$.")),
    *((r"\pm 7", r"\boxed{7, -7}"), ("27 and 64", r"$\boxed{64}$ and $\boxed{27}$"), ("110_2", r"\boxed{110_{2}}")),
    *(
        (r"\sqrt{8}", r"<answer>2\sqrt2</answer> by 2 ways"),
        (r"\sqrt{4}", "So it is 2 cups."),
        ("2", r"\boxed{\sqrt4}"),
    ),
    *(("x + y - 2 = 0", r"\boxed{y = 2 - x}"), ("2x+3", "y = 2x + 3"), (r"\frac13", "0.333333"), ("1/2", r"50\%")),
    *((r"\text{east}", r"\boxed{\text{East}}"), ("east", "east"), (r"2\pi", r"\boxed{2\pi \text{ cm}}")),
    (r"Halve it: $\boxed{\left( 3, \frac{\pi}{2} \right)}.$", r"\boxed{(3, \pi/2)}"),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", r"\boxed{\begin{pmatrix}1\\4/2\end{pmatrix}}"),
    ("2 * 625 = <<2*625=1250>>1250\n#### 1,250", "It costs $1250."),
    *(("4:30", "It ends at 04:30."), (r"\text{4:30 p.m.}", r"\boxed{16:30}"), ("4:30 PM", "4:30"), ("4:00", "4:00")),
    *(("2:3", r"\boxed{4 : 6}"), ("3:10", r"\frac{3}{10}"), ("1:2:3", "2:4:6"), (r"05\!:\!00", "5:00 am")),
]
UNEQUAL = [
    *(("t^2 - 1", r"\boxed{1}"), ("1", "t^2 - 1"), ("1", "It is t^2 - 1."), ("6", r"\boxed{6n}"), ("6", r"\boxed{6m}")),
    *(("x + 2t", "x + 2"), ("0", r"\boxed{7x - y + 9 = 0}"), (r"\pm 7", "7"), ("27 and 64", r"\boxed{64}")),
    *(("101_2", "101_3"), ("1e-7", "2e-7"), ("east", "seat"), ("[2,5)", "(2,5)"), ("3", r"\boxed{3} or \boxed{4}")),
    *(
        ("x", ""),
        ("x", r"\boxed{\frac{}"),
        (r"\sqrt2", r"Not \boxed{\sqrt2}. It is \boxed{\sqrt3}."),
        ("10", "0.1"),
        ("0.5", "5% off leaves 50"),
    ),
    *(("4:30", "2:15"), ("4:30", r"\frac{2}{15}"), ("4:00", "5:00"), ("4:30 pm", "4:30 am"), ("1:2:3", "1:3:2")),
    *(("0:15", "0:45"), ("1:02:03", "1:6"), ("4:30", r"\boxed{4:30 \text{ or } 5:30}")),
    *(("4:30", r"\boxed{5:30} or \boxed{4:30}"), ("1:2", r"\boxed{1:2x}")),
]


def verdicts(pairs):
    return dict(zip(pairs, MATH.score([Answer(text, gold) for gold, text in pairs]).per_example, strict=True))


def test_formulas_are_compared_from_any_thread():
    with ThreadPoolExecutor() as threads:
        found = threads.submit(verdicts, EQUAL + UNEQUAL).result()
    assert found == dict.fromkeys(EQUAL, 1) | dict.fromkeys(UNEQUAL, 0)


def test_the_known_failures_of_numeric_are_right_or_sent_to_math(shared_data):
    [numeric] = load_scorers(["numeric"])
    for path in (shared_data.parent / "cases").glob("numeric_*.jsonl"):
        for row in map(json.loads, path.read_text().splitlines()):
            answers, right = [Answer(row["reply"], row["answer"])], [row["right"]]
            assert MATH.score(answers).per_example == right, row
            assert "math" in (numeric.problem(answers) or "") or numeric.score(answers).per_example == right, row


def test_a_check_that_never_ends_is_wrong_and_counted(monkeypatch):
    monkeypatch.setattr(formulas, "TIMEOUT_S", 0.5)
    scores = MATH.score([Answer(r"\boxed{9^{9^{9^{9}}}}", r"\sqrt2"), Answer("7", "7")])
    assert (scores.per_example, scores.faults) == ([0, 1], {"math_timeouts": [0]})
