"""What a user's program can see of crucible_hydra. Release 1 runs this too, so it uses public names."""

import dataclasses
import inspect
import io
import json
import re
from contextlib import redirect_stderr, redirect_stdout, suppress

import crucible_hydra
from crucible_hydra.cli.main import main
from crucible_hydra.training.objective import Objective

COMMANDS = (
    *("", "plan", "resume", "rerun", "best", "sample", "evaluate", "compare", "runs", "summary", "sync"),
    *("init", "ui", "serve"),
    *(f"checkpoints {action}" for action in ("list", "show", "download", "delete", "prune", "pin", "unpin")),
)


def printed(*words):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with redirect_stdout(out), redirect_stderr(err), suppress(SystemExit):  # `--help` exits.
        status = main(list(words))
    assert status == 0, err.getvalue()
    return out.getvalue()


def reported(*words):
    return json.loads(printed(*words, "--json"))


def flags():
    """Each command's flags, and the choices of those that have some."""
    helps = {command: printed(*command.split(), "--help").partition("\noptions:")[2] for command in COMMANDS}
    flag = re.compile(r"(?:^  |, )(--?[a-z][a-z-]*)(?: \{(.*?)\})?", re.MULTILINE)
    return {
        command: {name: dict.fromkeys(choices.split(","), True) for name, choices in flag.findall(text)}
        for command, text in helps.items()
    }


def names():
    public = {name: getattr(crucible_hydra, name) for name in crucible_hydra.__all__} | {"Objective": Objective}
    found = {name: _class(value) if inspect.isclass(value) else _arguments(value) for name, value in public.items()}
    del found["CheckpointManager"]["members"]["__init__"]  # Only `open_checkpoints` makes one.
    return found


def settings(*overrides):
    return crucible_hydra.load_config(*overrides).model_dump(mode="json")


def _class(kind):
    ours = [base for base in kind.__mro__ if base.__module__.startswith("crucible_hydra")]
    members = {name: inspect.getattr_static(kind, name) for base in ours for name in vars(base)}
    return {
        "bases": {base.__name__: True for base in kind.__mro__ if base not in ours or _is_public(base)},
        "fields": {field.name: True for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else {},
        "members": {
            name: _arguments(member) if inspect.isfunction(member) else {}
            for name, member in members.items()
            if name in ("__init__", "__call__", "__enter__") or not name.startswith("_")
        },
    }


def _is_public(kind):
    return kind.__name__ in crucible_hydra.__all__


def _arguments(function):
    parameters = list(inspect.signature(function).parameters.values())
    found = {
        "required": [each.name for each in parameters if each.default is each.empty and "VAR" not in each.kind.name]
    }
    for place, parameter in enumerate(parameters):
        facts = {"place": place} if parameter.kind.name.startswith("POSITIONAL") else {}
        if isinstance(parameter.default, str | int | float | tuple | None):
            facts["default"] = repr(parameter.default)
        found[f"argument {parameter.name}"] = facts
    return found
