"""Many simulated tables of one design, and what `judge` makes of each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nnassay.evidence import Role
from nnassay.stats import DRAW, TAIL, Floats
from nnassay.verdicts import Claim, Verdict, judge

Bools = NDArray[np.bool_]


class Answers(NamedTuple):
    """For each table: whether a claim was supported, and whether the interval held the truth.

    Attributes:
        warned: Whether the finding warned of skew, or of failures too rare to be seen.
    """

    supported: Bools
    covered: Bools
    warned: Bools | bool = False


class Values(NamedTuple):
    """One arm's values, with an axis for the tables and then one for each of `units`.

    Attributes:
        absent: The values that get no row.
    """

    role: Role
    units: tuple[str, ...]
    values: Floats
    absent: Bools | bool = False

    @property
    def seen(self) -> Floats:
        return np.where(self.absent, np.nan, self.values)


@dataclass(frozen=True)
class Tables:
    """Repeats of one experiment.

    Attributes:
        arms: Each treatment makes a claim: against all other arms, or else against the margin.
        truth: What the first treatment's interval should hold.
        textbook: Whether the textbook's test supports a claim.
        usual: What the usual practice answers.
        nested: Whether each seed has items of its own.
        unshared: Whether each arm has seeds of its own.
        groups: Each item's `cluster` or `stratum`. Unless the claim is overall, each stratum has
            its own, and support counts only where it survives the correction across strata.
        claim: The claims' other fields.
    """

    arms: Sequence[Values]
    truth: Floats | float
    textbook: Bools
    usual: Answers
    margin: float = 0.0
    nested: bool = False
    unshared: bool = False
    groups: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    claim: Mapping[str, Any] = field(default_factory=dict)

    def judged(self) -> Answers:
        """Each table's claims have a name of their own, and so are corrected apart."""
        names, claims = [str(table) for table in range(len(self.textbook))], self._claims()
        judgement = judge(
            [
                claim.model_copy(update={"name": name, "scope": {"table": name} | claim.scope})
                for name in names
                for claim in claims
            ],
            pd.concat(self._rows(place, names) for place in range(len(self.arms))),
        )
        supported = np.array([each.verdict == Verdict.SUPPORTED for each in judgement.findings])
        if claims[0].scope:
            supported &= [each.p_holm_strata <= TAIL for each in judgement.comparisons]
        firsts = judgement.findings[:: len(claims)]
        # A missing interval becomes NaN, and covers nothing.
        low, high = np.array([(each.low, each.high) for each in firsts], dtype=float).T
        return Answers(
            np.logical_or.reduce(supported.reshape(len(names), -1), axis=1),
            (low <= self.truth) & (self.truth <= high),
            np.array(["skewed" in f.reason or "cannot exclude" in f.reason for f in firsts]),
        )

    def _claims(self) -> list[Claim]:
        named = {
            role: tuple(str(place) for place, arm in enumerate(self.arms) if arm.role == role)
            for role in Role
        }
        apart = () if "overall" in self.claim else dict.fromkeys(self.groups.get("stratum", ()))
        return [
            Claim(
                name="simulated",
                kind="contrast" if len(self.arms) > 1 else "threshold",
                arm=treatment,
                metric="value",
                scope=scope,
                baselines=named[Role.BASELINE],
                nulls=named[Role.NULL],
                margin=self.margin,
                units=tuple(
                    unit for unit in self.arms[0].units if unit not in ("repeat", "stratum")
                ),
                **self.claim,
            )
            for scope in [{"stratum": name} for name in apart] or [{}]
            for treatment in named[Role.TREATMENT]
        ]

    def _rows(self, place: int, names: list[str]) -> pd.DataFrame:
        _, units, values, absent = self.arms[place]
        table, *axes = (axis.ravel() for axis in np.indices(values.shape))
        labels = dict(zip(units, axes, strict=True))
        labels |= {name: pd.Index(own).take(labels["item"]) for name, own in self.groups.items()}
        if "stratum" in units:
            labels["stratum"] = labels["stratum"].astype(str)
        if self.nested:
            labels["item"] += labels["seed"] * values.shape[-1]
        if self.unshared:
            labels["seed"] += place * values.shape[1]
        columns = {"arm": str(place), "metric": "value", "table": pd.Index(names).take(table)}
        rows = pd.DataFrame({**columns, DRAW: np.nan, **labels, "value": values.ravel()})
        return rows[~np.broadcast_to(absent, values.shape).ravel()]
