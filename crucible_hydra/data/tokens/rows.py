"""Everything that can be decided about one row alone: its tokens, or why it has none."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from crucible_hydra.chat.chat_format import ChatFormat
from crucible_hydra.chat.masking import MaskedRow, mask_chat, mask_document, mask_prompt, trained_turns
from crucible_hydra.chat.messages import TOOL_RESULT_TAGS, Message, split_reasoning, to_json, without_result_tags
from crucible_hydra.chat.template import PICTURE
from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.classes import as_label
from crucible_hydra.data.files.pictures import Picture, file_stamp, picture_path
from crucible_hydra.data.files.rows import Record, plain_name
from crucible_hydra.data.kinds import RowKind
from crucible_hydra.data.shapes import spellings
from crucible_hydra.data.shapes.conversations import Conversation, with_shots, with_system
from crucible_hydra.data.shapes.fields import UnreadField
from crucible_hydra.data.shapes.messages import pictures_in, with_pictures
from crucible_hydra.data.tokens.cache import StoredRow
from crucible_hydra.errors import BrokenRowError

BROKEN = "broken"
OVERLONG = "longer than model.max_length"
NOTHING_TO_TRAIN = "no trained token"
EMPTY_PROMPT = "empty prompt"
MARKED_BAD = "marked as a bad answer"
IDENTICAL = "identical answers"
IDENTICAL_WHEN_CUT = "identical answers after truncation"
SEVERAL_TURNS = "answers that differ before their last message"

_TRUNCATED = "The end is cut off at model.max_length"
_TEMPLATED = (
    "the text is already templated as a chat, so its markers and questions would be trained as ordinary text; save "
    'it as {"messages": [{"role": "user", "content": ...}, ...]}, or set data.allow_templated_text=true'
)
_OWN_SYSTEM = "The row's own system message is kept in place of data.system"
_UNSEEN = "A character that is hard to see, and often unintended, is trained as it stands"
# As they appear in JSON: control characters, the no-break and zero-width spaces, and the mark of a failed decoding.
_UNSEEN_CHARACTERS = {"\\u0000": "NUL", "\\u001b": "ESC", "\xa0": "U+00A0", "\u200b": "U+200B", "\ufffd": "U+FFFD"}
_LAYOUT = json.JSONEncoder(default=str, skipkeys=True)


@dataclass
class RowOutcome:
    position: int
    stored: StoredRow | None = None
    drop_reason: str = ""
    detail: str = ""
    given_system: bool = False
    images: int = 0
    image_tokens: int = 0
    notes: dict[str, str] = field(default_factory=dict)
    unread: Sequence[UnreadField] = ()
    files: dict[str, list[int] | None] = field(default_factory=dict)
    """The picture files that it names, as they were before they were read."""


class _DroppedError(Exception):
    """Its text is the reason."""


@dataclass(frozen=True)
class RowTokenizer:
    data: DataConfig
    chat: ChatFormat
    max_length: int
    kind: RowKind
    folder: Path | None = None
    """What the paths of pictures are relative to."""

    def __call__(self, record: Record) -> RowOutcome:
        outcome = RowOutcome(record.position)
        try:
            if isinstance(record.value, BrokenRowError):
                raise record.value
            outcome.unread = record.value.unread
            outcome.stored = self._tokenize(record.value, outcome)
        except BrokenRowError as error:
            outcome.drop_reason, outcome.detail = BROKEN, str(error).removesuffix(".")
        except _DroppedError as reason:
            outcome.drop_reason = str(reason)
        return outcome

    def _settle(self, conversation: Conversation, outcome: RowOutcome) -> None:
        """Applies what depends on the settings and the template."""
        if conversation.marked_bad_by and self.kind.answers == 1:
            raise _DroppedError(f"{MARKED_BAD} by {conversation.marked_bad_by!r}")
        if self.data.system and conversation.text is None:
            messages = with_system(conversation.messages, self.data.system)
            outcome.given_system = messages is not conversation.messages
            if not outcome.given_system:
                outcome.notes[_OWN_SYSTEM] = ""
            conversation.messages = messages
        if self.data.shots and conversation.text is not None:
            raise BrokenRowError("a plain text has no prompt for data.shots to come before; set data.shots=0")
        conversation.messages = with_shots(conversation.messages, self.data)
        if TOOL_RESULT_TAGS[0] in self.chat.template:
            conversation.messages = without_result_tags(conversation.messages)

    def _tokenize(self, conversation: Conversation, outcome: RowOutcome) -> StoredRow:
        pictures = self._open_pictures(conversation, outcome)
        hashes = "".join(picture.file_hash.hex() for picture in pictures)
        question = self._question(conversation) + hashes
        self._settle(conversation, outcome)
        described = with_pictures(conversation.messages, lambda one: one.digest.hex()) if pictures else None
        content = to_json([described or conversation.messages, conversation.tools, conversation.text])
        if self.kind.answers == 2:
            content += to_json(conversation.rejected)
        if conversation.begun:
            content += to_json(conversation.begun)
        if self.data.rules > 1 and (lost := spellings.LOST_BACKSLASH.search(content)):
            raise BrokenRowError(
                f"{lost[0].rstrip('{)]|')} has lost its backslash, which was read as part of a control character; in "
                "JSON and Python, write each backslash twice"
            )
        if conversation.label is not None:
            content += str(conversation.label)
        digest = _digest(content + (_LAYOUT.encode(conversation.columns) if self.kind.answers == 0 else ""))
        row, case = (self._prompt, self._answers, self._pair)[self.kind.answers](conversation)
        if not pictures and _has_empty_prompt(conversation):
            raise _DroppedError(EMPTY_PROMPT)
        outcome.notes |= conversation.notes | row.notes
        if row.overlong:
            outcome.notes[_TRUNCATED] = ""
        if unseen := [name for character, name in _UNSEEN_CHARACTERS.items() if character in content]:
            outcome.notes[_UNSEEN] = ", ".join(unseen)
        for name in ("columns", "tools", "references"):
            if case and (value := getattr(conversation, name)):
                case[name] = value
        sequences = [(len(sequence), sequence.spans) for sequence in row.sequences]
        layout: dict[str, Any] = {"sequences": sequences, "case": case}
        if pictures and case:
            layout["images"] = [
                [one.file_hash.hex(), one.size, one.path, self.chat.image_chunk(one).length] for one in pictures
            ]
            case["messages"] = with_pictures(case.get("messages", ()), pictures.index)
            case["prompt"] = case["prompt"].replace(PICTURE, "")
            outcome.image_tokens = sum(image[-1] for image in layout["images"])
            outcome.images = len(pictures)
        return StoredRow(
            layout=_LAYOUT.encode(layout).encode(),
            tokens=b"".join(sequence.tokens for sequence in row.sequences),
            # In training, the last token is only a target.
            sent=sum(length - (self.kind.answers != 0) for length, _ in sequences),
            trained=sum(end - start for _, spans in sequences for start, end in spans),
            prompt_hash=prompt_hash(conversation, hashes),
            question_hash=_hash(question),
            class_hash=_hash(label) if case and (label := as_label(case["reference"])) else 0,
            label=math.nan if conversation.label is None else conversation.label,
            digest=digest,
        )

    def _open_pictures(self, conversation: Conversation, outcome: RowOutcome) -> list[Picture]:
        """Puts a Picture in place of each that the messages hold or name."""

        def opened(value: Any) -> Picture:
            if path := picture_path(value, self.folder):
                outcome.files[str(path)] = file_stamp(path)
            return Picture.of(value, self.data.max_image_side, self.folder, fetch=self.data.fetch_images)

        if pictures_in(conversation.messages):
            conversation.messages = with_pictures(conversation.messages, opened)
        return pictures_in(conversation.messages)

    def _question(self, conversation: Conversation) -> str:
        """All that the row asks, which is equal in a training row that gives a held-out one away."""
        # A reward may read any column, so those tell rows apart, and so does the reference.
        said = [m["content"] for m in conversation.messages if m["role"] != "assistant" or not self.kind.answers]
        columns = () if self.kind.answers else conversation.columns.items()
        cells = sorted(f"{plain_name(name)}={value}" for name, value in columns if value is not None)
        return "\0".join([*map(_plain, said or [conversation.text or ""]), *cells])

    def _answers(self, conversation: Conversation) -> tuple[MaskedRow, dict[str, Any] | None]:
        if conversation.text is not None:
            # Further in, a document may only be quoting a marker.
            if not self.data.allow_templated_text and spellings.TEMPLATED.search(conversation.text[:100]):
                raise BrokenRowError(_TEMPLATED)
            return self._kept(mask_document(conversation.text, self.chat, self.max_length)), None
        row, messages = self._masked(conversation.messages, conversation)
        assert row.last_turn is not None
        *earlier, last = row.sequences
        case = _case(messages[: row.last_turn], messages[row.last_turn])
        if conversation.label is not None and conversation.label <= 0:
            case |= {"reference": "", "tool_calls": [], "has_reference": False}
        return row, case | {"prompt_tokens": (sum(map(len, earlier)), last.spans[-1][0])}

    def _masked(self, messages: list[Message], conversation: Conversation) -> tuple[MaskedRow, list[Message]]:
        """With the messages that it holds, in which a begun answer is joined to its rest."""
        if (begun := conversation.begun) and (turns := trained_turns(messages)):
            messages = list(messages)
            messages[turns[0]] = messages[turns[0]] | {"content": begun + messages[turns[0]]["content"]}
        return self._kept(mask_chat(messages, conversation.tools, self.chat, self.max_length, begun or "")), messages

    def _pair(self, conversation: Conversation) -> tuple[MaskedRow, dict[str, Any] | None]:
        *prompt, chosen = conversation.messages
        assert conversation.rejected
        if conversation.chosen_length > 1 or len(conversation.rejected) > 1:
            raise _DroppedError(SEVERAL_TURNS)
        if conversation.rejected == [chosen]:
            raise _DroppedError(IDENTICAL)
        row, case = self._answers(conversation)
        other, _ = self._masked(prompt + conversation.rejected, conversation)
        if row.sequences == other.sequences:
            raise _DroppedError(IDENTICAL_WHEN_CUT if row.overlong else IDENTICAL)
        overlong = row.overlong or other.overlong
        return MaskedRow(row.sequences + other.sequences, overlong=overlong, notes=other.notes | row.notes), case

    def _prompt(self, conversation: Conversation) -> tuple[MaskedRow, dict[str, Any] | None]:
        messages = [{key: value for key, value in m.items() if key != "weight"} for m in conversation.messages]
        answer = messages.pop() if messages and messages[-1]["role"] == "assistant" else None
        if not messages:
            raise _DroppedError(EMPTY_PROMPT)
        # An answer that is empty, or marked as not to be learnt, is no reference.
        has_reference = len(messages) in trained_turns(conversation.messages) and not conversation.marked_bad_by
        if conversation.begun:
            messages.append({"role": "assistant", "content": conversation.begun})
        continues = self.data.rules > 1
        row = self._kept(mask_prompt(messages, conversation.tools, self.chat, self.max_length, continue_last=continues))
        return row, _case(messages, answer if answer and has_reference else {"content": ""}) | {
            "prompt_tokens": (0, len(row.sequences[0])),
            "has_reference": has_reference,
            "messages": messages,
            "conversational": conversation.conversational,
        }

    def _kept(self, row: MaskedRow) -> MaskedRow:
        if row.overlong and (self.data.overlong != "truncate" or not row.sequences):
            raise _DroppedError(OVERLONG)
        if not row.sequences:
            raise _DroppedError(NOTHING_TO_TRAIN)
        return row


def _case(prompt: list[Message], answer: Message) -> dict[str, Any]:
    return {
        "prompt": next((message["content"] for message in reversed(prompt) if message["role"] == "user"), ""),
        "reference": split_reasoning(answer)[1],
        "tool_calls": [call["function"] for call in answer.get("tool_calls", ())],
    }


def _has_empty_prompt(conversation: Conversation) -> bool:
    if conversation.subject is not None and not conversation.subject.strip():
        return True
    questions = [message["content"] for message in conversation.messages if message["role"] == "user"]
    return bool(questions) and not any(map(str.strip, questions))


def _digest(content: str) -> bytes:
    try:
        return hashlib.sha256(content.encode()).digest()[:16]
    except UnicodeEncodeError:
        raise BrokenRowError(
            "the text holds invalid UTF-8 or half of a surrogate pair; save it as UTF-8, or set data.encoding"
        ) from None


def prompt_hash(conversation: Conversation, pictures: str = "") -> int:
    return _hash(_plain(_subject(conversation)) + pictures)


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def _hash(text: str) -> int:
    return int.from_bytes(_digest(text)[:8])


def _subject(conversation: Conversation) -> str:
    """What decides a row's side of the held-out split: the question before its first trained answer."""
    if (given := conversation.subject or conversation.text) is not None:
        return given
    context = conversation.messages[: next(iter(trained_turns(conversation.messages)), None)]
    questions = [message for message in context if message["role"] == "user"] or context
    return str(questions[-1]["content"])
