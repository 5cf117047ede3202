"""Everything that can be decided about one row alone: its tokens, or why it has none."""

import hashlib
from dataclasses import dataclass, field, replace

from crucible_hydra.config.schema import DataConfig
from crucible_hydra.data.cache import StoredRow
from crucible_hydra.data.chat.chat_format import ChatFormat
from crucible_hydra.data.chat.masking import MaskedRow, mask, trained_turns
from crucible_hydra.data.chat.messages import to_json
from crucible_hydra.data.files.rows import BrokenRowError, Record
from crucible_hydra.data.shapes import Conversation, with_system
from crucible_hydra.data.split import layout_of

BROKEN = "broken"
OVERLONG = "longer than model.max_length"
NOTHING_TO_TRAIN = "no trained token"
EMPTY_PROMPT = "empty prompt"

_TRUNCATED = "The end is cut off at model.max_length"
_OWN_SYSTEM = "The row's own system message is kept in place of data.system"
_UNSEEN = "A character that is hard to see, and often unintended, is trained as it stands"
# As they appear in JSON: control characters, the no-break and zero-width spaces, and the mark of a failed decoding.
_UNSEEN_CHARACTERS = {"\\u0000": "NUL", "\\u001b": "ESC", "\xa0": "U+00A0", "\u200b": "U+200B", "\ufffd": "U+FFFD"}


@dataclass
class Outcome:
    position: int
    stored: StoredRow | None = None
    drop_reason: str = ""
    detail: str = ""
    given_system: bool = False
    notes: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class RowTokenizer:
    data: DataConfig
    chat: ChatFormat
    max_length: int

    def __call__(self, record: Record) -> Outcome:
        try:
            if isinstance(record.value, BrokenRowError):
                raise record.value
            return self._tokenize(record.value, Outcome(record.position))
        except BrokenRowError as error:
            return Outcome(record.position, drop_reason=BROKEN, detail=str(error))

    def _tokenize(self, conversation: Conversation, outcome: Outcome) -> Outcome:
        if self.data.system and conversation.text is None:
            messages = with_system(conversation.messages, self.data.system)
            outcome.given_system = messages is not conversation.messages
            if not outcome.given_system:
                outcome.notes[_OWN_SYSTEM] = ""
            conversation = replace(conversation, messages=messages)
        content = to_json([conversation.messages, conversation.tools, conversation.text])
        digest = _digest(content)
        row = mask(conversation, self.chat, self.max_length)
        outcome.drop_reason = self._reason_to_drop(row, conversation)
        if outcome.drop_reason:
            return outcome
        outcome.notes |= row.notes
        if row.overlong:
            outcome.notes[_TRUNCATED] = ""
        if unseen := [name for character, name in _UNSEEN_CHARACTERS.items() if character in content]:
            outcome.notes[_UNSEEN] = ", ".join(unseen)
        outcome.stored = StoredRow(
            layout=layout_of(row, conversation.messages),
            tokens=b"".join(sequence.tokens for sequence in row.sequences),
            sent=sum(len(sequence) - 1 for sequence in row.sequences),
            trained=sum(end - start for sequence in row.sequences for start, end in sequence.spans),
            prompt_hash=int.from_bytes(_digest(" ".join(_prompt(conversation).casefold().split()))[:8]),
            digest=digest,
        )
        return outcome

    def _reason_to_drop(self, row: MaskedRow, conversation: Conversation) -> str:
        if row.overlong and (self.data.overlong != "truncate" or not row.sequences):
            return OVERLONG
        if not row.sequences:
            return NOTHING_TO_TRAIN
        questions = [message["content"] for message in conversation.messages if message["role"] == "user"]
        blank = conversation.subject is not None and not conversation.subject.strip()
        return EMPTY_PROMPT if blank or (questions and not any(map(str.strip, questions))) else ""


def _digest(content: str) -> bytes:
    try:
        return hashlib.sha256(content.encode()).digest()[:16]
    except UnicodeEncodeError:
        raise BrokenRowError("the text holds invalid UTF-8 or half of a surrogate pair; save it as UTF-8") from None


def _prompt(conversation: Conversation) -> str:
    """What decides a row's side of the held-out split: the question before its first trained answer."""
    if (given := conversation.subject or conversation.text) is not None:
        return given
    context = conversation.messages[: trained_turns(conversation.messages)[0]]
    questions = [message for message in context if message["role"] == "user"] or context
    return str(questions[-1]["content"])
