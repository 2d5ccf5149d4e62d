"""What the findings of every kind of claim have in common."""

import math

from scipy import special

from nnassay import stats
from nnassay.verdicts._claim import Claim
from nnassay.verdicts._finding import Finding, Verdict
from nnassay.verdicts._rows import method_of, unscaled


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


def more_needed(estimate: stats.Estimate, bar: float, corrected_for: int) -> str:
    """How many more units would move the interval off `bar`, if mean and spread stayed put."""
    assert estimate.variance_at is not None
    edge = min(max(bar, estimate.limits[0]), estimate.limits[1]) if estimate.limits else bar
    variance = estimate.variance_at(edge) * estimate.n
    total = estimate.n + 1
    while total <= 1000 * estimate.n:
        df = estimate.df * (total - 1) / (estimate.n - 1)
        critical = special.stdtrit(df, 1 - stats.TAIL / corrected_for)
        if abs(estimate.value - bar) > critical * math.sqrt(variance / total):
            more = total - estimate.n
            return f"about {more} more {estimate.unit}{'s' * (more > 1)} would settle it"
        total = max(total + 1, round(total * 1.05))
    return f"the estimate is so near that no practical number of {estimate.unit}s would settle it"
