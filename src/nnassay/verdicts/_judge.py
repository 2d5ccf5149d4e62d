"""Takes a run's claims through validity, correction and verdict."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nnassay import stats
from nnassay.verdicts import _single
from nnassay.verdicts._agreement import AgreementCase, Paired
from nnassay.verdicts._claim import Claim
from nnassay.verdicts._contrast import Contrast
from nnassay.verdicts._finding import Finding, Verdict
from nnassay.verdicts._rows import ESTIMATE_COLUMNS, Scopes, estimate_by
from nnassay.verdicts._wording import finding_for


@dataclass(frozen=True)
class Judgement:
    """All that a report shows.

    Attributes:
        findings: One for each claim, in the claims' order.
        comparisons: The rows of `contrasts`.
    """

    claims: Sequence[Claim]
    evidence: pd.DataFrame
    findings: list[Finding]
    comparisons: list[dict[str, object]]

    @cached_property
    def contrasts(self) -> pd.DataFrame:
        """Each contrast's arm minus each of its controls, with the control's role."""
        scopes = dict.fromkeys(column for claim in self.claims for column in claim.scope)
        columns = ["claim", *scopes, "metric", "arm", "control", "role", *ESTIMATE_COLUMNS]
        frame = pd.DataFrame(self.comparisons, columns=columns)
        return frame.astype({"estimate": float, "low": float, "high": float})

    @cached_property
    def arms(self) -> pd.DataFrame:
        """The estimate and interval of every arm in the scope of any claim."""
        frames, scopes = [], Scopes(self.evidence)
        for claim in {_key(claim): claim for claim in self.claims}.values():
            rows = scopes.rows(claim.scope | {"metric": claim.metric})
            by = [*claim.scope, "metric", "arm", "role"]
            frames.append(estimate_by(rows, by, claim.units, claim.scale))
        return pd.concat(frames, ignore_index=True)


def judge(claims: Sequence[Claim], evidence: pd.DataFrame) -> Judgement:
    """The findings that these rows give for these claims.

    Raises:
        InputError: Two arms of a claim share some of their seeds or items and not others.
    """
    samples = _Samples(evidence)
    cases: list[_Case | AgreementCase] = [
        AgreementCase(claim, samples.paired(claim)) if claim.agreement else _Case(claim, samples)
        for claim in claims
    ]
    families = defaultdict(list)
    for case in cases:
        families[case.claim.family if case.claim.primary else id(case)].append(case)
    findings = {}
    for family in families.values():
        for case, p in zip(family, stats.holm([case.p_value for case in family]), strict=True):
            found = case.finding(p, len(family))
            findings[case] = replace(found, reason=f"{found.reason} {case.claim.caveat}".rstrip())
    comparisons = [record for case in cases for record in case.comparisons()]
    return Judgement(claims, evidence, [findings[case] for case in cases], comparisons)


def _key(claim: Claim) -> tuple[object, ...]:
    return tuple(claim.scope.items()), claim.metric, claim.units, claim.scale


class _Samples:
    """Each arm's sample in each scope, made once however many claims share it."""

    def __init__(self, evidence: pd.DataFrame) -> None:
        self._scopes = Scopes(evidence)
        self._made: dict[tuple[object, ...], stats.Sample] = {}
        self._paired: dict[tuple[object, ...], Paired] = {}

    def noted_values(self, claim: Claim) -> tuple[stats.Floats, NDArray[np.object_]]:
        return self._scopes.noted_values(claim.scope | {"metric": claim.metric, "arm": claim.arm})

    def of(self, claim: Claim) -> dict[str, stats.Sample]:
        """The samples of those of the claim's arms that have rows."""
        found = {}
        for arm in claim.arms:
            places = self._scopes.places(claim.scope | {"metric": claim.metric, "arm": arm})
            key = (*_key(claim), arm)
            if len(places):
                if key not in self._made:
                    self._made[key] = self._scopes.sample(places, claim.units, claim.scale)
                found[arm] = self._made[key]
        return found

    def paired(self, claim: Claim) -> Paired:
        key = _key(claim)[:-1]  # the scale is the statistic's, and leaves the rows alone
        if key not in self._paired:
            rows = self._scopes.rows(claim.scope | {"metric": claim.metric})
            self._paired[key] = Paired(rows, claim.units)
        return self._paired[key]


class _Case:
    """One claim on its way to a finding."""

    def __init__(self, claim: Claim, samples: _Samples) -> None:
        self.claim = claim
        exact = claim.kind == "exact"
        self._checked = samples.noted_values(claim) if exact else None
        self._samples = {} if exact else samples.of(claim)
        self._gap = self._unusable_rows()
        self._contrast = Contrast(claim, self._samples) if claim.kind == "contrast" else None
        # A failed preflight comes first, since it may be why the rows are unusable.
        self._fault = self._failed_preflight(samples) or self._gap
        if self._contrast and not self._fault:
            self._fault = self._contrast.failed_positive()

    @property
    def p_value(self) -> float:
        return 1.0 if self._fault else self._p_alone()

    def finding(self, adjusted_p: float, family_size: int) -> Finding:
        claim = self.claim
        if self._gap or (self._fault and claim.kind == "estimate"):
            verdict = None if claim.kind == "estimate" else Verdict.INVALID
            return finding_for(claim, verdict, f"nothing can be said, because {self._fault}")
        if claim.kind == "estimate":
            return _single.estimate(claim, self._samples)
        if self._contrast:
            found = self._contrast.finding(adjusted_p, family_size)
        elif self._checked:
            found = _single.exact(claim, *self._checked)
        else:
            found = _single.threshold(claim, self._mean, adjusted_p, family_size)
        if self._fault:
            reason = f"The run cannot test this claim, because {self._fault}."
            return replace(found, verdict=Verdict.INVALID, reason=reason)
        return found

    def comparisons(self) -> list[dict[str, object]]:
        if self._gap or not self._contrast:
            return []
        claim = self.claim
        head = {"claim": claim.name, **claim.scope, "metric": claim.metric, "arm": claim.arm}
        return [
            {**head, "control": control, "role": "null" if control in claim.nulls else "baseline"}
            | dict(zip(ESTIMATE_COLUMNS, (d.value, *d.interval, d.n, d.method), strict=True))
            for control, d in self._contrast.differences.items()
        ]

    def _p_alone(self) -> float:
        if self.claim.kind in ("exact", "estimate"):
            return 1.0
        if self._contrast:
            return self._contrast.p_value
        return _single.threshold_p(self.claim, self._mean)

    @cached_property
    def _mean(self) -> stats.Estimate:
        return stats.mean(self._samples[self.claim.arm])

    def _unusable_rows(self) -> str | None:
        values = {arm: sample.values for arm, sample in self._samples.items()}
        if self._checked and len(self._checked[0]):
            checked, notes = self._checked
            values[self.claim.arm] = checked[~np.isnan(checked) | pd.isna(notes)]
        number = "finite number" if self.claim.scale == "linear" else "finite number above 0"
        for arm in self.claim.arms:
            if arm not in values:
                return f"the evidence has no {self.claim.metric} rows of '{arm}'"
            if not np.isfinite(values[arm]).all():
                return f"a {self.claim.metric} value of '{arm}' is not a {number}"
        return None

    def _failed_preflight(self, samples: _Samples) -> str | None:
        for preflight in self.claim.preflights:
            case = _Case(preflight, samples)
            found = case.finding(case.p_value, 1)
            if found.verdict != Verdict.SUPPORTED:
                own = found.reason[0].lower() + found.reason[1:].removesuffix(".")
                given = preflight.failure and f"{preflight.failure} (measured: {found.figures})"
                return case._gap or given or own
        return None
