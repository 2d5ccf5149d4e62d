"""Reads the design off the rows: which units are shared, nested or crossed."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

DRAW = "draw"
"""Draws belong to one arm: the fifth draw of one null is not paired with another's fifth."""

ROW = "row"


class UnpairedError(ValueError):
    """Two arms share some of their units and not others."""


@dataclass(frozen=True)
class Sample:
    """One arm's values, with each value's label under every unit (seed, item, draw) it has."""

    values: NDArray[np.float64]
    units: Mapping[str, pd.Index]

    @cached_property
    def is_rate(self) -> bool:
        return bool(np.all((self.values == 0) | (self.values == 1)))

    @cached_property
    def means(self) -> dict[str, pd.Series]:
        """The mean at each label of each unit that varies. Unlabelled rows are their own unit."""
        found = {}
        for unit, (codes, labels) in self._codes.items():
            if len(labels) > 1:
                found[unit] = pd.Series(
                    np.bincount(codes, self.values) / np.bincount(codes), labels
                )
        if not found and len(self.values) > 1:
            found[ROW] = pd.Series(self.values)
        return found

    @cached_property
    def mean(self) -> float:
        """The mean over the outermost unit, so that a seed with more rows weighs no more."""
        return float(next(iter(self.means.values()), self.values).mean())

    def is_nested(self, inner: str, outer: str) -> bool:
        """Whether each label of `inner` occurs under one label of `outer` only."""
        if inner not in self.means or outer not in self.means:
            return False
        (inner_codes, labels), (outer_codes, _) = self._codes[inner], self._codes[outer]
        home = np.empty(len(labels), dtype=outer_codes.dtype)
        home[inner_codes] = outer_codes
        return bool(np.array_equal(home[inner_codes], outer_codes))

    def cells(self, units: list[str]) -> NDArray[np.int64]:
        """The distinct combinations of these units' labels, as positions among sorted labels."""
        codes = [self._codes[unit][0] for unit in units]
        return np.unique(np.ravel_multi_index(codes, [len(self.means[unit]) for unit in units]))

    @cached_property
    def _codes(self) -> dict[str, tuple[NDArray[np.intp], pd.Index]]:
        return {unit: labels.factorize(sort=True) for unit, labels in self.units.items()}


@dataclass(frozen=True)
class Source:
    """One source of noise: the values, one for each label of a unit, whose mean it moves.

    Attributes:
        lent: The values are the other arm's, standing in for an arm that has one label only.
    """

    unit: str
    values: NDArray[np.float64]
    paired: bool
    lent: bool = False

    @cached_property
    def variance(self) -> float:
        """The variance that it adds to the mean. Rounding error is not spread."""
        if np.ptp(self.values) <= 1e-12 * np.abs(self.values).max():
            return 0.0
        return float(self.values.var(ddof=1)) / (1 if self.lent else len(self.values))


def sources(first: Sample, second: Sample | None = None) -> list[Source]:
    """The sources of noise in a mean, or in a difference of means.

    A unit whose labels both arms share gives one paired source. A unit that one arm lacks, or
    whose labels differ altogether, gives a source for each arm that has it.

    Raises:
        UnpairedError: The arms share only some labels.
    """
    arms = [first] if second is None else [first, second]
    found = []
    for unit in dict.fromkeys(unit for arm in arms for unit in arm.means):
        means = [arm.means[unit] for arm in arms if unit in arm.means]
        if len(means) == 2 and unit not in (DRAW, ROW) and _are_shared(unit, *means):
            found.append(Source(unit, means[0].to_numpy() - means[1].to_numpy(), paired=True))
        else:
            found += [Source(unit, each.to_numpy(), paired=False) for each in means]
            # One seed is as noisy as any other. Only an arm with no seed at all has no such noise.
            if len(means) < sum(unit in arm.units for arm in arms) and unit != DRAW:
                found.append(Source(unit, means[0].to_numpy(), paired=False, lent=True))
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


def _are_shared(unit: str, first: pd.Series, second: pd.Series) -> bool:
    if first.index.equals(second.index):
        return True
    if not first.index.isin(second.index).any():
        return False
    lonely = first.index.symmetric_difference(second.index)
    others = f" (and {len(lonely) - 1} more)" if len(lonely) > 1 else ""
    raise UnpairedError(f"only one of them has {unit} '{lonely[0]}'{others}")
