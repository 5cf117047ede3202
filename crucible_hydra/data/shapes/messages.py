"""Brings every dialect of chat message to one form: OpenAI's, with text content and parsed tool arguments."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from crucible_hydra.chat.messages import Message
from crucible_hydra.chat.template import PICTURE
from crucible_hydra.config.data import MAX_IMAGE_SIDE
from crucible_hydra.data.files.pictures import Picture
from crucible_hydra.data.files.rows import MAX_MESSAGES
from crucible_hydra.data.shapes import spellings
from crucible_hydra.data.shapes.fields import MEDIA, Fields, UnreadField, as_list, as_text, cached_plain_name, parsed
from crucible_hydra.errors import BrokenRowError

_PLAIN_ROLES = ("user", "assistant", "system")
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[?\s*\{\s*["'](role|from|content|value|messages)["']\s*:""", re.IGNORECASE)


def is_messages(value: Any) -> bool:
    """Tells a list of messages from a structured answer, such as a list of people and their roles."""
    if not isinstance(value, list) or not value or not isinstance(value[0], Mapping):
        return False
    return {"role", "content"} <= set(map(cached_plain_name, value[0])) or _has_known_role(value[0])


def written_messages(value: Any) -> Any:
    """The messages, message or request that a text holds as JSON, as in a CSV cell. None for any other value."""
    if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
        with suppress(BrokenRowError):
            found = parsed(value, "the text")
            return found if isinstance(found, dict) or all(map(_has_known_role, found)) else None
    return None


def _has_known_role(item: Any) -> bool:
    return isinstance(item, Mapping) and any(
        cached_plain_name(key) in ("role", "from") and cached_plain_name(str(role)) in spellings.ROLES
        for key, role in item.items()
    )


def read_chat(
    messages: Any, tools: Any = None, max_side: int = MAX_IMAGE_SIDE
) -> tuple[list[Message], list[Any] | None]:
    """A user's messages and tools, as `ChatFormat.prompt_tokens` takes them. No path or URL in them is followed."""
    try:
        unread: list[UnreadField] = []
        found = normalize_messages(messages, unread)
        if media := next((field for field in unread if field.objection == MEDIA), None):
            raise BrokenRowError(f"{media} is not read; give a picture as a part of the message's content")
        return with_pictures(found, partial(Picture.of, max_side=max_side)), normalize_tools(tools)
    except BrokenRowError as error:
        raise BrokenRowError(f"Cannot write the prompt: {error}.") from None


def with_pictures(messages: Sequence[Message], change: Callable[[Any], Any]) -> list[Message]:
    """The messages with `change` applied to each of their pictures, in order."""
    return [m | {"images": list(map(change, m["images"]))} if "images" in m else m for m in messages]


def with_image_parts(message: Message, urls: Iterator[str]) -> Message:
    """As OpenAI's API writes a message with pictures. Each takes the next of the `urls`."""
    if "images" not in message:
        return message
    first, *rest = ({"type": "text", "text": text} for text in message["content"].split(PICTURE))
    parts: list[dict[str, Any]] = [first]
    for following in rest:
        parts += [{"type": "image_url", "image_url": {"url": next(urls)}}, following]
    kept = {key: value for key, value in message.items() if key != "images"}
    return kept | {"content": [part for part in parts if part.get("text") != ""]}


def pictures_in(messages: Sequence[Message]) -> list[Any]:
    return [picture for message in messages if "images" in message for picture in message["images"]]


def place_pictures(messages: list[Message], pictures: list[Any]) -> list[Message]:
    """Puts a column's pictures at the empty image parts, or else at `<image>`, or else before the first question."""
    askers = [message for message in messages if message["role"] in ("user", "tool") and "images" not in message]
    if pictures and askers and not any(picture is None for picture in pictures_in(messages)):
        if not any(spellings.IMAGE_TAG in message["content"] for message in askers):
            askers[0]["content"] = spellings.IMAGE_TAG * len(pictures) + askers[0]["content"]
        for message in askers:
            if count := message["content"].count(spellings.IMAGE_TAG):
                message["content"] = message["content"].replace(PICTURE, "").replace(spellings.IMAGE_TAG, PICTURE)
                message["images"] = [None] * count
    if (places := sum(picture is None for picture in pictures_in(messages))) != len(pictures):
        raise BrokenRowError(
            f"the prompt has places for {places} pictures, but the row's column data.image_field has {len(pictures)}"
        )
    remaining = iter(pictures)
    return with_pictures(messages, lambda picture: next(remaining) if picture is None else picture)


def normalize_messages(value: Any, unread: list[UnreadField] | None = None, rules: int = 2) -> list[Message]:
    """Adds to `unread` the fields that it has no use for."""
    items = as_list(value, "the list of messages", rules)
    if len(items) > MAX_MESSAGES:
        raise BrokenRowError(f"the chat has {len(items):,} messages, over the limit of {MAX_MESSAGES:,}; split it")
    messages = []
    for number, item in enumerate(items, 1):
        # Nearly every message is this simple, and a large file has millions.
        if (
            type(item) is dict
            and len(item) == 2
            and type(item.get("content")) is str
            and item.get("role") in _PLAIN_ROLES
        ):
            messages.append({"role": item["role"], "content": item["content"]})
        else:
            messages += _MessageReader(f"message {number}", [] if unread is None else unread, rules).read(item)
    return messages


def normalize_tools(value: Any, unread: list[UnreadField] | None = None, rules: int = 2) -> list[Any] | None:
    if value is None or (isinstance(value, str) and not value.strip()):
        return None
    value = parsed(value, "the list of tools")
    tools = [value] if isinstance(value, Mapping) else as_list(value, "the list of tools", rules)
    return [found for tool in tools for found in _tools(tool, [] if unread is None else unread)] or None


def _tools(tool: Any, unread: list[UnreadField]) -> list[Any]:
    """One entry, which may wrap a definition or a list of them. The template receives all of a definition's fields."""
    if isinstance(tool, Mapping):
        wrapper = Fields(tool, "a tool")
        group = wrapper.take(spellings.TOOL_LISTS) if "name" not in wrapper else None
        if group is not None or any(name in wrapper for name in spellings.TOOL_DEFINITIONS):
            tool = wrapper.take(spellings.TOOL_DEFINITIONS)
            wrapper.pop("type", None)
            wrapper.close(unread, "a tool")
        if group is not None:
            return normalize_tools(group, unread) or []
    if not isinstance(tool, Mapping) or not isinstance(tool.get("name"), str):
        raise BrokenRowError("each tool must be an object with a function name")
    definition = {}
    for key, item in tool.items():
        if name := spellings.TOOL_KEYS.get(cached_plain_name(key)):
            definition[name] = item["json"] if isinstance(item, Mapping) and list(item) == ["json"] else item
        elif key not in ("type", "cache_control"):
            definition[key] = item
    return [{"type": "function", "function": definition}]


@dataclass
class _MessageReader:
    what: str
    unread: list[UnreadField]
    rules: int
    role: str = ""
    thoughts: list[str] = field(default_factory=list)
    calls: list[Any] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """Tool results that came as parts. Each becomes a message, before this one."""
    pictures: list[Any] = field(default_factory=list)
    """As written, and None for one that a column holds."""

    def read(self, item: Any) -> list[Message]:
        fields = Fields(item, self.what, spellings.MESSAGE_KEYS)
        if "role" not in fields:
            raise BrokenRowError(f"{self.what} has no role; its fields are {', '.join(fields) or 'all empty'}")
        if (role := cached_plain_name(str(written := fields.pop("role")))) not in spellings.ROLES:
            raise BrokenRowError(f"{self.what} has the role {written!r}; use system, user, assistant or tool")
        if role == "function_call":
            fields["tool_calls"] = fields.pop("content", None)
        self.role = spellings.ROLES[role]
        content = fields.take(spellings.CONTENTS)
        if self.role == "assistant":
            message = self._assistant(fields, content)
        elif self.role == "tool":
            message = self._result(
                content, fields.pop("name", None), fields.pop("tool_call_id", None), may_be_data=True
            )
        else:
            message = {"role": self.role, "content": self._text(content)} | self._take_pictures()
        if isinstance(opened := fields.get("images"), list) and all(isinstance(one, Picture) for one in opened):
            message |= {"images": fields.pop("images")} if opened else {}
        if self.role != "assistant":
            self._take_flags(fields)
        fields.close(self.unread, "a message", spellings.MESSAGE_MASKS)
        return self.results if self.results and not message["content"] else [*self.results, message]

    def _assistant(self, fields: Fields, content: Any) -> Message:
        if calls := fields.take(name for name in ("tool_calls", "function_call") if fields.get(name)):
            calls = parsed(calls, f"{self.what}'s tool call")
            self.calls += [
                self._call(Fields(call, f"{self.what}'s tool call"))
                for call in (calls if isinstance(calls, list) else [calls])
            ]
        message: Message = {"role": "assistant", "content": "" if content is None and calls else self._text(content)}
        if reasoning := fields.pop("reasoning_content", None) or "".join(self.thoughts):
            message["reasoning_content"] = as_text(reasoning, f"{self.what}'s reasoning")
        if self.calls:
            message["tool_calls"] = self.calls
        weight = fields.pop("weight", 1)
        if weight not in (0, 1, "0", "1"):
            raise BrokenRowError(
                f"{self.what} has the {fields.spelling('weight')} {repr(weight)[:40]}; use 1 to train on it or 0 not to"
            )
        verdicts = [fields.pop(name) for name in spellings.VERDICTS if isinstance(fields.get(name), bool)]
        if (fields.get("masked") in (True, False) and fields.pop("masked")) or not int(weight) or not all(verdicts):
            message["weight"] = 0
        return message

    def _take_flags(self, fields: Fields) -> None:
        """Takes the flags that agree with what happens anyway: an assistant's text is trained, and no other."""
        trained = self.role == "assistant"
        for name, expected in (*((name, trained) for name in spellings.WEIGHTS), ("masked", not trained)):
            if fields.get(name) in (expected, str(int(expected))):
                del fields[name]

    def _result(self, content: Any, name: Any, call_id: Any, *, may_be_data: bool = False) -> Message:
        earlier, self.pictures = self.pictures, []
        is_data = may_be_data and not (isinstance(content, list) and content and all(map(self._is_part, content)))
        text = as_text(content, f"{self.what}'s content") if is_data else self._text(content)
        given = {"name": name, "tool_call_id": call_id}
        named = {key: as_text(value, key) for key, value in given.items() if value is not None}
        pictures, self.pictures = self._take_pictures(), earlier
        return {"role": "tool", "content": text} | named | pictures

    def _take_pictures(self) -> Message:
        pictures, self.pictures = self.pictures, []
        return {"images": pictures} if pictures else {}

    def _text(self, content: Any) -> str:
        if not isinstance(content, list):
            return as_text(content, f"{self.what}'s content")
        texts = [part if isinstance(part, str) else self._part(part) for part in content]
        if None not in texts:
            return "".join(filter(None, texts))
        return "".join(PICTURE if text is None else text.replace(PICTURE, "") for text in texts)

    def _part(self, value: Any) -> str | None:
        """Returns a part's text, or None for a picture, and collects anything else that it holds."""
        what = f"a part of {self.what}"
        body = part = Fields(value, what)
        name = part.pop("type", None) or next((key for key in part if key in spellings.PARTS), "text")
        kind = spellings.PARTS.get(key := cached_plain_name(str(name)))
        if kind == "text" and part.get("thought") is True:
            kind = "reasoning"
            del part["thought"]
        if kind is None or (kind in ("reasoning", "call") and self.role != "assistant"):
            raise BrokenRowError(f"{self.what} has a part of type {name!r}; only text and images can be read")
        if kind == "image":
            self._add_picture(part)
            return None
        if kind in ("reasoning", "call", "result") and isinstance(part.get(key), Mapping):
            body = Fields(part.pop(key), what)
        text = ""
        if kind == "call":
            self.calls.append(self._call(body))
        elif kind == "result":
            call_id, function = body.take(spellings.CALL_IDS), body.pop("name", None)
            self.results.append(self._result(body.take(spellings.RESULTS, ""), function, call_id))
        elif kind == "reasoning":
            self.thoughts.append(self._thought(body.take(spellings.THOUGHTS)))
        elif (found := part.take((kind, *spellings.TEXTS))) is None and part:
            raise BrokenRowError(f"{what} has {', '.join(part)} and no text; only text can be trained")
        else:
            text = as_text(found, f"the text of {what}")
        self._take_flags(part)
        for fields in (part, body):
            fields.close(self.unread, "a part", spellings.PART_MASKS)
        return text

    def _add_picture(self, part: Fields) -> None:
        if self.rules == 1:
            raise BrokenRowError(f"{self.what} has a picture, which is read only with data.rules=2")
        if self.role not in ("user", "tool"):
            raise BrokenRowError(f"{self.what} has a picture, which only a user or a tool can give")
        self.pictures.append(part.take(spellings.PICTURES))
        part.pop("detail", None)
        self._take_flags(part)
        part.close(self.unread, "a part", spellings.PART_MASKS)

    def _thought(self, value: Any) -> str:
        return self._part(value) or "" if isinstance(value, Mapping) else as_text(value, f"{self.what}'s thinking")

    def _call(self, call: Fields) -> dict[str, Any]:
        what = f"{self.what}'s tool call"
        function = Fields(call.pop("function"), what) if "function" in call else call
        if not isinstance(name := function.pop("name", None), str) or not name.strip():
            raise BrokenRowError(f"{what} has no function name")
        arguments = function.take(filter(function.get, spellings.ARGUMENTS), {})
        if not isinstance(arguments := parsed(arguments, f"the argument text of {what}"), Mapping):
            raise BrokenRowError(f"the arguments of {what} must be a JSON object")
        identity = {} if (found := call.take(("id", "tooluseid"))) is None else {"id": as_text(found, "id")}
        call.pop("type", None)
        self._take_flags(call)
        for fields in (call, function):
            fields.close(self.unread, "a tool call", spellings.PART_MASKS)
        return {**identity, "type": "function", "function": {"name": name, "arguments": dict(arguments)}}

    def _is_part(self, item: Any) -> bool:
        """A tool may return any JSON, so its list is read as parts only where they name their type."""
        kinds = ("text", "result", "image") if self.rules > 1 else ("text", "result")
        return isinstance(item, Mapping) and (
            spellings.PARTS.get(str(item.get("type"))) in kinds
            or any(spellings.PARTS.get(cached_plain_name(key)) == "result" for key in item)
        )
