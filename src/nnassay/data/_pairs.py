"""Reads input and output pairs from CSV, TSV, JSON or JSON Lines."""

import json
from collections.abc import Iterator, Mapping
from itertools import dropwhile
from pathlib import Path
from typing import Any

from nnassay._errors import InputError
from nnassay.data._table import (
    SEPARATORS,
    column_name,
    find_table,
    has_more_rows,
    missing_columns,
    rows_of,
)
from nnassay.data._text import read_text

Record = tuple[str, Any, Any]
"""Where a pair stands, its input, and its output or outputs, all as yet unchecked."""

MAX_PAIRS = 1_000_000
_COLUMNS = ("input", "output")

# A first row of two such words is taken for a header. The result says so either way.
_HEADINGS = frozenset(
    """a answer antonym b base capital city col1 col2 column1 column2 completion country english
    french from german in infinitive input inputs key label opposite out output outputs past
    plural present prompt q query question response result singular source spanish src synonym
    target tense text tgt to translation value verb word word1 word2 x y""".split()  # noqa: SIM905
)


def read_pairs(path: Path) -> tuple[list[Record], list[str]]:
    """A file's pairs, and a note on each choice that had to be made in reading it."""
    text = read_text(path)
    if path.suffix.casefold() in (".json", ".jsonl", ".ndjson"):
        return list(_json_records(text, path)), []
    if has_more_rows(text, MAX_PAIRS):
        raise too_many_pairs(str(path))
    table = find_table(text, str(path), _COLUMNS, of_words=True)
    if table is None:
        return _two_columns(text, path)
    rows = table.cells.itertuples()
    return [(f"{path}, line {line}", given, wanted) for line, given, wanted in rows], [*table.notes]


def too_many_pairs(place: str) -> InputError:
    return InputError(f"{place}: a task takes at most {MAX_PAIRS:,} pairs. Use a sample.")


def records_of(held: Any, source: str) -> Iterator[Record]:
    """The pairs in a list of pairs or of objects, in two columns, or in a mapping."""
    if isinstance(held, Mapping):
        columns = {column_name(key): value for key, value in held.items()}
        if all(isinstance(columns.get(name), Mapping) for name in _COLUMNS):
            # As pandas writes JSON: each column maps a row's label to its cell.
            labels = columns["input"] | columns["output"]
            columns = {name: [columns[name].get(row) for row in labels] for name in _COLUMNS}
        lists = [value for value in held.values() if isinstance(value, list)]
        if all(isinstance(columns.get(name), list) for name in _COLUMNS):
            if len(columns["input"]) != len(columns["output"]):
                raise InputError(f"{source} has unequal numbers of inputs and outputs. Match them.")
            held = zip(columns["input"], columns["output"], strict=True)
        elif len(lists) == 1 and all(isinstance(each, Mapping | list) for each in lists[0]):
            held = lists[0]
        else:
            held = held.items()
    elif isinstance(held, str) or not hasattr(held, "__iter__"):
        raise InputError(f"{source} holds no pairs. Give a list of inputs with their outputs.")
    for number, entry in enumerate(held, 1):
        yield _record(entry, f"{source}, entry {number}")


def _record(entry: Any, place: str) -> Record:
    if isinstance(entry, Mapping):
        named = {column_name(key): value for key, value in entry.items()}
        if len(named) == len(entry) and all(name in named for name in _COLUMNS):
            return place, named["input"], named["output"]
        raise InputError(
            f"{place} has the keys {', '.join(map(repr, entry))}. It needs 'input' and 'output', "
            "once each."
        )
    if isinstance(entry, list | tuple) and len(entry) == 2:
        return place, entry[0], entry[1]
    raise InputError(f"{place} is not a pair. Give an 'input' and an 'output'.")


def _json_records(text: str, path: Path) -> Iterator[Record]:
    # Numbers stay as they were typed: 1.50 is a word here.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    values, at = [], 0
    try:
        while at < len(text):
            if text[at].isspace():
                at += 1
            else:
                value, at = decoder.raw_decode(text, at)
                values.append(value)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno} is not valid JSON: {error.msg}. Correct that line."
        ) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Give a flat list of pairs.") from None
    return records_of(values[0] if len(values) == 1 else values, str(path))


def _two_columns(text: str, path: Path) -> tuple[list[Record], list[str]]:
    """A file that does not name `input` and `output` must have exactly two columns."""
    readings = {}
    for separator in SEPARATORS:
        filled = ((line, [c for c in cells if c]) for line, cells in rows_of(text, separator))
        rows = list(dropwhile(lambda row: len(row[1]) != 2, filled))
        titles = sum(1 for _ in rows_of(text, separator)) - len(rows)
        if 2 * sum(len(cells) == 2 for _, cells in rows) > len(rows) + titles:
            readings[separator] = rows, titles
    if not readings:
        raise missing_columns(text, str(path), _COLUMNS)
    if len(readings) > 1 and "\t" not in readings:
        raise InputError(
            f"{path} is ambiguous: it has two columns when split at "
            f"{' and at '.join(map(repr, readings))}. Add a header that names input and output."
        )
    separator, (rows, titles) = next(iter(readings.items()))
    list(rows_of(text, separator, str(path)))  # raises on broken quoting
    for line, cells in rows:
        if len(cells) != 2:
            raise InputError(
                f"{path}, line {line} has {len(cells)} filled cell(s), and a pair needs 2. "
                "Correct the line, with quotes around any cell that holds the separator."
            )
    # A title may have a comma in it, so the header may come second.
    header = next((i for i, (_, cells) in enumerate(rows[:2]) if _is_header(cells)), None)
    first = rows[header or 0][1]
    if header is not None:
        swapped = column_name(first[0]) == "output" or column_name(first[1]) == "input"
        rows = [(line, cells[::-1] if swapped else cells) for line, cells in rows[header + 1 :]]
        titles += header
    notes = [
        f"{path.name} has no columns named input and output, and the row ({first[0]!r}, "
        f"{first[1]!r}) was read as {'a pair' if header is None else 'the header'}. "
        "Name the columns to be sure."
    ]
    notes += [f"{path.name}: {titles} line(s) at the top were read as a title."] * bool(titles)
    return [(f"{path}, line {line}", cells[0], cells[1]) for line, cells in rows], notes


def _is_header(cells: list[str]) -> bool:
    words = [column_name(cell).replace("_", " ").replace("-", " ").split() for cell in cells]
    named = any([name] in words for name in _COLUMNS)
    return named or all(each and _HEADINGS.issuperset(each) for each in words)
