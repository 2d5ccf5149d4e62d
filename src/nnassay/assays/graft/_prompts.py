"""The texts of a graft, which are the same for every model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.graft._config import GraftConfig
from nnassay.data import Item, Split, Task, Template, bank_prose, bank_tasks, load_tasks, split_task

Parts = list[str]
"""A text, cut at each place where a state is taken."""

_MIN_BANK_TASKS = 8
_BANK_PAIRS_A_PROMPT = 10
# The unrelated task is the first of these that the bank keeps.
_UNRELATED = ("french", "category", "colour", "workplace", "initial", "language", "spanish")


@dataclass(frozen=True)
class TaskPrompts:
    """A task, its split, and the examples drawn for it, all of which come from fit."""

    task: Task
    split: Split
    config: GraftConfig

    @cached_property
    def bank(self) -> list[Task]:
        """The bank's tasks that share no pair with this one."""
        return [other for other in bank_tasks() if not other.shares_pairs_with(self.task)]

    @cached_property
    def unrelated(self) -> Task:
        kept = {task.name: task for task in self.bank}
        return next((kept[name] for name in _UNRELATED if name in kept), self.bank[0])

    def for_vector(self, *, unrelated: bool = False) -> list[list[Item]]:
        """For each prompt that the vector is a mean over: its examples, and its dummy query."""
        pool = self.unrelated.items if unrelated else self.split.fit
        return self._draw(pool, self.config.shots + 1, self.config.vector_prompts, "vector")

    def for_test(self) -> list[list[Item]]:
        """For each test item: examples of its own, and then the item."""
        examples = self._draw(self.split.fit, self.config.shots, len(self.split.test), "test")
        return [[*shots, item] for shots, item in zip(examples, self.split.test, strict=True)]

    def _draw(self, pool: Sequence[Item], size: int, count: int, use: str) -> list[list[Item]]:
        rng = np.random.default_rng(derive_seed(self.config.seed, self.task.digest, use))
        return [[pool[i] for i in rng.permutation(len(pool))[:size]] for _ in range(count)]


def prepare_tasks(given: Any, config: GraftConfig) -> list[TaskPrompts]:
    """Reads and splits one task, or a list of names and files."""
    prepared = []
    for task in load_tasks(given):
        split = split_task(
            task,
            shots=config.shots,
            max_select=config.max_select,
            max_test=config.max_test,
            seed=config.seed,
        )
        prompts = TaskPrompts(task, split, config)
        prepared.append(prompts)
        if len(prompts.bank) < _MIN_BANK_TASKS:
            shared = [other.name for other in bank_tasks() if other not in prompts.bank]
            raise InputError(
                f"The task '{task.name}' shares pairs with the bank's tasks {', '.join(shared)}, "
                f"which leaves fewer than {_MIN_BANK_TASKS} to fit a task-free map on. If the "
                "file mixes tasks, give each its own file."
            )
    return prepared


def bank_texts(config: GraftConfig) -> list[tuple[str | None, Parts]]:
    """The task-free texts, each with its task's name: few-shot prompts, then prose by the word."""
    template, size = Template(config.template), _BANK_PAIRS_A_PROMPT
    texts: list[tuple[str | None, Parts]] = []
    for task in bank_tasks():
        rng = np.random.default_rng(derive_seed(config.seed, "bank", task.name))
        items = [task.items[i] for i in rng.permutation(len(task.items))]
        for start in range(0, len(items), size):
            texts.append((task.name, template.parts(items[start : start + size])))
    return texts + [(None, re.findall(r"\W*\w+", paragraph)) for paragraph in bank_prose()]
