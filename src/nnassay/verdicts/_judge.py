"""Takes a run's claims through validity, correction and verdict."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nnassay import stats
from nnassay.verdicts import _single
from nnassay.verdicts._agreement import AgreementCase, Paired
from nnassay.verdicts._claim import Claim, Finding, Verdict
from nnassay.verdicts._contrast import Contrast
from nnassay.verdicts._rows import ESTIMATE_COLUMNS, Scopes, estimate_by
from nnassay.verdicts._wording import finding_for

_TEST_COLUMNS = ["won", "lost", "p", "p_holm", "p_holm_strata"]


class Comparison(NamedTuple):
    """A contrast's arm minus one of its controls.

    Attributes:
        p: One-sided, for the claim against this control.
        p_holm: The claim's own, after Holm's correction within its stratum.
        p_holm_strata: Likewise, with the claims of all strata as one family.
        allows_for_absence: Whether those two allow for rows that seem to be absent.
    """

    claim: Claim
    control: str
    difference: stats.Estimate
    p: float
    p_holm: float
    p_holm_strata: float
    allows_for_absence: bool


@dataclass(frozen=True)
class Judgement:
    """All that a report shows.

    Attributes:
        findings: One for each claim, in the claims' order.
    """

    claims: Sequence[Claim]
    evidence: pd.DataFrame
    findings: list[Finding]
    comparisons: list[Comparison] = field(default_factory=list)

    @cached_property
    def contrasts(self) -> pd.DataFrame:
        """Each contrast's arm minus each of its controls, with the control's role."""
        return self.tests.drop(columns=_TEST_COLUMNS)

    @cached_property
    def tests(self) -> pd.DataFrame:
        """`contrasts` with p-values, and for paired yes/no items how many were won and lost."""
        records = []
        for claim, control, gap, *p_values, _ in self.comparisons:
            role = "null" if control in claim.nulls else "baseline"
            won, lost = (gap.discordant or (None, None))[:: -1 if claim.direction == "below" else 1]
            figures = (gap.value, *gap.interval, gap.n, gap.method, won, lost, *p_values)
            records.append(
                {"claim": claim.name, **claim.scope, "metric": claim.metric, "arm": claim.arm}
                | ({"stratum": "overall"} if claim.overall else {})
                | {"control": control, "role": role}
                | dict(zip(ESTIMATE_COLUMNS + _TEST_COLUMNS, figures, strict=True))
            )
        scopes = dict.fromkeys(column for claim in self.claims for column in claim.scope)
        head = ["claim", *scopes, "metric", "arm", "control", "role"]
        frame = pd.DataFrame(records, columns=head + ESTIMATE_COLUMNS + _TEST_COLUMNS)
        kinds = {"estimate": float, "low": float, "high": float, "won": "Int64", "lost": "Int64"}
        return frame.astype(kinds)

    @cached_property
    def arms(self) -> pd.DataFrame:
        """The estimate and interval of every arm in the scope of any claim."""
        frames, scopes = [], Scopes(self.evidence)
        for claim in {_key(each): each for each in self.claims if not each.overall}.values():
            rows = scopes.rows(claim.scope | {"metric": claim.metric})
            rows = rows[np.isfinite(rows["value"])] if claim.missing else rows
            by = [*claim.scope, "metric", "arm", "role"]
            frames.append(estimate_by(rows, by, claim.units, claim.scale, claim.rules))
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
    p_values = [case.p_value for case in cases]
    within = _corrected(claims, p_values, lambda claim: claim.family)
    across = _corrected(claims, p_values, lambda claim: (claim.name, claim.metric, claim.overall))
    findings, comparisons = [], []
    for case, (p, size), (strict_p, strict_size) in zip(cases, within, across, strict=True):
        found, claim = case.finding(p, size), case.claim
        reason = found.reason
        if claim.detailed and found.verdict == Verdict.SUPPORTED and strict_p > stats.TAIL:
            reason += f" It fails Holm's correction for the {strict_size} claims of all strata."
        findings.append(replace(found, reason=f"{reason} {claim.caveat}".rstrip()))
        if isinstance(case, _Case) and (contrast := case.contrast):
            comparisons += [
                Comparison(
                    claim,
                    control,
                    gap,
                    contrast.tests[control][0],
                    p,
                    strict_p,
                    any(contrast.biases[control]),
                )
                for control, gap in contrast.differences.items()
            ]
    return Judgement(claims, evidence, findings, comparisons)


def _corrected(
    claims: Sequence[Claim], p_values: list[float], family: Callable[[Claim], Hashable]
) -> list[tuple[float, int]]:
    """Each claim's p-value after Holm's correction, and the size of its family."""
    families = defaultdict(list)
    for place, claim in enumerate(claims):
        families[family(claim) if claim.primary else place].append(place)
    corrected = [(p, 1) for p in p_values]
    for places in (each for each in families.values() if len(each) > 1):
        for place, p in zip(places, stats.holm([p_values[i] for i in places]), strict=True):
            corrected[place] = p, len(places)
    return corrected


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

    def of(self, claim: Claim) -> list[dict[str, stats.Sample]]:
        """In each of the claim's strata, the samples of those of its arms that have rows."""
        strata = [{"stratum": name} for name in claim.overall.strata] if claim.overall else [{}]
        return [self._in(claim.scope | own | {"metric": claim.metric}, claim) for own in strata]

    def paired(self, claim: Claim) -> Paired:
        key = _key(claim)[:-1]  # the scale is the statistic's, and leaves the rows alone
        if key not in self._paired:
            rows = self._scopes.rows(claim.scope | {"metric": claim.metric})
            self._paired[key] = Paired(rows, claim.units)
        return self._paired[key]

    def _in(self, scope: dict[str, str], claim: Claim) -> dict[str, stats.Sample]:
        found, how = {}, (claim.units, claim.scale, claim.rules)
        for arm in claim.arms:
            places = self._scopes.places(scope | {"arm": arm})
            key = (*scope.items(), arm, *how, claim.continuous, claim.steps)
            if len(places):
                if key not in self._made:
                    sample = self._scopes.sample(places, *how)
                    steps = self._scopes.steps(places) if claim.steps else None
                    self._made[key] = replace(sample, continuous=claim.continuous, steps=steps)
                found[arm] = self._made[key]
        return found


class _Case:
    """One claim on its way to a finding.

    Attributes:
        contrast: None for a claim of another kind, and for one whose rows cannot be used.
    """

    def __init__(self, claim: Claim, samples: _Samples) -> None:
        self.claim, self._all_samples = claim, samples
        exact = claim.kind == "exact"
        self._checked = samples.noted_values(claim) if exact else None
        strata = [{}] if exact else samples.of(claim)
        self._samples = strata[0]
        self._gap = next(filter(None, map(self._unusable_rows, strata)), None)
        contrast = Contrast(claim, strata) if claim.kind == "contrast" else None
        self._gap = self._gap or (contrast.nothing_left() if contrast else None)
        self.contrast = None if self._gap else contrast
        # A failed preflight comes first, since it may be why the rows are unusable.
        self._fault = self._failed_preflight() or self._gap
        if self.contrast and not self._fault:
            self._fault = self.contrast.failed_positive()

    @property
    def p_value(self) -> float:
        if self._fault or self.claim.kind in ("exact", "estimate"):
            return 1.0
        if self.contrast:
            return self.contrast.p_value
        return _single.threshold_p(self.claim, self._mean)

    def finding(self, adjusted_p: float, family_size: int) -> Finding:
        claim = self.claim
        if claim.kind == "estimate" and claim.subject and not (self._samples or claim.preflights):
            reason = f"{claim.subject} is undefined, as no item counts toward it"
            return finding_for(claim, None, reason)
        if self._gap or (self._fault and claim.kind == "estimate"):
            verdict = None if claim.kind == "estimate" else Verdict.INVALID
            return finding_for(claim, verdict, f"nothing can be said, because {self._fault}")
        if claim.kind == "estimate":
            return _single.estimate(claim, self._samples)
        if self.contrast:
            found = self.contrast.finding(adjusted_p, family_size)
        elif self._checked:
            found = _single.exact(claim, *self._checked)
        else:
            found = _single.threshold(claim, self._mean, adjusted_p, family_size)
        if self._fault:
            reason = f"The run cannot test this claim, because {self._fault}."
            return replace(found, verdict=Verdict.INVALID, reason=reason)
        return self._with_conditions(found)

    @cached_property
    def _mean(self) -> stats.Estimate:
        return stats.mean(self._samples[self.claim.arm])

    def _unusable_rows(self, samples: Mapping[str, stats.Sample]) -> str | None:
        claim = self.claim
        values = {arm: sample.values for arm, sample in samples.items()}
        if self._checked and len(self._checked[0]):
            checked, notes = self._checked
            values[claim.arm] = checked[~np.isnan(checked) | pd.isna(notes)]
        number = "finite number" if claim.scale == "linear" else "finite number above 0"
        for arm in claim.arms:
            if arm not in values:
                somewhere = " in one of the strata" if claim.overall else ""
                return f"the evidence has no {claim.metric} rows of '{arm}'{somewhere}"
            if (
                not (claim.missing and claim.kind == "contrast")
                and not np.isfinite(values[arm]).all()
            ):
                return f"a {claim.metric} value of '{arm}' is not a {number}"
        return None

    def _failed_preflight(self) -> str | None:
        for preflight in self.claim.preflights:
            verdict, why = self._alone(preflight)
            if verdict != Verdict.SUPPORTED:
                return why
        return None

    def _with_conditions(self, found: Finding) -> Finding:
        unmet = dict(map(self._alone, reversed(self.claim.conditions)))
        unmet.pop(Verdict.SUPPORTED, None)
        if why := unmet.get(Verdict.REFUTED):
            joint = "Also," if found.verdict == Verdict.REFUTED else "But"
            reason = f"{found.reason} {joint} {why}."
            if found.verdict == Verdict.INCONCLUSIVE:
                # Its own reason would ask for more data, which could not save the claim.
                reason = f"The estimate is {found.figures}, but {why}."
            return replace(found, verdict=Verdict.REFUTED, reason=reason)
        if unmet and found.verdict == Verdict.SUPPORTED:
            reason = f"{found.reason} But {unmet.popitem()[1]}."
            return replace(found, verdict=Verdict.INCONCLUSIVE, reason=reason)
        return found

    def _alone(self, claim: Claim) -> tuple[Verdict | None, str]:
        """Another claim's uncorrected verdict, and what it means unless that is support."""
        case = _Case(claim, self._all_samples)
        found = case.finding(case.p_value, 1)
        own = found.reason[0].lower() + found.reason[1:].removesuffix(".")
        meaning = (found.verdict == Verdict.REFUTED and claim.refutation) or claim.failure
        given = meaning and f"{meaning} (measured: {found.figures})"
        return found.verdict, case._gap or given or own
