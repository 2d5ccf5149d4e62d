"""Reads a task, from a file in any format or from Python. Built-in tasks are files too."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from itertools import islice
from operator import length_hint
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnassay._errors import InputError
from nnassay.data._fields import KNOWN_NAMES, Fields
from nnassay.data._files import Limit, open_rows, path_of, read_text, unpacked_name
from nnassay.data._grids import (
    column_key,
)
from nnassay.data._json import Json, Written, is_chat, is_record, listed, records_in, under_header
from nnassay.data._kinds import TaskItem
from nnassay.data._records import Record, items_of
from nnassay.data._table import with_index_as_columns
from nnassay.data._task import Task
from nnassay.data._task_grids import (
    PAIR,
    Found,
    check_distinct,
    header_note,
    in_grids,
    is_heading,
    names_fields,
    pair_names,
)

TaskSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]

MAX_ITEMS = 1_000_000

_HOME = Path(__file__).parent
_MOST_FIELDS_OF_A_LONE_RECORD = 8


def load_task(source: TaskSource | Task, fields: Mapping[str, str] | None = None) -> Task:
    """A built-in task by name, the one in a file, or one given in Python.

    Args:
        source: In Python, a list of pairs, records, texts or items; a mapping from inputs to
            outputs; a DataFrame; or a `datasets.Dataset`.
        fields: For each role whose field has an unusual name, that name or a format over names,
            as in `{"input": "{subject} is in", "output": "country"}`.

    >>> load_task([{"city": "Lyon", "land": "France"}], {"input": "{city} is in", "output": "land"}
    ... ).items[0].input
    'Lyon is in'
    """
    roles = Fields(fields)
    if isinstance(source, Task):
        return source
    if not isinstance(source, str | os.PathLike):
        return _task("task", _in_python(source, "The task", roles), roles)
    if isinstance(source, str) and source in _built_in():
        return _task(source, _in_file(_built_in()[source], roles)._replace(notes=()), roles)
    path = path_of(source)
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on an overlong name)
        raise InputError(
            f"No task '{source}': there is no such file, and the built-in tasks are "
            f"{', '.join(_built_in())}."
        )
    return _task(unpacked_name(path).stem, _in_file(path, roles), roles)


def load_tasks(given: Any, fields: Mapping[str, str] | None = None) -> list[Task]:
    """One task, or each of a list of names and files. Beside a file, built-ins skip `fields`."""
    listing = isinstance(given, list | tuple) and len(given) > 0
    several = listing and all(isinstance(each, str | os.PathLike | Task) for each in given)
    sources = given if several else [given]
    built_in = [isinstance(each, str) and each in _built_in() for each in sources]
    tasks: dict[str, Task] = {}
    for source, ours in zip(sources, built_in, strict=True):
        task = load_task(source, None if ours and not all(built_in) else fields)
        if tasks.setdefault(task.name, task) is not task:
            raise InputError(f"Two tasks are named '{task.name}'. Drop one, or rename its file.")
    return list(tasks.values())


@cache
def bank_tasks() -> tuple[Task, ...]:
    """The varied tasks whose prompts give a map its task-free rows."""
    return tuple(load_task(path) for path in sorted((_HOME / "bank").glob("*.csv")))


def bank_prose() -> list[str]:
    """The plain paragraphs that give a map the rest of its task-free rows."""
    return read_text(_HOME / "bank" / "prose.txt").splitlines()


@cache
def _built_in() -> dict[str, Path]:
    return {path.stem: path for path in sorted((_HOME / "tasks").glob("[!.]*.*"))}


def _limit() -> Limit:
    return Limit(MAX_ITEMS, "items")


def _task(name: str, found: Found, roles: Fields) -> Task:
    source, unit, entries, notes = found
    if len(entries) > MAX_ITEMS:
        raise _limit().error(source)
    if not entries:
        raise InputError(f"{source} is empty: it holds no items. Add a row for each.")
    if all(isinstance(entry, TaskItem) for _, entry in entries):
        return Task.of(name, (entry for _, entry in entries))
    only_texts = all(isinstance(entry, str) for _, entry in entries)
    places = [f"{source}, {unit} {number}" for number, _ in entries]
    raws = [
        {"text": entry} if only_texts else _as_record(entry, place)
        for place, (_, entry) in zip(places, entries, strict=True)
    ]
    names = dict.fromkeys(key for raw in raws for key in raw)
    layout = roles.checked_layout(names, source)
    items, decided = items_of([Record(*each, layout) for each in zip(places, raws, strict=True)])
    used = layout.used
    unused = [str(each).strip().casefold() for each in names if column_key(each) not in used]
    if any(unused):
        decided.append(f"These fields were not used: {', '.join(filter(None, unused))[:300]}.")
    return Task.of(name, items, [*notes, *decided])


def _as_record(entry: Any, place: str) -> Mapping[Any, Any]:
    if isinstance(entry, Mapping):
        return entry
    if is_chat(entry):
        return {"messages": entry}
    if isinstance(entry, list | tuple) and len(entry) == 2:
        return dict(zip(PAIR, entry, strict=True))
    raise InputError(f"{place} is not a pair or a record. Give an 'input' and an 'output'.")


def _in_file(path: Path, roles: Fields) -> Found:
    held, source = open_rows(path, _limit(), of_words=True), str(path)
    if isinstance(held, list):
        return in_grids(held, source, roles, unpacked_name(path).suffix.casefold() == ".txt")
    if not isinstance(held, Json):
        return _in_frame(held, source, roles, by_position=False)
    values = held.values(Written.of)
    whole = values[0][1]
    is_one_line = held.by_lines and (
        len(whole) <= _MOST_FIELDS_OF_A_LONE_RECORD or roles.fits(whole)
        if isinstance(whole, Mapping)
        else not isinstance(whole, list) or all(isinstance(cell, str) for cell in whole)
    )
    found = (
        Found(source, "line", values)
        if values[1:] or is_one_line
        else _in_python(whole, source, roles)
    )
    first = found.entries[0][1] if found.entries else None
    if isinstance(first, list) and all(isinstance(c, str) for c in first) and roles.fits(first):
        records = under_header([entry for _, entry in found.entries], source)
        entries = [(n, record) for (n, _), record in zip(found.entries[1:], records, strict=True)]
        return found._replace(entries=entries, notes=[header_note(source, first)])
    return found


def _in_python(held: Any, source: str, roles: Fields) -> Found:
    if isinstance(held, pd.DataFrame):
        return _in_frame(held, source, roles, by_position=True)
    held = held.tolist() if isinstance(held, np.ndarray) else held
    if isinstance(held, Mapping):
        held = _in_mapping(held, source, roles)
    elif isinstance(held, str | bytes) or not isinstance(held, Iterable):
        raise InputError(f"{source} holds no items. Give a list of pairs or of records.")
    elif length_hint(held) > MAX_ITEMS:
        raise _limit().error(source)
    entries = list(enumerate(islice(held, MAX_ITEMS + 1), 1))
    if len(entries) <= MAX_ITEMS and is_chat(turns := [entry for _, entry in entries]):
        return Found(source, "entry", [(1, turns)])
    return Found(source, "entry", entries)


def _in_mapping(held: Mapping[Any, Any], source: str, roles: Fields) -> Iterable[Any]:
    """A mapping is a table, one record, or the pairs themselves."""
    held = {key: v.tolist() if isinstance(v, np.ndarray) else v for key, v in held.items()}
    values = list(held.values())
    if values and all(hasattr(value, "column_names") for value in values):
        raise InputError(
            f"{source} has the splits {listed(held)}. Give one, as in data[{next(iter(held))!r}]."
        )
    # Facts about a list of records may have the names of fields themselves.
    lists = {
        key: rows
        for key, rows in held.items()
        if isinstance(rows, list) and rows and is_record(rows[0]) and roles.fits(rows[0])
        if column_key(key) not in KNOWN_NAMES
    }
    if lists and (records := records_in(lists, source, roles.fits)):
        return records
    few = len(held) <= _MOST_FIELDS_OF_A_LONE_RECORD
    if few and roles.fits(held) and all(isinstance(v, Mapping) and "response" in v for v in values):
        return [held]
    if few or not all(map(_is_answer, values)):
        if (records := records_in(held, source, roles.fits)) is not None:
            return records
        # The antonyms "input" and "output" name each other, and are no record.
        if roles.fits(held):
            antonyms = any(isinstance(value, str) and value in held for value in values)
            return held.items() if antonyms else [held]
    lengths = {len(value) if isinstance(value, list | tuple) else 0 for value in values}
    words = [key for key in map(column_key, held) if len(key) > 1]
    headings = sum(is_heading(key) or key in KNOWN_NAMES for key in words)
    like_columns = len(lengths) == 1 and min(lengths) > min(len(held), 2 if few else len(held))
    like_fields = few and len(held) > 1 and 2 * headings > len(held)
    if not all(map(_is_answer, values)) or like_fields or (like_columns and len(held) > 1):
        inner = next((v for v in values if isinstance(v, Mapping)), {}) if not few else held
        if inner:
            error = roles.unclear(inner, source)
            raise InputError(f"{error} If those are inputs, give a list of [input, output] pairs.")
    return held.items()


def _is_answer(value: Any) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return not any(isinstance(part, Mapping | list | tuple) for part in parts)


def _in_frame(frame: pd.DataFrame, source: str, roles: Fields, *, by_position: bool) -> Found:
    """A record for each row.

    Args:
        by_position: Whether two columns of any names are the input and the output.
    """
    if len(frame) > MAX_ITEMS:
        raise _limit().error(source)
    notes = []
    whole = with_index_as_columns(frame)
    if names_fields(list(whole.columns), roles) or frame.shape[1] != 2 or not by_position:
        frame = whole
    elif roles.fits(PAIR):
        names = pair_names(list(frame.columns))
        notes = [f"The columns {listed(frame.columns)} were read as the {' and '.join(names)}."]
        frame = frame.set_axis(names, axis=1)
    check_distinct(list(frame.columns), source, roles)
    rows = zip(*(frame.iloc[:, i].tolist() for i in range(frame.shape[1])), strict=True)
    names = list(frame.columns)
    numbers = frame.index if by_position else range(1, len(frame) + 1)
    records = [dict(zip(names, row, strict=True)) for row in rows]
    return Found(source, "row", list(zip(numbers, records, strict=False)), notes)
