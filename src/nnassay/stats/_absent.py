"""Rows that are absent: how uneven counts show them, and what they could account for.

If the share q of some values is lost, the mean of the rest is off by at most
`sd * sqrt(q / (1 - q))`, however they were chosen (by the Cauchy-Schwarz inequality). It is also
off by no more than if every lost value were the most extreme one.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import coo_array, csgraph

from nnassay.stats._design import CLUSTER, DRAW, ITEM, ROW, SEED, Floats, Sample
from nnassay.stats._estimate import plural
from nnassay.stats._missing import Pair, filled, shared_cells, shared_units, with_gaps

Codes = NDArray[np.intp]

# A grid that is emptier than one in so many is a sample of its cells, and not what a loss left.
_SPARSEST = 20


class Completed(NamedTuple):
    """Two arms with NaN for each absent row.

    Attributes:
        signs: What shows them, as phrases.
        usual: Whether the only sign is two samples of items with unequal sizes, as most have.
    """

    arms: Pair
    signs: list[str]
    usual: bool = False


def completed(first: Sample, second: Sample) -> Completed:
    """Both arms as they would be if their counts were even."""
    if _are_alike(first, second):
        return Completed((first, second), [], usual=True)
    arms, shared, signs = (first, second), shared_units(first, second), []
    for complete, sign in (
        (_with_last_steps, "the runs span different steps"),
        (_with_repeats, "the numbers of repeats are uneven"),
        (_with_whole_grids, "some seeds or draws lack items that others have"),
    ):
        grown = complete(arms, shared)
        signs += [sign] if _size(grown) > _size(arms) else []
        arms = grown
    unusual = len(signs)
    both = [unit for unit in reversed([*first.units]) if unit in second.units and unit != DRAW]
    bare = not any(arm.units or arm.repeats for arm in arms)
    for unit in [ROW] if bare else both:
        counts = [_count(arm, unit) for arm in arms]
        grown = arms if unit in shared else _with_equal_counts(arms, unit, counts)
        if _size(grown) > _size(arms) or (unit in shared and counts[0] != counts[1]):
            signs.append(f"the arms have {counts[0]:,} and {counts[1]:,} {plural(unit)}")
            unusual += unit == SEED or (bare and not (first.is_rate and second.is_rate))
        arms = grown
    return Completed(with_gaps(*arms), signs, usual=not unusual)


def selection_bias(arms: Pair) -> tuple[float, float]:
    """How far the gaps could have raised the first mean minus the second, and lowered it."""
    raised = lowered = 0.0
    for level in zip(*map(_levels, arms), strict=True):
        seen = [arm.values[np.isfinite(arm.values)] for arm in level]
        spread = max(float(own.std(ddof=1)) if len(own) > 1 else 0.0 for own in seen)
        every = np.concatenate(seen)
        ends = (0, 1) if np.isin(every, (0, 1)).all() else (every.min(), every.max())
        (ours_up, ours_down), (theirs_up, theirs_down) = (_bias(a, spread, ends) for a in level)
        raised, lowered = raised + ours_up + theirs_down, lowered + ours_down + theirs_up
    return raised, lowered


def _are_alike(first: Sample, second: Sample) -> bool:
    """The commonest case: a row for each seed or item, and the same ones in both arms."""
    if first.repeats or second.repeats or first.units.keys() != second.units.keys():
        return False
    return len(first.units) == 1 and all(
        np.array_equal(first.labels(unit), second.labels(unit)) for unit in first.units
    )


def _levels(arm: Sample) -> tuple[Sample, Sample]:
    """The runs' means, and the rows of the runs that are there. Each has a spread of its own."""
    known = np.isfinite(arm.values)
    if SEED not in arm.units:
        return Sample(np.array([arm.rows(known).mean]), {}), arm
    seeds, seen = arm.units[SEED].codes, arm.rows(known)
    means = seen.means.get(SEED, np.array([seen.mean]))
    lost = np.full(len(np.unique(seeds)) - len(means), np.nan)
    return Sample(np.append(means, lost), {}), arm.rows(np.isin(seeds, seeds[known]))


def _bias(arm: Sample, spread: float, ends: tuple[float, float]) -> tuple[float, float]:
    known = np.isfinite(arm.values)
    if known.all():
        return 0.0, 0.0
    mean, (lowest, highest) = arm.rows(known).mean, (filled(arm, end).mean for end in ends)
    share = filled(arm, 1).mean - filled(arm, 0).mean
    bound = spread * math.sqrt(max(share, 0) / (1 - share))
    return min(bound, max(mean - lowest, 0)), min(bound, max(highest - mean, 0))


def _with_last_steps(arms: Pair, shared: list[str]) -> Pair:
    """Each run goes on, at its own pace, to the first and the last step of any run."""
    if arms[0].steps is None or arms[1].steps is None:
        return arms
    every = np.unique(np.append(arms[0].steps, arms[1].steps))
    grown = []
    for arm in arms:
        _, firsts, counts = np.unique(arm.cell(arm.units), return_index=True, return_counts=True)
        start, end = arm.spans()
        finest = np.diff(every).min(initial=math.inf)
        pace = np.where(end > start, (end - start) / np.maximum(counts - 1, 1), finest)
        lacking = np.floor(np.array([start - every[0], every[-1] - end]) / pace + 1e-6).sum(axis=0)
        lacking = lacking.clip(max=_SPARSEST * counts.max()).astype(int)
        grown.append(arm.with_blanks(firsts.repeat(lacking)))
    return grown[0], grown[1]


def _with_repeats(arms: Pair, shared: list[str]) -> Pair:
    """An arm with as many repeats throughout lacks none, whatever number the other arm has."""
    unpaired_clusters = CLUSTER in arms[0].units and not {CLUSTER, ITEM}.intersection(shared)
    if unpaired_clusters or not any(arm.repeats for arm in arms):
        return arms
    cells = [np.unique(a.cell(a.units), return_index=True, return_counts=True)[1:] for a in arms]
    keys = np.unique(np.concatenate(shared_cells(*arms, shared)), return_inverse=True)[1]
    places = keys[cells[0][0]], keys[len(arms[0].values) + cells[1][0]]
    most = np.zeros((2, keys.max() + 1), dtype=int)
    for own, place, (_, counts) in zip(most, places, cells, strict=True):
        np.maximum.at(own, place, counts)
    paired = most[:, most.all(axis=0)]
    # Items have their own numbers by design if both arms show that, and one never has fewer.
    by_item = paired.size and np.ptp(paired, axis=1).all() and _one_never_has_fewer(paired)
    even = [counts[0] for _, counts in cells if not np.ptp(counts)]
    grown = []
    for arm, place, (firsts, counts) in zip(arms, places, cells, strict=True):
        wanted = most.max(axis=0)[place] if by_item else max([counts.max(), *even])
        grown.append(arm.with_blanks(firsts.repeat(wanted - counts)) if np.ptp(counts) else arm)
    return grown[0], grown[1]


def _one_never_has_fewer(counts: Codes) -> bool:
    return bool((counts == counts.max(axis=0)).all(axis=1).any())


def _with_whole_grids(arms: Pair, shared: list[str]) -> Pair:
    """Where the other arm cannot show a gap, since seeds or draws are the arm's own."""
    grown = []
    for arm in arms:
        own = [unit for unit in arm.units if unit not in shared]
        outer = [unit for unit in own if unit != ITEM] or shared
        inner = [unit for unit in arm.units if unit not in outer]
        if own and outer and inner:
            holes = [*_holes(arm.cell(outer), arm.cell(inner))]
            labelled, like = np.concatenate([np.empty((2, 0), np.intp), *holes], axis=1)
            grown.append(arm.with_blanks(like, {u: arm.units[u].codes[labelled] for u in outer}))
        else:
            grown.append(arm)
    return grown[0], grown[1]


def _holes(down: Codes, across: Codes) -> Iterator[Codes]:
    """For each empty cell, a row with its label of either kind.

    Labels that no chain of cells joins are nested, and make grids of their own.
    """
    (_, tops, down), (_, sides, across) = (
        np.unique(own, return_index=True, return_inverse=True) for own in (down, across)
    )
    held, size = np.unique(down * len(sides) + across), len(tops) + len(sides)
    if len(held) == len(tops) * len(sides):
        return
    links = coo_array((np.ones(len(down)), (down, len(tops) + across)), shape=(size, size))
    of_top, of_side = np.split(csgraph.connected_components(links, directed=False)[1], [len(tops)])
    whole, present = (
        np.bincount(of_top) * np.bincount(of_side),
        np.bincount(of_side[held % len(sides)]),
    )
    for grid in np.flatnonzero((present < whole) & (whole <= _SPARSEST * present)):
        cells = np.flatnonzero(of_top == grid)[:, None] * len(sides) + np.flatnonzero(
            of_side == grid
        )
        top, side = np.divmod(np.setdiff1d(cells, held), len(sides))
        yield np.array([tops[top], sides[side]])


def _count(arm: Sample, unit: str) -> int:
    return len(arm.values if unit == ROW else np.unique(arm.units[unit].codes))


def _with_equal_counts(arms: Pair, unit: str, counts: list[int]) -> Pair:
    """The arm with fewer labels gets new ones, each with the rows of one that it has."""
    sizes: Floats = np.array(counts, dtype=float)
    if all(arm.is_nested(ITEM, SEED) for arm in arms):
        if unit == SEED and ITEM in shared_units(*arms):
            return arms  # Folds of one set of items, of which there may be any number.
        if unit == ITEM:
            seeds = np.array([_count(arm, SEED) for arm in arms])
            sizes = sizes / seeds * seeds[np.argmin(sizes / seeds)]
    side, lacking = int(sizes.argmin()), round(float(np.ptp(sizes)))
    if not lacking:
        return arms
    arm = arms[side]
    if unit == ROW:
        arm = arm.with_blanks(np.zeros(lacking, dtype=np.intp))
    else:
        codes, names = arm.units[unit]
        groups = np.split(np.argsort(codes), np.unique(np.sort(codes), return_index=True)[1][1:])
        like = [groups[place % len(groups)] for place in range(lacking)]
        fresh = len(names) + np.arange(lacking).repeat([len(each) for each in like])
        arm = arm.with_blanks(np.concatenate(like), {unit: fresh})
    return (arms[0], arm) if side else (arm, arms[1])


def _size(arms: Pair) -> int:
    return len(arms[0].values) + len(arms[1].values)
