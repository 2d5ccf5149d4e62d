"""Picks a claim's rows out of the evidence, and estimates groups of rows."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nnassay import stats

ESTIMATE_COLUMNS = ["estimate", "low", "high", "n", "method"]
CLUSTER = stats.CLUSTER
"""The optional column that says which items share a passage, a patient or a template."""
REPEAT = "repeat"
"""The optional column that numbers several answers to one item, or the steps of one run."""

_STEP = re.compile(r"\D*(\d+([.,]\d+)?([eE][+-]?\d+)?)\D*", re.A)
_THOUSANDS = re.compile(r"\d+|[1-9]\d{0,2}([.,'\s]\d{3})+")


def matching(rows: pd.DataFrame, scope: Mapping[str, object]) -> pd.DataFrame:
    """The rows that have each of these column values."""
    keep = np.ones(len(rows), dtype=bool)
    for column, value in scope.items():
        keep &= (rows[column] == value).to_numpy(dtype=bool, na_value=False)
    return rows[keep]


class Scopes:
    """The evidence, grouped once for each set of columns, however many claims pick rows by it."""

    def __init__(self, evidence: pd.DataFrame) -> None:
        self._evidence = evidence
        self._groups: dict[tuple[str, ...], dict[object, NDArray[np.intp]]] = {}
        self._labels: dict[str, stats.Labels] = {}

    def rows(self, scope: Mapping[str, object]) -> pd.DataFrame:
        return self._evidence.iloc[self.places(scope)]

    def noted_values(self, scope: Mapping[str, object]) -> tuple[stats.Floats, NDArray[np.object_]]:
        """The rows' values, and their notes or None."""
        places = self.places(scope)
        return self._values[places], self._notes[places]

    def places(self, scope: Mapping[str, object]) -> NDArray[np.intp]:
        columns, labels = tuple(scope), tuple(scope.values())
        if columns not in self._groups:
            by = list(columns) if len(columns) > 1 else columns[0]
            self._groups[columns] = self._evidence.groupby(by, sort=False).indices
        key = labels if len(columns) > 1 else labels[0]
        return self._groups[columns].get(key, np.empty(0, dtype=np.intp))

    def sample(
        self, places: NDArray[np.intp], units: Sequence[str], scale: str, rules: int = 2
    ) -> stats.Sample:
        """One arm's rows as a sample. A unit that the arm leaves blank is no unit of it."""
        values = self._values[places]
        with np.errstate(divide="ignore", invalid="ignore"):
            if scale == "log":
                values = np.log(values)
            elif scale == "log-mean":
                # The delta method: these average to the log of each seed's mean, and vary as it.
                seeds = self._labelled("seed", places).codes + 1
                means = (np.bincount(seeds, values) / np.bincount(seeds))[seeds]
                values = np.log(means) + values / means - 1
        labels = {unit: self._labelled(unit, places) for unit in (*units, stats.DRAW)}
        labels = {unit: own for unit, own in labels.items() if own.codes.min() >= 0}
        if rules == 1:
            return stats.Sample(values, labels, first_edition=True)
        optional = {CLUSTER, REPEAT}.intersection(self._evidence.columns).difference(units)
        repeats = REPEAT in optional and bool(self._labelled(REPEAT, places).codes.max() >= 0)
        if CLUSTER in labels and stats.ITEM not in labels:
            repeats = True
        if CLUSTER not in optional or stats.ITEM not in units:
            return stats.Sample(values, labels, repeats=repeats)
        clusters = self._labelled(CLUSTER, places)
        if stats.ITEM not in labels and clusters.codes.min() >= 0:
            # Rows that name no item can only be paired, and averaged, by their cluster.
            return stats.Sample(values, labels | {CLUSTER: clusters}, repeats=True)
        return stats.Sample(values, labels, clusters.codes, repeats)

    def steps(self, places: NDArray[np.intp]) -> stats.Floats | None:
        """The rows' repeats as numbers. None unless each has one, as `checkpoint-500` has."""
        codes = self._labelled(REPEAT, places).codes
        steps = self._steps[codes] if codes.min() >= 0 else None
        return steps if steps is not None and np.isfinite(steps).all() else None

    @cached_property
    def _steps(self) -> stats.Floats:
        names = [*map(str, self._labels[REPEAT].names)]
        if all(map(_THOUSANDS.fullmatch, names)):
            names = [re.sub(r"\D", "", name) for name in names]
        found = map(_STEP.fullmatch, names)
        return np.array([float(own[1].replace(",", ".")) if own else np.nan for own in found])

    def _labelled(self, unit: str, places: NDArray[np.intp]) -> stats.Labels:
        """A blank has the code -1."""
        if unit not in self._labels:
            self._labels[unit] = stats.Labels(*self._evidence[unit].factorize(sort=True))
        codes, names = self._labels[unit]
        return stats.Labels(codes[places], names)

    @cached_property
    def _values(self) -> stats.Floats:
        return self._evidence["value"].to_numpy(dtype=float)

    @cached_property
    def _notes(self) -> NDArray[np.object_]:
        notes = self._evidence.reindex(columns=["note"])["note"]
        return notes.astype(object).to_numpy(na_value=None)


def unscaled(mean: stats.Estimate, scale: str) -> tuple[float, float | None, float | None]:
    """The estimate and its interval in the rows' own units."""
    low, high = mean.interval
    if scale == "linear":
        return mean.value, low, high
    # Two seeds that lie far apart can put an end past what a float holds.
    low, high = (None if end is None else math.exp(min(end, 700)) for end in (low, high))
    return math.exp(mean.value), low, high


def method_of(mean: stats.Estimate, scale: str) -> str:
    return mean.method + (", on the log scale" if scale != "linear" and mean.variance_at else "")


def estimate_by(
    rows: pd.DataFrame,
    by: Sequence[str],
    units: Sequence[str] = ("seed", "item"),
    scale: str = "linear",
    rules: int = 2,
) -> pd.DataFrame:
    """Each group's mean with its interval, in order of appearance: what figures are drawn from."""
    records, scopes = [], Scopes(rows)
    keys = rows[list(dict.fromkeys(by))].reset_index(drop=True)
    for labels, group in keys.groupby(list(by), sort=False, dropna=False):
        sample = scopes.sample(group.index.to_numpy(), units, scale, rules)
        if np.isfinite(sample.values).all():
            mean = stats.mean(sample)
            records.append((*labels, *unscaled(mean, scale), mean.n, method_of(mean, scale)))
        else:
            records.append((*labels, None, None, None, 0, "undefined, as a value is not finite"))
    frame = pd.DataFrame(records, columns=[*by, *ESTIMATE_COLUMNS])
    return frame.astype({"estimate": float, "low": float, "high": float})


def standard_errors_by(rows: pd.DataFrame, by: Sequence[str], unit: str) -> pd.DataFrame:
    """Each group's mean, with `low` and `high` one standard error over `unit` away.

    A group's strata weigh the same and count as fixed. A group has no estimate if a value is
    missing, and no error if a stratum has one unit.
    """
    keys = list(dict.fromkeys([*by, "stratum"]))
    units = rows.groupby([*keys, unit])["value"].mean()
    cells = units.groupby(keys).agg(["mean", "sem"])
    groups = cells.assign(square=cells["sem"] ** 2, lone=cells["sem"].isna()).groupby(list(by))
    lost = rows["value"].isna().groupby([rows[column] for column in by]).any()
    mean = groups["mean"].mean().mask(lost)
    error = (groups["square"].sum() ** 0.5 / groups.size()).mask(groups["lone"].any())
    return pd.DataFrame({"estimate": mean, "low": mean - error, "high": mean + error}).reset_index()
