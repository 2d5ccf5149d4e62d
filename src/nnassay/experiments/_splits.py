"""Cuts items into fit, select and test, with no item or cluster in two of them."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.cluster.hierarchy import DisjointSet
from torch.utils.data import DataLoader, Dataset

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.data import Item, Task, TaskItem
from nnassay.data.items import Items, items_of
from nnassay.experiments._case import TAGS

SPLITS = ("fit", "select", "test")

_OTHER_SPLIT_NAMES = {"train", "val", "valid", "validation", "dev", "eval"}
_CONTENT = "hash of the inputs"


@dataclass(frozen=True)
class Splits:
    """`fit` makes vectors and maps, `select` picks settings, and `test` is used once."""

    fit: Items
    select: Items
    test: Items
    unused: int

    def __iter__(self) -> Iterator[tuple[str, Items]]:
        return ((split, getattr(self, split)) for split in SPLITS)

    def held_out(self) -> "Splits":
        """For items that nothing is fitted on, and that form one stratum."""
        select, test = (
            replace(e, tags={k: v for k, v in e.tags.items() if k != "stratum"})
            for e in (self.select, self.test)
        )
        return Splits(self.fit[:0], select, test, self.unused + len(self.fit))

    def note(self, name: str | None) -> str:
        which = name or len(self.fit) + len(self.select) + len(self.test) + self.unused
        return (
            f"Of the {which} items, {len(self.fit)} went to fit, {len(self.select)} to select and "
            f"{len(self.test)} to test{f'; {self.unused} went unused' if self.unused else ''}."
        )


@dataclass(frozen=True)
class Cut:
    """A split that is taken from the fit split, if it was not given: a share, up to a number."""

    split: str
    share: float
    most: int


def is_split(given: Any) -> bool:
    """Whether it is a dict of splits, as against a dict of columns."""
    return isinstance(given, Mapping) and bool(given.keys() & {*SPLITS, *_OTHER_SPLIT_NAMES})


def split_items(
    given: Any,
    name: str,
    cuts: Sequence[Cut],
    seed: int,
    read: Callable[[Any, str], Items] = items_of,
    *,
    by_content: bool = True,
) -> Splits:
    """Items, or a dict of splits, as three splits in random order.

    Args:
        by_content: Whether equal items, and those of one cluster, are kept together.
    """
    if not is_split(given):
        sources = {"fit": read(given, name)}
    elif "test" in given and given.keys() <= set(SPLITS):
        sources = {split: read(each, f"{name} {split}") for split, each in given.items()}
    else:
        raise InputError(
            f"The {name} items are a dict with the keys {list(given)}. Give the items themselves, "
            "or a dict of splits under 'fit', 'test' and, if you like, 'select'."
        )
    if "fit" not in sources:
        sources["fit"] = sources["test"][:0]
    rngs = {s: np.random.default_rng(derive_seed(seed, each.name)) for s, each in sources.items()}
    parts = {s: each[rngs[s].permutation(len(each))] for s, each in sources.items() if s != "fit"}
    pool, rng = sources["fit"], rngs["fit"]
    groups = _groups(pool) if by_content else [[i] for i in range(len(pool))]
    groups = [groups[i] for i in rng.permutation(len(groups))]
    for cut in cuts:
        if cut.split not in parts:
            sizes = np.cumsum([len(group) for group in groups])
            enough = int(np.searchsorted(sizes, cut.most)) + 1
            count = min(math.ceil(cut.share * len(groups)), enough)
            parts[cut.split], groups = pool[_interleaved(groups[:count])], groups[count:]
        parts[cut.split] = parts[cut.split][: cut.most]
    parts["fit"] = pool[_interleaved(groups)]
    unused = sum(map(len, sources.values())) - sum(map(len, parts.values()))
    return Splits(**parts, unused=unused)


def check_sizes(splits: Splits, name: str, fewest: Mapping[str, int]) -> None:
    if any(len(items) < fewest.get(split, 0) for split, items in splits):
        sizes = ", ".join(f"{len(items)} for {split}" for split, items in splits)
        raise InputError(
            f"The {name} stratum has too few items: {sizes}. Give more; equal items, and those of "
            "one cluster, stay in one split."
        )


def check_disjoint(sets: Mapping[str, Splits]) -> None:
    """Raises if an item's inputs, or a cluster of one set, stand in two splits."""
    homes: dict[Hashable, tuple[str, Items, int]] = {}
    for name, splits in sets.items():
        for split, items in splits:
            for i, keys in enumerate(_identities(items, name)):
                for key in keys:
                    first, others, j = homes.setdefault(key, (split, items, i))
                    if first == split:
                        continue
                    what = f"the cluster {key[1]!r}" if isinstance(key, tuple) else "their inputs"
                    raise InputError(
                        f"The item '{items[[i]].names[0]}' of the {split} split and the item "
                        f"'{others[[j]].names[0]}' of the {first} split share {what}, so one split "
                        "would leak into the other. Remove the overlap, or give the items as one "
                        "set, to be split for you."
                    )


def without_overlap(splits: Splits, others: Iterable[Splits]) -> Splits:
    """Less the items whose inputs stand in another split of the others. They count as unused."""
    homes = {
        key: split
        for other in others
        for split, items in other
        for keys in _identities(items)
        for key in keys
        if not isinstance(key, tuple)
    }
    parts = {}
    for split, items in splits:
        free = [all(homes.get(key, split) == split for key in own) for own in _identities(items)]
        parts[split] = items[np.array(free, dtype=bool)]
    lost = sum(len(items) - len(parts[split]) for split, items in splits)
    return Splits(**parts, unused=splits.unused + lost)


def task_items(task: Task, name: str | None = None) -> Items:
    """A task's items under their own names. Those that depend on each other form a cluster."""
    items = items_of(list(task.items), name or task.name)
    items = items.tagged(item=[item.name for item in task.items])
    sizes = Counter(task.clusters.values())
    if len(sizes) < len(task.items):
        named = {task.clusters[i.name]: i.cluster for i in task.items if i.cluster is not None}
        firsts = (task.clusters[item.name] for item in task.items)
        items = items.tagged(cluster=[named.get(each, each) for each in firsts])
    if any(item.stratum for item in task.items):
        items = items.tagged(stratum=[item.stratum or "other" for item in task.items])
    return items


def tagged_items(given: Any, name: str) -> Items:
    """Items whose `cluster` and `stratum`, as columns or as keys of each item, label them."""
    items = items_of(given, name)
    source = given.dataset if isinstance(given, DataLoader) else given
    records = isinstance(source, list | Dataset) and isinstance(source[0], Mapping)
    for column in TAGS:
        if records and column in source[0]:
            labels = [source[i].get(column) for i in range(len(items))]
        elif isinstance(given, Mapping | pd.DataFrame) and column in given:
            labels = list(given[column])
        else:
            continue
        items = items.tagged(**{column: labels_as_text(labels, column, name)})
    return items


def with_repeats_clustered(items: Items) -> Items:
    """A whole source, in which items with equal inputs form a cluster, and so count as one."""
    if _is_text(items):
        return items
    items = items.tagged(**{_CONTENT: [each.hex() for each in items.fingerprints()]})
    if len(set(items.tag(_CONTENT))) == len(items):
        return items
    labels = [own or name for own, name in zip(items.tag("cluster"), items.names, strict=True)]
    firsts = {i: group[0] for group in _groups(items) for i in group}
    return items.tagged(cluster=[labels[firsts[i]] for i in range(len(items))])


def labels_as_text(labels: Iterable[Any], column: str, name: str) -> list[str | None]:
    plain = [each.item() if hasattr(each, "item") else each for each in labels]
    if blank := [i for i, each in enumerate(plain) if pd.isna(each)]:
        raise InputError(f"The item '{name} {blank[0]}' has no {column}. Give every item one.")
    return [str(each) for each in plain]


def _identities(items: Items, scope: str = "") -> Iterator[list[Hashable]]:
    """For each item, what another must share to be dependent on it."""
    hashes = items.tag(_CONTENT) if _CONTENT in items.tags else items.fingerprints()
    contents: Iterable[Any] = (
        map(_of_text, items.read()) if _is_text(items) else ([each] for each in hashes)
    )
    for content, cluster in zip(contents, items.tag("cluster"), strict=True):
        yield [*content, *([] if cluster is None else [(scope, cluster)])]


def _is_text(items: Items) -> bool:
    return isinstance(items.source, list) and isinstance(items.source[0], TaskItem)


def _of_text(item: TaskItem) -> list[Hashable]:
    """A pair and its reverse are the same fact."""
    question = item.question.casefold()
    answers = item.outputs if isinstance(item, Item) else ()
    return [question, *(frozenset((question, answer.casefold())) for answer in answers)]


def _groups(items: Items) -> list[list[int]]:
    linked = DisjointSet(range(len(items)))
    firsts: dict[Hashable, int] = {}
    for i, keys in enumerate(_identities(items)):
        for key in keys:
            linked.merge(i, firsts.setdefault(key, i))
    groups = defaultdict(list)
    for i in range(len(items)):
        groups[linked[i]].append(i)
    return list(groups.values())


def _interleaved(groups: Sequence[Sequence[int]]) -> Any:
    """One item of each group before a second of any, so that any start of them is varied."""
    ranked = sorted(((rank, i) for g in groups for rank, i in enumerate(g)), key=lambda e: e[0])
    return np.array([i for _, i in ranked], dtype=np.int64)
