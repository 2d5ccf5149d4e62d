"""Picks a claim's rows out of the evidence, and estimates groups of rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from nnassay import stats

ESTIMATE_COLUMNS = ["estimate", "low", "high", "n", "method"]


def matching(rows: pd.DataFrame, scope: Mapping[str, object]) -> pd.DataFrame:
    """The rows that have each of these column values."""
    keep = np.ones(len(rows), dtype=bool)
    for column, value in scope.items():
        keep &= (rows[column] == value).to_numpy(dtype=bool, na_value=False)
    return rows[keep]


def sample_of(rows: pd.DataFrame, units: Sequence[str]) -> stats.Sample:
    """One arm's rows as a sample. A unit that the arm leaves blank is no unit of it."""
    labelled = [unit for unit in (*units, stats.DRAW) if rows[unit].notna().all()]
    return stats.Sample(
        rows["value"].to_numpy(dtype=float), {unit: pd.Index(rows[unit]) for unit in labelled}
    )


def estimate_by(
    rows: pd.DataFrame, by: Sequence[str], units: Sequence[str] = ("seed", "item")
) -> pd.DataFrame:
    """Each group's mean with its interval, in order of appearance: what figures are drawn from."""
    records = []
    for labels, group in rows.groupby(list(by), sort=False, dropna=False):
        sample = sample_of(group, units)
        if np.isfinite(sample.values).all():
            mean = stats.mean(sample)
            records.append((*labels, mean.value, *mean.interval, mean.n, mean.method))
        else:
            records.append((*labels, None, None, None, 0, "undefined, as a value is not finite"))
    frame = pd.DataFrame(records, columns=[*by, *ESTIMATE_COLUMNS])
    return frame.astype({"estimate": float, "low": float, "high": float})
