"""Reads the design off the rows: which units are shared, nested or crossed."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nnassay._errors import InputError
from nnassay.stats._estimate import VarianceTerm

Floats = NDArray[np.float64]

DRAW = "draw"
"""Draws belong to one arm: the fifth draw of one null is not paired with another's fifth."""

SEED = "seed"
ITEM = "item"
ROW = "row"
CLUSTER = "cluster"
"""As a unit, it is crossed with the items, if there are any."""


def joint_codes(
    rows: int, columns: Iterable[tuple[NDArray[np.intp] | int, int]]
) -> NDArray[np.intp]:
    """For each row, one code for its codes in these columns. Each comes with its count of codes."""
    joint = np.zeros(rows, dtype=np.intp)
    for codes, count in columns:
        joint = joint * count + codes
    return joint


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
        repeats: Whether values with the same labels are repeats, which count as their mean.
        first_edition: Whether it is judged by the first edition of the rules.
        shares_clusters: Whether other strata have its clusters too. Even a cluster of one item
            then counts as a cluster.
        continuous: Whether the values are no rate, even if all happen to be 0 or 1.
        steps: Each value's step, where the repeats are the steps of a run.
    """

    values: Floats
    units: Mapping[str, Labels]
    clusters: NDArray[np.intp] | None = None
    repeats: bool = False
    first_edition: bool = False
    shares_clusters: bool = False
    continuous: bool = False
    steps: Floats | None = None

    @cached_property
    def is_rate(self) -> bool:
        return not self.continuous and bool(np.all((self.values == 0) | (self.values == 1)))

    @cached_property
    def means(self) -> dict[str, Floats]:
        """The mean at each label of each unit that varies. Unlabelled rows are their own unit."""
        found, weights = {}, self._weights
        values = self.values if weights is None else self.values * weights
        for unit, (codes, labels) in self._codes.items():
            if len(labels) > 1:
                found[unit] = np.bincount(codes, values) / np.bincount(codes, weights)
        if not found and len(self.values) > 1 and not self.repeats:
            found[ROW] = self.values
        return found

    @cached_property
    def mean(self) -> float:
        """The mean over the outermost unit, so that a seed with more rows weighs no more."""
        return float(next(iter(self.means.values()), self.values).mean())

    def labels(self, unit: str) -> NDArray[np.intp]:
        """The codes of the labels that the unit's `means` stand at, in rising order."""
        return np.arange(len(self.values)) if unit == ROW else self._codes[unit][1]

    def shares(self, unit: str) -> Floats | None:
        """Each label's part in `mean`, where clusters cross items unevenly. Otherwise None."""
        if not {CLUSTER, ITEM} <= self.means.keys():
            return None
        outer = self._codes[next(iter(self.means))][0]
        weights = np.ones(len(outer)) if self._weights is None else self._weights
        shares = np.bincount(self._codes[unit][0], weights / np.bincount(outer, weights)[outer])
        return shares / shares.sum() if np.ptp(shares) > 1e-9 * shares.max() else None

    def cell(self, units: Iterable[str]) -> NDArray[np.intp]:
        """For each value, one code for its combination of these units' labels."""
        columns = (self._codes[unit] for unit in units)
        return joint_codes(len(self.values), ((codes, len(labels)) for codes, labels in columns))

    def spans(self) -> tuple[Floats, Floats]:
        """Each run's first and last step, in the order of the runs' cells."""
        assert self.steps is not None
        runs = self.cell(self.units)
        order = np.argsort(runs)
        steps, starts = self.steps[order], np.unique(runs[order], return_index=True)[1]
        return np.minimum.reduceat(steps, starts), np.maximum.reduceat(steps, starts)

    def with_blanks(
        self, like: NDArray[np.intp], labels: Mapping[str, NDArray[np.intp]] | None = None
    ) -> "Sample":
        """With a NaN for each of these rows, under that row's labels or those that are given."""
        if not len(like):
            return self
        count = len(self.values)
        grown = self.rows(np.append(np.arange(count), like))
        grown.values[count:] = np.nan
        for unit, codes in (labels or {}).items():
            grown.units[unit].codes[count:] = codes
        return grown

    def rows(self, kept: NDArray[np.bool_] | NDArray[np.intp]) -> "Sample":
        units = {unit: Labels(codes[kept], names) for unit, (codes, names) in self.units.items()}
        clusters = None if self.clusters is None else self.clusters[kept]
        steps = None if self.steps is None else self.steps[kept]
        return replace(self, values=self.values[kept], units=units, clusters=clusters, steps=steps)

    def groups(self, unit: str) -> NDArray[np.intp] | None:
        """For each of the unit's labels, a code for its cluster. None if all stand alone."""
        return self._item_clusters if unit == ITEM else None

    def is_nested(self, inner: str, outer: str) -> bool:
        """Whether each label of `inner` occurs under one label of `outer` only."""
        if inner not in self.means or outer not in self.means:
            return False
        (inner_codes, labels), (outer_codes, _) = self._codes[inner], self._codes[outer]
        if (groups := self.groups(inner)) is not None:
            inner_codes = np.unique(groups, return_inverse=True)[1][inner_codes]
        home = np.empty(len(labels), dtype=outer_codes.dtype)
        home[inner_codes] = outer_codes
        return bool(np.array_equal(home[inner_codes], outer_codes))

    def cells(self, units: list[str]) -> NDArray[np.intp]:
        """The distinct combinations of these units' labels, as positions among sorted labels."""
        cells = np.sort(self.cell(units))
        return cells[np.append(True, cells[1:] != cells[:-1])]

    def grid(self, units: list[str]) -> Floats | None:
        """The mean in each combination of these units' labels; None unless all have as many rows.

        A unit that the arm lacks has an axis of length 1.
        """
        shape = [len(self.means[unit]) if unit in self.means else 1 for unit in units]
        if len(self.values) % math.prod(shape):
            return None
        codes = (self._codes[unit][0] if unit in self._codes else 0 for unit in units)
        cells = joint_codes(len(self.values), zip(codes, shape, strict=True))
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
        groups = np.where(home < 0, -1 - labels, home)
        return groups if self.shares_clusters or len(np.unique(groups)) < len(groups) else None

    @cached_property
    def _weights(self) -> Floats | None:
        if not self.repeats or not self.units:
            return None
        _, places, counts = np.unique(
            self.cell(self.units), return_inverse=True, return_counts=True
        )
        return np.asarray(1 / counts[places])

    @cached_property
    def _codes(self) -> dict[str, tuple[NDArray[np.intp], NDArray[np.intp]]]:
        """For each unit, every value's position among this arm's own labels, and those labels."""
        distinct = {u: np.unique(own.codes, return_inverse=True) for u, own in self.units.items()}
        return {unit: (places, labels) for unit, (labels, places) in distinct.items()}


@dataclass(frozen=True)
class NoiseSource:
    """One source of noise: the values, one for each label of a unit, whose mean it moves.

    Attributes:
        labels: The code of each value's label.
        side: Which arm the values are of, or None if they are differences of paired arms.
        borrowed: The values are the other arm's, standing in for an arm that has one label only.
        groups: The code of each value's cluster, where values come in clusters.
        shares: Each value's part in the mean, where those differ.
    """

    unit: str
    values: Floats
    labels: NDArray[np.intp]
    side: int | None = None
    borrowed: bool = False
    groups: NDArray[np.intp] | None = None
    shares: Floats | None = None

    @property
    def paired(self) -> bool:
        return self.side is None

    @property
    def name(self) -> str:
        """What is replicated: the unit, or its clusters."""
        return self.unit if self.groups is None else CLUSTER

    @property
    def n(self) -> int:
        return len(self.values if self.groups is None else self._clusters[0])

    @property
    def term(self) -> VarianceTerm:
        return VarianceTerm((self.name,), self.variance, self.df, self.n)

    @cached_property
    def df(self) -> float:
        """With clusters, Bell and McCaffrey's (2002), which for a mean need only their sizes."""
        shares = self.shares if self.groups is None else self._clusters[2]
        if shares is None:
            return self.n - 1
        scaled = shares**2 / (1 - shares)
        # Rounded, so that 4 equal clusters have 3 degrees of freedom and not a hair fewer.
        return round(float(1 / (shares @ shares + scaled.sum() ** 2 - scaled @ scaled)), 10)

    @cached_property
    def variance(self) -> float:
        """The variance that it adds to the mean. Rounding error is not spread."""
        if np.ptp(self.values) <= 1e-12 * np.abs(self.values).max():
            return 0.0
        if self.groups is None and self.shares is None:
            return float(self.values.var(ddof=1)) / (1 if self.borrowed else len(self.values))
        variance = float((self.influence[1] ** 2).sum())
        return variance if variance > 1e-24 * float(self.values.var()) else 0.0

    @property
    def design_effect(self) -> float:
        """How many times clustering raises the variance, and at least 1.

        Where all clusters agree it cannot be seen, and each is taken to move as one item.
        """
        if not self.variance:
            shares = self._clusters[2]
            return float(shares @ shares) * len(self.values)
        return max(self.variance / replace(self, groups=None).variance, 1.0)

    @cached_property
    def influence(self) -> tuple[NDArray[np.intp], Floats]:
        """The labels or clusters, and how far each moves the mean. Squares sum to `variance`."""
        count = len(self.values)
        centre = np.average(self.values, weights=self.shares)
        residuals = (self.values - centre) * math.sqrt(count if self.borrowed else 1)
        if self.shares is not None:
            return self.labels, residuals * self.shares / np.sqrt(1 - self.shares)
        if self.groups is None:
            return self.labels, residuals / math.sqrt(count * max(count - 1, 1))
        return self._clusters[0], self.cr2(residuals)[0]

    def cr2(self, residuals: Floats) -> Floats:
        """Along the last axis, each cluster's sum over `N sqrt(1 - its share of the N values)`."""
        _, places, shares = self._clusters
        sums = np.array([np.bincount(places, row) for row in residuals.reshape(-1, len(places))])
        return np.asarray(sums / (len(places) * np.sqrt(1 - shares)))

    @property
    def skew(self) -> float | None:
        """The values' skewness g, unless `n > 25 g²` or normal values could well show as much."""
        count, deviations = len(self.values), self.values - self.values.mean()
        g = float(((deviations / deviations.std()) ** 3).mean())
        return g if abs(g) > max(math.sqrt(count / 25), 2.5 * math.sqrt(6 / count)) else None

    @cached_property
    def _clusters(self) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
        """Their codes, each value's place among them, and their shares of the values."""
        assert self.groups is not None
        codes, places, sizes = np.unique(self.groups, return_inverse=True, return_counts=True)
        return codes, places, sizes / len(places)


def sources(first: Sample, second: Sample | None = None) -> list[NoiseSource]:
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
        own = [
            NoiseSource(
                unit,
                arm.means[unit],
                arm.labels(unit),
                side,
                groups=arm.groups(unit),
                shares=arm.shares(unit),
            )
            for side, arm in enumerate(arms)
            if unit in arm.means
        ]
        if len(own) == 2 and unit not in (DRAW, ROW) and _are_shared(unit, *arms):
            gains = own[0].values - own[1].values
            found.append(
                replace(own[0], values=gains, side=None, groups=_common_clusters(own, first))
            )
        else:
            found += own
            # One seed is as noisy as any other. Only an arm with no seed at all has no such noise.
            if len(own) < sum(unit in arm.units for arm in arms) and unit != DRAW:
                found.append(replace(own[0], side=int(not own[0].side), borrowed=True))
    shared = [source.unit for source in found if source.paired]
    if second and len(shared) > 1 and not np.array_equal(first.cells(shared), second.cells(shared)):
        raise UnpairedError(f"they hold different combinations of {' and '.join(shared)}")
    return found


def outermost(found: list[NoiseSource], arms: Sequence[Sample]) -> list[NoiseSource]:
    """Leaves out each nested unit, whose noise the unit around it already holds."""
    kept: list[NoiseSource] = []
    for source in found:
        holders = [arm for arm in arms if source.unit in arm.means]
        outer = {each.unit for each in kept} - {source.unit}
        if not any(all(arm.is_nested(source.unit, unit) for arm in holders) for unit in outer):
            kept.append(source)
    return kept


def _common_clusters(own: list[NoiseSource], arm: Sample) -> NDArray[np.intp] | None:
    """The clusters of paired items, which it is enough for one arm to give."""
    given = [source.groups for source in own if source.groups is not None]
    if len(given) == 2 and not np.array_equal(given[0], given[1]):
        name = arm.units[ITEM].names[own[0].labels[(given[0] != given[1]).argmax()]]
        raise InputError(f"The arms put the item '{name}' in different clusters. Give it one.")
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
