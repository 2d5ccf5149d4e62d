"""Many simulated tables of one design, and what `judge` makes of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nnassay.evidence import Role
from nnassay.stats import DRAW, Floats
from nnassay.verdicts import Claim, Verdict, judge

Bools = NDArray[np.bool_]


class Answers(NamedTuple):
    """For each table: whether a claim was supported, and whether the interval held the truth."""

    supported: Bools
    covered: Bools


class Values(NamedTuple):
    """One arm's values, with an axis for the tables and then one for each of `units`."""

    role: Role
    units: tuple[str, ...]
    values: Floats


@dataclass(frozen=True)
class Tables:
    """Repeats of one experiment.

    Attributes:
        arms: Each treatment makes a claim: against all other arms, or else against the margin.
        truth: What the first treatment's interval should hold.
        textbook: Whether the textbook's test supports a claim.
        usual: What the usual practice answers.
        nested: Whether each seed has items of its own.
    """

    arms: Sequence[Values]
    truth: Floats | float
    textbook: Bools
    usual: Answers
    margin: float = 0.0
    nested: bool = False

    def judged(self) -> Answers:
        """Each table is a stratum, and so is judged and corrected apart from the others."""
        strata = [str(table) for table in range(len(self.textbook))]
        claims = self._claims()
        findings = judge(
            [c.model_copy(update={"scope": {"stratum": s}}) for s in strata for c in claims],
            pd.concat(self._rows(place, strata) for place in range(len(self.arms))),
        ).findings
        supported = np.array([finding.verdict == Verdict.SUPPORTED for finding in findings])
        # A missing interval becomes NaN, and covers nothing.
        low, high = np.array([(f.low, f.high) for f in findings[:: len(claims)]], dtype=float).T
        return Answers(
            np.logical_or.reduce(supported.reshape(len(strata), -1), axis=1),
            (low <= self.truth) & (self.truth <= high),
        )

    def _claims(self) -> list[Claim]:
        named = {
            role: tuple(str(place) for place, arm in enumerate(self.arms) if arm.role == role)
            for role in Role
        }
        return [
            Claim(
                name="simulated",
                kind="contrast" if len(self.arms) > 1 else "threshold",
                arm=treatment,
                metric="value",
                baselines=named[Role.BASELINE],
                nulls=named[Role.NULL],
                margin=self.margin,
                units=self.arms[0].units,
            )
            for treatment in named[Role.TREATMENT]
        ]

    def _rows(self, place: int, strata: list[str]) -> pd.DataFrame:
        _, units, values = self.arms[place]
        table, *axes = (axis.ravel() for axis in np.indices(values.shape))
        labels = dict(zip(units, axes, strict=True))
        if self.nested:
            labels["item"] += labels["seed"] * values.shape[-1]
        columns = {"arm": str(place), "metric": "value", "stratum": pd.Index(strata).take(table)}
        return pd.DataFrame({**columns, DRAW: np.nan, **labels, "value": values.ravel()})
