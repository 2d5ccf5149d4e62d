"""The texts of a graft, which are the same for every model."""

from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

import numpy as np

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.graft._design import GraftConfig
from nnassay.data import Item, Split, Task, bank_tasks, load_tasks, split_task

_MIN_BANK_TASKS = 8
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
    def left_out(self) -> list[str]:
        """The names of the bank's other tasks."""
        return [other.name for other in bank_tasks() if other not in self.bank]

    @cached_property
    def unrelated(self) -> Task:
        kept = {task.name: task for task in self.bank}
        return next((kept[name] for name in _UNRELATED if name in kept), self.bank[0])

    def for_vector(self, *, unrelated: bool = False) -> list[list[Item]]:
        """For each prompt that the vector is a mean over: its examples, and its dummy query."""
        pool = self.unrelated.items if unrelated else self.split.fit
        rng = np.random.default_rng(derive_seed(self.config.seed, self.task.digest, "vector"))
        orders = (rng.permutation(len(pool)) for _ in range(self.config.vector_prompts))
        return [[pool[i] for i in order[: self.config.shots + 1]] for order in orders]

    def for_test(self) -> list[list[Item]]:
        """For each test item: the examples of one of the vector's prompts in turn, and the item.

        So the few-shot arm sees just what the vector was made from, and items share their prefixes.
        """
        prompts = zip(cycle(self.for_vector()), self.split.test)
        return [[*shown[:-1], item] for shown, item in prompts]


def prepare_tasks(given: Any, config: GraftConfig) -> list[TaskPrompts]:
    """Reads and splits one task, or a list of names and files."""
    prepared = []
    for task in load_tasks(given, config.fields):
        split = split_task(
            _plain_pairs(task),
            shots=config.shots,
            max_select=config.max_select,
            max_test=config.max_test,
            seed=config.seed,
        )
        prompts = TaskPrompts(task, split, config)
        prepared.append(prompts)
        if len(prompts.bank) < _MIN_BANK_TASKS:
            raise InputError(
                f"The task '{task.name}' shares pairs with the bank's tasks "
                f"{', '.join(prompts.left_out)}, which leaves fewer than {_MIN_BANK_TASKS} to fit "
                "a task-free map on. If the file mixes tasks, give each its own file."
            )
    return prepared


def _plain_pairs(task: Task) -> Task:
    task.require(Item, by="graft")
    if not any(item.context for item in task.items):
        return task
    raise InputError(
        f"The items of the task '{task.name}' have a context, which a task vector's prompts have "
        "no place for. Remove it, or join it to the input with --field 'input={context} {input}'."
    )
