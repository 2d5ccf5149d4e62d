"""A task: inputs with their right answers. Built-in ones are files like any user's."""

import os
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd

from nnassay._errors import InputError
from nnassay._seeds import digest
from nnassay.data._pairs import MAX_PAIRS, Record, read_pairs, records_of, too_many_pairs
from nnassay.data._table import column_name
from nnassay.data._text import path_of, read_text

TaskSource = str | os.PathLike[str] | Mapping[str, Any] | Sequence[tuple[str, Any]]

_HOME = Path(__file__).parent


@dataclass(frozen=True)
class Item:
    """An input with every answer that counts as right."""

    input: str
    outputs: tuple[str, ...]


@dataclass(frozen=True)
class Task:
    """Items sorted by input, so that the order of a file's rows changes nothing."""

    name: str
    items: tuple[Item, ...]
    notes: tuple[str, ...] = ()

    @cached_property
    def digest(self) -> str:
        """A hash of the content alone. Seeds derive from it, so a file's name changes nothing."""
        return digest([(item.input, item.outputs) for item in self.items])

    def shares_pairs_with(self, other: "Task") -> bool:
        """Whether a pair stands in both, in either direction and any letter case."""
        return not self._pairs.isdisjoint(other._pairs)

    @cached_property
    def _pairs(self) -> set[frozenset[str]]:
        return {
            frozenset((item.input.casefold(), output.casefold()))
            for item in self.items
            for output in item.outputs
        }


def load_task(source: TaskSource | Task) -> Task:
    """A built-in task by name, a user's file, or pairs given in Python."""
    if isinstance(source, Task):
        return source
    if isinstance(source, pd.DataFrame):
        bare = source.shape[1] == 2 and not {"input", "output"} & set(map(column_name, source))
        pairs = source.itertuples(index=False) if bare else source.to_dict("records")
        return _task("task", records_of(pairs, "The task"))
    if not isinstance(source, str | os.PathLike):
        return _task("task", records_of(source, "The task"))
    built_in = {path.stem: path for path in sorted((_HOME / "tasks").glob("*.csv"))}
    path = built_in[source] if isinstance(source, str) and source in built_in else path_of(source)
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on an overlong name)
        raise InputError(
            f"No task '{source}': there is no such file, and the built-in tasks are "
            f"{', '.join(built_in)}."
        )
    return _task(path.stem, *read_pairs(path))


def load_tasks(given: Any) -> list[Task]:
    """One task, or each of a list of names and files."""
    listed = isinstance(given, list | tuple) and len(given) > 0
    several = listed and all(isinstance(each, str | os.PathLike) for each in given)
    tasks: dict[str, Task] = {}
    for task in map(load_task, given if several else [given]):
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


def _task(name: str, records: Iterable[Record], notes: Sequence[str] = ()) -> Task:
    answers: dict[str, set[str]] = {}
    for count, (place, given, wanted) in enumerate(records, 1):
        if count > MAX_PAIRS:
            raise too_many_pairs(place)
        outputs = wanted if isinstance(wanted, list | tuple) and wanted else [wanted]
        known = answers.setdefault(_word(given, "input", place), set())
        known.update(_word(output, "output", place) for output in outputs)
    items = tuple(Item(given, tuple(sorted(answers[given]))) for given in sorted(answers))
    return Task(name, items, tuple(notes))


def _word(cell: Any, column: str, place: str) -> str:
    if isinstance(cell, bool):
        return str(cell).lower()
    word = str(cell).strip() if isinstance(cell, str | Real) and cell == cell else ""
    if not word:
        raise InputError(f"{place}: the {column} is empty or not text. Fill it in, or remove it.")
    if "\n" in word and column == "output":
        raise InputError(
            f"{place}: the output runs over several lines, which may come from a quote that is "
            "never closed. Keep each answer on one line."
        )
    return unicodedata.normalize("NFC", word)
