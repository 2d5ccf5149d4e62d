"""Finds the records in JSON or in Python's containers, in the layouts that people use."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from nnassay._errors import InputError, first_line

Entry = tuple[int, Any]
"""A record's number, counted from 1, and the record as it was given."""

SURROGATE = re.compile("[\ud800-\udfff]")
"""Half of a character, which JSON can spell and no encoding can hold."""

_SPACE = re.compile(r"\s*+")
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_SHORT_AND_FLAT = rb'[\[{](?:[^"\[\]{}]{1,99}+|%s){0,199}+[\]}]' % _STRING
# Skips all that adds nothing to a count, so that the loop turns about once a record.
_NEXT_MARK = re.compile(rb'(?:[^"\[\]{},]++|%s|%s)*+(.?)' % (_STRING, _SHORT_AND_FLAT), re.DOTALL)
# No string holds a line break, and inside a list or an object a comma or a colon would stand here.
_BETWEEN_RECORDS = re.compile(rb'[\]}"][ \t]*+[\r\n]\s*+[\[{"]')


class Written(float):
    """A JSON number that remembers how it was typed: in a task, 1.50 is a word."""

    text = ""

    @classmethod
    def of(cls, text: str) -> "Written":
        number = cls(text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


class Json(NamedTuple):
    """The text of a JSON file. `by_lines` says that its name promises a record on each line."""

    text: str
    source: str
    by_lines: bool

    def values(self, parse_float: Callable[[str], float] = float) -> list[Entry]:
        """Each value at the top level, with the line that it starts on."""
        decoder = json.JSONDecoder(parse_float=parse_float, object_pairs_hook=_without_repeats)
        text, values, line, counted, at = self.text, [], 1, 0, 0
        try:
            while (space := _SPACE.match(text, at)) and (at := space.end()) < len(text):
                line, counted = line + text.count("\n", counted, at), at
                value, at = decoder.raw_decode(text, at)
                values.append((line, value))
        except json.JSONDecodeError as error:
            there = text[error.pos : error.pos + 20].partition("\n")[0]
            raise InputError(
                f"{self.source}, line {error.lineno} is not valid JSON: "
                f"{error.msg.removesuffix(' at')} at {repr(there) if there else 'its end'}. "
                "Correct it. JSON has no comments, no code fence, and no comma before ] or }."
            ) from None
        except RecursionError:
            raise InputError(f"{self.source} is nested too deeply. Give a flat list.") from None
        except ValueError as error:
            place = f"{self.source}, line {line}" if values else self.source
            raise InputError(f"{place}: {first_line(error)}.") from None
        if not values:
            raise InputError(f"{self.source} is empty. Add a record for each row.")
        return values


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    held = dict(pairs)
    if len(held) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(
            f"an object has the key {key!r} more than once, and JSON keeps only the last. "
            "Give the key once, with a list if it has several values"
        )
    return held


def has_longer_list(held: bytes, limit: int) -> bool:
    """Whether a list, an object or the file itself has more entries than this. It keeps none."""
    if max(held.count(b"\n"), held.count(b"\r")) >= limit:
        for count, _ in enumerate(_BETWEEN_RECORDS.finditer(held)):
            if count >= limit:  # one more than it takes, since the first may be a header
                return True
    if held.count(b",") < limit:
        return False
    commas = 0
    above: list[int] = []
    for match in _NEXT_MARK.finditer(held):
        if (mark := match[1]) == b",":
            if (commas := commas + 1) >= limit:
                return True
        elif mark in (b"[", b"{") and len(above) < limit:
            above.append(commas)
            commas = 0
        elif mark in (b"]", b"}") and above:
            commas = above.pop()
        else:
            break  # the end, or a fault that the parser will name
    return False


def records_in(
    held: Mapping[Any, Any], source: str, fits: Callable[[Collection[Any]], bool]
) -> list[Any] | None:
    """The records of a mapping that holds a table, or None if it holds none.

    It may have the columns, as lists or as pandas writes them; the rows under their labels; or
    one list of rows among other facts, under any key.

    Args:
        fits: Whether these are the names of the fields that a record needs.
    """
    if isinstance(held.get("columns"), list) and isinstance(held.get("data"), list):
        rows = [held["columns"], *held["data"]]  # pandas's orient="split"
        return under_header(rows, source)
    lists = {key: value for key, value in held.items() if isinstance(value, list | tuple)}
    if lists and fits(lists) and not any(map(is_chat, lists.values())):
        # A list of another length, such as tags, is a fact about the table.
        ((usual, _),) = Counter(map(len, lists.values())).most_common(1)
        columns = {key: cells for key, cells in lists.items() if len(cells) == usual}
        return _from_columns(columns if len(columns) > 1 and fits(columns) else lists, source)
    if held and all(isinstance(value, Mapping) for value in held.values()):
        first = next(iter(held.values()))
        if fits(held):
            labels = dict.fromkeys(label for column in held.values() for label in column)
            return [{key: column.get(label) for key, column in held.items()} for label in labels]
        if len(held) == 1 and (inner := records_in(first, source, fits)) is not None:
            return inner
        return list(held.values()) if fits(first) else None
    if fits(held):
        return None
    tables = {
        key: rows
        for key, rows in lists.items()
        if rows and all(isinstance(row, Mapping | list | tuple) for row in rows)
    }
    fitting = {key: rows for key, rows in tables.items() if is_record(rows[0]) and fits(rows[0])}
    if len(tables := fitting or tables) > 1:
        raise InputError(
            f"{source} has a list of records under each of {listed(tables)}. Save the one that is "
            "meant in a file of its own."
        )
    return list(next(iter(tables.values()))) if tables else None


def under_header(rows: list[Any], source: str) -> list[dict[Any, Any]]:
    """Records from lists of cells, the first of which names the fields."""
    names = [str(name) for name in rows[0]]
    if len(set(names)) < len(names):
        raise InputError(f"{source} names a column twice: {listed(names)}. Rename or remove one.")
    for number, row in enumerate(rows[1:], 1):
        if not isinstance(row, list | tuple) or len(row) != len(names):
            raise InputError(
                f"{source}, entry {number} does not have one cell for each of {listed(names)}. "
                "Correct or remove it."
            )
    return [dict(zip(names, row, strict=True)) for row in rows[1:]]


def _from_columns(columns: Mapping[Any, Any], source: str) -> list[dict[Any, Any]]:
    if len(set(map(len, columns.values()))) > 1:
        lengths = ", ".join(f"{key!r} {len(cells)}" for key, cells in columns.items())
        raise InputError(f"{source} has columns of unequal lengths: {lengths}. Match them.")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


def is_record(value: Any) -> bool:
    return isinstance(value, Mapping)


def is_chat(value: Any) -> bool:
    """Whether this is a list of a conversation's turns, in OpenAI's form or ShareGPT's."""
    first = value[0] if isinstance(value, list | tuple) and value else None
    keys = first.keys() if isinstance(first, Mapping) else set()
    return keys >= {"role", "content"} or keys == {"from", "value"}


def listed(names: Collection[Any]) -> str:
    """Users' names for a message, which stays short however many there are."""
    shown = [repr(str(name)[:40]) for name, _ in zip(names, range(20), strict=False)]
    return ", ".join(shown) + (" and more" if len(names) > len(shown) else "")
