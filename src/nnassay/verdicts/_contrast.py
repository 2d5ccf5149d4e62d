"""Judges a contrast: one arm against its baselines and nulls, in one stratum or over several."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from nnassay import stats
from nnassay._errors import InputError
from nnassay.evidence import MIN_DRAWS
from nnassay.verdicts._claim import Claim, Finding, Verdict, with_interval
from nnassay.verdicts._wording import finding_for, limits_of, next_run, p_for

_OUTRANK = 0.95

Pair = tuple[stats.Sample, stats.Sample]


@dataclass(frozen=True)
class Contrast:
    """A contrast claim, with the samples of its arms in each of its strata."""

    claim: Claim
    strata: Sequence[Mapping[str, stats.Sample]]

    @cached_property
    def differences(self) -> dict[str, stats.Estimate]:
        """The arm minus each control."""
        controls = (*self.claim.baselines, *self.claim.nulls)
        return {control: self._minus(self.claim.arm, control) for control in controls}

    @cached_property
    def tests(self) -> dict[str, tuple[float, float]]:
        """Against each control, the p-values for the claim and against it."""
        claim, margin = self.claim, self.claim.margin
        if claim.direction != "within":
            return {c: p_for(claim, d, self._sign * margin) for c, d in self.differences.items()}
        return {
            control: (
                max(gap.p_above(-margin), gap.p_below(margin)),
                min(gap.p_below(-margin), gap.p_above(margin)),
            )
            for control, gap in self.differences.items()
        }

    @property
    def p_value(self) -> float:
        """The arm must beat every control, so the weakest comparison speaks for all."""
        return max(p for p, _ in self.tests.values())

    def nothing_left(self) -> str | None:
        """Says so if two arms have no complete case."""
        claim = self.claim
        for control in (*claim.baselines, *claim.nulls) if claim.missing == "drop" else ():
            for arm in (claim.arm, *claim.positives, *claim.nulls):
                if not all(len(own.values) for pair in self._pairs(arm, control) for own in pair):
                    return f"no row of '{arm}' has a partner in '{control}'"
        return None

    def failed_positive(self) -> str | None:
        """Says so if a positive control was not shown to beat the baseline."""
        for positive in self.claim.positives:
            for baseline in self.claim.baselines or self.claim.nulls:
                gain = self._minus(positive, baseline)
                if not self._is_gain(gain):
                    return (
                        f"the positive control '{positive}' was not shown to beat '{baseline}' "
                        f"(difference {with_interval(gain.value, *gain.interval)})"
                    )
        return None

    def finding(self, adjusted_p: float, family_size: int) -> Finding:
        """The verdict, given the claim's p-value after Holm's correction."""
        claim, tests = self.claim, self.tests
        refuting = [name for name, (_, p) in tests.items() if p * len(tests) <= stats.TAIL]
        unbeaten = [name for name, (p, _) in tests.items() if not p <= stats.TAIL]
        # The closest of the controls that decide the verdict, so that its interval explains it.
        control = min(refuting or unbeaten or tests, key=lambda c: self._lead(self.differences[c]))
        closest, gap = self.differences[control], self._gap(control)
        holds, fails, open_ = self._phrases
        verdict = Verdict.INCONCLUSIVE
        if refuting:
            verdict, reason = Verdict.REFUTED, f"{gap}, which {fails}"
        elif closest.variance_at is None:
            fix = "clusters" if closest.unit == "cluster" else "seeds, or give a row for each item"
            reason = f"{gap}, with {closest.method}: add {fix}"
        elif unbeaten:
            # Each way of settling it has its own correction.
            corrected_for = family_size if self._lead(closest) > 0 else len(tests)
            reason = f"{gap}, which {open_}{self._next_run(closest, corrected_for)}"
        elif luck := self._luck():
            reason = f"{gap}, but {luck}"
        elif adjusted_p > stats.TAIL:
            reason = (
                f"{gap}, which {holds} alone but not after Holm's correction for "
                f"{family_size} claims{self._next_run(closest, family_size)}"
            )
        else:
            verdict, reason = Verdict.SUPPORTED, f"{gap}, which {holds}{self._scope(closest)}"
        reason += self._missing() + limits_of(claim, closest, supported=verdict == "supported")
        if claim.leak_warning and (leaks := self._leaks()):
            reason += f"; beware of a leak, since the baseline is beaten by the null {leaks}"
        return finding_for(claim, verdict, reason, closest)

    @property
    def _sign(self) -> int:
        return -1 if self.claim.direction == "below" else 1

    def _lead(self, difference: stats.Estimate) -> float:
        """How far the estimate lies on the claimed side of the margin."""
        if self.claim.direction == "within":
            return self.claim.margin - abs(difference.value)
        return self._sign * difference.value - self.claim.margin

    def _minus(self, first: str, second: str) -> stats.Estimate:
        if self.claim.missing != "worst" or not self._gaps(first, second):
            return self._estimate(self._pairs(first, second), first, second)
        lowest, highest = (
            self._estimate(self._pairs(first, second, side), first, second) for side in (1, -1)
        )
        worst = min(lowest, highest, key=self._lead)
        own = {field.name: getattr(worst, field.name) for field in fields(worst)}
        return stats.WorstCase(**own, lowest=lowest, highest=highest)

    def _estimate(self, pairs: list[Pair], first: str, second: str) -> stats.Estimate:
        overall = self.claim.overall
        try:
            if overall is None:
                return stats.difference(*pairs[0])
            return stats.stratified(pairs, self._weights(pairs), random=overall.generalize)
        except stats.UnpairedError as error:
            stratum = self.claim.scope.get("stratum")
            raise InputError(
                f"The arms '{first}' and '{second}' do not pair up: {error}"
                f"{f' in the stratum {stratum!r}' if stratum else ''}. Check that each "
                "name is spelled one way, and add the missing rows. If they are lost, compare "
                "fills them in against the claim with --missing worst."
            ) from None

    def _weights(self, pairs: list[Pair]) -> list[float]:
        by_size = self.claim.overall and self.claim.overall.weights == "size"
        sizes = [len(arm.means.get(stats.ITEM, arm.values)) if by_size else 1 for arm, _ in pairs]
        return [size / sum(sizes) for size in sizes]

    def _pairs(self, first: str, second: str, side: int = 1) -> list[Pair]:
        """The two arms in each stratum. With `side` 1, gaps are filled against `first > second`."""
        pairs = [(samples[first], samples[second]) for samples in self.strata]
        if self.claim.missing == "drop":
            return [stats.complete_cases(*pair) for pair in pairs]
        if self.claim.missing == "worst":
            for place, ends in enumerate(self._ranges):
                ours, theirs = stats.with_gaps(*pairs[place])
                low, high = ends[::side]
                pairs[place] = stats.filled(ours, low), stats.filled(theirs, high)
        return pairs

    @cached_property
    def _ranges(self) -> list[tuple[float, float]]:
        """In each stratum, 0 and 1 for yes/no values, and else the extremes of all arms."""
        ranges = []
        for samples in self.strata:
            values = np.concatenate([sample.values for sample in samples.values()])
            seen = values[np.isfinite(values)]
            ranges.append((0, 1) if np.isin(seen, (0, 1)).all() else (seen.min(), seen.max()))
        return ranges

    def _gaps(self, first: str, second: str) -> int:
        pairs = (stats.with_gaps(samples[first], samples[second]) for samples in self.strata)
        return sum(int((~np.isfinite(arm.values)).sum()) for pair in pairs for arm in pair)

    def _is_gain(self, difference: stats.Estimate) -> bool:
        if self.claim.direction == "within":
            # A control that differs either way shows that a difference could be seen.
            return min(difference.p_above(0), difference.p_below(0)) <= stats.TAIL
        return p_for(self.claim, difference, 0.0)[0] <= stats.TAIL

    def _luck(self) -> str | None:
        """Says so if a random null leaves room for the arm to be one lucky draw."""
        for null in self.claim.nulls:
            pairs = self._pairs(self.claim.arm, null, self._sign)
            arm, sample = pairs[0]
            draws = [each.means.get(stats.DRAW, np.empty(0)) for _, each in pairs]
            count = min(map(len, draws))
            # A lone label that the treatment has too only fills the column, and is no draw.
            drawn = stats.DRAW in sample.units and stats.DRAW not in arm.units
            if not any(map(len, draws)) and not drawn:
                continue
            if count < MIN_DRAWS:
                return f"the null '{null}' has {count or 1} draw(s), and needs {MIN_DRAWS}"
            weights = np.array(self._weights(pairs))
            own = weights @ [each.mean for each, _ in pairs]
            leads = self._sign * (own - weights @ [each[:count] for each in draws])
            # Ties count against the arm, also those that rounding has split.
            beaten = int((leads > 1e-9 * abs(own)).sum())
            if beaten < math.ceil(_OUTRANK * count - 1e-9):
                return f"it outranks only {beaten} of the {count} draws of '{null}'"
        return None

    def _leaks(self) -> str:
        """The nulls that beat every baseline, by enough to matter beside the margin."""
        leaks = []
        for null in self.claim.nulls:
            gains = [self._minus(null, baseline) for baseline in self.claim.baselines]
            lead = min((abs(gain.value) for gain in gains), default=0)
            if lead > self.claim.margin / 2 and gains and all(map(self._is_gain, gains)):
                leaks.append(f"'{null}' (by {lead:.2g})")
        return " and ".join(leaks)

    def _gap(self, control: str) -> str:
        claim, gap = self.claim, self.differences[control]
        which = "furthest" if claim.direction == "within" else "closest"
        aside = f", its {which} control," if len(self.differences) > 1 else ""
        figures = with_interval(gap.value, *gap.interval)
        if claim.overall:
            figures += f" over {len(self.strata)} strata"
        if claim.detailed and gap.variance_at:
            counts = ""
            if gap.discordant and claim.missing != "worst":
                counts = "{} items won and {} lost; ".format(*gap.discordant[:: self._sign])
            figures += f" ({counts}one-sided p = {self.tests[control][0]:.2g})"
        return f"'{claim.arm}' minus '{control}'{aside} is {figures}"

    @property
    def _phrases(self) -> tuple[str, str, str]:
        """What an interval does that supports the claim, that refutes it, and that does neither."""
        margin = self.claim.margin
        if self.claim.direction == "within":
            band = f"the margin of ±{margin:g}"
            return f"lies within {band}", f"lies outside {band}", f"leaves {band} unsettled"
        if margin < 0 and self.claim.detailed:
            loss = f"a loss of more than {-margin:g}"
            return f"rules out {loss}", f"is {loss}", f"leaves {loss} possible"
        bar = f"the margin of {margin:g}"
        return f"clears {bar}", f"falls short of {bar}", f"leaves {bar} unsettled"

    def _scope(self, closest: stats.Estimate) -> str:
        claim, means = self.claim, self.strata[0][self.claim.arm].means
        models = [unit for unit in claim.units if unit != stats.ITEM and unit in means]
        one_model = not models and closest.unit in (stats.ITEM, "cluster")
        if claim.overall and claim.overall.generalize:
            return " on strata like these" + ("" if models else ", for this checkpoint only")
        return " for this checkpoint only" if one_model else ""

    def _next_run(self, closest: stats.Estimate, corrected_for: int) -> str:
        if isinstance(closest, stats.WorstCase):
            return ""
        margin = self.claim.margin
        bars: tuple[float, ...] = (self._sign * margin,)
        if self.claim.direction == "within":
            inside = self._lead(closest) > 0
            bars = (-margin, margin) if inside else (math.copysign(margin, closest.value),)
        return f"; {next_run(self.claim, closest, bars, corrected_for)}"

    def _missing(self) -> str:
        """How many values were missing, against the control that has the most gaps."""
        claim = self.claim
        gaps = {c: self._gaps(claim.arm, c) for c in self.differences} if claim.missing else {}
        if not any(gaps.values()):
            return ""
        control = max(gaps, key=gaps.__getitem__)
        whole = replace(self, claim=claim.model_copy(update={"missing": "worst"}))
        total, kept = (
            sum(len(arm.values) for pair in each._pairs(claim.arm, control) for arm in pair)
            for each in (whole, self)
        )
        said = f"; {gaps[control]} of {total} values were missing, and were"
        if claim.missing == "worst":
            return f"{said} filled in against the claim"
        return (
            f"{said} dropped with {total - kept - gaps[control]} partners, which is safe only if "
            "they went missing by chance"
        )
