"""Reads the design off the rows: which units are shared, nested or crossed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnassay._errors import InputError

DRAW = "draw"
"""Draws belong to one arm: the fifth draw of one null is not paired with another's fifth."""

ITEM = "item"
ROW = "row"


class UnpairedError(ValueError):
    """Two arms share some of their units and not others."""


class Labels(NamedTuple):
    """Each value's label, as a position in `names`. Arms that are compared share their names."""

    codes: NDArray[np.intp]
    names: Sequence[object]


@dataclass(frozen=True)
class Sample:
    """One arm's values, with each value's label under every unit (seed, item, draw) it has.

    Attributes:
        clusters: Each value's cluster of items, or -1 for an item that stands alone.
    """

    values: NDArray[np.float64]
    units: Mapping[str, Labels]
    clusters: NDArray[np.intp] | None = None

    @cached_property
    def is_rate(self) -> bool:
        return bool(np.all((self.values == 0) | (self.values == 1)))

    @cached_property
    def means(self) -> dict[str, NDArray[np.float64]]:
        """The mean at each label of each unit that varies. Unlabelled rows are their own unit."""
        found = {}
        for unit, (codes, labels) in self._codes.items():
            if len(labels) > 1:
                found[unit] = np.bincount(codes, self.values) / np.bincount(codes)
        if not found and len(self.values) > 1:
            found[ROW] = self.values
        return found

    @cached_property
    def mean(self) -> float:
        """The mean over the outermost unit, so that a seed with more rows weighs no more."""
        return float(next(iter(self.means.values()), self.values).mean())

    def labels(self, unit: str) -> NDArray[np.intp]:
        """The codes of the labels that the unit's `means` stand at, in rising order."""
        return np.arange(len(self.values)) if unit == ROW else self._codes[unit][1]

    def groups(self, unit: str) -> NDArray[np.intp] | None:
        """For each of the unit's labels, the position of its cluster. None if all stand alone."""
        return self._item_clusters if unit == ITEM else None

    def is_nested(self, inner: str, outer: str) -> bool:
        """Whether each label of `inner` occurs under one label of `outer` only."""
        if inner not in self.means or outer not in self.means:
            return False
        (inner_codes, labels), (outer_codes, _) = self._codes[inner], self._codes[outer]
        if (groups := self.groups(inner)) is not None:
            inner_codes = groups[inner_codes]
        home = np.empty(len(labels), dtype=outer_codes.dtype)
        home[inner_codes] = outer_codes
        return bool(np.array_equal(home[inner_codes], outer_codes))

    def cells(self, units: list[str]) -> NDArray[np.intp]:
        """The distinct combinations of these units' labels, as positions among sorted labels."""
        codes = [self._codes[unit][0] for unit in units]
        cells = np.sort(np.ravel_multi_index(codes, [len(self.means[unit]) for unit in units]))
        return cells[np.append(True, cells[1:] != cells[:-1])]

    def grid(self, units: list[str]) -> NDArray[np.float64] | None:
        """The mean in each combination of these units' labels; None unless all have as many rows.

        A unit that the arm lacks has an axis of length 1.
        """
        shape = [len(self.means[unit]) if unit in self.means else 1 for unit in units]
        if len(self.values) % math.prod(shape):
            return None
        cells = np.zeros(len(self.values), dtype=np.intp)
        for unit, length in zip(units, shape, strict=True):
            cells = cells * length + (self._codes[unit][0] if unit in self._codes else 0)
        counts = np.bincount(cells, minlength=math.prod(shape))
        return None if np.ptp(counts) else (np.bincount(cells, self.values) / counts).reshape(shape)

    @cached_property
    def _item_clusters(self) -> NDArray[np.intp] | None:
        if self.clusters is None or ITEM not in self.means:
            return None
        codes, labels = self._codes[ITEM]
        home = np.empty(len(labels), dtype=np.intp)
        home[codes] = self.clusters
        if (split := home[codes] != self.clusters).any():
            name = self.units[ITEM].names[labels[codes[split.argmax()]]]
            raise InputError(f"The item '{name}' lies in two clusters. Give each item one.")
        alone = -1 - np.arange(len(home))
        distinct, groups = np.unique(np.where(home < 0, alone, home), return_inverse=True)
        return groups if len(distinct) < len(home) else None

    @cached_property
    def _codes(self) -> dict[str, tuple[NDArray[np.intp], NDArray[np.intp]]]:
        """For each unit, every value's position among this arm's own labels, and those labels."""
        distinct = {u: np.unique(own.codes, return_inverse=True) for u, own in self.units.items()}
        return {unit: (places, labels) for unit, (labels, places) in distinct.items()}


@dataclass(frozen=True)
class Source:
    """One source of noise: the values, one for each label of a unit, whose mean it moves.

    Attributes:
        lent: The values are the other arm's, standing in for an arm that has one label only.
        groups: The cluster of each value, counted from 0, where values come in clusters.
    """

    unit: str
    values: NDArray[np.float64]
    paired: bool
    lent: bool = False
    groups: NDArray[np.intp] | None = None

    @property
    def name(self) -> str:
        """What is replicated: the unit, or its clusters."""
        return self.unit if self.groups is None else "cluster"

    @property
    def n(self) -> int:
        return len(self.values if self.groups is None else self._shares)

    @cached_property
    def df(self) -> float:
        """With clusters, Bell and McCaffrey's (2002), which for a mean need only their sizes."""
        if self.groups is None:
            return self.n - 1
        squares = self._shares**2
        scaled = squares / (1 - self._shares)
        return float(1 / (squares.sum() + scaled.sum() ** 2 - (scaled**2).sum()))

    @cached_property
    def variance(self) -> float:
        """The variance that it adds to the mean. Rounding error is not spread."""
        if np.ptp(self.values) <= 1e-12 * np.abs(self.values).max():
            return 0.0
        if self.groups is None:
            return float(self.values.var(ddof=1)) / (1 if self.lent else len(self.values))
        variance = float(self.variances(self.values - self.values.mean()).sum())
        if variance <= 1e-24 * float(self.values.var()):
            return 0.0
        return variance * (len(self.values) if self.lent else 1)

    def variances(self, residuals: NDArray[np.float64]) -> NDArray[np.float64]:
        """CR2 along the last axis: `Σ (a cluster's sum / N)² / (1 - its share of the N values)`."""
        assert self.groups is not None
        rows = residuals.reshape(-1, len(self.groups))
        sums = np.array([np.bincount(self.groups, row) for row in rows]) / len(self.groups)
        return np.asarray(sums**2 @ (1 / (1 - self._shares)))

    @cached_property
    def _shares(self) -> NDArray[np.float64]:
        assert self.groups is not None
        return np.bincount(self.groups) / len(self.groups)


def sources(first: Sample, second: Sample | None = None) -> list[Source]:
    """The sources of noise in a mean, or in a difference of means.

    A unit whose labels both arms share gives one paired source. A unit that one arm lacks, or
    whose labels differ altogether, gives a source for each arm that has it.

    Raises:
        UnpairedError: The arms share only some labels.
    """
    arms = [first] if second is None else [first, second]
    found = []
    # The arm with more units comes first, so that the units stay in order, outermost first.
    fullest = sorted(arms, key=lambda arm: -len(arm.means.keys() - {DRAW}))
    for unit in dict.fromkeys(unit for arm in fullest for unit in arm.means):
        means = [arm.means[unit] for arm in arms if unit in arm.means]
        groups = [arm.groups(unit) for arm in arms if unit in arm.means]
        if len(means) == 2 and unit not in (DRAW, ROW) and _are_shared(unit, *arms):
            found.append(Source(unit, means[0] - means[1], paired=True, groups=_common(groups)))
        else:
            found += [
                Source(unit, each, paired=False, groups=own)
                for each, own in zip(means, groups, strict=True)
            ]
            # One seed is as noisy as any other. Only an arm with no seed at all has no such noise.
            if len(means) < sum(unit in arm.units for arm in arms) and unit != DRAW:
                found.append(Source(unit, means[0], paired=False, lent=True, groups=groups[0]))
    shared = [source.unit for source in found if source.paired]
    if second and len(shared) > 1 and not np.array_equal(first.cells(shared), second.cells(shared)):
        raise UnpairedError(f"they hold different combinations of {' and '.join(shared)}")
    return found


def outermost(found: list[Source], arms: list[Sample]) -> list[Source]:
    """Leaves out each nested unit, whose noise the unit around it already holds."""
    kept: list[Source] = []
    for source in found:
        holders = [arm for arm in arms if source.unit in arm.means]
        outer = {each.unit for each in kept} - {source.unit}
        if not any(all(arm.is_nested(source.unit, unit) for arm in holders) for unit in outer):
            kept.append(source)
    return kept


def _common(groups: list[NDArray[np.intp] | None]) -> NDArray[np.intp] | None:
    """The clusters of paired items, which it is enough for one arm to give."""
    given = [each for each in groups if each is not None]
    if len(given) == 2 and not np.array_equal(*given):
        raise UnpairedError("they put the same items in different clusters")
    return given[0] if given else None


def _are_shared(unit: str, first: Sample, second: Sample) -> bool:
    ours, theirs = first.labels(unit), second.labels(unit)
    if np.array_equal(ours, theirs):
        return True
    lonely = np.setxor1d(ours, theirs, assume_unique=True)
    if len(lonely) == len(ours) + len(theirs):
        return False
    name = first.units[unit].names[lonely[0]]
    others = f" (and {len(lonely) - 1} more)" if len(lonely) > 1 else ""
    raise UnpairedError(f"only one of them has {unit} '{name}'{others}")
