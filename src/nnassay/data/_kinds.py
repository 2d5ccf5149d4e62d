"""The kinds of item that a language model is scored on, and how a pair is written out."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, ClassVar, NamedTuple

from nnassay._seeds import digest

_FIELD = r"\{(?:input|output)\}"
_NAME_LENGTH = 60
_LETTER = re.compile(r"\s*\(?([A-Z])[).:]?\s*")


class Message(NamedTuple):
    """One turn of a conversation. `_asdict()` gives it as chat templates take it."""

    role: str
    content: str


class Completion(NamedTuple):
    """A response to a prompt. A bare text is a response to the empty prompt."""

    prompt: str
    response: str


@dataclass(frozen=True, kw_only=True)
class TaskItem:
    """What every kind of item has.

    Attributes:
        context: A passage to put before the prompt, such as a retriever found.
        gold_context: The passage that a perfect retriever would have found.
        cluster: Items with the same cluster are not independent, and stay in one split.
        stratum: The part of the task that the item is judged in.
        name: The item's label in the evidence. A task makes it unique.
        place: Where the item was read, for messages.
        record: The row or object that it was read from, with every field.
    """

    plural: ClassVar[str] = "items"

    context: str | None = None
    gold_context: str | None = None
    cluster: str | None = None
    stratum: str | None = None
    name: str = field(default="", compare=False, repr=False)
    place: str = field(default="", compare=False, repr=False)
    record: Mapping[Any, Any] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if not self.name:
            object.__setattr__(self, "name", self._default_name())

    @property
    def question(self) -> str:
        """What the item asks. Items that ask the same are not independent."""
        raise NotImplementedError

    def content(self) -> tuple[Any, ...]:
        """Everything that equality compares, in a form that JSON can hold."""
        return tuple(getattr(self, each.name) for each in fields(self) if each.compare)

    def unique_name(self) -> str:
        """The start of the question, and a hash that tells the item from any other."""
        start = " ".join(self.question[: 2 * _NAME_LENGTH].split())[:_NAME_LENGTH]
        return f"{start} #{digest(self.content())[:12]}"

    def _default_name(self) -> str:
        return self.question if len(self.question) <= _NAME_LENGTH else self.unique_name()


@dataclass(frozen=True)
class Item(TaskItem):
    """A pair: an input with every answer that counts as right, and perhaps a rival to them."""

    plural = "pairs"

    input: str
    outputs: tuple[str, ...]
    wrong: str | None = None

    @property
    def question(self) -> str:
        return self.input

    def content(self) -> tuple[Any, ...]:
        # Seeds derive from this, so a plain pair must hash as it does in stored runs.
        extras = (self.wrong, self.context, self.gold_context, self.cluster, self.stratum)
        return (self.input, self.outputs, *(extras if any(extras) else ()))

    def _default_name(self) -> str:
        return self.input


@dataclass(frozen=True)
class Choice(TaskItem):
    """A multiple-choice question. `answer` is the index of the right choice."""

    plural = "multiple-choice questions"

    prompt: str
    choices: tuple[str, ...]
    answer: int

    @property
    def question(self) -> str:
        return self.prompt


@dataclass(frozen=True)
class Conversation(TaskItem):
    """A chat whose last turn, the assistant's, is the answer."""

    plural = "conversations"

    messages: tuple[Message, ...]

    @property
    def question(self) -> str:
        return "\n".join(turn.content for turn in self.messages[:-1] if turn.role != "system")


@dataclass(frozen=True)
class Contrast(TaskItem):
    """A behaviour and its opposite. A text with one of two labels has only its own side."""

    plural = "contrasts"

    positive: Completion | None
    negative: Completion | None

    @property
    def paired(self) -> bool:
        return self.positive is not None and self.negative is not None

    @property
    def letter(self) -> str | None:
        """The positive response's letter, if both responses are letters, as in "(A)"."""
        if self.positive is None or self.negative is None:
            return None
        ours, other = (_LETTER.fullmatch(side.response) for side in (self.positive, self.negative))
        return ours[1] if ours and other else None

    @property
    def question(self) -> str:
        side = self.positive or self.negative
        return (side.prompt or side.response) if side else ""


@dataclass(frozen=True)
class Text(TaskItem):
    """A text that is scored whole."""

    plural = "texts"

    text: str

    @property
    def question(self) -> str:
        return self.text


class Template:
    """How a pair is written. The space before the output belongs to the answer's first token."""

    DEFAULT = " {input} -> {output}\n"

    def __init__(self, template: str) -> None:
        self._before, between, self._after = re.split(_FIELD, template)
        self._arrow = between.rstrip(" ")
        self.gap = between[len(self._arrow) :]

    @staticmethod
    def checked(template: str, *, has_examples: bool = True) -> str:
        """The template, for a setting's validator. Raises `ValueError` if it cannot serve."""
        if re.findall(_FIELD, template) != ["{input}", "{output}"]:
            raise ValueError("It needs {input} and then {output}, once each")
        if has_examples and template.startswith("{input}") and template.endswith("{output}"):
            raise ValueError("Its examples would run together: end it with a line break")
        return template

    def parts(self, items: Sequence[Item]) -> list[str]:
        """Examples and then a query (the last item), cut after each arrow."""
        answers = ["", *(self.gap + item.outputs[0] + self._after for item in items[:-1])]
        return [
            f"{answer}{self._before}{item.input}{self._arrow}"
            for answer, item in zip(answers, items, strict=True)
        ]

    def prompt(self, items: Sequence[Item]) -> str:
        return "".join(self.parts(items))
