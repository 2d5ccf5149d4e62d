"""A task: inputs with their right answers. Built-in ones are files like any user's."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import permutations
from numbers import Real
from operator import attrgetter
from pathlib import Path
from typing import Any

import pandas as pd
from scipy.cluster.hierarchy import DisjointSet

from nnassay._errors import InputError
from nnassay._seeds import digest
from nnassay.data._kinds import Choice, Completion, Contrast, Item, TaskItem
from nnassay.data._pairs import MAX_PAIRS, Record, read_pairs, records_of, too_many_pairs
from nnassay.data._table import column_name
from nnassay.data._text import path_of, read_text

TaskSource = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Any]

_HOME = Path(__file__).parent
_OPPOSITES = {
    ("positive", "negative"),
    ("pos", "neg"),
    ("1", "0"),
    ("1", "-1"),
    ("true", "false"),
    ("yes", "no"),
}


@dataclass(frozen=True)
class Task:
    """Items of one kind, sorted, so that the order of a file's rows changes nothing.

    Attributes:
        notes: Each choice that had to be made in reading it, to be shown with the result.
    """

    name: str
    items: tuple[Any, ...]
    notes: tuple[str, ...] = ()

    @classmethod
    def of(cls, name: str, items: Iterable[TaskItem], notes: Sequence[str] = ()) -> "Task":
        """A task of these items, each once, sorted and with a name of its own."""
        given = list(items)
        if not given:
            raise InputError(f"The task '{name}' is empty. Give it some items.")
        if other := next((item for item in given if type(item) is not type(given[0])), None):
            raise InputError(
                f"{other.place or name}: the task mixes {given[0].plural} with {other.plural}. "
                "Give each kind a task of its own."
            )
        distinct = list(dict.fromkeys(given))
        if repeats := len(given) - len(distinct):
            notes = [*notes, f"{name}: {repeats} item(s) repeat an earlier one, and count once."]
        uses = Counter(item.name for item in distinct)
        named = [i if uses[i.name] == 1 else replace(i, name=i.unique_name()) for i in distinct]
        return cls(name, tuple(sorted(named, key=attrgetter("name"))), tuple(notes))

    @property
    def kind(self) -> type[TaskItem]:
        """The class of its items."""
        return type(self.items[0])

    def require(self, *kinds: type[TaskItem], by: str) -> "Task":
        """The task itself, or an `InputError` if the assay `by` cannot take its kind of item."""
        if self.kind not in kinds:
            raise InputError(
                f"The task '{self.name}' holds {self.kind.plural}, and {by} takes "
                f"{' or '.join(kind.plural for kind in kinds)}. Give another task, or say how to "
                "read this one with --field ROLE=NAME."
            )
        return self

    @cached_property
    def digest(self) -> str:
        """A hash of the content alone. Seeds derive from it, so a file's name changes nothing."""
        return digest([item.content() for item in self.items])

    @cached_property
    def clusters(self) -> dict[str, str]:
        """Each item's name, with that of the first item in its group of dependent items.

        Items are dependent if they share a `cluster`, ask the same but for letter case, or are
        pairs that are each other's reverse.
        """
        asked = [item.question.casefold() for item in self.items]
        linked = DisjointSet(asked)
        pairs = set(self._folded_pairs())
        for given, wanted in pairs:
            if (wanted, given) in pairs:
                linked.merge(given, wanted)
        members: dict[str, str] = {}
        for item, question in zip(self.items, asked, strict=True):
            if item.cluster is not None:
                linked.merge(question, members.setdefault(item.cluster, question))
        first: dict[str, str] = {}
        return {
            item.name: first.setdefault(linked[question], item.name)
            for item, question in zip(self.items, asked, strict=True)
        }

    def shares_pairs_with(self, other: "Task") -> bool:
        """Whether a pair stands in both, in either direction and any letter case."""
        return not self._pairs.isdisjoint(other._pairs)

    @cached_property
    def _pairs(self) -> set[frozenset[str]]:
        return set(map(frozenset, self._folded_pairs()))

    def _folded_pairs(self) -> list[tuple[str, str]]:
        pairs = self.items if self.kind is Item else ()
        return [(i.input.casefold(), output.casefold()) for i in pairs for output in i.outputs]

    def as_contrasts(self, positive: str | None = None) -> "Task":
        """The task as contrasts, if it has two sides.

        A two-way choice, or a pair with a `wrong` answer, has its right answer as the positive
        response. Pairs with two distinct outputs in all are texts with two labels.

        Args:
            positive: The label of the positive texts. Needed unless the labels say so themselves,
                as positive and negative, yes and no, or 1 and 0 do.
        """
        items = self.items
        if self.kind is Choice and all(len(item.choices) == 2 for item in items):
            rivals = [(i.prompt, i.choices[i.answer], i.choices[1 - i.answer]) for i in items]
        elif self.kind is Item and all(item.wrong for item in items):
            rivals = [(item.input, item.outputs[0], item.wrong) for item in items]
        elif self.kind is Item:
            return self._labelled_texts(positive)
        else:
            self.require(Contrast, by="this assay")
            rivals = []
        if positive is not None:
            raise InputError(
                f"The task '{self.name}' pairs its two sides, and has no labels. Drop --positive."
            )
        contrasts = (
            _contrast(item, Completion(prompt, right), Completion(prompt, wrong))
            for item, (prompt, right, wrong) in zip(items, rivals, strict=True)
        )
        return Task.of(self.name, contrasts, self.notes) if rivals else self

    def _labelled_texts(self, positive: str | None) -> "Task":
        labels = sorted({label.casefold() for item in self.items for label in item.outputs})
        if len(labels) != 2:
            raise InputError(
                f"The task '{self.name}' has {len(labels)} distinct output(s), so it is no "
                "contrast. Give texts with two labels, or the fields 'positive' and 'negative'."
            )
        known = [one for one, other in permutations(labels) if (one, other) in _OPPOSITES]
        chosen = positive.strip().casefold() if positive is not None else "".join(known)
        if chosen not in labels:
            raise InputError(
                f"The task '{self.name}' has the labels {labels[0]!r} and {labels[1]!r}. "
                "Name one of them as the positive, with --positive LABEL."
            )
        contrasts = (
            _contrast(item, text, None) if label == chosen else _contrast(item, None, text)
            for item in self.items
            for text in [Completion("", item.input)]
            for label in map(str.casefold, item.outputs)
        )
        note = f"{self.name}: the texts labelled {chosen!r} are the positive ones."
        return Task.of(self.name, contrasts, [*self.notes, note])


def _contrast(item: TaskItem, positive: Completion | None, negative: Completion | None) -> Contrast:
    kept = ("context", "gold_context", "cluster", "stratum", "place", "record")
    return Contrast(positive, negative, **{name: getattr(item, name) for name in kept})


def load_task(source: TaskSource | Task, fields: Mapping[str, str] | None = None) -> Task:
    """A built-in task by name, a user's file, or pairs given in Python."""
    if isinstance(source, Task):
        return source
    if fields:
        raise InputError("Fields cannot be mapped yet. Name them 'input' and 'output'.")
    if isinstance(source, list | tuple) and source and all(isinstance(i, TaskItem) for i in source):
        return Task.of("task", source)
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


def load_tasks(given: Any, fields: Mapping[str, str] | None = None) -> list[Task]:
    """One task, or each of a list of names and files."""
    listed = isinstance(given, list | tuple) and len(given) > 0
    several = listed and all(isinstance(each, str | os.PathLike) for each in given)
    tasks: dict[str, Task] = {}
    for task in (load_task(each, fields) for each in (given if several else [given])):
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


def parse_fields(words: Iterable[str] | None) -> dict[str, str]:
    """The `fields` that the words of `--field ROLE=NAME` stand for."""
    fields: dict[str, str] = {}
    for word in words or ():
        role, _, name = word.partition("=")
        if not (role.strip() and name):
            raise InputError(f"--field {word!r} is not ROLE=NAME. Write it like input=question.")
        if fields.setdefault(role.strip(), name) != name:
            raise InputError(f"--field names the role '{role}' twice. Drop one.")
    return fields
