"""What a model wrote in one turn: its answer, its reasoning and its tool calls."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from crucible_hydra.chat.json_values import typed_arguments
from crucible_hydra.chat.messages import Message
from crucible_hydra.chat.tool_calls import CallSyntax, Malformed, Piece, ToolCall, attempt, named_call

__all__ = ["THOUGHT_MARK", "Reply", "ReplyParser", "ToolCall", "parse_text", "without_reasoning"]

_THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}  # Most, Mistral, Gemma 4.
_THOUGHT_MARKS = (*_THOUGHTS, *_THOUGHTS.values(), "<|channel|>", "<|content_thinking|>")
THOUGHT_MARK = re.compile("|".join(map(re.escape, _THOUGHT_MARKS)))
# Templates put the tag on a line of its own, or join it to the text. A sentence quotes it, or spaces it like a word.
_MENTIONED_END = re.compile(r"""([`'"])</think>\1|(?<=[^\s.!?]) \(?</think>(?=[ .,;:!?)]|\Z)""")

# gpt-oss, Muse and Inkling write a turn as several messages, each with a header that says what it is.
_HEADER_END = re.compile(r"<\|message\|>|<\|content_(?:text|thinking)\|>|(?=<\|content_invoke_tool_json\|>)")
_MESSAGE_END = re.compile(r"<\|(?:end|eom|call|return|end_message|message_model)\|>|<\|start\|>(?:assistant)?")
_HEADER_START = re.compile(r"\s*(?:to=|<\|channel\|>)")
_RECIPIENT = re.compile(r"(?<!\w)to=(?:functions\.)?([^\s<]*)")


@dataclass(frozen=True)
class Reply:
    content: str = ""
    """The answer, which never holds reasoning, a well-formed call or a control token."""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    errors: tuple[str, ...] = ()
    """For each malformed or unfinished call, a sentence that the model can be shown."""
    finished: bool = True
    """False if it was cut off."""
    text: str = ""
    """The sampled tokens as they are, without the one that ends the turn."""
    begun: str = ""
    """The start of `content` that the prompt gave, in a begun assistant turn."""

    @property
    def message(self) -> Message:
        calls = [
            ({"id": call.id} if call.id else {})
            | {"type": "function", "function": {"name": call.name, "arguments": dict(call.arguments)}}
            for call in self.calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.content} | {key: value for key, value in optional.items() if value}


class ReplyParser:
    def __init__(self, template: str, example_call: str = "") -> None:
        self._has_headers, self._calls = bool(_HEADER_END.search(template)), CallSyntax(example_call)

    def parse(
        self,
        turn: str,
        text: str,
        tools: Sequence[Any] | None,
        *,
        begun: str = "",
        finished: bool = True,
        partial: bool = False,
        awaits_result: bool = False,
        control_tokens: Sequence[str] = (),
    ) -> Reply:
        """`turn` is `text` after what the prompt has `begun`. With `awaits_result` it ended as a calling turn does."""
        if partial:
            turn = _settled(turn, (*_THOUGHT_MARKS, *self._calls.marks))
        if self._has_headers:
            reasoning, parts = _split_messages(turn, partial=partial)
        else:
            reasoning, answer = _split_thought(turn, finished=finished and not partial)
            parts = [answer]
        pieces = list(parts if tools is None else self._split_calls(parts, partial=partial))
        calls = tuple(_typed(piece, tools or ()) for piece in pieces if isinstance(piece, ToolCall))
        causes = [piece.cause for piece in pieces if isinstance(piece, Malformed)]
        if awaits_result and tools is not None and not calls and not causes:
            causes = ["it names no tool"]
        content = "".join(p if isinstance(p, str) else p.text for p in pieces if not isinstance(p, ToolCall))
        for token in control_tokens:
            content, reasoning = content.replace(token, ""), reasoning.replace(token, "")
        errors = tuple(f"The tool call cannot be read: {cause}." for cause in causes)
        content = content.rstrip() if partial or calls or parts != [turn] else content
        given = self.parse(begun, "", tools).content if begun and content else ""
        given = next((start for start in (given, given.rstrip()) if content.startswith(start)), "")
        return Reply(content, reasoning.strip(), calls, errors, finished and not partial, text, given)

    def _split_calls(self, parts: Sequence[Piece], *, partial: bool) -> Iterator[Piece]:
        for part in parts:
            yield from self._calls.split(part, partial=partial) if isinstance(part, str) else [part]


def parse_text(text: str, tools: Sequence[Any] | None = None) -> Reply:
    """For a turn whose prompt and model are unknown, such as a reference or a stored answer."""
    return (_WITH_HEADERS if _HEADER_END.search(text) else _WITHOUT_HEADERS).parse(text, text, tools)


def without_reasoning(text: str) -> str:
    return parse_text(text).content.strip()


def _settled(turn: str, marks: Sequence[str]) -> str:
    """Without half a character at its end, or a mark that is incomplete or may yet prove a mention."""
    turn = turn.rstrip("\ufffd")
    starts = range(max(0, len(turn) - max(map(len, marks))), len(turn))
    return turn[: next((at for at in starts if any(mark.startswith(turn[at:]) for mark in marks)), len(turn))]


def _split_thought(turn: str, *, finished: bool, again: bool = False) -> tuple[str, str]:
    """The reasoning that a turn starts with, and the rest. Reasoning that never ends leaves no rest."""
    opening = next(filter(turn.lstrip().startswith, _THOUGHTS), "")
    closing, body = _THOUGHTS.get(opening, "</think>"), turn.lstrip().removeprefix(opening)
    if opening:  # A model may open again what the prompt has opened.
        body = body.lstrip().removeprefix(opening)
    end = _MENTIONED_END.sub(lambda mention: " " * len(mention[0]), body).find(closing)
    if end < 0 and opening and finished:
        end = body.find(closing)
    if not opening and (end < 0 or "<think>" in body[:end]):
        return "", turn
    reasoning, rest = (body[:end], body[end + len(closing) :].lstrip()) if end >= 0 else (body, "")
    # With thinking off the prompt holds an empty thought, and the model may think all the same.
    again = not reasoning.strip() and rest.startswith(tuple(_THOUGHTS)) and not again
    return _split_thought(rest, finished=finished, again=True) if again else (reasoning, rest)


def _split_messages(turn: str, *, partial: bool) -> tuple[str, list[Piece]]:
    """The reasoning of a turn that has headers, and its other parts."""
    thoughts: list[str] = []
    parts: list[Piece] = []
    messages = _MESSAGE_END.split(turn)
    for number, message in enumerate(messages, 1):
        is_open, end = partial and number == len(messages), _HEADER_END.search(message)
        if not end and is_open:
            break
        header = message[: end.end()] if end else message if _HEADER_START.match(message) else ""
        body, addressed = message[len(header) :].strip(), _RECIPIENT.search(header)
        recipient = addressed[1] if addressed else None
        if addressed and recipient not in ("self", "user", "commentary") and not body.startswith("<atem:"):
            if not is_open:
                parts += attempt(lambda arguments: [named_call(recipient, arguments)], body, body)  # noqa: B023
        elif recipient == "self" or "<|channel|>analysis" in header or "<|content_thinking|>" in header:
            thoughts.append(body)
        elif body:
            parts.append(f"\n\n{body}" if any(isinstance(part, str) for part in parts) else body)
    return "\n\n".join(filter(None, thoughts)), parts


def _typed(call: ToolCall, tools: Sequence[Any]) -> ToolCall:
    definitions = (tool.get("function", tool) for tool in tools)
    parameters = next((found.get("parameters") for found in definitions if found.get("name") == call.name), None)
    return replace(call, arguments=typed_arguments(call.arguments, parameters), written=call.arguments)


_WITH_HEADERS, _WITHOUT_HEADERS = ReplyParser("<|message|>"), ReplyParser("")
