"""Learns what a template expects by rendering small chats, and adapts messages to it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, product
from typing import Any, Self

from crucible_hydra.chat.messages import Message, split_reasoning, to_json
from crucible_hydra.chat.template import Template
from crucible_hydra.errors import BrokenRowError


def calling(name: str, arguments: dict[str, Any] | None = None, call_id: str = "probe0001") -> Message:
    """An assistant's message that only calls a tool."""
    function = {"name": name, "arguments": {"key": "probe value"} if arguments is None else arguments}
    return {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"id": call_id, "type": "function", "function": function}],
    }


QUESTION: Message = {"role": "user", "content": "probe question"}
ANSWER: Message = {"role": "assistant", "content": "probe answer"}
CALL = calling("probe_call")
RESULT: Message = {"role": "tool", "name": "probe_call", "tool_call_id": "probe0001", "content": "probe result"}
USE_ANOTHER_TEMPLATE = "choose a model whose template supports tools, or give one with model.chat_template=FILE"
_NAMED_ID = re.compile(r"functions\..+:\d+")


@dataclass(frozen=True)
class CallStyle:
    arguments_as_text: bool
    no_content: str | None
    """What stands for the content of a message that only calls tools."""
    named_ids: bool
    """Kimi's template writes a call's id and not its name, so the id has to be `functions.NAME:NUMBER`."""

    def apply(self, message: Message) -> Message:
        calls = message["tool_calls"]
        if self.arguments_as_text:
            calls = [
                call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}
                for call in calls
            ]
        return message | {"content": message["content"] or self.no_content, "tool_calls": calls}


@dataclass(frozen=True)
class Dialect:
    call_style: CallStyle | None
    """None if the template cannot write a tool call."""
    reasoning_key: str | None
    keeps_inline_reasoning: bool

    @classmethod
    def of(cls, template: Template) -> Self:
        if ANSWER["content"] not in _try(template, ANSWER):
            template.needs_parts = True
            template.needs_parts = ANSWER["content"] in _try(template, ANSWER)
        styles = (
            CallStyle(as_text, empty, ids) for ids, empty, as_text in product((False, True), ("", None), (False, True))
        )
        keys = ("reasoning_content", "thinking", "reasoning")
        return cls(
            next((style for style in styles if _writes_call(template, style)), None),
            next((key for key in keys if "probe thought" in _try(template, ANSWER | {key: "probe thought"})), None),
            "probe thought" in _try(template, ANSWER | {"content": "<think>probe thought</think>probe answer"}),
        )

    def adapt_all(self, messages: list[Message]) -> list[Message]:
        named_ids = self.call_style and self.call_style.named_ids
        return [self.adapt(message) for message in (_with_named_ids(messages) if named_ids else messages)]

    def adapt(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        adapted: dict[str, Any] = {"role": "assistant", "content": message["content"]}
        if "images" in message:
            raise BrokenRowError("an assistant's message has a picture, which a model cannot write")
        if self.reasoning_key or not self.keeps_inline_reasoning:
            reasoning, adapted["content"] = split_reasoning(message)
            if reasoning and self.reasoning_key:
                adapted[self.reasoning_key] = reasoning
        if "tool_calls" not in message:
            return adapted
        if self.call_style is None:
            raise BrokenRowError(f"the chat template cannot write tool calls; {USE_ANOTHER_TEMPLATE}")
        return self.call_style.apply(adapted | {"tool_calls": message["tool_calls"]})


def _with_named_ids(messages: list[Message]) -> list[Message]:
    """A result gets the new id of the call that it names, or else of the first that is unanswered."""
    renamed, numbers = [], count()
    waiting: dict[str, str | None] = {}
    for message in messages:
        changes: dict[str, Any] = {}
        if calls := message.get("tool_calls"):
            ids = [f"functions.{call['function']['name']}:{next(numbers)}" for call in calls]
            ids = [
                call["id"] if _NAMED_ID.fullmatch(call.get("id", "")) else new
                for call, new in zip(calls, ids, strict=True)
            ]
            waiting = {new: call.get("id") for call, new in zip(calls, ids, strict=True)}
            changes["tool_calls"] = [call | {"id": new} for call, new in zip(calls, ids, strict=True)]
        elif message["role"] == "tool" and waiting:
            answered = next((new for new, old in waiting.items() if old == message.get("tool_call_id")), None)
            changes["tool_call_id"] = answered or next(iter(waiting))
            del waiting[changes["tool_call_id"]]
        renamed.append(message | changes)
    return renamed


def _writes_call(template: Template, style: CallStyle) -> bool:
    """Arguments in the wrong form raise, vanish, or come out escaped twice or as a Python dict."""
    text = _try(template, style.apply(_with_named_ids([CALL])[0] if style.named_ids else CALL))
    return "probe_call" in text and "probe value" in text and '\\"key' not in text and "{'key'" not in text


def _try(template: Template, answer: Message) -> str:
    with suppress(BrokenRowError):
        return template.render([QUESTION, answer], None, prompt=False)
    return ""
