"""Plays episodes with the user's tools and environment, which follow TRL's conventions. Nothing here needs training."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.chat.messages import Message
from crucible_hydra.chat.reply import Reply, ToolCall
from crucible_hydra.chat.template import PICTURE
from crucible_hydra.config.schema import Config
from crucible_hydra.data.files.pictures import Picture
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError, DataError, PluginError
from crucible_hydra.methods.rl import instances
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.episodes import Player, Policy, Transcript, Turn, describe_row
from crucible_hydra.methods.rl.recovery import Call, Instance
from crucible_hydra.plugins.functions import filled, host_for, load_in
from crucible_hydra.plugins.host import Host, PluginInterruptedError, PluginTimeoutError

RESETS = 3
"""Attempts at `reset`, before which an episode has cost nothing."""
MOST_CHARACTERS_A_TOKEN = 16
CUT = " [cut]"


class Environment(Player):
    extends_sampled_ids = True

    def __init__(self, config: Config, chat: ChatFormat, *, in_use: bool = False) -> None:
        self._settings = settings = _filled_settings(config)
        self._chat, self._max_length, self._timeout_s = chat, config.model.max_length, config.trainer.plugin_timeout_s
        self._max_image_side, self._continues = config.data.max_image_side, config.data.rules > 1
        self._host, self._finished = method_host(config), deque[str]()
        self._name, hooks, self.schemas = _described(config)
        self._hooks = [] if in_use else hooks
        self._tools = [schema["function"]["name"] for schema in self.schemas]
        self._functions = dict(zip(self._tools, settings.tools, strict=False))
        self.rewards_itself = self._name if "get_reward" in self._hooks else None

    def play(self, case: Case, policy: Policy) -> Transcript:
        instance, opening = self._begin(case, lambda: not policy.closed)
        tools, completion = self.schemas or case.tools, list[Message]()
        try:
            prompt = self._opening_tokens(case, opening)
            while policy.has_room(prompt):
                turn = policy.sample(prompt, tools).result()
                completion.append(turn.reply.message)
                if not (turn.reply.finished and (messages := self._respond(case, instance, turn.reply))):
                    break
                prompt, messages = self._extended(turn, messages, tools)
                completion += messages
        except DataError as error:
            raise PluginError(f"The episode {describe_row(case)} cannot go on. {error}") from error
        policy.ran_out |= bool(completion) and completion[-1]["role"] == "tool"
        if completion and completion[-1]["role"] == "user":  # The model never saw it.
            completion.pop()
        return self._transcript(case, instance, opening, completion)

    def rehearse(self, case: Case, reply: Reply) -> Transcript:
        instance, opening = self._begin(case, lambda: True)
        for name in self._tools:
            self._require_shown(opening, name)
        self._opening_tokens(case, opening)
        return self._transcript(case, instance, opening, [reply.message])

    def _begin(self, case: Case, wanted: Callable[[], bool]) -> tuple[Instance, list[Message]]:
        """A new instance, and the prompt with whatever its `reset` added."""
        instance, messages = Instance(self._host, self._finished, wanted), [dict(message) for message in case.messages]
        if self._settings.environment and (added := instance.call(partial(self._reset, case, instance.key))):
            next((m for m in reversed(messages) if m["role"] == "user"), messages[-1])["content"] += added
        return instance, messages

    def _reset(self, case: Case, key: str, wanted: Callable[[], bool], attempts: int = RESETS) -> Any:
        row = {**case.columns, "prompt": [dict(message) for message in case.messages]}
        reset = self._call(case, "reset", instances.reset, self._settings.environment, key, row, self._take_finished())
        try:
            return reset(wanted)
        except PluginError as error:
            if attempts == 1 or isinstance(error, PluginTimeoutError | PluginInterruptedError):
                raise
        return self._reset(case, key, wanted, attempts - 1)

    def _take_finished(self) -> list[str]:
        keys = []
        with suppress(IndexError):
            while True:
                keys.append(self._finished.popleft())
        return keys

    def _opening_tokens(self, case: Case, opening: list[Message]) -> list[int]:
        prompt = self._chat.prompt_tokens(opening, self.schemas or case.tools, continue_last=self._continues)
        if len(prompt) >= self._max_length:
            raise DataError(
                f"With its tools and the text of `reset`, the prompt has {len(prompt):,} tokens {describe_row(case)}. "
                f"Raise model.max_length, which is {self._max_length:,}."
            )
        return prompt

    def _respond(self, case: Case, instance: Instance, reply: Reply) -> list[Message]:
        """The tools' results, or else the user's turn. With neither, the episode is over."""
        most = self._max_length * MOST_CHARACTERS_A_TOKEN

        def result(tool: ToolCall) -> Message:
            if tool.name in self._tools:
                spec = self._functions.get(tool.name)
                arguments = spec, instance.key, tool.name, dict(tool.arguments), most
                parts = instance.call(self._call(case, tool.name, instances.use_tool, *arguments), changes_it=not spec)
            else:
                known = ", ".join(self._tools)
                parts = [instances.error_text(f"There is no tool {tool.name}. The tools are: {known}.")]
            pictures = [Picture.of(part, self._max_image_side) for part in parts if isinstance(part, bytes)]
            text = "".join(PICTURE if isinstance(part, bytes) else part.replace(PICTURE, "") for part in parts)
            return {"role": "tool", "name": tool.name, "content": text} | ({"images": pictures} if pictures else {})

        if reply.calls or reply.errors:
            errors = [{"role": "tool", "content": instances.error_text(error)} for error in reply.errors]
            return [*map(result, reply.calls), *errors]
        if "user_turn" not in self._hooks:
            return []
        text = instance.call(self._call(case, "user_turn", instances.user_turn, instance.key, reply.content, most))
        return [{"role": "user", "content": text}] if text else []

    def _extended(
        self, turn: Turn, messages: list[Message], tools: Sequence[Any] | None
    ) -> tuple[list[int], list[Message]]:
        """The next prompt. Messages that do not fit are cut to half of the room left, for the model to go on."""
        before = turn.prompt, [*map(int, turn.answer.tokens)]
        used, shown = sum(map(len, before)), messages
        length = max(len(message["content"]) for message in messages)
        while len(prompt := self._chat.extend(*before, shown, tools)) >= self._max_length:
            if (length := length * (self._max_length - used) // (2 * (len(prompt) - used))) < len(CUT):
                break
            shown = [_shortened(message, length) for message in messages]
        return prompt, shown

    def _transcript(
        self, case: Case, instance: Instance, opening: list[Message], completion: list[Message]
    ) -> Transcript:
        get_reward = self._call(case, "get_reward", instances.get_reward, instance.key)
        reward = instance.call(get_reward) if self.rewards_itself else None
        return Transcript(opening, completion, reward, instance if self._settings.environment else None)

    def _require_shown(self, opening: list[Message], name: str) -> None:
        with suppress(DataError):
            prompt = self._chat.prompt_tokens(opening, self.schemas)
            self._chat.extend(prompt, [], [{"role": "tool", "name": name, "content": "a result"}], self.schemas)
            if name in self._chat.decode(prompt):
                return
        raise ConfigError(
            f"The model has the tool {name}, but this chat template cannot show tools and their results. "
            "Choose a model that has them, or give model.chat_template=FILE."
        )

    def _call(self, case: Case, name: str, function: Callable[..., Any], *arguments: Any) -> Call:
        what = f"The tool {name}" if name in self._functions else f"{self._name}.{name}"
        submit = partial(self._host.submit, function, *arguments, what=what, where=describe_row(case))
        return lambda wanted: submit(timeout_s=self._timeout_s, overlaps=self._settings.threads, wanted=wanted).result()


def _shortened(message: Message, length: int) -> Message:
    if len(message["content"]) <= length:
        return message
    text = message["content"][:length] + CUT
    kept = message.get("images", [])[: text.count(PICTURE)]
    others = {key: value for key, value in message.items() if key != "images"}
    return others | {"content": text} | ({"images": kept} if kept else {})


def method_host(config: Config) -> Host:
    """One worker for the rewards, the tools and the environment, which may share their modules' state."""
    settings = RlConfig.of(config)
    return host_for([*settings.rewards, *settings.tools, *filter(None, [settings.environment])])


def environments_reward(config: Config) -> str | None:
    """The name that the environment's own reward is logged under, if it has one."""
    name, hooks, _ = _described(config)
    return name if "get_reward" in hooks else None


def _filled_settings(config: Config) -> RlConfig:
    settings = RlConfig.of(config)
    specs = {key: filled(getattr(settings, key), f"method.{key}") for key in ("environment", "tools")}
    return settings.model_copy(update=specs)


def _described(config: Config) -> tuple[str, list[str], list[dict[str, Any]]]:
    """Its name, its hooks and all the tools' schemas."""
    settings, timeout_s = _filled_settings(config), config.trainer.plugin_timeout_s
    if not (settings.environment or settings.tools):
        return "", [], []
    key = instances.KEY if settings.environment else instances.TOOLS_KEY
    name, hooks, schemas = load_in(
        method_host(config), instances.describe, settings.environment, settings.tools, key=key, timeout_s=timeout_s
    )
    names = [schema["function"]["name"] for schema in schemas]
    if twice := [tool for tool in names if names.count(tool) > 1]:
        raise ConfigError(f"{instances.TOOLS_KEY}: two tools are named {twice[0]}. Remove or rename one.")
    return name, hooks, schemas
