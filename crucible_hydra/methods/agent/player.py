"""Plays an episode by running the user's agent against a key of its own."""

import logging
import shutil
import threading
from contextlib import closing, nullcontext, suppress
from itertools import count
from typing import Any

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.chat.encoder import unpack
from crucible_hydra.chat.messages import Message
from crucible_hydra.chat.reply import Reply
from crucible_hydra.config.fields import Plugin
from crucible_hydra.config.schema import Config
from crucible_hydra.data.files.pictures import Picture
from crucible_hydra.data.shapes.messages import with_image_parts
from crucible_hydra.data.split import Case
from crucible_hydra.errors import ConfigError, PluginError
from crucible_hydra.gateway.responses import call_json
from crucible_hydra.methods.agent.calls import KEY, Outcome, openai_variables
from crucible_hydra.methods.agent.process import AgentProcess
from crucible_hydra.methods.agent.recorder import Recorder, episode_gateway
from crucible_hydra.methods.rl.config import RlConfig
from crucible_hydra.methods.rl.episodes import Player, Policy, Transcript, describe_row
from crucible_hydra.plugins.functions import filled
from crucible_hydra.plugins.host import ProcessEndedError
from crucible_hydra.tinker.threads import resolved
from crucible_hydra.tinker.values import SampledSequence, SamplingParams

PROCESSES_AT_ONCE = 32
"""Python with an OpenAI client takes about 70 MB."""

log = logging.getLogger(__name__)


class AgentPlayer(Player):
    """Functions that take `api_key` share a process. Any other reads its key from a process of its own."""

    rewards_itself = "agent"

    def __init__(self, config: Config, chat: ChatFormat, *, in_use: bool = False) -> None:
        """`in_use` is for answers that nobody rewards."""
        self._config, self._chat, self._settings, self._in_use = config, chat, RlConfig.of(config), in_use
        self._agent: Plugin = filled(self._settings.agent, KEY)
        self._is_command = isinstance(self._agent, dict) and "command" in self._agent
        self._slots = threading.Semaphore(_commands_at_once(self._agent) if self._is_command else PROCESSES_AT_ONCE)
        self._gateway = episode_gateway()
        self._process: AgentProcess | None = None
        self._lock, self._warned = threading.Lock(), False
        if in_use:  # There is no rehearsal to report code that is missing.
            self._shared_process().load()

    def play(self, case: Case, policy: Policy) -> Transcript:
        recorder = Recorder(self._config, policy)
        outcome = self._run(case, recorder)
        # An agent that raises at the end of its turns has done what any client does with a refusal.
        forgiving = recorder.refusals > 0
        if self._in_use and isinstance(outcome, str) and not forgiving:
            # One that computes its reward from a column may fail on new rows, once the model has answered.
            said = recorder.end()
            if (forgiving := bool(said and "tool_calls" not in said[-1])) and not self._warned:
                self._warned = True
                log.warning("%s The model's last answer is used.", outcome)
        return self._transcript(case, recorder, outcome, forgiving=forgiving)

    def rehearse(self, case: Case, reply: Reply) -> Transcript:
        """An agent may well fail on a made-up answer, so it only has to get as far as a request."""
        tokens = [*unpack(self._chat.encoder.encode(reply.content)), self._chat.stop_tokens[0]]
        answer = resolved([SampledSequence(tokens, [0.0] * len(tokens), "stop")])
        limits = SamplingParams(len(tokens)), self._settings.max_turns, self._config.model.max_length
        recorder = Recorder(self._config, Policy(self._chat, lambda *_: answer, *limits))
        outcome = self._run(case, recorder)
        transcript = self._transcript(case, recorder, outcome, forgiving=True)
        if outcome is None and not self._settings.rewards:
            how = "Print one on its last line" if self._is_command else "Return one"
            raise ConfigError(f"{KEY} gave no number as its reward. {how}, or add method.rewards.")
        return transcript

    def _transcript(self, case: Case, recorder: Recorder, outcome: Outcome, *, forgiving: bool) -> Transcript:
        completion = recorder.end()
        if isinstance(outcome, str) and not (completion and forgiving):
            raise PluginError(outcome)
        if completion is None:
            raise PluginError(f"The agent sent no request to its base_url {describe_row(case)}.")
        return Transcript(recorder.opening, completion, None if isinstance(outcome, str) else outcome)

    def _run(self, case: Case, recorder: Recorder) -> Outcome:
        messages = _for_client(case.messages)
        names = ("prompt", self._config.data.prompt_field or "prompt")
        row = {**dict.fromkeys(names, messages if case.conversational else case.prompt), "messages": messages}
        with self._gateway.key_for(recorder) as key:
            address = {"base_url": self._gateway.base_url, "api_key": key, "model": recorder.name}
            arguments = {"row": row | dict(case.columns), "messages": messages, **address}
            episode = arguments, recorder, self._config.trainer.plugin_timeout_s, describe_row(case)
            # If the shared process ends, each of its episodes is played again alone.
            with suppress(ProcessEndedError), self._slots if self._is_command else nullcontext():
                if (shared := self._shared_process()).load():
                    return shared.play(*episode)
            with self._slots, closing(AgentProcess(self._agent, openai_variables(**address))) as own:
                try:
                    return own.play(*episode)
                except ProcessEndedError as error:
                    return str(error)

    def _shared_process(self) -> AgentProcess:
        with self._lock:
            if self._process is None or not self._process.usable:
                variables = openai_variables(self._gateway.base_url, "no-episode", self._config.model.name)
                self._process = AgentProcess(self._agent, variables)
            return self._process


def _commands_at_once(agent: Plugin) -> int:
    assert isinstance(agent, dict)
    words, at_once = agent["command"], agent.get("at_once", PROCESSES_AT_ONCE)
    if agent.keys() - {"command", "at_once"} or not isinstance(words, list) or not words:
        raise ConfigError(f"{KEY}: write {{command: [python, agent.py]}}, with no other key than at_once.")
    if type(at_once) is not int or at_once < 1:
        raise ConfigError(f"{KEY}: at_once must be a whole number of 1 or more, not {at_once!r}.")
    if shutil.which(str(words[0])) is None:
        raise ConfigError(f"{KEY}: there is no program {words[0]!r}. Give the path of an executable file.")
    return at_once


def _for_client(messages: Any) -> list[Message]:
    """As OpenAI's API has them: calls have ids and arguments as text, and each result names its call."""
    written: list[Message] = []
    numbers, unanswered = count(), list[str]()
    for message in messages:
        message = {name: value for name, value in message.items() if name != "weight"}
        message = with_image_parts(message, map(Picture.data_url, message.get("images", ())))
        if calls := message.get("tool_calls"):
            unanswered = [call.get("id") or f"call{next(numbers):05}" for call in calls]
            message["tool_calls"] = [
                call_json(at, **call["function"]) for at, call in zip(unanswered, calls, strict=True)
            ]
        elif message["role"] == "tool" and unanswered:
            message.setdefault("tool_call_id", unanswered.pop(0))
        written.append(message)
    return written
