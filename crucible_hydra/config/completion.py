"""Tab completion of commands, flags, config keys and groups. Hydra's own cannot follow `python -m` or a command."""

import os
from collections.abc import Mapping, Sequence
from itertools import pairwise

from crucible_hydra.config.compose import Composer
from crucible_hydra.config.keys import by_key
from crucible_hydra.config.method import built_in_methods, method_defaults
from crucible_hydra.config.scalars import types_at
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import ConfigError

# Bash replaces only what follows the last `=`. With no reply, it offers file names.
_BASH = r"""_crucible_hydra() {
    local line=${COMP_LINE:0:COMP_POINT} program=("${COMP_WORDS[0]}") word
    COMPREPLY=()
    if [[ ${program[0]} == *python* ]]; then
        [[ $line == *" -m crucible_hydra "* ]] || return 0
        program+=(-m crucible_hydra)
    fi
    while IFS= read -r word; do
        [[ $COMP_WORDBREAKS == *=* && ${line##* } == *=* ]] && word=${word#*=}
        [[ -n $word ]] && COMPREPLY+=("$word")
    done < <(COMP_LINE=$line "${program[@]}" -sc query=bash 2>/dev/null)
    [[ ${COMPREPLY[0]} == *[=.] ]] && compopt -o nospace 2>/dev/null
    return 0
}
complete -o default -F _crucible_hydra crucible-hydra python python3"""
SCRIPTS = {
    "install=bash": _BASH,
    "uninstall=bash": "complete -r crucible-hydra python python3; unset -f _crucible_hydra",
}
COMPOSING_FLAG = "--config-dir"


def complete(request: str, flags: Mapping[str, Sequence[str]]) -> str:
    """What `-sc REQUEST` prints. `flags` has each command's flags; the command that trains is the empty one."""
    if request == "query=bash":
        return "\n".join(candidates(os.environ.get("COMP_LINE", ""), flags))
    if request not in SCRIPTS:
        raise ConfigError('Tab completion is for bash. Run: eval "$(python -m crucible_hydra -sc install=bash)"')
    return SCRIPTS[request]


def candidates(line: str, flags: Mapping[str, Sequence[str]]) -> list[str]:
    """The words that could end a command line."""
    *words, partial = line.split(" ")
    words = [word for word in words if word]
    words = words[3 if words[1:3] == ["-m", "crucible_hydra"] else 1 :]
    command = max((name for name in flags if words[: len(name.split())] == name.split()), key=len)
    found = [name.split()[len(words)] for name in flags if name.split()[:-1] == words and name]
    found += [name.split()[0] for name in flags if name and not words]
    if partial.startswith("-"):
        found += flags[command]
    elif COMPOSING_FLAG in flags[command] and not (words and found):
        folder = next((value for flag, value in pairwise(words) if flag in (COMPOSING_FLAG, "-cd")), None)
        found += _overrides(Composer(folder), partial)
    return sorted({word for word in found if word.startswith(partial)})


def _overrides(composer: Composer, partial: str) -> list[str]:
    key, equals, _ = partial.lstrip("+").partition("=")
    plus = "+" * partial.startswith("+")
    if equals:
        options = composer.loader.get_group_options(key) if key in composer.groups else _choices(key)
        return [f"{plus}{key}={option}" for option in options]
    depth = key.count(".") + 1
    names = [name.split(".") for name in by_key(Config, Config().model_dump())]
    if key.startswith("method."):
        names += [["method", own] for method in built_in_methods() for own in method_defaults(method)]
    keys = [".".join(name[:depth]) + ("." if len(name) > depth else "=") for name in names]
    return [*(f"{plus}{group}=" for group in composer.groups), *keys]


def _choices(key: str) -> list[str]:
    types = types_at(key)
    return ["true", "false"] if bool in types else [choice for choice in types if isinstance(choice, str)]
