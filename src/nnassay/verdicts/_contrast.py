"""Judges a contrast: one arm against its baselines and nulls."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnassay import stats
from nnassay._errors import InputError
from nnassay.verdicts._claim import Claim
from nnassay.verdicts._finding import Finding, Verdict, with_interval
from nnassay.verdicts._wording import finding_for, more_needed, p_for

MIN_DRAWS = 19
"""With fewer draws, coming first among them happens by chance more than once in 20."""

_OUTRANK = 0.95


@dataclass(frozen=True)
class Contrast:
    """A contrast claim with the samples of its arms."""

    claim: Claim
    samples: Mapping[str, stats.Sample]

    @cached_property
    def differences(self) -> dict[str, stats.Estimate]:
        """The arm minus each control."""
        controls = (*self.claim.baselines, *self.claim.nulls)
        return {control: self._minus(self.claim.arm, control) for control in controls}

    @property
    def p_value(self) -> float:
        """The arm must beat every control, so the weakest comparison speaks for all."""
        return max(self._p(each)[0] for each in self.differences.values())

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
        claim, differences = self.claim, self.differences
        tests = {name: self._p(difference) for name, difference in differences.items()}
        refuting = [name for name, (_, p) in tests.items() if p * len(tests) <= stats.TAIL]
        unbeaten = [name for name, (p, _) in tests.items() if p > stats.TAIL]
        # The closest of the controls that decide the verdict, so that its interval explains it.
        control = min(
            refuting or unbeaten or tests, key=lambda c: self._sign * differences[c].value
        )
        closest = differences[control]
        gap = (
            f"'{claim.arm}' minus '{control}'"
            f"{', its closest control,' if len(differences) > 1 else ''} "
            f"is {with_interval(closest.value, *closest.interval)}"
        )
        margin = f"the margin of {claim.margin:g}"
        verdict = Verdict.INCONCLUSIVE
        if refuting:
            verdict, reason = Verdict.REFUTED, f"{gap}, which falls short of {margin}"
        elif closest.variance_at is None:
            fix = "clusters" if closest.unit == "cluster" else "seeds, or give a row for each item"
            reason = f"{gap}, with {closest.method}: add {fix}"
        elif unbeaten:
            # Each way of settling it has its own correction.
            ahead = self._sign * closest.value > claim.margin
            more = more_needed(closest, self._bar, family_size if ahead else len(tests))
            reason = f"{gap}, which leaves {margin} unsettled; {more}"
        elif luck := self._luck():
            reason = f"{gap}, but {luck}"
        elif adjusted_p > stats.TAIL:
            reason = (
                f"{gap}, which clears {margin} alone but not after Holm's correction for "
                f"{family_size} claims; {more_needed(closest, self._bar, family_size)}"
            )
        else:
            verdict, reason = Verdict.SUPPORTED, f"{gap}, which clears {margin}"
            if not any(unit in self.samples[claim.arm].means for unit in self._model_units):
                reason += " for this checkpoint only" if closest.unit in ("item", "cluster") else ""
        if leaks := self._leaks():
            reason += f"; beware of a leak, since the baseline is beaten by the null {leaks}"
        return finding_for(claim, verdict, reason, closest)

    @property
    def _sign(self) -> int:
        return 1 if self.claim.direction == "above" else -1

    @property
    def _bar(self) -> float:
        return self._sign * self.claim.margin

    @property
    def _model_units(self) -> list[str]:
        return [unit for unit in self.claim.units if unit != "item"]

    def _minus(self, first: str, second: str) -> stats.Estimate:
        try:
            return stats.difference(self.samples[first], self.samples[second])
        except stats.UnpairedError as error:
            stratum = self.claim.scope.get("stratum")
            raise InputError(
                f"The arms '{first}' and '{second}' do not pair up: {error}"
                f"{f' in the stratum {stratum!r}' if stratum else ''}. Check that each "
                "name is spelled one way, and add the missing rows or remove their partners."
            ) from None

    def _p(self, difference: stats.Estimate) -> tuple[float, float]:
        return p_for(self.claim, difference, self._bar)

    def _is_gain(self, difference: stats.Estimate) -> bool:
        return p_for(self.claim, difference, 0.0)[0] <= stats.TAIL

    def _luck(self) -> str | None:
        """Says so if a random null leaves room for the arm to be one lucky draw."""
        own = self.samples[self.claim.arm].mean
        for null in self.claim.nulls:
            sample = self.samples[null]
            draws = sample.means.get(stats.DRAW, np.empty(0))
            # A lone label that the treatment has too only fills the column, and is no draw.
            drawn = (
                stats.DRAW in sample.units and stats.DRAW not in self.samples[self.claim.arm].units
            )
            if not len(draws) and not drawn:
                continue
            if len(draws) < MIN_DRAWS:
                return f"the null '{null}' has {len(draws) or 1} draw(s), and needs {MIN_DRAWS}"
            # Ties count against the arm, also those that rounding has split.
            beaten = int((self._sign * (own - draws) > 1e-9 * abs(own)).sum())
            if beaten < math.ceil(_OUTRANK * len(draws) - 1e-9):
                return f"it outranks only {beaten} of the {len(draws)} draws of '{null}'"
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
