"""Finds an assistant's turn in the text that a template writes: where it starts, what it holds and how it ends."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from crucible_hydra.chat.dialect import ANSWER, CALL, QUESTION, RESULT, Dialect
from crucible_hydra.chat.encoder import Encoder
from crucible_hydra.chat.messages import Message, split_reasoning
from crucible_hydra.chat.reply import THOUGHT_MARK
from crucible_hydra.chat.template import Template
from crucible_hydra.errors import BrokenRowError, ConfigError

OPEN_THOUGHT = re.compile(r"<think>(\n?)\Z")


@dataclass(frozen=True)
class Chat:
    """A conversation made safe for the template, in our form and in the template's."""

    messages: list[Message]
    adapted: list[Message]
    tools: list[Any] | None
    control_tokens: Sequence[str] = ()
    """The control tokens that its text spells, which are trained as text."""

    @property
    def pictures(self) -> list[Any]:
        return [picture for message in self.messages for picture in message.get("images", ())]


class Turns:
    def __init__(self, template: Template) -> None:
        self.template = template
        self.dialect = Dialect.of(template)

    def chat(self, messages: list[Message], tools: list[Any] | None = None, control_tokens: Sequence[str] = ()) -> Chat:
        """Of messages that are already safe for the template."""
        return Chat(messages, self.dialect.adapt_all(messages), tools, control_tokens)

    def prompt(self, chat: Chat, end: int | None = None) -> str:
        """The messages before `end`, and the opening of the assistant's turn."""
        return self.template.render(chat.adapted[:end], chat.tools, prompt=True)

    def split(self, chat: Chat, index: int) -> tuple[str, str]:
        """The prompt before the assistant's message at `index`, and all that the template writes after that prompt."""
        history = chat.adapted[:index]

        def render(last: Message) -> str:
            return self.template.render([*history, last], chat.tools, prompt=False)

        prompt = self.prompt(chat, index)
        opened = OPEN_THOUGHT.search(prompt)

        def follows_prompt(whole: str) -> bool:
            # Nemotron Nano v2 opens a thought, then pastes the message, which has no thought or opens its own.
            rest = whole[len(prompt) :]
            unclosed = opened and ("</think>" not in rest or rest.lstrip().startswith("<think>"))
            return whole.startswith(prompt) and not unclosed

        if follows_prompt(whole := render(chat.adapted[index])):
            return prompt, whole[len(prompt) :]
        # With thinking off, the prompt has already closed the reasoning.
        reasoning, content = split_reasoning(chat.messages[index])
        bare = {key: value for key, value in chat.messages[index].items() if key != "reasoning_content"}
        if reasoning and follows_prompt(
            whole := render(self.dialect.adapt_all([*chat.messages[:index], bare | {"content": content}])[-1])
        ):
            return prompt, whole[len(prompt) :]
        # The template writes the context differently once it is answered: take only the answer from that version.
        context = render(ANSWER).rpartition(ANSWER["content"])[0]
        if not context or not whole.startswith(context):
            raise BrokenRowError(
                "the chat template's prompt does not lead to its answer, so the tokens to train cannot be found; "
                "give another template with model.chat_template=FILE"
            )
        answer = whole[len(context) :]
        if opened:
            answer = f"{reasoning}{opened[1]}</think>{opened[1] * 2}{answer}"
        return prompt, answer

    def left_open(self, chat: Chat) -> str:
        """The whole chat, up to the last character of its last message, which is the assistant's."""
        last, index = chat.messages[-1], len(chat.messages) - 1
        prompt = self.prompt(chat, index)
        key = "content" if last["content"] or not last.get("reasoning_content") else "reasoning_content"
        if not last[key] or (last[key].startswith("<think>") and "</think>" not in last[key]):
            return prompt + str(
                last[key].removeprefix("<think>").lstrip() if OPEN_THOUGHT.search(prompt) else last[key]
            )
        # The mark shows where the text ends, and keeps the template from trimming it.
        marked = [*chat.messages[:index], last | {key: last[key] + "probe end"}]
        answer = self.split(self.chat(marked, chat.tools), index)[1]
        if "probe end" not in answer:
            raise BrokenRowError("the chat template has no place for the begun reasoning; give it as the content")
        return prompt + answer.rpartition("probe end")[0]

    def probe(self, answer: Message) -> str:
        """What the template writes for this answer to a question, or nothing if it cannot."""
        with suppress(BrokenRowError):
            return self.split(self.chat([QUESTION, answer]), 1)[1]
        return ""

    def openers(self) -> set[str]:
        """The text that comes before an assistant's turn, after a question and after a tool's result."""
        openers = set()
        for messages in ([QUESTION], [QUESTION, CALL, RESULT]):
            with suppress(BrokenRowError):
                chat = self.dialect.adapt_all(messages)
                closed, opened = (self.template.render(chat, None, prompt=prompt) for prompt in (False, True))
                closed, opened = (text.rpartition(messages[-1]["content"])[2] for text in (closed, opened))
                opener = THOUGHT_MARK.split(opened.removeprefix(closed))[0].strip()
                openers.add(opener or THOUGHT_MARK.split(opened)[0].strip())
        return openers - {""}

    def endings(self, encoder: Encoder, declared: Sequence[int], end_of_text: str) -> tuple[str, str]:
        """The control tokens that end an answer and a tool call. `declared` are the model's own end tokens."""
        controls = encoder.control_pattern.findall

        def opening(answer: Message, following: Message) -> list[str]:
            before, after = self._between(answer, following)
            return [token for token in controls(after) if token not in before]

        closing = controls(self._after_answer())
        closing = [token for token in closing if encoder.control_ids[token] in declared] or closing
        # Some templates close a turn only by opening the next.
        end = next(iter(closing or opening(ANSWER, QUESTION)), end_of_text)
        if end not in encoder.control_ids:
            raise ConfigError(
                "Neither the chat template nor the tokenizer has a token that ends an answer, so the model could not "
                "learn to stop. Set eos_token in the model's tokenizer_config.json."
            )
        call = self.probe(CALL).rstrip()
        if not call or end in call:
            return end, end
        if not closing:
            return end, next(iter(opening(CALL, RESULT)), end)
        # A token that closes each of several calls does not close the turn.
        twice = self.probe(CALL | {"tool_calls": CALL["tool_calls"] * 2})
        return end, next((token for token in controls(call) if call.endswith(token) and twice.count(token) < 2), end)

    def _after_answer(self) -> str:
        try:
            _, found, tail = self.split(self.chat([QUESTION, ANSWER]), 1)[1].partition(ANSWER["content"])
            if not found:
                raise BrokenRowError("it does not write the answer")
        except BrokenRowError as error:
            raise ConfigError(
                f"The chat template fails on one question and answer: {error}. "
                "Check model.template_args, or give a working one with model.chat_template=FILE."
            ) from None
        return tail

    def _between(self, answer: Message, following: Message) -> tuple[str, str]:
        """What comes after an answer when it is the last message, and before the text of one that follows."""
        with suppress(BrokenRowError):
            chat = self.dialect.adapt_all([QUESTION, answer, following])
            before, after = (self.template.render(part, None, prompt=False) for part in (chat[:2], chat))
            return before.rpartition("probe")[2], after.rpartition(following["content"])[0].rpartition("probe")[2]
        return "", ""
