"""A task: items of one kind, their groups of dependent items, and their splits."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import permutations, zip_longest
from operator import attrgetter
from typing import Any

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from nnassay._errors import InputError
from nnassay._seeds import derive_seed, digest
from nnassay.data._kinds import Choice, Completion, Contrast, Item, TaskItem

_MIN_SELECT, _MIN_TEST = 5, 10
_MAX_FIT = 200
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


@dataclass(frozen=True)
class Split:
    """Three disjoint sets of items, each in random order, and how many items are in none."""

    fit: tuple[Any, ...]
    select: tuple[Any, ...]
    test: tuple[Any, ...]
    unused: int


def split_task(task: Task, *, shots: int, max_select: int, max_test: int, seed: int) -> Split:
    """Gives fit a quarter of the task or more, and the rest to test and select, two to one.

    Each of the task's `clusters` stays in one split. A split takes one item from each of its
    clusters before it takes a second from any, so that its items are as independent as they can be.
    """
    groups = _groups(task)
    least = shots + 1 + _MIN_SELECT + _MIN_TEST
    if len(groups) < least:
        or_fewer = ", or lower --shots" if shots else ""
        raise InputError(
            f"The task '{task.name}' is too small to split: it has {len(groups)} independent "
            f"{task.kind.plural}, and needs {least} ({shots + 1} to fit with {shots} examples a "
            f"prompt, {_MIN_SELECT} to select and {_MIN_TEST} to test). Add more{or_fewer}."
        )
    rng = np.random.default_rng(derive_seed(seed, "split", task.digest))
    groups = [groups[i] for i in rng.permutation(len(groups))]
    spare = len(groups) - max(shots + 1, min(len(groups) // 4, len(groups) - 15))
    tests = min(max_test, spare * 2 // 3)
    selects = min(max_select, spare - tests)

    def take(chosen: list[list[Any]], most: int) -> tuple[Any, ...]:
        turned = [[group[i] for i in rng.permutation(len(group))] for group in chosen[:most]]
        return tuple(item for rank in zip_longest(*turned) for item in rank if item)[:most]

    test = take(groups[:tests], max_test)
    select = take(groups[tests : tests + selects], max_select)
    fit = take(groups[tests + selects :], max(_MAX_FIT, shots + 1))
    return Split(fit, select, test, len(task.items) - len(fit) - len(select) - len(test))


def _groups(task: Task) -> list[list[Any]]:
    groups = defaultdict(list)
    for item in task.items:
        groups[task.clusters[item.name]].append(item)
    return list(groups.values())
