"""The number that a text gives as its answer."""

import re
import unicodedata
from decimal import Context, Decimal, localcontext

_BRACED = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_MARKED = re.compile(
    rf"""
    \\(?:boxed|fbox)\s*(?!\{{\s*\}})(?P<boxed>{_BRACED})
    | \#{{4}}(?![ ]\d+[.)][ ]+\S.*\n)               # A numbered Markdown heading marks nothing.
      (?=\s*(?i:(?:final[ ])?answer:\s*)?(?P<line>[$€£*(\\ ]*(?:[-\u2212.\d]|[dt]?frac|sqrt).*))
    """,
    re.VERBOSE,
)
_LATEX_SEPARATOR = re.compile(r"\{,\}|,\\!|\\,")
_LATEX_FRACTION = re.compile(r"(?<!\d)(\d{1,9} ?)?\\[dt]?frac *(\{-?[\d,.]+\}|\d) *(\{0*\.?0*[1-9][\d,.]*\}|[1-9])")
_SUPERSCRIPT = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_ARGUMENT = rf"(?:{_BRACED}|\([^()]*\)|-?\d+(?:\.\d+)?|[a-zA-Z])"
_NUMBER = re.compile(
    rf"""
    (?P<script>(?<=[^\W\d]|\}})[_^]{_ARGUMENT})     # The 2 of cm^2 or x_2 is no number of its own.
    | (?P<formula>                                  # Nor are the digits inside what we do not evaluate.
        (?:\\(?:[dt]?frac|binom)\s*{_BRACED}|\\(?:sqrt|log|ln|sin|cos|tan)(?:\[\d+\]|_{_ARGUMENT})?|\u221a|sqrt|\)\^)
        \s*{_ARGUMENT}(?:/\d+)?
        | (?<=\d)[ ]?(?:\\pi\b|\u03c0)(?:/\d+)? | (?:\\pi|\u03c0)/\d+
    )
    | (?P<minus>(?<![\w)])[-\u2212](?:\\?[$€£])?)?  # The dash in 3-4 is not a sign.
      (?P<digits>{_DIGITS}|(?<![\w.])\.\d+)
      (?:(?P<exponent>[eE][-+]?\d{{1,3}})(?!\d)|/(?=0*\.?0*[1-9])(?P<denominator>{_DIGITS}))?
      (?P<times_ten>\s*(?:\\times|\\cdot|[x*\u00d7])\s*10(?=\^|\*\*\d))?
      (?:(?:\^(?!\{{?\\circ)|\*\*(?=\d))(?P<power>{_ARGUMENT}))?
    """,
    re.VERBOSE,
)
_WHOLE_POWER = re.compile(r"[{(]?\s*([-+]?\d{1,3})\s*[})]?")
_PRECISION = 400


def final_number(text: str) -> Decimal | None:
    """The number in the last `\\boxed{}` or after the last `####`, or else the last one.

    Fractions and whole powers are evaluated. A formula in that place, such as a root, gives None.
    """
    marks = list(_MARKED.finditer(text))
    if not marks:
        numbers = _numbers(text)[-1:]
    elif boxed := marks[-1]["boxed"]:
        numbers = _numbers(boxed.rpartition("=")[2])
    else:
        first_clause = re.split(r"[,.;] ", marks[-1]["line"])[0]
        numbers = _numbers(first_clause.rpartition("=")[2])
        numbers = [None] if None in numbers[1:2] else numbers[:1]  # The 2 of 2\pi is not the answer.
    return numbers[0] if len(numbers) == 1 else None


def _numbers(text: str) -> list[Decimal | None]:
    text = _LATEX_FRACTION.sub(_plain_fraction, _LATEX_SEPARATOR.sub(",", text))
    text = _SUPERSCRIPT.sub(lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}", text)
    return [_value(match) for match in _NUMBER.finditer(text) if not match["script"]]


def _plain_fraction(match: re.Match[str]) -> str:
    whole, above, below = ((part or "").strip("{} ").replace(",", "") for part in match.groups())
    if whole and above.isdecimal() and below.isdecimal():
        above = f"{Decimal(whole) * Decimal(below) + Decimal(above):f}"
    elif whole:
        return match[0]
    return f"{above}/{below}"


def _value(match: re.Match[str]) -> Decimal | None:
    power = _WHOLE_POWER.fullmatch((match["power"] or "1").replace("\u2212", "-"))
    if match["formula"] or power is None or (match["power"] and match["denominator"]):
        return None
    with localcontext(Context(prec=_PRECISION, traps=[])):
        number = Decimal(match["digits"].replace(",", "") + (match["exponent"] or ""))
        if match["denominator"]:
            number /= Decimal(match["denominator"].replace(",", ""))
        elif match["power"]:
            number = number.scaleb(int(power[1])) if match["times_ten"] else number ** int(power[1])
    if not number.is_finite():
        return None
    return number.copy_negate() if match["minus"] else number
