"""Judges the claims that need no controls: thresholds, exact checks and plain estimates."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from nnassay import stats
from nnassay.verdicts._claim import Claim, Finding, Verdict, with_interval
from nnassay.verdicts._rows import unscaled
from nnassay.verdicts._wording import finding_for, limits_of, next_run, p_for


def threshold_p(claim: Claim, mean: stats.Estimate) -> float:
    """The p-value of a threshold claim, before correction."""
    return p_for(claim, mean, _bar(claim))[0]


def threshold(claim: Claim, mean: stats.Estimate, adjusted_p: float, family_size: int) -> Finding:
    """Whether the arm's mean lies on the claimed side of the threshold."""
    level = _level(claim, mean)
    side = f"{claim.direction} the threshold of {claim.margin:g}"
    if adjusted_p <= stats.TAIL:
        reason = f"{level}, which is {side}{limits_of(claim, mean)}"
        return finding_for(claim, Verdict.SUPPORTED, reason, mean)
    if p_for(claim, mean, _bar(claim))[1] <= stats.TAIL:
        return finding_for(claim, Verdict.REFUTED, f"{level}, which is not {side}", mean)
    why = next_run(claim, mean, (_bar(claim),), family_size) if mean.variance_at else mean.method
    reason = f"{level}, which may or may not be {side}; {why}"
    return finding_for(claim, Verdict.INCONCLUSIVE, reason, mean)


def exact(claim: Claim, values: stats.Floats, notes: NDArray[np.object_]) -> Finding:
    """Whether every value, or every one up to the quantile, is zero to within the tolerance."""
    lost = np.isnan(values)
    ranked = np.sort(np.abs(values[~lost]))
    worst = float(ranked[math.ceil(claim.quantile * (len(ranked) - 1))]) if len(ranked) else 0.0
    holds = worst <= claim.margin
    if lost.any() and (holds or lost.all()):
        return finding_for(claim, Verdict.INCONCLUSIVE, notes[lost][0])
    reason = notes[np.abs(values) == worst][0]
    if reason is None:
        which = "largest" if claim.quantile == 1 else f"{claim.quantile:g} quantile of the"
        reason = (
            f"the {which} {claim.metric} of '{claim.arm}' is {worst:.3g}, "
            f"{'within' if holds else 'past'} the tolerance of {claim.margin:.3g}"
        )
    largest = stats.Estimate(worst, len(values), "row", "exact check")
    return finding_for(claim, Verdict.SUPPORTED if holds else Verdict.REFUTED, reason, largest)


def estimate(claim: Claim, samples: Mapping[str, stats.Sample]) -> Finding:
    """The arm's mean, or its share of the reference's gain. There is no verdict."""
    arm = samples[claim.arm]
    if claim.reference is None:
        mean = stats.mean(arm)
        return finding_for(claim, None, _level(claim, mean), mean)
    baseline, unit = claim.baselines[0], next(iter(arm.means), "item")
    share = stats.share_of_gain(arm, samples[claim.reference], samples[baseline], unit)
    if share is None:
        reason = (
            f"the share is undefined, as '{claim.reference}' was not shown to beat '{baseline}'"
        )
        return finding_for(claim, None, reason)
    reason = f"'{claim.arm}' recovers {with_interval(*share)} of the gain of '{claim.reference}'"
    groups = arm.groups(unit)
    n, unit = (len(arm.means[unit]), unit) if groups is None else (len(set(groups)), "cluster")
    return replace(
        finding_for(claim, None, reason),
        estimate=share[0],
        low=share[1],
        high=share[2],
        n=n,
        method=f"percentile bootstrap over {unit}s",
    )


def _level(claim: Claim, mean: stats.Estimate) -> str:
    opening = f"{claim.subject} is" if claim.subject else f"'{claim.arm}' is at"
    return f"{opening} {with_interval(*unscaled(mean, claim.scale))}"


def _bar(claim: Claim) -> float:
    return claim.margin if claim.scale == "linear" else math.log(claim.margin)
