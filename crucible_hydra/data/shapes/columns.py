"""Recognises what a file's columns mean."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from crucible_hydra.config.data import DataConfig
from crucible_hydra.data.files.rows import plain_name
from crucible_hydra.data.kinds import ANSWERS, RowKind
from crucible_hydra.data.shapes import spellings
from crucible_hydra.errors import ConfigError, DataError

COLUMN_SETTINGS = ("prompt_field", "prompt_template", "completion_field", "chosen_field", "rejected_field")
TWO_WAYS_ON = "Set method=dpo to train on the pairs, or data.completion_field=chosen to train on the chosen answers."
TWO_ANSWERS = (
    "A preference pair has two answers to one prompt, in columns such as 'chosen' and 'rejected'. Name two "
    "different ones with data.chosen_field=COLUMN data.rejected_field=COLUMN. Single answers need method=sft."
)
_COLUMN = r"[^\W\d][\w .-]*|\d+"
_PLACEHOLDER = re.compile(r"\{\{(?:" + _COLUMN + r")\}\}|\{(" + _COLUMN + r")\}")


class UnknownShapeError(DataError):
    """The columns do not say, or do not match the settings that say, which is the prompt and which the answer."""

    def __init__(self, message: str, suggestion: tuple[str, str] | None = None) -> None:
        super().__init__(message)
        self.suggestion = suggestion
        """The likeliest prompt and answer columns."""


class UnwantedPairsError(UnknownShapeError):
    """The rows are preference pairs, and single answers were asked for."""


class PromptTemplate:
    """`{column}` is replaced, once, and `{{word}}` gives `{word}`. Other braces, as in JSON, need no escape."""

    def __init__(self, text: str) -> None:
        self._text = text
        self.fields = tuple(dict.fromkeys(plain_name(name) for name in _PLACEHOLDER.findall(text) if name))

    def fill(self, values: Mapping[str, str]) -> str:
        return _PLACEHOLDER.sub(lambda match: values[plain_name(match[1])] if match[1] else match[0][1:-1], self._text)


@dataclass(frozen=True)
class Shape:
    """Which column holds what, by plain names."""

    form: Literal["chat", "question", "template", "document", "shared start"]
    """A shared start is a prompt written inside both answers."""
    prompt: str | None = None
    answer: str | None = None
    rejected: str | None = None
    template: PromptTemplate | None = None
    needs_answer: bool = True
    label: str | None = None
    image: str | None = None
    extras: tuple[str, ...] = ()
    """Added to the prompt, where a row has them."""
    nested: tuple[str, ...] = ()
    """The dotted names above that are no columns but lie inside one."""
    rules: int = 2
    picked: bool = False
    """Settings named the columns."""

    @property
    def ranks_answers(self) -> bool:
        """LLaMA-Factory's `output: [better, worse]`."""
        return self.rejected == "output.1" and not self.picked

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that every row needs."""
        answers = (self.answer, self.rejected) if self.needs_answer else ()
        return tuple(filter(None, (self.prompt, *answers, self.label)))


def column_settings(data: DataConfig) -> list[str]:
    return [f"data.{key}" for key in COLUMN_SETTINGS if getattr(data, key) is not None]


def find_shape(written_columns: Collection[str], data: DataConfig, kind: RowKind = ANSWERS) -> Shape:
    if data.prompt_template is not None and data.prompt_field is not None:
        raise ConfigError("data.prompt_field has no effect beside data.prompt_template. Set one of them to null.")
    ignored = set(map(plain_name, data.ignore_fields))
    columns = [name for column in written_columns if column and (name := plain_name(column)) not in ignored]
    try:
        picked = bool(column_settings(data))
        label = _label_column(columns, data, kind)
        image = _image_column(columns, data)
        others = [column for column in columns if column not in (label, image)]
        if image and not others and kind.answers:
            raise UnknownShapeError(
                "Pictures need answers. Give a folder that holds a folder of pictures for each class, or a file with "
                "a column of their paths and one of answers, such as a metadata.csv with data.image_field=file_name."
            )
        if image and data.prompt_field is None and kind.answers < 2:
            data = _for_pictures(others, data)
        shape = _preference_shape(others, data, kind)
        shape = shape or (_configured_shape if column_settings(data) else _detected_shape)(others, data, kind)
        if shape.template and not shape.template.fields and not image:
            raise ConfigError("data.prompt_template names no column. Write one in braces, like 'Translate: {text}'.")
        if label and (shape.form == "document" or kind.answers == 2):
            raise UnknownShapeError(
                f"{label!r} cannot label one answer to a prompt here. Give rows with such a prompt and answer, or set "
                "data.label_field=null and choose a method that needs no label."
            )
        names = (
            shape.prompt,
            shape.answer,
            shape.rejected,
            label,
            image,
            *(shape.template.fields if shape.template else ()),
        )
        shape = replace(shape, nested=tuple(name for name in names if name and name not in columns))
        return replace(shape, label=label, image=image, extras=_extras(shape, data), rules=data.rules, picked=picked)
    except UnknownShapeError as error:
        found = ", ".join(repr(str(column)[:40]) for column in list(written_columns)[:20] if column)
        raise type(error)(f"has the columns {found}. {error}", error.suggestion) from None


def _extras(shape: Shape, data: DataConfig) -> tuple[str, ...]:
    if data.prompt_field is not None or shape.prompt not in spellings.QUESTIONS:
        return ()
    names = list(spellings.INSTRUCTION_EXTRAS if shape.prompt == "instruction" else ())
    names += spellings.QUESTION_EXTRAS if data.rules > 1 else ()
    return tuple(name for name in dict.fromkeys(names) if name not in (shape.answer, shape.rejected))


def _references(data: DataConfig) -> tuple[str, ...]:
    return (*spellings.REFERENCES, *(spellings.LATER_REFERENCES if data.rules > 1 else ()))


def _image_column(columns: list[str], data: DataConfig) -> str | None:
    if data.image_field is not None:
        return _require(columns, "image_field", data.image_field)
    named = [*map(plain_name, filter(None, (data.prompt_field, data.completion_field)))]
    named += PromptTemplate(data.prompt_template or "").fields
    return _first(set(columns).difference(named), spellings.IMAGES) if data.rules > 1 else None


def _for_pictures(columns: list[str], data: DataConfig) -> DataConfig:
    """Beside a picture, a label or a caption is an answer, and the picture alone may be the prompt."""
    content = content_columns(columns)
    usual = _first(content, (*_references(data), *spellings.LABELS, *spellings.CAPTIONS))
    answer = data.completion_field or usual
    rest = [column for column in content if column != plain_name(answer)]
    if data.prompt_template is not None:
        is_prompt = not PromptTemplate(data.prompt_template).fields
    else:
        is_prompt = not (
            _first(rest, (*spellings.PROMPTS, *spellings.CHATS, "text")) if data.completion_field else rest
        )
    own = {"prompt_template": data.prompt_template or "", "completion_field": answer}
    return data.model_copy(update=own) if is_prompt else data


def _label_column(columns: list[str], data: DataConfig, kind: RowKind) -> str | None:
    if data.label_field is not None:
        return _require(columns, "label_field", data.label_field)
    if kind.label and not _first(columns, spellings.VERDICTS):
        raise UnknownShapeError(
            "This method needs a label for each answer: name its column with data.label_field=COLUMN. "
            "Preference pairs need method=dpo, and answers without a label method=sft."
        )
    return _first(columns, spellings.VERDICTS) if kind.label else None


def _suggest_columns(columns: list[str]) -> tuple[str, str] | None:
    """The likeliest prompt and answer among columns that fit no shape, or several."""
    if pairs := _known_pairs(columns):
        return pairs[0]
    content = content_columns(columns)
    answer = _first(content, (*spellings.REFERENCES, "answers", *spellings.LABELS))
    others = [column for column in content if column != answer]
    prompt = _first(others, (*spellings.PROMPTS, "text", *others)) or _first(columns, ["source"])
    answer = answer or next((column for column in others if column != prompt), None)
    return (prompt, answer) if prompt and answer else None


def _preference_shape(columns: list[str], data: DataConfig, kind: RowKind) -> Shape | None:
    """None if the rows are to be read as something other than pairs."""
    known = next((pair for pair in spellings.PREFERENCES if set(pair) <= set(columns)), None)
    named = data.chosen_field is not None or data.rejected_field is not None
    if not known and not named and kind.answers != 2:
        return None
    chosen, rejected = (
        _first(columns, usual) if name is None else _require(columns, setting, name)
        for setting, name, usual in (
            ("chosen_field", data.chosen_field, [pair[0] for pair in spellings.PREFERENCES]),
            ("rejected_field", data.rejected_field, [pair[1] for pair in spellings.PREFERENCES]),
        )
    )
    if chosen is None and rejected is None and "output" in columns:
        chosen, rejected = "output.0", "output.1"
    # ms-swift adds only the rejected answer to a row that is otherwise fit for supervised training.
    rejected = rejected or _first(columns, ["rejected_messages"])
    chosen = chosen or _first([column for column in columns if column != rejected], spellings.ANSWERS)
    if rejected is None or chosen == rejected or not (chosen or _first(columns, spellings.CHATS)):
        raise UnknownShapeError(TWO_ANSWERS)
    if data.completion_field is None and kind.answers == 1:
        raise UnwantedPairsError(f"Its rows are preference pairs. {TWO_WAYS_ON}")
    if data.completion_field is not None and plain_name(data.completion_field) not in ("chosen", chosen):
        if kind.answers == 2:
            raise ConfigError("data.completion_field has no effect on pairs. Set it to null, or use data.chosen_field.")
        if named:
            raise ConfigError(
                "data.chosen_field and data.rejected_field have no effect beside this data.completion_field. "
                "Set them to null, or set data.completion_field=chosen."
            )
        return None
    others = [column for column in columns if column not in (chosen, rejected)]
    if chosen is None and (data.prompt_template or data.prompt_field):
        raise UnknownShapeError(TWO_ANSWERS)
    if data.prompt_template is not None:
        return Shape("template", None, chosen, rejected, _template(others, data.prompt_template))
    if data.prompt_field is not None:
        return Shape("question", _require(others, "prompt_field", data.prompt_field), chosen, rejected)
    if chat := _first(others, spellings.CHATS):
        return Shape("chat", chat, chosen, rejected)
    if prompt := _first(others, (*spellings.PROMPTS, "text", *["context"] * (data.rules > 1))):
        return Shape("question", prompt, chosen, rejected)
    return Shape("shared start", None, chosen, rejected)


def _detected_shape(columns: list[str], data: DataConfig, kind: RowKind) -> Shape:
    answered = kind.answers != 0
    if chats := [column for column in spellings.CHATS if column in columns]:
        if len(chats) > 1 and chats[1] != "contents":
            raise UnknownShapeError(f"Both {chats[0]} and {chats[1]} could be the chat: remove or rename one.")
        # Gemini's name for a chat is also an ordinary word.
        if chats[0] != "contents" or not _known_pairs(columns):
            answer = _first(columns, spellings.ANSWERS if answered else _references(data))
            return Shape("chat", chats[0], answer, needs_answer=False)
    if len(pairs := _known_pairs(columns)) == 1:
        return Shape("question", *pairs[0], needs_answer=answered)
    only_text = content_columns(columns) == ["text"]
    if answered and only_text:
        return Shape("document", "text")
    if not answered and not pairs and (prompt := "text" if only_text else _first(columns, spellings.PROMPTS)):
        return Shape("question", prompt, _first(columns, _references(data)), needs_answer=False)
    prompt, completion = (suggestion := _suggest_columns(columns)) or ("COLUMN", "COLUMN")
    pictures = f"If {prompt!r} names pictures, give {_override('image_field', prompt)} in place of data.prompt_field. "
    raise UnknownShapeError(
        f"Say which is the prompt and which the answer{'' if answered else ', if there is one'}, for example: "
        f"{_override('prompt_field', prompt)} {_override('completion_field', completion)}\n"
        f"{pictures if spellings.FILE_COLUMN.fullmatch(prompt) else ''}"
        "data.prompt_template joins several columns. A table needs a header line that names its columns.",
        suggestion,
    )


def _configured_shape(columns: list[str], data: DataConfig, kind: RowKind) -> Shape:
    answered = kind.answers != 0
    advice = None
    if chat := _first(columns, spellings.CHATS):
        settings = " and ".join(column_settings(data))
        advice = f"Its rows are chats in {chat!r}, on which {settings} can have no effect: set to null."

    def choose(setting: str, candidates: Collection[str]) -> str:
        if (name := getattr(data, setting)) is not None:
            return _require(columns, setting, name, advice)
        if len(found := [column for column in candidates if column in columns]) != 1:
            raise UnknownShapeError(advice or f"Add data.{setting}=COLUMN to say which one to use.")
        return found[0]

    def answer_beside(*used: str) -> str | None:
        if answered or data.completion_field is not None:
            return choose("completion_field", [name for name in spellings.ANSWERS if name not in used])
        return _first(columns, [name for name in _references(data) if name not in used])

    if data.prompt_template is not None:
        template = _template(columns, data.prompt_template, advice)
        return Shape("template", None, answer_beside(*template.fields), template=template, needs_answer=answered)
    questions = {prompt for prompt, _ in spellings.QUESTIONS_AND_ANSWERS}.intersection(columns)
    questions -= {"input"} if "instruction" in columns else set()
    questions = questions or set(filter(None, [_first(columns, ("text", *spellings.PROMPTS))]))
    if chat and not questions and data.prompt_field is None:
        return Shape("chat", chat, answer_beside(chat))
    prompt = choose("prompt_field", questions)
    if (completion := answer_beside(prompt)) == prompt:
        raise UnknownShapeError(f"{prompt!r} cannot be both the prompt and the answer. Name two different columns.")
    return Shape("question", prompt, completion, needs_answer=answered)


def _template(columns: list[str], text: str, advice: str | None = None) -> PromptTemplate:
    template = PromptTemplate(text)
    for name in template.fields:
        _require(columns, "prompt_template", name, advice)
    return template


def _require(columns: list[str], setting: str, name: str, advice: str | None = None) -> str:
    if plain_name(name) not in columns and plain_name(name).partition(".")[0] not in columns:
        raise UnknownShapeError(
            f"data.{setting} names {name!r}, which is not among them. {advice or 'Name one of them.'}"
        )
    return plain_name(name)


def _first(columns: Collection[str], names: Iterable[str]) -> str | None:
    return next((name for name in names if name in columns), None)


def _known_pairs(columns: list[str]) -> list[tuple[str, str]]:
    pairs = [pair for pair in spellings.QUESTIONS_AND_ANSWERS if set(pair) <= set(columns)]
    return [pair for pair in pairs if pair != ("input", "output") or ("instruction", "output") not in pairs]


def content_columns(columns: Iterable[str]) -> list[str]:
    return [name for name in columns if not spellings.BOOKKEEPING.fullmatch(name) and name not in spellings.CONTEXT]


def _override(key: str, column: str) -> str:
    return f"data.{key}={column if column.isidentifier() else 'COLUMN'}"
