"""Learns what a template expects by rendering small chats, and adapts messages to it."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

from crucible_hydra.chat.messages import Message, split_reasoning, to_json
from crucible_hydra.chat.template import Template
from crucible_hydra.errors import BrokenRowError

QUESTION: Message = {"role": "user", "content": "probe question"}
ANSWER: Message = {"role": "assistant", "content": "probe answer"}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {"id": "probe0001", "type": "function", "function": {"name": "probe_call", "arguments": {"key": "probe value"}}}
    ],
}
RESULT: Message = {"role": "tool", "name": "probe_call", "tool_call_id": "probe0001", "content": "probe result"}
USE_ANOTHER_TEMPLATE = "choose a model whose template supports tools, or give one with model.chat_template=FILE"


@dataclass(frozen=True)
class CallStyle:
    arguments_as_text: bool
    no_content: str | None
    """What stands for the content of a message that only calls tools."""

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
        styles = (CallStyle(as_text, empty) for empty, as_text in product(("", None), (False, True)))
        keys = ("reasoning_content", "thinking", "reasoning")
        return cls(
            next((style for style in styles if _writes_call(template, style)), None),
            next((key for key in keys if "probe thought" in _try(template, ANSWER | {key: "probe thought"})), None),
            "probe thought" in _try(template, ANSWER | {"content": "<think>probe thought</think>probe answer"}),
        )

    def adapt(self, message: Message) -> Message:
        if message["role"] != "assistant":
            return message
        adapted: dict[str, Any] = {"role": "assistant", "content": message["content"]}
        if self.reasoning_key or not self.keeps_inline_reasoning:
            reasoning, adapted["content"] = split_reasoning(message)
            if reasoning and self.reasoning_key:
                adapted[self.reasoning_key] = reasoning
        if "tool_calls" not in message:
            return adapted
        if self.call_style is None:
            raise BrokenRowError(f"the chat template cannot write tool calls; {USE_ANOTHER_TEMPLATE}")
        return self.call_style.apply(adapted | {"tool_calls": message["tool_calls"]})


def _writes_call(template: Template, style: CallStyle) -> bool:
    """Arguments in the wrong form raise, vanish, or come out escaped twice or as a Python dict."""
    text = _try(template, style.apply(CALL))
    return "probe_call" in text and "probe value" in text and '\\"key' not in text and "{'key'" not in text


def _try(template: Template, answer: Message) -> str:
    with suppress(BrokenRowError):
        return template.render([QUESTION, answer], None, prompt=False)
    return ""
