"""Keeps secrets out of what is stored or printed.

A config holds `${oc.env:NAME}` in place of a variable's value, and `with_secrets` fills it in where it is used.
A secret that was written out is stored as such a reference too, so that setting the variable continues the run.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

MASK = "***"
REFERENCE = re.compile(r"\$\{\s*oc\.env:[\s'\"]*(\w+)[\s'\"]*(?:,\s*([^${}]*?)\s*)?\}")
"""With the variable's name and its default."""

_SHORTEST_SEARCHED = 6
_SECRET_NAME = re.compile(
    r"(secret|passw(or)?d|passphrase|credentials?|authorization|(?<![a-z])(pwd|pass|auth)"
    r"|(api|access|secret|private)[_-]?key|(api|access|auth|bearer|hf|session)[_-]?token)$",
    re.IGNORECASE,
)
# Also `answer_key` and `eos_token`, so the value decides.
_MAYBE_SECRET_NAME = re.compile(r"(key|token)s?$", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=.*\d)[\w.+/=-]{16,}")
_KNOWN_KEY = re.compile(r"(?:(?:sk|tml|xox[a-z])-|(?:hf|gh[a-z])_|AKIA|Bearer )(?=[\w.-]*\d)[\w.-]{16,}")
_USER = re.compile(r"(?<=://)(?:([^\s:/@]*):\S*|([^\s/]+))(?=@)")
_PARAMETER = re.compile(
    r"([?&;][\w.-]*(?:passw(?:or)?d|pwd|secret|token|key|sig|signature|credential|auth|odbc_connect)=)[^\s&]*"
    r"[^\s&'\",.:)\]]",
    re.IGNORECASE,
)
_ASSIGNMENT = re.compile(r"""(([\w-]{1,64})['"]? *[:=] *['"]?)(?![\[{$])([^\s,'"}\]]+)""")

_seen: set[str] = set()
_written_out: dict[str, str] = {}
"""By the variable that stands for it, for a command that reads back a config which it stored itself."""


def redacted(text: str) -> str:
    """Masks the credentials of each address in the text, and each secret that a config of this process has held."""
    return _without_credentials(_without_seen(text))


def redacted_source(text: str) -> str:
    """As `redacted`, for overrides or YAML that could not be read, where only its name gives a secret away."""
    return redacted(
        _ASSIGNMENT.sub(lambda found: found[1] + MASK if _is_secret(found[2], found[3]) else found[0], text)
    )


def note_variables(text: str, name: str = "") -> None:
    """From now on, `redacted` masks the secret ones among the variables that the value of `name` refers to."""
    for variable in re.findall(r"oc\.env:\W*(\w+)", text):
        value = os.environ.get(variable, "")
        if _is_secret(name, value) or _is_secret(variable, value) or _MAYBE_SECRET_NAME.search(variable):
            _note(value)


def without_secrets(value: Any, name: str = "", owner: str = "", mask: str = "") -> Any:
    """Plain values, with `mask` or else `${oc.env:CRUCIBLE_PLUGIN_ARGUMENT}` for each text that holds a secret."""
    if isinstance(value, Mapping):
        owner = str(value.get("name", owner)).rpartition(".")[2]
        return {key: without_secrets(item, str(key), owner, mask) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(item, name, f"{owner}_{place or ''}", mask) for place, item in enumerate(value)]
    text = str(value)
    if references := REFERENCE.findall(text):
        note_variables(text, name)
        holds_secret = any(_is_secret(name, default) for _, default in references if default != "null")
    elif holds_secret := _is_secret(name, value):
        _note(text)
    elif isinstance(value, str):  # Prose, such as a rubric, may mention an address.
        holds_secret = (_without_seen if " " in text else redacted)(text) != text
    if not holds_secret:
        return value
    variable = re.sub(r"[^A-Z0-9]+", "_", f"CRUCIBLE_{owner}_{name}".upper())
    if not references:
        _written_out[variable] = text
    return mask or f"${{oc.env:{variable}}}"


def with_secrets(value: Any) -> Any:
    """Plain values with their references filled in. Raises LookupError, with advice, for a variable that is not set."""
    if isinstance(value, Mapping):
        return {key: with_secrets(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_secrets(item) for item in value]
    if not isinstance(value, str):
        return value
    if (whole := REFERENCE.fullmatch(value)) and whole[2] == "null" and whole[1] not in os.environ:
        return None
    return REFERENCE.sub(_variable, value)


def comparable(value: Any, name: str = "") -> Any:
    """A setting as it takes effect, but for its secrets: a new key is no change to a run."""
    if isinstance(value, Mapping):
        return {key: comparable(item, str(key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [comparable(item, name) for item in value]
    try:
        filled = with_secrets(value)
    except LookupError:
        return MASK
    is_stand_in = isinstance(value, str) and value.startswith("${oc.env:CRUCIBLE_")
    return MASK if is_stand_in or without_secrets(filled, name) != filled else filled


def _variable(reference: re.Match[str]) -> str:
    name, default = reference.groups()
    if (value := os.environ.get(name, _written_out.get(name, default and default.strip("'\"")))) is None:
        raise LookupError(f"the environment variable {name} is not set, and a run does not store its value. Set it")
    note_variables(reference[0])
    return value


def _is_secret(name: str, value: object) -> bool:
    if type(value) not in (str, int) or value == "":
        return False
    looks_random = _MAYBE_SECRET_NAME.search(name) and _RANDOM_TEXT.fullmatch(str(value))
    return bool(_SECRET_NAME.search(name) or looks_random or _KNOWN_KEY.fullmatch(str(value)))


def _note(secret: str) -> None:
    if len(secret := secret.removeprefix("Bearer ")) >= _SHORTEST_SEARCHED:
        _seen.add(secret)


def _without_seen(text: str) -> str:
    for secret in sorted(_seen, key=len, reverse=True):
        edge = r"\b" if secret.isalpha() else ""  # A password such as "secret" is also part of other words.
        text = re.sub(edge + re.escape(secret) + edge, MASK, text)
    return text


def _without_credentials(text: str) -> str:
    def masked(user: re.Match[str]) -> str:
        named, bare = user.groups()
        if bare is None:
            return MASK if _RANDOM_TEXT.fullmatch(named) else f"{named}:{MASK}"
        # Only on the web is a lone name a token. Elsewhere it is a database's user or a storage container.
        return MASK if user.string.endswith(("http://", "https://"), 0, user.start()) else str(bare)

    text = _PARAMETER.sub(rf"\1{MASK}", text)
    # A driver takes what follows an `@` in a password for the host, and names that in its error.
    tails = [user[0].partition("@")[2] for user in _USER.finditer(text)]
    text = _USER.sub(masked, text)
    for tail in filter(None, tails):
        text = text.replace(f"{tail}@", f"{MASK}@")
    return text
