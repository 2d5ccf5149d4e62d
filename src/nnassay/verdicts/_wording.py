"""What the findings of every kind of claim have in common."""

import math
from dataclasses import replace

from nnassay import stats
from nnassay.verdicts._claim import Claim, Finding, Verdict
from nnassay.verdicts._rows import method_of, unscaled

_MANY_SEEDS = 10


def p_for(claim: Claim, estimate: stats.Estimate, bar: float) -> tuple[float, float]:
    """The one-sided p-values for the claim and against it."""
    above, below = estimate.p_above(bar), estimate.p_below(bar)
    return (above, below) if claim.direction == "above" else (below, above)


def finding_for(
    claim: Claim, verdict: Verdict | None, reason: str, estimate: stats.Estimate | None = None
) -> Finding:
    """A finding whose reason is made into a sentence."""
    if estimate and estimate.unit == "cluster" and estimate.n > 1:
        reason += f" (the units are {estimate.n} clusters of items)"
    if not claim.primary:
        reason += " (exploratory, so not corrected)"
    sentence = f"{reason[0].upper()}{reason[1:]}."
    if estimate is None:
        return Finding(claim.name, claim.where, verdict, None, None, None, 0, "none", sentence)
    value, low, high = unscaled(estimate, claim.scale)
    return Finding(
        claim=claim.name,
        where=claim.where,
        verdict=verdict,
        estimate=value,
        low=low,
        high=high,
        n=estimate.n,
        method=estimate.method if claim.agreement else method_of(estimate, claim.scale),
        reason=sentence,
    )


def limits_of(claim: Claim, estimate: stats.Estimate, *, supported: bool = True) -> str:
    """Clauses on what no interval can promise: skewed values, and failures too rare to be seen."""
    if claim.rules == 1:
        return ""
    clauses = ""
    if estimate.skew is not None:
        clauses += (
            f"; beware that the values are skewed (skewness {estimate.skew:.1f}), so the interval "
            "may be too short"
        )
    seeds = min((int(term.n) for term in estimate.terms if term.units == ("seed",)), default=0)
    if supported and 1 < seeds < _MANY_SEEDS:
        # The rate at which none of so many seeds fails one time in 20.
        rate = 1 - 0.05 ** (1 / seeds)
        clauses += f"; {seeds} seeds cannot exclude a failure in up to {rate:.0%} of runs"
    return clauses


def next_run(
    claim: Claim, estimate: stats.Estimate, bars: tuple[float, ...], corrected_for: int
) -> str:
    """The size of a fresh run that would show the estimate to lie on its side of each bar.

    Adding to this run until it is settled would be optional stopping.
    """
    tail, units = stats.TAIL / corrected_for, stats.plural(estimate.unit)
    too_near = f"the estimate is so near that no practical number of {units} would settle it"
    if claim.rules == 1:
        return _more_needed(estimate, bars[0], tail) or too_near
    size = stats.PowerAnalysis(estimate, estimate.value, bars, tail).size(estimate.unit)
    if size is None and len({term.units for term in estimate.terms}) > 1:
        return f"more {units} alone would not settle it"
    if size is None or size > 1000 * estimate.n:
        return too_near
    return (
        f"if the estimate is the truth, a fresh run of about {max(size, estimate.n + 1)} {units} "
        f"has {stats.POWER:.0%} power to settle it"
    )


def _more_needed(estimate: stats.Estimate, bar: float, tail: float) -> str | None:
    """What the first edition of the rules said, which its stored runs still say."""
    total = estimate.n + 1
    while total <= 1000 * estimate.n:
        student = replace(estimate.student, df=estimate.student.df * (total - 1) / (estimate.n - 1))
        error = math.sqrt(estimate.variance(bar) * estimate.n / total)
        if abs(estimate.value - bar) > student.critical(tail) * error:
            more = total - estimate.n
            return f"about {more} more {estimate.unit}{'s' if more > 1 else ''} would settle it"
        total = max(total + 1, round(total * 1.05))
    return None
