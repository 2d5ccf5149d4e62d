"""Tasks as strata of prompts, which are the same for every model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.reliance._config import LanguageConfig
from nnassay.data import Item, Task, Template, load_task, load_tasks, split_task


class Asked(NamedTuple):
    """An item's input and right answers, with the whole prompt that asks for them."""

    input: str
    outputs: tuple[str, ...]
    prompt: str


@dataclass(frozen=True)
class Prompts:
    """Each stratum's prompts, and what to tell the user of how they were made."""

    strata: dict[str, list[Asked]]
    notes: list[str]


def prompts_for(given: Any, config: LanguageConfig) -> Prompts:
    """From one task, a list of names and files, or a mapping from strata to tasks."""
    strata: dict[str, list[Asked]] = {}
    notes: list[str] = []
    for name, task in _tasks(given).items():
        if not task.items:
            raise InputError(f"The stratum '{name}' is empty. Give it pairs, or leave it out.")
        pool, tested = _divided(task, config)
        rng = np.random.default_rng(derive_seed(config.seed, task.digest, "examples"))
        template = Template(config.template)
        strata[name] = []
        for item in tested:
            examples = [pool[i] for i in rng.permutation(len(pool))[: config.shots]]
            strata[name].append(Asked(item.input, item.outputs, template.prompt([*examples, item])))
        notes += task.notes
        if len(tested) < len(task.items):
            notes.append(
                f"{name}: {len(tested)} of {len(task.items)} items were scored; {len(pool)} served "
                f"as examples, and {len(task.items) - len(tested) - len(pool)} went unused."
            )
    return Prompts(strata, notes)


def _tasks(given: Any) -> dict[str, Task]:
    if isinstance(given, Mapping):
        return {str(name): load_task(source) for name, source in given.items()}
    return {task.name: task for task in load_tasks(given)}


def _divided(task: Task, config: LanguageConfig) -> tuple[tuple[Item, ...], tuple[Item, ...]]:
    """The items that examples are drawn from, and those to score, in random order."""
    most = config.max_test
    if not config.shots:
        rng = np.random.default_rng(derive_seed(config.seed, task.digest, "sample"))
        return (), tuple(task.items[i] for i in rng.permutation(len(task.items))[:most])
    split = split_task(task, shots=config.shots, max_select=most, max_test=most, seed=config.seed)
    # Nothing is selected here, so both held-out splits are scored.
    return split.fit, (split.test + split.select)[:most]
