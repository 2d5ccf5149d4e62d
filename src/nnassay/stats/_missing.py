"""Two arms with missing values: finding the gaps, filling them, or keeping the complete cases."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nnassay.stats._design import DRAW, ITEM, Labels, Sample, joint_codes

Pair = tuple[Sample, Sample]


def with_gaps(first: Sample, second: Sample) -> Pair:
    """Both arms, each with NaN wherever only the other has a seed or an item."""
    shared = shared_units(first, second)
    if not shared:
        return first, second
    ours, theirs = shared_cells(first, second, shared)
    return (
        _extended(first, second, shared, theirs, ours),
        _extended(second, first, shared, ours, theirs),
    )


def filled(sample: Sample, value: float) -> Sample:
    """The arm with `value` wherever it has no finite one."""
    return replace(sample, values=np.where(np.isfinite(sample.values), sample.values, value))


def complete_cases(first: Sample, second: Sample) -> Pair:
    """Both arms without their gaps, and without the rows whose partner is a gap.

    Scores move as a run goes on, so only the steps that all runs span are kept.
    """
    known = [np.isfinite(arm.values) for arm in (first, second)]
    if first.steps is not None and second.steps is not None and all(map(np.any, known)):
        starts, ends = np.hstack([first.rows(known[0]).spans(), second.rows(known[1]).spans()])
        for own, steps in zip(known, (first.steps, second.steps), strict=True):
            own &= (starts.max() <= steps) & (steps <= ends.min())
    if shared := shared_units(first, second):
        cells = shared_cells(first, second, shared)
        both = np.intersect1d(cells[0][known[0]], cells[1][known[1]])
        known = [own & np.isin(cell, both) for own, cell in zip(known, cells, strict=True)]
    return first.rows(known[0]), second.rows(known[1])


def shared_units(first: Sample, second: Sample) -> list[str]:
    """The units on which the arms pair up."""
    both = (unit for unit in first.units if unit in second.units and unit != DRAW)
    return [u for u in both if np.isin(first.units[u].codes, second.units[u].codes).any()]


def shared_cells(
    first: Sample, second: Sample, units: list[str]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """For each row of each arm, one code for its combination of these units' labels."""
    rows = len(first.values) + len(second.values)
    columns = (np.append(first.units[unit].codes, second.units[unit].codes) for unit in units)
    cells = joint_codes(rows, ((codes, codes.max() + 1) for codes in columns))
    return cells[: len(first.values)], cells[len(first.values) :]


def _extended(
    arm: Sample, other: Sample, shared: list[str], wanted: NDArray[np.intp], held: NDArray[np.intp]
) -> Sample:
    """A cell that the arm lacks is a gap under each of the arm's own draws or seeds."""
    cells, places = np.unique(wanted, return_index=True)
    places = places[~np.isin(cells, held)]
    if not len(places):
        return arm
    own = [labels.codes for unit, labels in arm.units.items() if unit not in shared]
    copies = np.unique(own, axis=1, return_index=True)[1] if own else np.zeros(1, dtype=np.intp)
    theirs, ours = np.repeat(places, len(copies)), np.tile(copies, len(places))
    units = {}
    for unit, (codes, names) in arm.units.items():
        more = other.units[unit].codes[theirs] if unit in shared else codes[ours]
        units[unit] = Labels(np.append(codes, more), names)
    clusters = arm.clusters
    if clusters is not None and other.clusters is not None:
        more = other.clusters[theirs] if ITEM in shared else clusters[ours]
        clusters = np.append(clusters, more)
    values = np.append(arm.values, np.full(len(ours), np.nan))
    return replace(arm, values=values, units=units, clusters=clusters, steps=None)
