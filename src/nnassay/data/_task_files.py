"""Reads a task, from a file in any format or from Python. Built-in tasks are files too."""

import os
import re
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from nnassay._errors import InputError
from nnassay.data._fields import Fields
from nnassay.data._files import path_of, read_text, unpacked_name
from nnassay.data._grids import column_key
from nnassay.data._json import is_chat, listed
from nnassay.data._kinds import Choice, TaskItem
from nnassay.data._records import Record, has_choices, items_of
from nnassay.data._task import Task
from nnassay.data._task_records import PAIR, Found, check_count, in_file, in_python

TaskSource = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]

_HOME = Path(__file__).parent
_ROWS_TO_AN_INPUT = 10
_UNSEEN = re.compile("[\0-\x08\x0e-\x1f\x7f\xa0\xad\u200b\u2018\u2019\u202f\u2060\ufeff]")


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
        return _task("task", in_python(source, "The task", roles), roles)
    if isinstance(source, str) and source in _built_in():
        return _task(source, in_file(_built_in()[source], roles)._replace(notes=()), roles)
    path = path_of(source)
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on an overlong name)
        raise InputError(
            f"No task '{source}': there is no such file, and the built-in tasks are "
            f"{', '.join(_built_in())}."
        )
    return _task(unpacked_name(path).stem, in_file(path, roles), roles)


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


def _task(name: str, found: Found, roles: Fields) -> Task:
    source, unit, entries, notes = found
    check_count(len(entries), source)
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
    records = [Record(*each, layout) for each in zip(places, raws, strict=True)]
    # Beside `input` and `output`, a column such as `classes` may be a mere remark.
    is_remark = layout.kind is Choice and set(PAIR) <= layout.used and "choices" not in roles.given
    if is_remark and not any(map(has_choices, records)):
        return _task(name, found, roles.without("choices"))
    items, decided = items_of(records)
    used = layout.used
    unused = [str(each).strip().casefold() for each in names if column_key(each) not in used]
    if any(unused):
        _check_inputs_differ(records, items, source, roles, unused)
        decided.append(f"These fields were not used: {', '.join(filter(None, unused))[:300]}.")
    return Task.of(name, items, [*notes, *decided, *_unseen_characters(items)])


def _check_inputs_differ(
    records: list[Record], items: list[TaskItem], source: str, roles: Fields, unused: list[str]
) -> None:
    """A field with a usual name may hold only the kind of question, as COPA's `question` does."""
    given = records[0].layout.sources.get("input")
    if given is None or given.name == "input" or "input" in roles.given:
        return
    inputs = len({(item.question, item.context) for item in items})
    if inputs <= 2 and len(records) >= _ROWS_TO_AN_INPUT * inputs:
        raise InputError(
            f"{source}: the field {given.name!r} has only {inputs} distinct value(s) in "
            f"{len(records):,} records, and {listed(unused)} would not be used. Say which holds "
            "the input with --field input=NAME."
        )


def _unseen_characters(items: list[TaskItem]) -> list[str]:
    """A note on characters that pass for plain ones or for nothing, and change the tokens."""

    def first(held: Any) -> re.Match[str] | None:
        if isinstance(held, tuple):
            return next(filter(None, map(first, held)), None)
        return _UNSEEN.search(held) if isinstance(held, str) else None

    found = [(item.place, match[0]) for item in items if (match := first(item.content()))]
    return [
        f"{len(found):,} item(s) hold a curly apostrophe, a no-break space or an invisible "
        f"character, which was kept. The first is U+{ord(character):04X}, in {place}."
        for place, character in found[:1]
    ]


def _as_record(entry: Any, place: str) -> Mapping[Any, Any]:
    if isinstance(entry, Mapping):
        return entry
    if is_chat(entry):
        return {"messages": entry}
    if isinstance(entry, list | tuple) and len(entry) == 2:
        return dict(zip(PAIR, entry, strict=True))
    raise InputError(f"{place} is not a pair or a record. Give an 'input' and an 'output'.")
