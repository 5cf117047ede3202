"""How a user's scoring function is called, read from its signature: in our way, verl's or verifiers'."""

import inspect
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from crucible_hydra.chat.reply import Reply
from crucible_hydra.config.schema import TrainerConfig
from crucible_hydra.errors import PluginError
from crucible_hydra.plugins.calls import call_scorer
from crucible_hydra.plugins.functions import Spec, UserFunction

if TYPE_CHECKING:
    from crucible_hydra.evaluation.scorers import Answer

BY_NAME = ("prompt", "row")
# By parameter, which of `_values` it gets.
VERL = {"solution_str": "response", "ground_truth": "ground_truth", "data_source": "data_source", "extra_info": "extra"}
VERIFIERS = {"prompt": "chat", "answer": "reference"} | {name: name for name in ("completion", "info", "task", "state")}


@dataclass(frozen=True)
class ScoringFunction:
    function: UserFunction
    positional: tuple[str, ...]
    """The values that it gets by position, in order."""
    keywords: Mapping[str, str]

    @classmethod
    def load(cls, spec: Spec | UserFunction, key: str) -> "ScoringFunction | None":
        """None if it cannot be called in any of those ways."""
        timeout_s = TrainerConfig().plugin_timeout_s
        function = spec if isinstance(spec, UserFunction) else UserFunction.load(spec, key, timeout_s)
        if (signature := function.signature) is None:
            return cls(function, ("answer", "reference"), {})
        positional, keywords = ([], named) if (named := _by_name(signature)) else _by_place(signature)
        try:
            signature.bind(*positional, **keywords)
        except TypeError:
            return None
        reads_answer = not {"answer", "response", "completion"}.isdisjoint([*positional, *keywords.values()])
        return cls(function, tuple(positional), keywords) if reads_answer else None

    @property
    def name(self) -> str:
        return self.function.name

    @property
    def needs_reference(self) -> bool:
        declared: Mapping[str, Any] = self.function.signature.parameters if self.function.signature else {}
        roles = {*self.positional, *(role for name, role in self.keywords.items() if name in declared)}
        return "reference" in roles or ("ground_truth" in roles and declared["ground_truth"].default is not None)

    def score(self, answer: "Answer", timeout_s: float) -> float | None:
        """Whatever goes wrong is a PluginError that names the row."""
        what, where = f"The scorer {self.name}", f"on {answer.place}, for the answer {reprlib.repr(answer.text)}"
        values = _values(answer, self.function)
        given = [values[role] for role in self.positional], {name: values[role] for name, role in self.keywords.items()}
        called = self.function.submit(call_scorer, *given, what=what, where=where, timeout_s=timeout_s)
        found: float | str | None = called.result()
        if isinstance(found, str):
            raise PluginError(f"{what} returned {found} {where}. It must return a finite number or None.")
        return found


def keeps_thoughts(function: UserFunction, reply: Reply) -> bool:
    """Whether the function gets the reasoning in the text, since it looks for think tags there as a format reward does.

    Where control tokens mark the reasoning, there are no tags to look for. A thought that was cut off has no closing
    tag, and would pass for the answer.
    """
    return function.mentions_think_tags and "<|" not in reply.text and (reply.finished or bool(reply.content))


def _values(answer: "Answer", function: UserFunction) -> dict[str, Any]:
    columns, reply = answer.columns, answer.reply
    response = reply.text if keeps_thoughts(function, reply) else answer.text
    declared = function.signature.parameters.get("completion") if function.signature else None
    as_messages = answer.messages and not (declared and declared.annotation == "str")
    chat = list(answer.messages) if as_messages else answer.prompt
    completion = (list(answer.turns) or [reply.message | {"content": response}]) if as_messages else response
    stored = columns.get("reward_model")
    truth = stored.get("ground_truth") if isinstance(stored, Mapping) else columns.get("ground_truth")
    if truth is None and answer.has_reference:
        truth = list(answer.references) or answer.reference
    ours = {"answer": answer.text, "reference": answer.reference, "prompt": answer.prompt, "row": dict(columns)}
    verl = {"response": response, "data_source": columns.get("data_source"), "extra": columns.get("extra_info") or {}}
    verifiers = {"info": columns.get("info") or {}, "task": columns.get("task", "default"), "completion": completion}
    state = {"prompt": chat, "answer": answer.reference, **verifiers}
    return ours | verl | verifiers | {"ground_truth": truth, "chat": chat, "state": state}


def _by_name(signature: inspect.Signature) -> dict[str, str]:
    """The keywords for a function of verl's or verifiers', or none."""
    names, parameters = signature.parameters.keys(), signature.parameters.values()
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
    needed = {one.name for one in parameters if one.default is one.empty and one.kind is not one.VAR_KEYWORD}
    if "solution_str" in names:
        roles = VERL
    elif "completion" in names and (names & {"answer", "info", "state"} or (takes_any and needed <= VERIFIERS.keys())):
        roles = VERIFIERS
    else:
        return {}
    return {name: role for name, role in roles.items() if takes_any or name in names} | {n: n for n in names & {"row"}}


def _by_place(signature: inspect.Signature) -> tuple[list[str], dict[str, str]]:
    """`prompt` and `row` go by name. Of the other parameters, the first gets the answer and the next the reference."""
    positional: list[str] = []
    keywords: list[str] = []
    texts, by_position = ["answer", "reference"], True
    for place, (name, parameter) in enumerate(signature.parameters.items()):
        by_position = by_position and parameter.kind < parameter.KEYWORD_ONLY
        is_an_option = place > 1 and parameter.default is not parameter.empty and name not in texts
        if name in BY_NAME or (name in texts and not by_position):
            (positional if by_position else keywords).append(name)
        elif by_position and parameter.kind is parameter.VAR_POSITIONAL:
            positional += texts
            texts = []
        elif by_position and texts and not is_an_option:
            positional.append(texts.pop(0))
        else:
            by_position = False
    return positional, {name: name for name in keywords}
