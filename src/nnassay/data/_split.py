"""Splits a task into fit, select and test, with no leak between them."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.data._task import Task

_MIN_SELECT, _MIN_TEST = 5, 10
_MAX_FIT = 200


@dataclass(frozen=True)
class Split:
    """Three disjoint sets of items, each in random order, and how many items are in none."""

    fit: tuple[Any, ...]
    select: tuple[Any, ...]
    test: tuple[Any, ...]
    unused: int


def split_task(task: Task, *, shots: int, max_select: int, max_test: int, seed: int) -> Split:
    """Gives fit a quarter of the task or more, and the rest to test and select, two to one.

    Items whose inputs differ only in letter case, or that are each other's reverse, form a group
    that stays in one split. A split takes one item from each of its groups before it takes a
    second from any, so that its items are as independent as the task allows.
    """
    groups = _groups(task)
    least = shots + 1 + _MIN_SELECT + _MIN_TEST
    if len(groups) < least:
        raise InputError(
            f"The task '{task.name}' is too small to split: it has {len(groups)} independent "
            f"pairs, and needs {least} ({shots + 1} to fit with {shots} examples a prompt, "
            f"{_MIN_SELECT} to select and {_MIN_TEST} to test). Add pairs, or lower --shots."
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
