"""The number that a text gives as its answer. A formula, or several numbers, is none.

The text is cut into tokens, each of a kind that one character names, and patterns over those characters find the
stretches of mathematics and tell which of them state a number.
"""

import re
import unicodedata
from decimal import Context, Decimal, localcontext

_BRACED = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_MARK = re.compile(
    rf"""
    \\(?:boxed|fbox)\s*(?!\{{\s*\}})(?P<boxed>{_BRACED})
    | (?i:<(?P<tag>(?:final_)?answer)>(?P<tagged>(?:(?!<(?P=tag)>)[\s\S])*?)</(?P=tag)>)
    | \#{{4}}(?![ ]\d+[.)][ ]+\S.*\n)               # A numbered Markdown heading marks nothing.
      (?=\s*(?i:(?:final[ ])?answer:\s*)?(?P<line>[$€£*(\\ ]*(?:[-\u2212\u2013.\d]|[dt]?frac|sqrt|pm|pi).*))
    """,
    re.VERBOSE,
)
_JOINED_MARKS = re.compile(r"[\s$\\()]*(?:,|,? ?(?:\\text\{)? ?(?:and|or) ?\}?)[\s$\\()]*")
# Working may follow "Answer:" too, so it marks only a number that ends the sentence.
_STATED = re.compile(
    r"(?i)\banswer\**(?: is:?|:)[\s*]*([-\u2212\u2013$€£]{0,2}\d[\d,./]*?)(?: ?%| \w+)?\**(?:\.(?!\d)|$)", re.M
)

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
_NUMBER = re.compile(
    rf"""
    (?:(?P<whole>\d{{1,9}})[ ](?=\d+/[1-9]))?
    (?P<digits>{_DIGITS}|(?<![\w.])\.\d+)
    (?:(?P<exponent>[eE][-+]?\d{{1,3}})(?!\d)|[ ]?/[ ]?(?P<denominator>{_DIGITS}))?
    (?P<times_ten>\s*(?:\\times|\\cdot|[x*\u00d7])\s*10(?=\^))?
    (?:\^(?P<power>[-+]?\d{{1,3}}(?![\d.]\d|\d)|\{{\s*[-+]?\d{{1,3}}\s*\}}|\([-+]?\d{{1,3}}\)))?
    """,
    re.VERBOSE,
)
_UNITS = "st|nd|rd|th|[ckm]m|[km]?g|m[lLs]|[kK]m?ph|mph|ft|yd|mi|lbs?|oz|hrs?|mins?|secs?|[ap]m|[KMGT]B"
_FUNCTIONS = "pi|sqrt|a?sin|a?cos|a?tan|cot|log|ln|exp|mod"
_GREEK = "alpha|beta|gamma|delta|theta|lambda|mu|sigma|phi|omega"
_BREAKS = r"[\\\[\]]|q?quad|therefore|implies|[Rr]ightarrow|(?:begin|end)\{(?:align|eq)[^{}]*\}"
_SQUARED = r"(?:\s?\^\{?[23]\}?)?"
_KINDS = {
    "n": _NUMBER.pattern,
    ".": rf"\n|</?[a-zA-Z]\w+>|[-=]{{1,2}}>|\\(?:{_BREAKS})",
    ",": r"[,;]",
    "&": r"\b(?:and|or)\b",
    "=": r"=|\u2248|\\approx",
    "o": r"(?<=[\w)][ ])x(?=[ ]+[\d(])|(?<=\d)x(?=\d)|(?<=\d):(?=\d)|[ ]:[ ](?=\d)|\\(?:times|cdot|div)(?![a-z])",
    "f": rf"(?:{_FUNCTIONS})(?![a-zA-Z])|[\u03c0\u221a\u221e]",
    "a": rf"(?<=\d)(?!(?:{_UNITS})\b)[a-zA-Z]{{1,3}}\b",
    "w": rf"""
        (?:/[ ]?(?=[a-zA-Z]{{2}}|[hs]\b)|(?<=\d)-(?=[a-zA-Z]{{2}}))?
        (?:[^\W\d_]{{2,}}|[^\W\d_a-zA-Z\u0370-\u03ff]
            |(?<=/)[hs]|(?<=\d[ ])[mgshlLKCFNJVW]\b|(?<=\d)g     # Units of one letter.
            |[aAI](?=[ ](?:[a-z]{{2}}|\d)|'[a-z]))               # Words of one letter.
        (?:'[a-z]+|-(?=\w)|(?<=[ap])\.m\.)?{_SQUARED}
    """,
    "v": rf"(?:[^\W\d_]|\\(?:{_GREEK})\b)(?:_(?:\w|\{{\w+\}}))?",
    "c": r"\\[a-zA-Z]+",
    "-": r"-",
    "!": r"!",
    "+": r"\+",
    "*": r"[*/^_<>|\u00b1\u2213\u00d7\u00f7\u00b7\u2264\u2265\u2260]",
    "(": r"[(\[{]",
    ")": r"[)\]}]",
    " ": r"[^\S\n]|\\",
    "?": r".",
}
"""n is a number, w a word, v a variable and a one that follows a digit, f and c functions, o and * operators."""
_TOKEN = re.compile("|".join(f"(?P<kind{at}>{pattern})" for at, pattern in enumerate(_KINDS.values())), re.VERBOSE)
_KIND_OF = {f"kind{at}": kind for at, kind in enumerate(_KINDS)}
_STRETCH = re.compile(r"[nvafco*+=(),&!-]+")
_IS_MATHEMATICS = re.compile(r"[nfc]|v[o*+-]v")
# What a number may be said to equal: a name, or arithmetic, which may follow the result of an earlier sum.
_LEFT_SIDE = re.compile(r"v(?:\([nv]\))?|(?:-?n,(?=.*[o*+-].))?[nfco*+()!-]*")

_PLAINER = [
    (re.compile(pattern), plain)
    for pattern, plain in (
        (r"<<[^<>]*>>", ""),  # GSM8K's calculator notes.
        (r"(?<=\d)(?:\{,\}|,\\!\s*|\\,|[\u202f\u2009])(?=\d{3})", ","),
        (r"(?<=[\d)])\*\*(?=[\d(])", "^"),
        (r"(?m)^[ ]*[-*][ ](?=.*[a-zA-Z]{2})|\*\*|(?<!\S)\*(?=\S)|(?<=\S)\*(?![ ]?[\w(])", ""),  # Markdown.
        (r"\^\s*\{?\\circ\}?|\u00b0|\\degree|\\?[%$€£¥]|\\[!()]|&|\\(?:left|right|displaystyle|boxed)(?![a-z])", ""),
        (r"\\(?:text\w*|m(?:box|athrm|athbf)|operatorname)\s*\{\s*([^{}]*)\}", r" \1"),
        (r"\\[,;: ]|~", " "),
        (r"[\u2212\u2013\u2012\uff0d]", "-"),
        (r"[ ]+", " "),
    )
]
_LATEX_FRACTION = re.compile(r"\\[dt]?frac *(\{-?[\d,.]+\}|\d) *(\{[\d,.]+\}|\d)")
_RAISED = re.compile("[\u207b\u2070\u00b9\u00b2\u00b3\u2074-\u2079]+")
_LOWERED = re.compile("[\u2080-\u2089]+")
_SMALL_FRACTION = re.compile("[\u00bc-\u00be\u2150-\u215e]")
_PRECISION = 400


def is_marked(text: str) -> bool:
    return bool(_MARK.search(text))


def marked_answer(text: str) -> str:
    """What the last box, answer tag or #### holds, with any boxes listed before it; or else the whole text."""
    marks = list(_MARK.finditer(text))
    if not marks:
        return text
    first = len(marks) - 1
    while first and _JOINED_MARKS.fullmatch(text, marks[first - 1].end(), marks[first].start()):
        first -= 1
    held = [mark["boxed"][1:-1] if mark["boxed"] else mark["tagged"] or mark["line"] or "" for mark in marks[first:]]
    return marked_answer(", ".join(dict.fromkeys(held)))


def final_number(text: str) -> Decimal | None:
    """The number that the text marks as its answer, or else the last one. Fractions and whole powers are evaluated."""
    marks = list(_MARK.finditer(text))
    if not marks:
        return next(iter(_numbers((_STATED.findall(text) or [text])[-1], in_prose=True)[-1:]), None)
    if line := marks[-1]["line"]:
        return next(iter(_numbers(line)), None)
    found = set(_numbers(marked_answer(text)))
    return found.pop() if len(found) == 1 else None


def _numbers(text: str, *, in_prose: bool = False) -> list[Decimal | None]:
    """For each stretch of mathematics, the number that it states."""
    tokens = [token for token in _TOKEN.finditer(_plain(text)) if _KIND_OF[token.lastgroup or ""] != " "]
    kinds = "".join(_KIND_OF[token.lastgroup or ""] for token in tokens)
    if "w" in kinds:  # Among words, this is no factorial.
        kinds = kinds.replace("!", ".")
    numbers: list[Decimal | None] = []
    for found in _STRETCH.finditer(kinds):
        stretch = found[0].rstrip("(),&")
        end = found.start() + len(stretch)
        stretch = stretch.lstrip("(),&")
        # In "After step 3, 12 remain" the comma parts clauses, and makes no list.
        if in_prose and stretch.count(",") == 1 and kinds.endswith(",nw", 0, end + 1):
            stretch = "n"
        if _IS_MATHEMATICS.search(stretch):
            *left, right = stretch.split("=")
            is_number = right in ("n", "+n", "-n") and all(map(_LEFT_SIDE.fullmatch, left))
            value = _value(tokens[end - 1]) if is_number else None
            numbers.append(value.copy_negate() if value and right == "-n" else value)
    return numbers


def _plain(text: str) -> str:
    """With LaTeX's and Unicode's ways of writing a number as plain digits, and without decoration."""
    text = _RAISED.sub(lambda raised: f"^{{{unicodedata.normalize('NFKC', raised[0])}}}", text)
    text = _LOWERED.sub(lambda lowered: f"_{{{unicodedata.normalize('NFKC', lowered[0])}}}", text)
    text = _SMALL_FRACTION.sub(lambda small: " " + unicodedata.normalize("NFKC", small[0]).replace("\u2044", "/"), text)
    for pattern, plain in _PLAINER:
        text = pattern.sub(plain, text)
    text = _LATEX_FRACTION.sub(lambda parts: f" {parts[1].strip('{}')}/{parts[2].strip('{}')} ", text)
    return text.replace("  ", " ")


def _value(number: re.Match[str]) -> Decimal | None:
    if number["power"] and number["denominator"]:
        return None
    with localcontext(Context(prec=_PRECISION, traps=[])):
        value = Decimal(number["digits"].replace(",", "") + (number["exponent"] or ""))
        if number["denominator"]:
            below = Decimal(number["denominator"].replace(",", ""))
            if number["whole"] and value >= below:
                return None
            value = (Decimal(number["whole"] or 0) * below + value) / below
        elif number["power"]:
            power = int(number["power"].strip("{}()"))
            value = value.scaleb(power) if number["times_ten"] else value**power
    return value if value.is_finite() else None
