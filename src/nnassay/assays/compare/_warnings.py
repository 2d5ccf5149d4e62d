"""Notes on a table that can be judged, and yet may not be what its owner takes it for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd

from nnassay.assays.compare._inputs import STEPS, LongTable
from nnassay.evidence import Role
from nnassay.report import counted, listed

STATES = ("state", "status")
_UNFINISHED = re.compile(r"crashed|failed|killed|running|preempted|pruned|stopped|cancell?ed", re.I)
# Six values come in order by chance once in 360 times.
_FEWEST_IN_ORDER = 6
_MOST_NAMED = 5


def warnings_for(judged: pd.DataFrame, long: LongTable) -> Iterator[str]:
    """Each is a way to be misled that the rows alone cannot prove."""
    rows = judged[judged["value"].notna()]
    yield from _early_ends(long.others.loc[rows.index])
    yield from _spellings(rows)
    yield from _lacking_strata(rows)
    yield from _scales(rows)
    if rows["item"].notna().all() and not rows["item"].duplicated().any():
        yield (
            "No two arms share an item, so they were not paired. If they had the same test, spell "
            "its items one way."
        )
    if "row" in long.cells:
        yield from _in_order(rows)
    yield from _copied(rows[rows[["seed", "item", "draw"]].isna().all(axis=1)])


def unfinished(column: pd.Series) -> str | None:
    """Says so if this is a tracker's column of states, and a run that has a value did not end."""
    if column.name not in STATES:
        return None
    counts = column.astype(str).value_counts()
    counts = counts[[bool(_UNFINISHED.fullmatch(each)) for each in counts.index]]
    if counts.empty:
        return None
    return (
        f"'{column.name}' is {listed(counts.index, 'or')} in {counted(counts.sum(), 'row')} with a "
        "value. If that is no final score, blank it and add --missing worst."
    )


def _early_ends(others: pd.DataFrame) -> Iterator[str]:
    """A tracker exports the last value that a run logged, however early it stopped."""
    for name in others:
        if said := unfinished(others[name]):
            yield said
        elif STEPS.fullmatch(name):
            steps = pd.to_numeric(others[name], errors="coerce").dropna()
            if steps.nunique() > 1:
                yield (
                    f"The rows come from different steps: '{name}' goes from {steps.min():g} to "
                    f"{steps.max():g}. A run that stopped early is judged by its last value."
                )


def _spellings(rows: pd.DataFrame) -> Iterator[str]:
    for column in ("arm", "stratum"):
        alike = defaultdict(list)
        for name in rows[column].unique():
            alike[unicodedata.normalize("NFKC", name).casefold().rstrip(". ")].append(repr(name))
        for names in (each for each in alike.values() if len(each) > 1):
            yield f"{listed(names)} were kept apart. If they are one {column}, spell it one way."


def _lacking_strata(rows: pd.DataFrame) -> Iterator[str]:
    held = rows[["role", "arm", "stratum"]].drop_duplicates()
    for arm, own in held[held["role"] == Role.TREATMENT].groupby("arm")["stratum"]:
        if lacking := sorted({*held["stratum"]} - {*own}):
            more = [f"{len(lacking) - _MOST_NAMED} more"] if len(lacking) > _MOST_NAMED else []
            yield f"'{arm}' has no value in {listed(lacking[:_MOST_NAMED] + more)}."


def _scales(rows: pd.DataFrame) -> Iterator[str]:
    for metric, arms in (
        rows.groupby(["metric", "arm"])["value"].agg(["min", "max"]).groupby("metric")
    ):
        scores = arms[(arms["min"] >= 0) & (arms["max"] > 0)].droplevel("metric")["max"]
        fractions, percents = scores[scores <= 1], scores[scores.between(10, 100)]
        if len(fractions) and len(percents):
            yield (
                f"The {metric} of '{fractions.index[0]}' stays within 0 to 1, and that of "
                f"'{percents.index[0]}' reaches {percents.iloc[0]:g}. If one is in percent, put "
                "both on one scale."
            )


def _in_order(rows: pd.DataFrame) -> Iterator[str]:
    columns = [own for _, own in rows.groupby(["stratum", "arm"])["value"]]
    if all(
        own.nunique() >= _FEWEST_IN_ORDER
        and (own.is_monotonic_increasing or own.is_monotonic_decreasing)
        for own in columns
    ):
        yield (
            "Every column's values are in order. If the rows are steps of one run, or each column "
            "was sorted apart, they are no independent pairs, and the interval is too short."
        )


def _copied(bare: pd.DataFrame) -> Iterator[str]:
    """Rows with labels that come twice are refused, and these have none."""
    if "cluster" in bare or "repeat" in bare:
        return
    for (_, _, arm), values in bare.groupby(["stratum", "metric", "arm"])["value"]:
        counts = values.value_counts().to_numpy()
        if len(counts) > 2 and counts[0] > 1 and not np.ptp(counts) and (values % 1).any():
            yield (
                f"Each value of '{arm}' comes {counts[0]} times, and counts as so many runs. If "
                "the rows were copied, keep one of each."
            )
            return
