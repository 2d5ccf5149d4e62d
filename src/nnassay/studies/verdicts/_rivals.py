"""The other two ways to judge a table: each design's textbook test, and the usual practice.

None shares code with `nnassay.stats`. The first axis runs over tables throughout. Each
test is one-sided, and says in which tables it finds the effect.
"""

from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from nnassay.stats import Floats
from nnassay.studies.verdicts._tables import Answers, Bools

_LEVEL = 0.025
_RESAMPLES = 1000


def bootstrap(
    rng: np.random.Generator, gains: Floats, truth: Floats | float, margin: float | None = 0.0
) -> Answers:
    """The percentile bootstrap over the units of (tables, units), less those that are missing.

    It supports a claim if its interval clears the margin. With no margin, the claim is that of
    "no significant difference".
    """
    known = (own[np.isfinite(own)] for own in gains)
    means = [rng.choice(own, (_RESAMPLES, len(own))).mean(axis=1) for own in known]
    low, high = np.quantile(means, [_LEVEL, 1 - _LEVEL], axis=1)
    supported = low * high <= 0 if margin is None else low > margin
    return Answers(supported, (low <= truth) & (truth <= high))


def best(family: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Of (tables, members, units), the member with the highest mean: its place, and its values."""
    place = family.mean(axis=2).argmax(axis=1)
    return place, family[np.arange(len(family)), place]


def paired_t(gains: Floats) -> Bools:
    """Student's test on (tables, seeds), or with Holm's first step on (tables, claims, seeds)."""
    p = stats.ttest_1samp(gains, 0, axis=-1, alternative="greater").pvalue.reshape(len(gains), -1)
    return p.min(axis=1) * p.shape[1] <= _LEVEL


def welch(ours: Floats, base: Floats) -> Bools:
    """Welch's test on (tables, seeds)."""
    found = stats.ttest_ind(ours, base, axis=1, equal_var=False, alternative="greater")
    return np.asarray(found.pvalue <= _LEVEL)


def mcnemar(gains: Floats, margin: float = 0.0) -> Bools:
    """McNemar's test on paired yes/no items, in Nam's form for a margin."""
    n, wins, losses = gains.shape[1], (gains > 0).sum(axis=1), (gains < 0).sum(axis=1)
    # The likeliest chance of a loss, were the truth on the margin, solves this quadratic.
    a, b, c = (
        2 * n,
        (2 * n - wins + losses) * margin - wins - losses,
        losses * margin * (margin - 1),
    )
    loss = (np.sqrt(b * b - 4 * a * c) - b) / (2 * a)
    spread = np.sqrt(n * (2 * loss + margin - margin**2))
    return wins - losses - n * margin > stats.norm.isf(_LEVEL) * spread


def cluster_robust_t(gains: Floats, clusters: NDArray[np.intp]) -> Bools:
    """The t test with the CR1 variance, and one degree of freedom fewer than there are clusters."""
    count, means = clusters.max() + 1, gains.mean(axis=1)
    sums = (gains - means[:, None]) @ np.eye(count)[clusters] / len(clusters)
    variance = (sums**2).sum(axis=1) * count / (count - 1)
    return means > stats.t.isf(_LEVEL, count - 1) * np.sqrt(variance)


def stratified_z(strata: list[Floats], weights: Floats) -> Bools:
    """The z test of a stratified sample's mean, from each stratum's (tables, items)."""
    mean = weights @ [own.mean(axis=1) for own in strata]
    variance = weights**2 @ [stats.sem(own, axis=1) ** 2 for own in strata]
    return mean > stats.norm.isf(_LEVEL) * np.sqrt(variance)


def quasi_f(gains: Floats) -> Bools:
    """The quasi-F test of the grand mean, where all other axes are crossed random factors."""
    return gains.reshape(len(gains), -1).mean(axis=1) > _reach(gains)


def logit_t(outcomes: Floats, threshold: float) -> Bools:
    """The test of a rate on the logit scale, by the delta method, as surveys of clusters use."""
    rate = outcomes.reshape(len(outcomes), -1).mean(axis=1)
    with np.errstate(invalid="ignore"):
        lead = (special.logit(rate) - special.logit(threshold)) * rate * (1 - rate)
    return lead > _reach(outcomes)


def rank(treatment: Floats, draws: Floats) -> Bools:
    """The Monte Carlo test of (tables,) among (tables, draws), at the level that 19 draws allow."""
    return (1 + (draws >= treatment[:, None]).sum(axis=1)) / (1 + draws.shape[1]) <= 0.05


def _reach(values: Floats) -> Floats:
    """The critical t times the grand mean's standard error, from the ANOVA's mean squares.

    Main effects add to the variance, and interactions subtract and add in turn. The degrees of
    freedom are Satterthwaite's. Where the variance comes out negative there is no test: NaN.
    """
    factors = range(1, values.ndim)
    terms = []
    for own in (each for size in factors for each in combinations(factors, size)):
        effects = values.mean(axis=tuple(set(factors) - set(own)), keepdims=True)
        for axis in own:
            effects = effects - effects.mean(axis=axis, keepdims=True)
        df = np.prod([values.shape[axis] - 1 for axis in own])
        terms.append(((-1) ** (len(own) + 1) * (effects**2).mean(axis=tuple(factors)) / df, df))
    variance = sum(term for term, _ in terms)
    with np.errstate(invalid="ignore"):
        freedom = variance**2 / sum(term**2 / df for term, df in terms)
        return stats.t.isf(_LEVEL, freedom) * np.sqrt(variance)
