"""The classical one-sided test of each design. None shares code with `nnassay.stats`.

The first axis runs over tables throughout. Each test says in which tables it finds the effect.
"""

from itertools import combinations

import numpy as np
from scipy import special, stats

from nnassay.stats import Floats
from nnassay.studies.verdicts._tables import Bools

_LEVEL = 0.025


def paired_t(gains: Floats) -> Bools:
    """Student's test on (tables, seeds), or with Holm's first step on (tables, claims, seeds)."""
    p = stats.ttest_1samp(gains, 0, axis=-1, alternative="greater").pvalue.reshape(len(gains), -1)
    return p.min(axis=1) * p.shape[1] <= _LEVEL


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
