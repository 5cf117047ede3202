"""Turns a preference pair into a conversation with a chosen and a rejected answer."""

import re
from collections.abc import Sequence
from typing import Any

from crucible_hydra.chat.messages import Message
from crucible_hydra.data.classes import as_label
from crucible_hydra.data.shapes import cells
from crucible_hydra.data.shapes.columns import content_columns
from crucible_hydra.data.shapes.conversations import RowReader, as_context
from crucible_hydra.data.shapes.messages import (
    is_messages,
    normalize_messages,
)
from crucible_hydra.errors import BrokenRowError

_PRINTED_LIST = re.compile(r"\['.*['\"]\]", re.DOTALL)
_FIRST_ANSWER = "Of a list of answers only the first is trained\nTo train the others, give each pair a row of its own."


class PairReader(RowReader):
    def _read_messages(self) -> None:
        shape, chat = self._shape, self._chat
        chosen, rejected = self._two_answers()
        if shape.form == "shared start" and len(chosen) == len(rejected) == 1:
            chosen, rejected = self._split_texts(chosen[0]["content"], rejected[0]["content"])
        else:
            chat.conversational = not shape.template
        if shape.form == "shared start" or all(_has_question(answer) for answer in (chosen, rejected)):
            shared = _shared_length(chosen[:-1], rejected[:-1])
            prompt, chosen, rejected = chosen[:shared], chosen[shared:], rejected[shared:]
        elif shape.answer is None:
            prompt, chosen = chosen[:-1], chosen[-1:]
        else:
            prompt = self._prompt()
            if shape.form == "chat" and prompt[-1:] == chosen:
                prompt.pop()
        chat.messages = [*as_context(prompt), *self._after_prompt(chosen)]
        chat.rejected, chat.chosen_length = self._after_prompt(rejected), len(chosen)

    def _two_answers(self) -> list[list[Message]]:
        """Each may still start with its prompt. Without a chosen column, the chat ends with the chosen answer."""
        shape = self._shape
        names = [shape.answer or shape.prompt or "", shape.rejected or ""]
        values = [self._left.pop(name) for name in names]
        if shape.answer is None:
            values[0] = normalize_messages(values[0], self._chat.unread)
            if not values[0] or values[0][-1]["role"] != "assistant":
                raise BrokenRowError("the chat does not end with the chosen answer; name it in data.chosen_field")
        if shape.rules > 1:
            values = self._first_texts(values)
            values = _without_prompt(values, self._left.get(shape.prompt or ""))
            if all(chats := [cells.transcript(value) or self._request(value) or [] for value in values]):
                return chats
        return list(map(self._answer, names, values))

    def _first_texts(self, values: list[Any]) -> list[Any]:
        """Lists of texts are several answers, unless they are short enough to be one answer's items."""
        lists = [value for value in values if isinstance(value, list) and value]
        lists = [value for value in lists if all(isinstance(item, str) for item in value)]
        are_items = lists and all(as_label(text) and text.strip()[-1] not in ".!?" for texts in lists for text in texts)
        # pandas writes a list into a CSV cell as Python prints it.
        if are_items or all(isinstance(value, str) and _PRINTED_LIST.fullmatch(value) for value in values):
            if self._shape.picked:
                return values
            raise BrokenRowError(
                f"the answers are lists; to take the first text of each, set data.chosen_field={self._shape.answer}.0 "
                f"data.rejected_field={self._shape.rejected}.0, and to train the whole lists, leave out the .0"
            )
        if any(len(texts) > 1 for texts in lists):
            self._chat.notes[_FIRST_ANSWER] = ""
        return [value[0] if value in lists else value for value in values]

    def _split_texts(self, *texts: str) -> list[list[Message]]:
        """Two texts that start with their prompt, as chats. The prompt ends between words."""
        if all(chats := [cells.transcript(text) or [] for text in texts]):
            return chats
        for name in content_columns(self._left):
            if isinstance(value := self._left[name], str) or (self._shape.rules > 1 and is_messages(value)):
                raise BrokenRowError(
                    f"the pair has no prompt column; if {name!r} is that, name it in data.prompt_field, and if both "
                    "answers start with the prompt, name it in data.ignore_fields"
                )
        start = texts[0][: _shared_length(*texts)]
        end = max(start.rfind(" "), start.rfind("\n"))
        end = len(start) if end < 0 and not start.isascii() else max(end, 0)  # Some scripts have no spaces.
        are_messages = any(self._messages(self._left.written.get(name), "assistant") for name in self._shape.columns)
        if self._shape.rules > 1 and (are_messages or not start[:end].strip()):
            raise BrokenRowError("the pair has no prompt column, and its answers do not start with one; add 'prompt'")
        return [[{"role": "user", "content": start[:end]}, {"role": "assistant", "content": t[end:]}] for t in texts]


def _has_question(messages: list[Message]) -> bool:
    return messages[0]["role"] in ("system", "user") and len(messages) > 1


def _shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    differences = (index for index, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def _without_prompt(answers: list[Any], prompt: Any) -> list[Any]:
    """Some files write the prompt again at the start of both answers."""
    if not isinstance(prompt, str) or not prompt.strip():
        return answers
    texts = [answer for answer in answers if isinstance(answer, str)]
    if not all(text.startswith(prompt) for text in texts):
        prompt, texts = prompt.strip(), [text.lstrip() for text in texts]
    rests = [text.removeprefix(prompt) for text in texts if text.startswith(prompt)]
    inside_a_word = prompt[-1].isalnum() and prompt[-1].isascii() and not all(rest[:1].isspace() for rest in rests)
    if len(rests) < len(answers) or inside_a_word or not all(map(str.strip, rests)):
        return answers
    return rests if cells.transcript(prompt) else [rest.lstrip() for rest in rests]
