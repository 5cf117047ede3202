import random
from decimal import Decimal

import pytest

from crucible_hydra.evaluation.numbers import final_number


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
        *[(f"{mark}\nI checked it 2 ways.", "31") for mark in ("<answer>31</answer>", "<ANSWER> $31 </ANSWER>")],
        *[(f"{mark} I checked it 2 ways.", "31") for mark in ("The answer is 31.", "**Final answer:** 31 cups.")],
        (r"<answer>Of 4 parts, \boxed{31}</answer> 2", "31"),
        ("Use <answer> tags: <answer>31</answer>", "31"),
        ("Answer: 3 boxes hold 4 each, so 12", "12"),
        (r"$\boxed{27}$ and $\boxed{64}$", None),
        (r"Not \boxed{27}. It is \boxed{64}.", "64"),
        *[
            (text, "12")
            for text in ("After step 3, 12 remain.", "3 x 4 = 12", "3 cups + 9 cups = 12 cups", "It is 12!")
        ],
        *[(text, "12") for text in ("5 + 5 = 10, 10 + 2 = 12.", "So x = 24 / 2 = 12, I think.", "a 12-year-old")],
        *[
            (text, "12")
            for text in ("$12/hour", "It is 12 m.", "$12 a day", "Left:\n- 12 apples", "(total = 12)", "*12*")
        ],
        *[
            (text, "12")
            for text in ("Step 1: 12", "the 12th", "\u7b54\u6848\u662f12\u4e2a", r"\frac{x}{2} is half, so \(12\)")
        ],
        (r"\begin{align*} y &= 3 \cdot 4 \\ &= 12 \end{align*}", "12"),
    ],
)
def test_the_final_number(text, expected):
    assert final_number(text) == (expected and Decimal(expected))


PLACES = ["{}", "So we get {}.", "It is ${}$ in all", "Of 3, \\boxed{{{}}} in 2 ways", "<answer>{}</answer> 2"]
SPELLINGS = {
    "3.5": ["3 1/2", r"3\frac12", r"3 \tfrac{1}{2}", "3\u00bd", "7 / 2", "x = 3.50", r"\mathbf{3.5}", "3.5cm"],
    "-8": ["\u20138", "\u22128", "- 8", r"-\$8", r"\theta = -8^\circ", r"-8 \text{ m}", r"\frac{-16}{2}", "f(2) = -8"],
    "10080": [r"10,\!080", "10{,}080", r"10\,080", r"10080 \mbox{ inches}^2", r"10080\%", "+10080"],
}
FORMULAS = [
    *(
        "t^2 - 1",
        "t^2",
        "x + y - 2 = 0",
        "x^2 = 4",
        "y = 2x + 3",
        "6n",
        "6 n",
        "6ab",
        "n/2",
        "2k+2",
        "(a+5)(b+2)",
        "p - q",
    ),
    *(
        r"\pm 7",
        "\u00b17",
        "4 + 3i",
        "6+9i",
        "3i",
        "1 + 2",
        "3 - 4",
        "x < 3",
        r"x \le 3",
        "f(3)",
        "|-3|",
        "e^2",
        "2 pi",
    ),
    *("27 and 64", "2 or 3", r"2 \text{ or } 3", "x = 2, y = 3", "1, -2", "3, 5, 7", "(3, 4)", "[2,5)", r"(2,\infty)"),
    *(
        "101_2",
        "101_{2}",
        "101\u2082",
        "4:30",
        "3 : 4",
        r"0.\overline{3}",
        r"\frac{x}{2}",
        r"\frac{20}{\pi}",
        r"\binom{5}{2}",
    ),
    *(
        r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}",
        r"\frac{\sqrt{3}}{3}",
        r"\sqrt[3]{2}",
        "\u221a2",
        r"2 \cdot 3",
        "1/2/2020",
    ),
]


@pytest.mark.parametrize("place", PLACES)
def test_each_spelling_of_a_number_is_read_and_no_formula_is(place):
    read = {text: final_number(place.format(text)) for texts in [*SPELLINGS.values(), FORMULAS] for text in texts}
    expected = {text: Decimal(value) for value, texts in SPELLINGS.items() for text in texts} | dict.fromkeys(FORMULAS)
    assert read == expected


def test_a_garbled_generation_raises_nothing_unexpected():
    chance = random.Random(0)
    text = r"#### -1,250.5e3/7 \boxed{2\frac{1.5}{3,000}^{-2} \times 10^{4}} 0.5^2 \sqrt[3]{8} 3²"
    for _ in range(400):
        start, end = sorted(chance.randrange(len(text)) for _ in range(2))
        garbled = text[:start] + chance.choice(["", ".", ",", "0", "{", "'", text[start:end] * 2]) + text[end:]
        assert (final_number(garbled) or Decimal(0)).is_finite()
