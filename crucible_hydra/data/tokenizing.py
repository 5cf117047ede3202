"""One pass from sources to a cache entry, a row at a time, so that memory stays flat."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from crucible_hydra.data.cache import EntryWriter
from crucible_hydra.data.chat_format import ChatFormat
from crucible_hydra.data.encoder import TOKEN_BYTES
from crucible_hydra.data.findings import Findings
from crucible_hydra.data.masking import MaskedRow, case_fields, mask, trained_turns
from crucible_hydra.data.messages import to_json
from crucible_hydra.data.reading import read_conversations
from crucible_hydra.data.rows import BrokenRowError, Warn
from crucible_hydra.data.shapes import Conversation, with_system
from crucible_hydra.data.sources import Source, locate
from crucible_hydra.errors import DataError
from crucible_hydra.schema import DataConfig

BROKEN = "broken"
OVERLONG = "longer than model.max_length"
NOTHING_TO_TRAIN = "no trained token"
EMPTY_PROMPT = "empty prompt"
_TRUNCATED = "The end is cut off at model.max_length"
_OWN_SYSTEM = "The row's own system message is kept in place of data.system"
_REPEATED = "An earlier row is repeated, and each copy is kept"
_UNSEEN = "A character that is hard to see, and often unintended, is trained as it stands"
_REPORTED_PROBLEMS = 10
# As they appear in JSON: control characters, the no-break and zero-width spaces, and the mark of a failed decoding.
_UNSEEN_CHARACTERS = {"\\u0000": "NUL", "\\u001b": "ESC", "\xa0": "U+00A0", "\u200b": "U+200B", "\ufffd": "U+FFFD"}


class Tokenizing:
    def __init__(self, data: DataConfig, chat: ChatFormat, max_length: int, writer: EntryWriter) -> None:
        self._data = data
        self._chat = chat
        self._max_length = max_length
        self._writer = writer
        self._findings = Findings()
        self._seen: set[bytes] = set()

    def run(self, sources: Sequence[Source]) -> dict[str, Any]:
        for number, source in enumerate(sources):
            self._read(number, source)
        return asdict(self._findings)

    def _read(self, number: int, source: Source) -> None:
        problems: list[tuple[int, str]] = []
        advice = "Fix the data, or set data.skip_broken_rows=true to leave such rows out."
        for position, item in read_conversations(source, self._data, self._warner(number)):
            self._findings.read += 1
            try:
                if isinstance(item, BrokenRowError):
                    raise item
                self._add(item, number, position)
            except _OverlongError as error:
                problems.append((position, str(error)))
                advice = "Raise model.max_length, or set data.overlong to drop or truncate."
            except BrokenRowError as error:
                if self._data.skip_broken_rows:
                    self._findings.drop(BROKEN, (number, position, str(error)))
                else:
                    problems.append((position, str(error)))
            if len(problems) > _REPORTED_PROBLEMS:
                break
        if problems:
            raise DataError("\n".join([*_problem_lines(source, problems), advice]))

    def _warner(self, number: int) -> Warn:
        return lambda remark: self._findings.about_sources.append((number, remark))

    def _add(self, conversation: Conversation, source: int, position: int) -> None:
        notes = {}
        if self._data.system and conversation.text is None:
            messages = with_system(conversation.messages, self._data.system)
            if messages is conversation.messages:
                notes[_OWN_SYSTEM] = ""
            else:
                self._findings.given_system += 1
            conversation = replace(conversation, messages=messages)
        content = to_json([conversation.messages, conversation.tools, conversation.text])
        digest = _digest(content)
        notes |= {_UNSEEN: name for character, name in _UNSEEN_CHARACTERS.items() if character in content}
        row = mask(conversation, self._chat, self._max_length)
        if row.overlong and self._data.overlong == "error":
            raise _OverlongError(f"the row is longer than model.max_length, {self._max_length:,} tokens")
        if reason := self._reason_to_drop(row, conversation):
            self._findings.drop(reason, (source, position, ""))
            return
        if row.overlong:
            notes[_TRUNCATED] = ""
        if digest in self._seen:
            notes[_REPEATED] = ""
        self._seen.add(digest)
        for remark, detail in (row.notes | notes).items():
            self._findings.note(remark, (source, position, detail))
        self._store(row, conversation, digest)

    def _reason_to_drop(self, row: MaskedRow, conversation: Conversation) -> str | None:
        if row.overlong and (self._data.overlong == "drop" or not row.sequences):
            return OVERLONG
        if not row.sequences:
            return NOTHING_TO_TRAIN
        questions = [message["content"] for message in conversation.messages if message["role"] == "user"]
        return EMPTY_PROMPT if questions and not any(map(str.strip, questions)) else None

    def _store(self, row: MaskedRow, conversation: Conversation, digest: bytes) -> None:
        prompt = " ".join(_prompt(conversation).casefold().split())
        sequences = [(len(sequence.tokens) // TOKEN_BYTES, sequence.spans) for sequence in row.sequences]
        case = None if row.last_turn is None else case_fields(conversation.messages, row.last_turn)
        self._writer.add(
            {"sequences": sequences, "case": case},
            b"".join(sequence.tokens for sequence in row.sequences),
            sent=sum(length - 1 for length, _ in sequences),
            trained=sum(end - start for _, spans in sequences for start, end in spans),
            prompt_hash=int.from_bytes(hashlib.sha256(prompt.encode()).digest()[:8]),
            digest=digest,
        )


class _OverlongError(DataError):
    pass


def _digest(content: str) -> bytes:
    try:
        return hashlib.sha256(content.encode()).digest()[:16]
    except UnicodeEncodeError:
        raise BrokenRowError("the text holds invalid UTF-8 or half of a surrogate pair; save it as UTF-8") from None


def _prompt(conversation: Conversation) -> str:
    """What decides a row's side of the held-out split: the question before its first trained answer."""
    if (given := conversation.subject or conversation.text) is not None:
        return given
    context = conversation.messages[: min(trained_turns(conversation.messages), default=0)]
    questions = [message for message in context if message["role"] == "user"] or context
    return str(questions[-1]["content"]) if questions else ""


def _problem_lines(source: Source, problems: list[tuple[int, str]]) -> list[str]:
    positions: dict[str, list[int]] = {}
    for position, problem in problems[:_REPORTED_PROBLEMS]:
        positions.setdefault(problem, []).append(position)
    lines = []
    for problem, (first, *others) in positions.items():
        also = f" (also {', '.join(str(abs(position)) for position in others)})" if others else ""
        lines.append(f"{locate(source, first)}{also}: {problem}.")
    if len(problems) > _REPORTED_PROBLEMS:
        lines.append(f"There are more; reading stopped after {_REPORTED_PROBLEMS}.")
    return lines
