"""Makes items of a task's records, and names the line of any that is faulty."""

import ast
import datetime
import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from numbers import Integral, Number
from typing import Any

import numpy as np
import pandas as pd

from nnassay._errors import InputError
from nnassay.data._fields import SHARED_ROLES, Layout
from nnassay.data._grids import column_key
from nnassay.data._json import SURROGATE, is_chat, listed
from nnassay.data._kinds import (
    Choice,
    Completion,
    Contrast,
    Conversation,
    Item,
    Message,
    TaskItem,
    Text,
)

_SPEAKERS = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_LETTER = re.compile(r"\(?([A-Za-z])[).:]?")
_INDEX = re.compile(r"([0-9]{1,9})(\.0)?")
_QUOTED = re.compile(r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\"""", re.DOTALL)
_NUMPY_LIST = re.compile(rf"\[(?:\s*+(?:{_QUOTED.pattern}))++\s*\]", re.DOTALL)
_ENOUGH_TO_COUNT_FROM_ONE = 10


class Record:
    """A row or an object, whose values are asked for by role."""

    __slots__ = ("layout", "place", "raw")

    def __init__(self, place: str, raw: Mapping[Any, Any], layout: Layout) -> None:
        self.place, self.raw, self.layout = place, raw, layout

    def fault(self, cause: str, fix: str = "Correct it, or remove it.") -> InputError:
        return InputError(f"{self.place}: {cause}. {fix}")

    def value(self, role: str) -> Any:
        """The role's value as it was given: a list if it has several fields, None if blank."""
        source = self.layout.sources.get(role)
        if source is None:
            return None
        if len(source.paths) == 1 and not source.literals:
            return self._at(source.paths[0])
        values = [self._at(path) for path in source.paths]
        if source.literals and role in SHARED_ROLES and values and values == [None] * len(values):
            return None
        if source.literals:
            pairs = zip(values, source.paths, strict=True)
            texts = [self.text(value, ".".join(path)) for value, path in pairs]
            return "".join(a + b for a, b in zip(source.literals, [*texts, ""], strict=True))
        while values and values[-1] is None:
            values.pop()
        return values or None

    def _at(self, path: Sequence[str]) -> Any:
        value: Any = self.raw
        for key in path:
            if isinstance(value, (dict, Mapping)):
                spellings = _spellings(tuple(value)).get(key, [])
                if spellings[1:]:
                    raise self.fault(f"{listed(spellings)} are one name", "Rename or remove one.")
                value = value[spellings[0]] if spellings else None
            elif isinstance(value, list | tuple) and key.isdecimal() and int(key) < len(value):
                value = value[int(key)]
            else:
                return None
            value = value.tolist() if isinstance(value, np.ndarray) else value
        return None if _is_blank(value) else value

    def text(self, value: Any, what: str) -> str:
        """A value that must be a text. Numbers, truth values and dates are words too."""
        if isinstance(value, str) and value.isascii() and value.strip():
            return value
        if isinstance(value, bool | np.bool_):
            return str(value).lower()
        if isinstance(value, Mapping | list) and value:
            parts = list(value) if isinstance(value, Mapping) else range(len(value))
            raise self.fault(
                f"the {what} is not one text, but has the parts {listed(parts)}",
                f"Choose one with a dot, as in --field ROLE=NAME.{str(parts[0])[:40]}.",
            )
        if _is_blank(value) or not isinstance(value, str | Number | datetime.date | datetime.time):
            raise self.fault(
                f"the {what} is empty or not text",
                f"Fill it in, or remove it. The fields here are {listed(self.raw)}.",
            )
        text = str(value)
        if isinstance(value, datetime.datetime):
            text = text.removesuffix(" 00:00:00")  # a spreadsheet's date
        if SURROGATE.search(text):
            raise self.fault(f"the {what} holds half of a character, a lone surrogate")
        return unicodedata.normalize("NFC", text)

    def prompt(self) -> str:
        value = self.value("input")
        if len(self.layout.sources["input"].paths) > 1 and isinstance(value, list):  # Alpaca
            parts = [self.text(part, "input").strip() for part in value if part is not None]
            return "\n\n".join(parts)
        return self.text(value, "input")

    def shared(self) -> dict[str, Any]:
        """The keywords that every kind of item takes."""
        found: dict[str, Any] = {"place": self.place, "record": self.raw}
        for role in SHARED_ROLES:
            if role not in self.layout.sources or (value := self.value(role)) is None:
                continue
            if role.endswith("context"):
                passages = value if isinstance(value, list | tuple) else [value]
                found[role] = "\n\n".join(self.text(each, role) for each in passages) or None
            else:
                # pandas turns a column of whole numbers into floats if it has a gap.
                whole = isinstance(value, float) and value.is_integer()
                found[role] = self.text(int(value) if whole else value, role).strip()
        return found


@lru_cache(maxsize=256)
def _spellings(names: tuple[Any, ...]) -> dict[str, list[Any]]:
    spellings: dict[str, list[Any]] = {}
    for name in names:
        spellings.setdefault(column_key(name), []).append(name)
    return spellings


def _is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return pd.api.types.is_scalar(value) and pd.isna(value)


def items_of(records: Sequence[Record]) -> tuple[list[TaskItem], list[str]]:
    """The items, and a note on each choice that had to be made."""
    kind = records[0].layout.kind
    if kind is Choice:
        return _choices(records)
    if kind is Item and is_chat(_unwritten(records[0].value("input"))):
        return [*map(_continued_chat, records)], []
    if kind is Item:
        return [*_merged(map(_pair, records))], []
    make: dict[type[TaskItem], Callable[[Record], TaskItem]] = {
        Contrast: _contrast,
        Conversation: lambda each: _conversation(each, each.value("messages")),
        Text: lambda each: Text(each.text(each.value("text"), "text"), **each.shared()),
    }
    return [*map(make[kind], records)], []


def _unwritten(value: Any) -> Any:
    """A list that was written as text, by JSON, Python or NumPy. Any other value passes."""
    if not isinstance(value, str) or not (text := value.strip()).startswith("["):
        return value
    faults = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
    with suppress(*faults):
        return json.loads(text)
    with suppress(*faults), warnings.catch_warnings(action="ignore"):
        if _NUMPY_LIST.fullmatch(text):  # it has no commas, so Python would join the texts
            return [ast.literal_eval(each) for each in _QUOTED.findall(text)]
        return ast.literal_eval(text)
    return value


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, np.ndarray | tuple) else value


def _pair(record: Record) -> Item:
    wanted = record.value("output")
    # Under a singular name, "['a', 'b']" may be the very answer to a task about lists.
    if record.layout.sources["output"].paths[0][-1].endswith("s"):
        wanted = _unwritten(wanted)
    if isinstance(wanted, Mapping) and "text" in wanted:  # SQuAD
        wanted = _as_list(wanted["text"])
    answers = wanted if isinstance(wanted, list | tuple) and wanted else [wanted]
    outputs = tuple(sorted({record.text(answer, "output").strip() for answer in answers}))
    wrong = record.value("wrong")
    if wrong is not None and (wrong := record.text(wrong, "wrong answer").strip()) in outputs:
        raise record.fault(f"the wrong answer {listed([wrong])} is also a right one")
    return Item(record.prompt().strip(), outputs, wrong, **record.shared())


def _merged(pairs: Iterable[Item]) -> list[Item]:
    """Rows that differ only in their output are one item with several right answers."""
    firsts: dict[tuple[Any, ...], Item] = {}
    more: dict[tuple[Any, ...], set[str]] = {}
    for pair in pairs:
        key = (pair.input, *pair.content()[2:])
        if (first := firsts.setdefault(key, pair)) is not pair:
            more.setdefault(key, set(first.outputs)).update(pair.outputs)
    for key, outputs in more.items():
        firsts[key] = replace(firsts[key], outputs=tuple(sorted(outputs)))
    return list(firsts.values())


def _choices(records: Sequence[Record]) -> tuple[list[TaskItem], list[str]]:
    """An answer is an index, a letter or a text. The whole file shows which, as one row may not."""
    options, readings = zip(*map(_options_and_readings, records), strict=True)
    misses = {way: [each[way] for each in readings].count(None) for way in readings[0]}
    counts_from_one = len(records) >= _ENOUGH_TO_COUNT_FROM_ONE and all(
        count for way, count in misses.items() if way != "number"
    )
    if not counts_from_one:
        del misses["number"]
    ways = [way for way, count in misses.items() if count == min(misses.values())]
    source = records[0].layout.sources.get("output")
    named = (source.name if source else "").replace("idx", "index").replace("label", "index")
    ways = [way for way in ways if way in named] or ways
    if "index" in ways and all(map(_is_typed_as_index, records)):
        ways = ["index"]
    items: list[TaskItem] = []
    for record, choices, read in zip(records, options, readings, strict=True):
        answers = {read[way] for way in ways}
        said = listed([record.value("output")])
        if None in answers:
            raise record.fault(
                f"the answer {said} is not the {' or '.join(ways)} of any choice",
                "Give every answer in one way: an index from 0, a letter, or the choice's text.",
            )
        if len(answers) > 1:
            raise record.fault(
                f"the answer {said} could be a choice's {' or '.join(ways)}",
                f"Name its field {' or '.join(f'answer_{way}' for way in ways)}.",
            )
        items.append(Choice(record.prompt(), choices, answers.pop(), **record.shared()))
    listing = records[0].layout.sources["choices"]
    notes = [f"The fields {listing.name} were read as the choices."] if listing.paths[1:] else []
    if ways == ["number"]:
        notes.append("The answers run from 1 to the number of choices, so 1 was read as the first.")
    return items, notes


def _is_typed_as_index(record: Record) -> bool:
    """A whole number is no text, unless the choices are numbers too."""
    choices = record.value("choices")
    numeric = isinstance(choices, list | tuple) and all(isinstance(c, Number) for c in choices)
    return isinstance(record.value("output"), Integral) and not numeric


def has_choices(record: Record) -> bool:
    return isinstance(_unwritten(record.value("choices")), list | tuple | Mapping)


def _options_and_readings(record: Record) -> tuple[tuple[str, ...], dict[str, int | None]]:
    """The choices, and the index that the answer means under each way of reading it."""
    given, answer, labels = _unwritten(record.value("choices")), record.value("output"), []
    if isinstance(given, Mapping) and "text" in given and "label" in given:  # ARC
        given, labels = given["text"], _as_list(given["label"])
    elif isinstance(given, Mapping) and all(isinstance(v, Number) for v in given.values()):
        best = [text for text, score in given.items() if score == max(given.values())]  # BIG-bench
        if len(best) != 1:
            raise record.fault(f"{len(best)} choices have the top score, and one must")
        given, answer = list(given), best[0]
    elif isinstance(given, Mapping):
        given, labels = list(given.values()), list(given)
    if not isinstance(given := _as_list(given), list) or len(given) < 2:
        raise record.fault("the choices are not a list of two or more", 'Write them as ["a", "b"].')
    choices = tuple(record.text(choice, "choice") for choice in given)
    said = record.text(answer, "answer").strip()
    texts = [choice.strip() for choice in choices]
    alike = [said] if said in texts else [t for t in texts if t.casefold() == said.casefold()]
    marks = [str(label).upper() for label in labels] if isinstance(labels, list) else []
    marks = marks[: len(choices)] or [chr(ord("A") + i) for i in range(min(len(choices), 26))]
    letter = (match[1] if (match := _LETTER.fullmatch(said)) else said).upper()
    number = int(match[1]) if (match := _INDEX.fullmatch(said)) else -1
    return choices, {
        "index": number if 0 <= number < len(choices) and letter not in marks else None,
        "letter": marks.index(letter) if letter in marks else None,
        "text": texts.index(alike[0]) if len(alike) == 1 else None,
        "number": number - 1 if 1 <= number <= len(choices) else None,
    }


def _conversation(record: Record, turns: Any) -> Conversation:
    return Conversation(_turns(record, turns, "messages"), **record.shared())


def _continued_chat(record: Record) -> Conversation:
    """TRL's form: a prompt of turns, and the answer as more turns or as a text."""
    before, answer = _unwritten(record.value("input")), record.value("output")
    if not is_chat(before):
        raise record.fault("the input is not a list of turns, as the first record's is")
    if not is_chat(after := _unwritten(answer)):
        after = [{"role": "assistant", "content": answer}]
    return _conversation(record, [*before, *after])


def _turns(record: Record, given: Any, role: str) -> tuple[Message, ...]:
    given = _unwritten(given)
    if not isinstance(given, list | tuple) or not all(isinstance(t, Mapping) for t in given):
        raise record.fault(f"the {role} are not a list of turns, each with a role and a content")
    turns = []
    for number, turn in enumerate(given, 1):
        named = {column_key(key): value for key, value in turn.items()}
        speaker = record.text(named.get("role", named.get("from")), f"role of turn {number}")
        content = _as_list(named.get("content", named.get("value")))
        if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
            parts = [record.text(part.get("text"), f"content of turn {number}") for part in content]
            content = "".join(parts)
        speaker = speaker.strip().casefold()
        if (speaker := _SPEAKERS.get(speaker, speaker)) not in _ROLES:
            raise record.fault(
                f"turn {number} has the role {listed([speaker])}", f"Use {', '.join(_ROLES)}."
            )
        if speaker != "system" or not _is_blank(content):
            text = record.text(content, f"content of turn {number}")
            turns.append(Message(speaker, text))
    if len(turns) < (2 if role == "messages" else 1) or turns[-1].role != "assistant":
        raise record.fault(
            "the conversation does not end with the assistant's answer to an earlier turn",
            "Add that answer, or remove the conversation.",
        )
    return tuple(turns)


def _contrast(record: Record) -> Contrast:
    (ours, positive), (other, negative) = _side(record, "positive"), _side(record, "negative")
    if (ours is None) != (other is None) and (ours or other):
        raise record.fault("only one side has a prompt", 'Give the other one too, or "" for none.')
    return Contrast(
        Completion(ours or "", positive), Completion(other or "", negative), **record.shared()
    )


def _side(record: Record, role: str) -> tuple[str | None, str]:
    """The prompt, if the record has one for this side, and the response."""
    value, prompt = record.value(role), record.value("input")
    if is_chat(_unwritten(value)):
        *before, answer = _turns(record, value, role)
        if [turn.role for turn in before] not in ([], ["user"]):
            raise record.fault(
                f"the {role} has several turns before its answer, and a contrast has one prompt",
                "Give the prompt as a text.",
            )
        prompt, value = before[0].content if before else prompt, answer.content
    elif isinstance(value, Mapping):
        named = {column_key(key): each for key, each in value.items()}
        prompt, value = named.get("prompt", prompt), named.get("response", named.get("completion"))
    elif isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    elif prompt is not None:
        prompt = record.prompt()
    if is_chat(prompt) and len(prompt) == 1:
        prompt = prompt[0].get("content")
    response = record.text(value, f"{role} response")
    if _is_blank(prompt):
        return "" if isinstance(prompt, str) else None, response
    return record.text(prompt, "prompt"), response
