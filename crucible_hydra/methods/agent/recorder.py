"""The model that an agent talks to during one episode, and the gateway at which its key finds it."""

import hashlib
import resource
import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

from crucible_hydra.chat.encoder import pack
from crucible_hydra.chat.messages import Message
from crucible_hydra.config.schema import Config
from crucible_hydra.errors import RefusedError
from crucible_hydra.gateway.choices import Choice, Generation
from crucible_hydra.gateway.failures import TooLongError
from crucible_hydra.gateway.model import Completer, Models, blank_choice, result_of
from crucible_hydra.gateway.requests import ChatCompletion, TextCompletion
from crucible_hydra.gateway.routes import PREFIX, gateway_app
from crucible_hydra.gateway.server import listen, serving, url_of
from crucible_hydra.methods.rl.episodes import OutOfTurnsError, Policy, Turn

MOST_REFUSALS = 8
"""An agent that asks so many times past its last turn is not going to stop."""
_OPEN_FILES = 8192


@dataclass
class _Exchange:
    body: ChatCompletion
    messages: list[Message]
    choice: Choice
    turn: Future[Turn]
    listeners: int = 0
    delivered: bool = False
    reply: Message | None = None

    def read(self) -> Message:
        if self.reply is None:
            self.choice.finish(self.turn.result().answer)
            self.reply = self.choice.reply().message
        return self.reply


class Recorder(Completer):
    """Turns an agent's requests into the policy's turns."""

    def __init__(self, config: Config, policy: Policy) -> None:
        super().__init__(config.model.name, config.model, config.model.max_length)
        self.max_image_side = config.data.max_image_side
        self._policy, self._lock = policy, threading.RLock()
        self._exchanges: list[_Exchange] = []
        self._answered_at, self._sampling, self._ended = time.monotonic(), 0, False
        self.refusals = 0
        self.runs_on: Future[None] = Future()
        """Done once the agent has ignored too many refusals."""

    async def complete_chat(self, body: ChatCompletion, generation: Generation) -> None:
        if body.n > 1 or body.top_logprobs or body.continue_final_message:
            raise RefusedError("In training, a request is one turn: no n, top_logprobs or continue_final_message.")
        with self._lock:
            exchange = self._repeated(body, generation.is_retry) or self._begin(body)
        exchange.listeners += 1
        try:
            await result_of(exchange.turn)
        finally:
            exchange.listeners -= 1
        exchange.delivered = True
        exchange.read()
        generation.add([exchange.choice])

    async def complete_text(self, body: TextCompletion, generation: Generation) -> NoReturn:
        raise RefusedError("In training, an agent must use chat/completions, since the rewards judge a chat.")

    def restart(self) -> None:
        """The agent begins, or begins again. What it repeats gets the answers that are already paid for."""
        with self._lock:
            self._answered_at = time.monotonic()
            for exchange in self._exchanges:
                exchange.delivered = False

    def idle_s(self) -> float:
        """For how long the model has been waiting for the agent. The agent's waits for the model do not count."""
        with self._lock:
            return 0.0 if self._sampling else time.monotonic() - self._answered_at

    def end(self) -> list[Message] | None:
        """All that was said after the first request. It waits for open turns, and raises what the service raised."""
        with self._lock:
            self._ended = True
        said: list[Message] = []
        for number, exchange in enumerate(self._exchanges):
            said += exchange.messages[_last_reply(exchange.messages) + 1 :] if number else []
            said.append(exchange.read())
        return said or None

    @property
    def opening(self) -> list[Message]:
        return self._exchanges[0].messages

    def _repeated(self, body: ChatCompletion, is_retry: bool) -> _Exchange | None:
        """The same request is a new turn, unless the client says that it retries or had left before the answer."""
        same = [each for each in self._exchanges if each.body == body]
        missed = [each for each in same if not each.delivered and not each.listeners]
        return next(iter(missed or (same[-1:] if is_retry else ())), None)

    def _begin(self, body: ChatCompletion) -> _Exchange:
        if self._ended:
            raise RefusedError("This key's episode has ended.", 401)
        chat, (messages, tools) = self.chat_format(body), self.chat_of(body)
        last = _last_reply(messages)
        if earlier := self._continued(messages, Choice(chat, (), tools=tools)):
            prompt = chat.extend(earlier.prompt, earlier.tokens, deepcopy(messages[last + 1 :]), tools)
        else:
            prompt = chat.prompt_tokens(messages, tools, continue_last=False)
        choice = blank_choice(body, chat, prompt, tools)
        # The seed follows from the prompt, so that it does not matter which of two parallel requests comes first.
        repeats = sum(each.choice.prompt == choice.prompt for each in self._exchanges)
        key = hashlib.sha256(pack(choice.prompt)).hexdigest(), repeats
        try:
            turn = self._policy.sample(choice.prompt, tools, key=key, max_tokens=body.longest, stop=body.stop_texts)
        except OutOfTurnsError as error:
            self.refusals += 1
            if self.refusals == MOST_REFUSALS:
                self.runs_on.set_result(None)
            raise (TooLongError if len(choice.prompt) >= self.context else RefusedError)(str(error)) from error
        self._sampling += 1
        turn.add_done_callback(self._note_answer)
        self._exchanges.append(_Exchange(body, messages, choice, turn))
        return self._exchanges[-1]

    def _note_answer(self, _: object) -> None:
        with self._lock:
            self._sampling, self._answered_at = self._sampling - 1, time.monotonic()

    def _continued(self, messages: list[Message], asked: Choice) -> Choice | None:
        """The turn that the messages go on from, with nothing changed and only results or user turns added."""
        last = _last_reply(messages)
        if not 0 <= last < len(messages) - 1 or any(each["role"] == "system" for each in messages[last:]):
            return None
        history = _gist(messages[: last + 1])
        for earlier in reversed(self._exchanges):
            alike = earlier.choice.chat.fingerprint == asked.chat.fingerprint and earlier.choice.tools == asked.tools
            if alike and earlier.reply and _gist([*earlier.messages, earlier.reply]) == history:
                return earlier.choice
        return None


def _last_reply(messages: Sequence[Message]) -> int:
    return max((at for at, message in enumerate(messages) if message["role"] == "assistant"), default=-1)


def _gist(messages: Sequence[Message]) -> list[Any]:
    """Without what clients drop or change when they send a reply back: reasoning, ids and outer spaces."""
    return [
        (
            each["role"],
            each["content"].strip(),
            [call["function"] for call in each.get("tool_calls", ())],
            [picture.digest for picture in each.get("images", ())],
        )
        for each in messages
    ]


class EpisodeGateway(Models):
    """Serves on a loopback address until the process ends."""

    def __init__(self) -> None:
        self._recorders: dict[str, Recorder] = {}
        # Each episode holds a connection to us, and we one to the service. The usual limit of 1,024 is too low.
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
        listener = listen("127.0.0.1", 0, None)
        self.base_url = url_of("127.0.0.1", listener) + PREFIX
        self._serving = ExitStack()
        self._serving.enter_context(serving(gateway_app(self, None), listener))

    @contextmanager
    def key_for(self, recorder: Recorder) -> Iterator[str]:
        key = f"episode-{secrets.token_hex(16)}"
        self._recorders[key] = recorder
        try:
            yield key
        finally:
            del self._recorders[key]

    def listing(self, key: str) -> Mapping[str, float]:
        return {self._recorder(key).name: 0}

    async def find(self, name: str, key: str) -> Recorder:
        """Whatever model the agent names, the policy answers."""
        return self._recorder(key)

    def _recorder(self, key: str) -> Recorder:
        if (recorder := self._recorders.get(key)) is None:
            raise RefusedError("This key opens no episode. Send the api_key that the agent was given.", 401)
        return recorder


episode_gateway = cache(EpisodeGateway)
