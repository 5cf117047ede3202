"""The one form of a chat message: OpenAI's, with text content and parsed tool arguments."""

import json
import re
from typing import Any

from crucible_hydra.errors import BrokenRowError

Message = dict[str, Any]

TOOL_RESULT_TAGS = ("<tool_response>", "</tool_response>")
_ENCODER = json.JSONEncoder(ensure_ascii=False)
# Without its opening tag, the end of reasoning starts a line, or is joined to the words on both sides.
_END_OF_THOUGHT = re.compile(r"(?<=\n)</think>|(?<![\s`'\"(>*])</think>(?=\w|[ \t]*\n)")
_TAGGED_RESULT = re.compile(r"\s*{}\n?(.*?)\n?{}\s*".format(*TOOL_RESULT_TAGS), re.DOTALL)


def to_json(value: Any) -> str:
    try:
        return _ENCODER.encode(value)
    except TypeError as error:
        raise BrokenRowError(f"the row holds a value that is not JSON: {error}") from None


def split_reasoning(message: Message) -> tuple[str, str]:
    """An assistant's reasoning and answer. `</think>` ends inline reasoning, unless a sentence only mentions it."""
    content = message["content"]
    if "reasoning_content" in message or "</think>" not in content:
        return message.get("reasoning_content", ""), content
    if content.lstrip().startswith("<think>"):
        reasoning, _, answer = content.partition("</think>")
    elif end := _END_OF_THOUGHT.search(content):
        reasoning, answer = content[: end.start()], content[end.end() :]
    else:
        return "", content
    return reasoning.strip().removeprefix("<think>").strip(), answer.lstrip()


def without_result_tags(messages: list[Message]) -> list[Message]:
    """Tool results without the tags that Hermes' files write around each, for a template that adds its own."""
    bare: list[Message] = []
    for message in messages:
        if message["role"] == "tool" and not any((pieces := _TAGGED_RESULT.split(message["content"]))[::2]):
            bare += [message | {"content": result} for result in pieces[1::2]] or [message]
        else:
            bare.append(message)
    return bare
