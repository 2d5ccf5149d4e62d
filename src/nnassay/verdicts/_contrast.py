"""Judges a contrast: one arm against its baselines and nulls, in one stratum or over several."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nnassay import stats
from nnassay._errors import InputError
from nnassay.evidence import MIN_DRAWS
from nnassay.verdicts._claim import Claim, Finding, Verdict, with_interval
from nnassay.verdicts._wording import finding_for, limits_of, next_run, p_for

_OUTRANK = 0.95
_OF_ITEMS = (stats.ITEM, stats.CLUSTER)


class _Doubt(NamedTuple):
    """Another way to read the rows, and the p-values for and against the claim that it gives.

    Attributes:
        why: For either p-value, what to say if it overturns the verdict.
    """

    tests: tuple[float, float]
    why: tuple[str, str]


@dataclass(frozen=True)
class Contrast:
    """A contrast claim, with the samples of its arms in each of its strata."""

    claim: Claim
    strata: Sequence[Mapping[str, stats.Sample]]
    _found: dict[tuple[str, str], list[stats.Completed]] = field(default_factory=dict, init=False)

    @cached_property
    def differences(self) -> dict[str, stats.Estimate]:
        """The arm minus each control."""
        controls = (*self.claim.baselines, *self.claim.nulls)
        return {control: self._minus(self.claim.arm, control) for control in controls}

    @cached_property
    def tests(self) -> dict[str, tuple[float, float]]:
        """Against each control, the p-values for the claim and against it."""
        return {control: self._test(gap) for control, gap in self.differences.items()}

    @cached_property
    def biases(self) -> dict[str, tuple[float, float]]:
        """How far absent rows, unless filled or dropped, could have raised or lowered each."""
        return {control: self._bias(control) for control in self.differences}

    @property
    def p_value(self) -> float:
        """The arm must beat every control, so the weakest comparison speaks for all."""
        return max(self._worst_p(control, 0) for control in self.tests)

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
        refuting = [name for name in tests if self._worst_p(name, 1) * len(tests) <= stats.TAIL]
        unbeaten = [name for name, (p, _) in tests.items() if p > stats.TAIL]
        doubted = {} if refuting else self._doubted(beaten=not unbeaten)
        # The closest of the controls that decide the verdict, so that its interval explains it.
        deciding = refuting or doubted or unbeaten or tests
        control = min(deciding, key=lambda name: self._lead(self.differences[name]))
        closest, gap = self.differences[control], self._gap(control)
        holds, fails, open_ = self._phrases
        verdict = Verdict.INCONCLUSIVE
        if refuting:
            verdict, reason = Verdict.REFUTED, f"{gap}, which {fails}"
        elif closest.variance_at is None:
            fix = "clusters" if closest.unit == "cluster" else "seeds, or give a row for each item"
            reason = f"{gap}, with {closest.method}: add {fix}"
        elif doubted:
            reason = f"{gap}, but {doubted[control]}"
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
        reason += self._missing() if claim.missing else "" if doubted else self._uneven(control)
        reason += limits_of(claim, closest, supported=verdict == "supported")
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

    def _test(
        self, gap: stats.Estimate, raised: float = 0.0, lowered: float = 0.0
    ) -> tuple[float, float]:
        """The p-values for and against the claim, if the estimate may be off by so much."""

        def past(bar: float, side: int) -> float:
            return gap.p_above(bar + raised) if side > 0 else gap.p_below(bar - lowered)

        margin, sign = self.claim.margin, self._sign
        if self.claim.direction != "within":
            return past(sign * margin, sign), past(sign * margin, -sign)
        return max(past(-margin, 1), past(margin, -1)), min(past(-margin, -1), past(margin, 1))

    @cached_property
    def _doubts(self) -> dict[str, list[_Doubt]]:
        """Where the rows can be read in two ways, a verdict must hold in both."""
        claim, doubts = self.claim, {}
        for control, gap in self.differences.items():
            own, bias = [], self.biases[control]
            if any(bias):
                seen = self._signs(control)
                sizes = [max(bias)] * 2 if claim.direction == "within" else bias[:: self._sign]
                first, second = (
                    f"{seen}, and absent rows could account for up to {size:.2g} of it: if rows "
                    "were lost add --missing worst, and if none were, --uneven"
                    for size in sizes
                )
                own.append(_Doubt(self._test(gap, *bias), (first, second)))
            if claim.overall and claim.overall.may_share_items:
                same = self._minus(claim.arm, control, same_items=True)
                why = (
                    f"it is {with_interval(same.value, *same.interval)} if the strata share "
                    "their items or runs: if they do, name that column with --cluster or --seed, "
                    "and if not, add --nested"
                )
                own.append(_Doubt(self._test(same, *bias), (why, why)))
            doubts[control] = own
        return doubts

    def _worst_p(self, control: str, side: int) -> float:
        """Under any reading, for the claim with `side` 0, and against it with 1."""
        doubts = (doubt.tests[side] for doubt in self._doubts[control])
        return max([self.tests[control][side], *doubts])

    def _doubted(self, *, beaten: bool) -> dict[str, str]:
        """The controls against which a verdict holds under the plain reading only, and why."""
        side, level = (0, stats.TAIL) if beaten else (1, stats.TAIL / len(self.tests))
        return {
            control: doubt.why[side]
            for control, doubts in self._doubts.items()
            for doubt in reversed(doubts)
            if self.tests[control][side] <= level < doubt.tests[side]
        }

    def _completed(self, first: str, second: str) -> list[stats.Completed]:
        """The two arms in each stratum, with NaN for each row that is missing."""
        if (first, second) not in self._found:
            self._found[first, second] = [
                stats.completed(own[first], own[second])
                if self.claim.may_lack_rows
                else stats.Completed(stats.with_gaps(own[first], own[second]), [])
                for own in self.strata
            ]
        return self._found[first, second]

    def _bias(self, control: str) -> tuple[float, float]:
        claim = self.claim
        if claim.missing or not claim.may_lack_rows or not self.differences[control].variance_at:
            return 0.0, 0.0
        strata = self._completed(claim.arm, control)
        each = [(0.0, 0.0) if own.usual else stats.selection_bias(own.arms) for own in strata]
        raised, lowered = np.dot(self._weights(self._pairs(claim.arm, control)), each)
        return float(raised), float(lowered)

    def _signs(self, control: str) -> str:
        """What shows that rows are absent, in the first stratum in which anything does."""
        strata = sorted(self._completed(self.claim.arm, control), key=lambda own: own.usual)
        return next((" and ".join(own.signs) for own in strata if own.signs), "")

    def _uneven(self, control: str) -> str:
        if not self.claim.may_lack_rows or not (seen := self._signs(control)):
            return ""
        if any(bias := self.biases[control]):
            return f"; {seen}, so the verdict allows for a bias of up to {max(bias):.2g}"
        if not all(own.usual for own in self._completed(self.claim.arm, control)):
            return f"; {seen}"
        return f"; {seen}, and if any were lost, this holds only with --missing worst"

    def _minus(self, first: str, second: str, *, same_items: bool = False) -> stats.Estimate:
        def estimate(side: int) -> stats.Estimate:
            return self._estimate(self._pairs(first, second, side), first, second, same_items)

        if self.claim.missing != "worst" or not self._gaps(first, second):
            return estimate(1)
        lowest, highest = estimate(1), estimate(-1)
        worst = min(lowest, highest, key=self._lead)
        own = {each.name: getattr(worst, each.name) for each in fields(worst)}
        return stats.WorstCase(**own, lowest=lowest, highest=highest)

    def _estimate(
        self, pairs: list[stats.Pair], first: str, second: str, same_items: bool
    ) -> stats.Estimate:
        overall = self.claim.overall
        try:
            if overall is None:
                return stats.difference(*pairs[0])
            weights, random = self._weights(pairs), overall.generalize
            return stats.stratified(pairs, weights, random=random, same_items=same_items)
        except stats.UnpairedError as error:
            stratum = self.claim.scope.get("stratum")
            raise InputError(
                f"The arms '{first}' and '{second}' do not pair up: {error}"
                f"{f' in the stratum {stratum!r}' if stratum else ''}. Check that each "
                "name is spelled one way, and add the missing rows. If they are lost, compare "
                "fills them in against the claim with --missing worst."
            ) from None

    def _weights(self, pairs: list[stats.Pair]) -> list[float]:
        by_size = self.claim.overall and self.claim.overall.weights == "size"
        sizes = [len(arm.means.get(stats.ITEM, arm.values)) if by_size else 1 for arm, _ in pairs]
        return [size / sum(sizes) for size in sizes]

    def _pairs(self, first: str, second: str, side: int = 1) -> list[stats.Pair]:
        """The two arms in each stratum. With `side` 1, gaps are filled against `first > second`."""
        pairs = [(samples[first], samples[second]) for samples in self.strata]
        if self.claim.missing == "drop":
            return [stats.complete_cases(*pair) for pair in pairs]
        if self.claim.missing == "worst":
            for place, ends in enumerate(self._ranges):
                ours, theirs = self._completed(first, second)[place].arms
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
        arms = (arm for own in self._completed(first, second) for arm in own.arms)
        return sum(int((~np.isfinite(arm.values)).sum()) for arm in arms)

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
        models = [unit for unit in claim.units if unit not in _OF_ITEMS and unit in means]
        one_model = not models and closest.unit in _OF_ITEMS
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
        gaps = {c: self._gaps(claim.arm, c) for c in self.differences}
        if not any(gaps.values()):
            return ""
        control = max(gaps, key=gaps.__getitem__)
        whole = [own.arms for own in self._completed(claim.arm, control)]
        total, kept = (
            sum(len(arm.values) for pair in pairs for arm in pair)
            for pairs in (whole, self._pairs(claim.arm, control))
        )
        seen = self._signs(control)
        said = (
            f"; {seen and f'{seen}, so '}{gaps[control]} of {total} values were missing, and were"
        )
        if claim.missing == "worst":
            return f"{said} filled in against the claim"
        return (
            f"{said} dropped with {total - kept - gaps[control]} partners, which is safe only if "
            "they went missing by chance"
        )
