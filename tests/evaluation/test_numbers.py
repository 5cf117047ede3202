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
    ],
)
def test_the_final_number(text, expected):
    assert final_number(text) == (expected and Decimal(expected))


def test_a_garbled_generation_raises_nothing_unexpected():
    chance = random.Random(0)
    text = r"#### -1,250.5e3/7 \boxed{2\frac{1.5}{3,000}^{-2} \times 10^{4}} 0.5^2 \sqrt[3]{8} 3²"
    for _ in range(400):
        start, end = sorted(chance.randrange(len(text)) for _ in range(2))
        garbled = text[:start] + chance.choice(["", ".", ",", "0", "{", "'", text[start:end] * 2]) + text[end:]
        assert (final_number(garbled) or Decimal(0)).is_finite()
