"""The two strata, each cut into fit, select and test."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from nnassay._errors import InputError, blamed_on
from nnassay._seeds import derive_seed
from nnassay.assays.graft.activations._config import ActivationsConfig
from nnassay.assays.graft.activations._items import Items, items_of

Seen = Callable[[Any, Any], Any]

_FEWEST = {"fit": 1, "select": 1, "test": 2}
_TEST_SHARE, _SELECT_SHARE = 0.5, 0.2


@dataclass(frozen=True)
class Splits:
    """`fit` makes maps and adapters, `select` feeds the sweeps, and `test` the claims."""

    fit: Items
    select: Items
    test: Items
    unused: int


@dataclass(frozen=True)
class Strata:
    """All the data of a run.

    Attributes:
        task_free: Inputs for the task-free maps, if they are not the control's fit split.
        seen_fit: The target's fit items that the seen/unseen split may fit on.
        seen_test: The target's test items, under `seen` and `unseen`.
    """

    target: Splits
    control: Splits
    task_free: Items | None = None
    seen_fit: Items | None = None
    seen_test: Mapping[str, Items] | None = None

    def split(self, name: str) -> dict[str, Items]:
        """Each stratum's items in one split."""
        return {"target": getattr(self.target, name), "control": getattr(self.control, name)}

    def fitting(self, *, only_seen: bool = False) -> dict[str, Items]:
        """The fit split, or what the seen/unseen split leaves of it."""
        return self.split("fit") | (
            {"target": self.seen_fit} if only_seen and self.seen_fit else {}
        )

    def parts(self) -> Iterator[tuple[str, str, Items]]:
        """Each stratum, split and its items."""
        for split in _FEWEST:
            yield from ((stratum, split, items) for stratum, items in self.split(split).items())
        if self.task_free:
            yield "task-free", "fit", self.task_free
        if self.seen_fit and self.seen_test:
            yield "seen", "fit", self.seen_fit
            yield from ((stratum, "test", items) for stratum, items in self.seen_test.items())


def strata_of(
    target: Any, control: Any, task_free: Any, seen: Seen | None, config: ActivationsConfig
) -> Strata:
    strata = Strata(
        _splits(target, "target", config),
        _splits(control, "control", config),
        None if task_free is None else items_of(task_free, "task-free", labelled=False),
    )
    if seen is None:
        return strata
    fit, test = strata.target.fit, strata.target.test
    in_fit, in_test = (_marks(seen, items, config.batch_size) for items in (fit, test))
    if not in_fit.any() or min(in_test.sum(), (~in_test).sum()) < _FEWEST["test"]:
        raise InputError(
            f"`seen` marks {in_fit.sum()} of the target's {len(fit)} fit items, and "
            f"{in_test.sum()} of its {len(test)} test items. It must mark some and leave others."
        )
    tested = {"seen": test[in_test], "unseen": test[~in_test]}
    return replace(strata, seen_fit=fit[in_fit], seen_test=tested)


def _splits(given: Any, name: str, config: ActivationsConfig) -> Splits:
    def shuffled(source: Any, label: str) -> Items:
        items = items_of(source, label)
        rng = np.random.default_rng(derive_seed(config.seed, label))
        return items[rng.permutation(len(items))]

    if not isinstance(given, Mapping):
        parts = {"fit": shuffled(given, name)}
    elif {"fit", "test"} <= given.keys() <= _FEWEST.keys():
        parts = {split: shuffled(each, f"{name} {split}") for split, each in given.items()}
    else:
        raise InputError(
            f"The {name} stratum is a dict with the keys {list(given)}. Give (inputs, labels), or "
            "a dict of splits under 'fit', 'test' and, if you like, 'select'."
        )
    total = sum(map(len, parts.values()))
    cuts = (("test", _TEST_SHARE, config.max_test), ("select", _SELECT_SHARE, config.max_select))
    for split, share, most in cuts:
        if split not in parts:
            size = min(most, int(np.ceil(share * len(parts["fit"]))))
            parts[split], parts["fit"] = parts["fit"][:size], parts["fit"][size:]
        parts[split] = parts[split][:most]
    if any(len(parts[split]) < fewest for split, fewest in _FEWEST.items()):
        sizes = ", ".join(f"{len(parts[split])} for {split}" for split in _FEWEST)
        raise InputError(f"The {name} stratum has too few items: {sizes}. Give more.")
    return Splits(**parts, unused=total - sum(map(len, parts.values())))


def _marks(seen: Seen, items: Items, batch_size: int) -> Any:
    if not callable(seen):
        raise InputError(
            f"`seen` cannot be a {type(seen).__name__}. Give a function of a batch's inputs and "
            "labels that returns a bool for each item."
        )
    marks = []
    for batch in items.batches(batch_size):
        with blamed_on("The function `seen`", "It gets a batch's inputs and labels."):
            marked = torch.as_tensor(seen(batch.inputs, batch.labels))
        if marked.dtype != torch.bool or marked.shape != (len(batch.names),):
            raise InputError(
                f"`seen` gave {marked.dtype} of shape {tuple(marked.shape)} for "
                f"{len(batch.names)} items. Return one bool for each item."
            )
        marks.append(marked)
    return torch.cat(marks).cpu().numpy()
