"""A mean, or a difference of means, with the interval that fits its design.

The variance comes from the sources of noise. That one rule gives the one-sample, the paired and
Welch's t interval, and the crossed one. For rates, the variance moves with the value under test,
which gives the score intervals and keeps an interval from closing up at 0 or 1, or passing them.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from nnassay.stats import _variance
from nnassay.stats._design import (
    DRAW,
    ITEM,
    ROW,
    NoiseSource,
    Sample,
    UnpairedError,
    outermost,
    sources,
)
from nnassay.stats._estimate import TAIL, Estimate, Student, VarianceTerm, plural
from nnassay.stats._variance import Spread, Variance, combined

_RESAMPLES = 4000
_CLUSTERED = ", with the design effect of clusters"


def mean(sample: Sample) -> Estimate:
    """An arm's mean."""
    return _estimate(sample.mean, [sample], sources(sample))


def difference(first: Sample, second: Sample) -> Estimate:
    """The first arm's mean minus the second's.

    Raises:
        UnpairedError: The arms share some of their seeds or items and not others.
    """
    return _estimate(first.mean - second.mean, [first, second], sources(first, second))


def stratified(
    pairs: Sequence[tuple[Sample, Sample]],
    weights: Sequence[float],
    *,
    random: bool,
    same_items: bool = False,
) -> Estimate:
    """The weighted mean of each stratum's difference.

    Strata have their own items. A seed, draw or cluster that several of them share moves them
    together, and so is counted once.

    Args:
        random: Whether the strata are a sample of their kind, so that their spread is noise too.
        same_items: Whether items of one name, or unnamed rows in one place, are shared too.
    """
    if _share_clusters([first for first, _ in pairs]):
        shared = partial(replace, shares_clusters=True)
        pairs = [(shared(first), shared(second)) for first, second in pairs]
    gaps = np.array([first.mean - second.mean for first, second in pairs])
    value, count = float(np.dot(weights, gaps)), len(pairs)
    parts, scores = defaultdict(list), []
    for weight, gap, arms in zip(weights, gaps.tolist(), pairs, strict=True):
        found = sources(*arms)
        if not random and (lack := _without_interval(value, arms, found)):
            return replace(lack, method=f"{lack.method} in a stratum")
        for source in outermost(found, arms):
            if source.n > 1:
                parts[source.name, source.side].append((weight, source))
        if not random and all(arm.is_rate for arm in arms) and (score := _score(gap, arms, found)):
            scores.append((weight, score))
    # The strata's spread already holds the noise that each has to itself.
    shares = [(own, _recurs(own, same_items=same_items)) for own in parts.values()]
    terms = [_pooled(own, recurs=recurs) for own, recurs in shares if not random or recurs]
    if random:
        terms.insert(0, NoiseSource("stratum", gaps, np.arange(count)).term)

    def of_items(truth: float) -> float:
        return sum(w * w * own.variance(own.value + truth - value) for w, own in scores)

    kind = "t interval" if random else "stratified t interval"
    if not any(term.variance for term in terms):
        if len(scores) < count:
            return Estimate(value, count, "stratum", "no interval, as no value varies")
        n, unit = sum(own.n for _, own in scores), scores[0][1].unit
        method = f"stratified score interval over {plural(unit)}{_suffix(s for _, s in scores)}"
        return Estimate(value, n, unit, method, of_items, limits=(-1, 1))
    spread = combined(terms)
    method = _method(kind, terms, spread, approximate=not random)
    estimate = _of_terms(value, terms, spread, method)
    if len(scores) < count:
        return estimate
    return _no_narrower(
        replace(estimate, limits=(-1, 1)), of_items, Student(), [s for _, s in scores]
    )


def share_of_gain(
    arm: Sample, reference: Sample, baseline: Sample, unit: str
) -> tuple[float, float, float] | None:
    """`(arm - baseline) / (reference - baseline)` and its 95% interval, by cluster bootstrap.

    Returns:
        The share, low and high. None when the reference's gain is not shown to be above zero,
        since the ratio then has no finite interval.
    """
    whole = difference(reference, baseline)
    if whole.p_above(0) > TAIL:
        return None
    means = [sample.means[unit] for sample in (arm, reference, baseline)]
    if not all(
        np.array_equal(each.labels(unit), arm.labels(unit)) for each in (reference, baseline)
    ):
        raise UnpairedError(f"they hold different {unit}s")
    gains = np.stack([means[0] - means[2], means[1] - means[2]], axis=1)
    if (groups := arm.groups(unit)) is not None:
        places = np.unique(groups, return_inverse=True)[1]
        gains = np.stack([np.bincount(places, column) for column in gains.T], axis=1)
    distinct, counts = np.unique(gains, axis=0, return_counts=True)
    weights = np.random.default_rng(0).multinomial(len(gains), counts / len(gains), _RESAMPLES)
    sums = weights @ distinct
    sums = sums[sums[:, 1] > 0]
    low, high = np.quantile(sums[:, 0] / sums[:, 1], [TAIL, 1 - TAIL])
    part = difference(arm, baseline)
    if low == high and part.variance_at is not None:
        # Resampling units that all agree shows no spread; the gain's own interval does.
        low, high = np.array(part.interval) / whole.value
    return part.value / whole.value, float(low), float(high)


def _estimate(value: float, arms: Sequence[Sample], found: list[NoiseSource]) -> Estimate:
    if lack := _without_interval(value, arms, found):
        return lack
    noise = outermost(found, arms)
    if all(arm.is_rate for arm in arms) and (score := _score(value, arms, found)):
        if not any(s.variance for s in noise if s.name not in (score.unit, DRAW)):
            return score
        student = replace(_student(value, arms, noise), discordant=score.discordant)
        return _no_narrower(student, score.variance, score.student, [score])
    if not any(source.variance for source in noise):
        # A difference that is the same in every unit would have an interval of no width.
        noise = outermost([source for arm in arms for source in sources(arm)], arms)
    if not any(source.variance for source in noise):
        # A single arm's sign test counts the scarcest unit, which is the cautious choice.
        alone = len(arms) == 1
        source = min(noise, key=lambda each: each.n) if alone else noise[0]
        method = f"no interval, as every {source.name} gives the same value"
        return Estimate(value, source.n, source.name, method, unanimous=alone)
    return _student(value, arms, noise)


def _without_interval(
    value: float, arms: Sequence[Sample], found: list[NoiseSource]
) -> Estimate | None:
    if not all(arm.means for arm in arms):
        lone = "repeats of one run only" if any(arm.repeats for arm in arms) else "a single row"
        return Estimate(value, 1, ROW, f"no interval, as an arm has {lone}")
    if any(source.n == 1 for source in found):
        return Estimate(value, 1, "cluster", "no interval, as all items lie in one cluster")
    return None


def _student(value: float, arms: Sequence[Sample], noise: list[NoiseSource]) -> Estimate:
    """The t interval. For a rate, it is at least Wilson's at the effective number of items."""
    terms = [source.term for source in noise] + _variance.interactions(noise, arms)
    spread = combined(terms, first_edition=arms[0].first_edition)
    of_rates = all(arm.is_rate for arm in arms)
    kind = "Wilson-shaped t interval" if of_rates and len(arms) == 1 else "t interval"
    if len({source.name for source in noise}) == 1 and len(arms) > 1:
        kind = f"Welch's {kind}" if len(noise) > 1 else kind
        kind = f"paired {kind}" if len(noise) == 1 and noise[0].paired else kind
    estimate = _of_terms(value, terms, spread, _method(kind, terms, spread))
    if not of_rates:
        return replace(estimate, skew=max(noise, key=lambda source: source.variance).skew)
    if len(arms) == 1:
        estimate = replace(estimate, variance_at=_variance.over_seeds(value, spread.variance))
    return replace(estimate, limits=_limits(arms))


def _of_terms(value: float, terms: list[VarianceTerm], spread: Spread, method: str) -> Estimate:
    largest = max((term for term in terms if term.n), key=lambda term: term.variance)
    n, unit = int(largest.n), largest.units[0]
    if not math.isfinite(value + spread.variance):
        return Estimate(value, n, unit, "no interval, as the values are too large to square")
    return Estimate(
        value, n, unit, method, lambda _: spread.variance, spread.student, terms=tuple(terms)
    )


def _method(
    kind: str, terms: list[VarianceTerm], spread: Spread, *, approximate: bool = False
) -> str:
    """The report's methods paragraph reads this name, and cites what it finds there."""
    *rest, last = (plural(unit) for unit in dict.fromkeys(t.units[0] for t in terms if t.n))
    method = f"{kind} over {', '.join(rest)}{' and ' if rest else ''}{last}"
    if spread.net:
        method += " less their overlap"
    if spread.student.parts:
        method += ", Cochran and Cox's critical value"
    elif rest or approximate:
        method += ", Satterthwaite's degrees of freedom"
    if "clusters" in (*rest, last):
        method += ", CR2 variance for clusters"
    return method


def _no_narrower(
    estimate: Estimate, least: Variance, student: Student, scores: list[Estimate]
) -> Estimate:
    """A t interval that reaches at least as far as the score interval of its items."""
    # Puts the items' variance on the seeds' degrees of freedom, at which it gives the same ends.
    factor = (student.critical() / estimate.student.critical()) ** 2
    floor = f"the {scores[0].unit}s' score interval{_suffix(scores)}"
    return replace(
        estimate,
        method=f"{estimate.method}, no narrower than {floor}",
        variance_at=lambda truth: max(estimate.variance(truth), factor * least(truth)),
    )


def _suffix(scores: Iterable[Estimate]) -> str:
    return _CLUSTERED if any(_CLUSTERED in score.method for score in scores) else ""


def _score(value: float, arms: Sequence[Sample], found: list[NoiseSource]) -> Estimate | None:
    """The score interval over the finest unit, with any draws; None where its design has none."""
    unit = next((each.unit for each in reversed(found) if each.unit != DRAW), DRAW)
    grouped = [source for source in found if source.unit == unit]
    finest = [replace(source, groups=None) for source in grouped]
    draws = [source for source in found if source.unit == DRAW != unit and source.variance]
    values, discordant = finest[0].values, None
    if len(arms) == 1:
        name, model = "Wilson interval", _variance.wilson(values)
    elif finest[0].paired:
        name, model = "Tango's paired score interval", _variance.tango(values)
        if all(len(arm.values) == len(values) for arm in arms):
            discordant = int((values > 0).sum()), int((values < 0).sum())
    elif len(finest) == 2 and not finest[1].borrowed:
        name, model = "Newcombe's score interval", _variance.newcombe(values, finest[1].values)
    else:
        return None
    extra, inflation, suffix = sum(source.variance for source in draws), 1.0, ""
    if clustered := [source for source in grouped if source.groups is not None]:
        inflation, suffix = max(source.design_effect for source in clustered), _CLUSTERED
        if not any(source.variance for source in grouped):
            finest, unit = grouped, "cluster"
    largest = max([*finest, *draws], key=lambda source: source.variance)
    terms = tuple(source.term for source in (*finest, *draws))
    student = combined(terms, first_edition=arms[0].first_edition).student if draws else Student()
    return Estimate(
        value,
        (finest[0] if largest.unit == DRAW else largest).n,
        unit,
        f"{name} over {unit}s{', with the variance of draws added' if draws else ''}{suffix}",
        lambda truth: inflation * model(truth) + extra,
        student,
        _limits(arms),
        terms=terms,
        discordant=discordant,
    )


def _limits(arms: Sequence[Sample]) -> tuple[float, float]:
    return (0.0, 1.0) if len(arms) == 1 else (-1.0, 1.0)


def _share_clusters(strata: Sequence[Sample]) -> bool:
    own = [np.unique(s.clusters[s.clusters >= 0]) for s in strata if s.clusters is not None]
    return bool(own) and len(np.unique(np.concatenate(own))) < sum(map(len, own))


def _recurs(parts: list[tuple[float, NoiseSource]], *, same_items: bool) -> bool:
    """Whether strata share any label of this unit."""
    labels = np.concatenate([source.influence[0] for _, source in parts])
    return (same_items or parts[0][1].name not in (ITEM, ROW)) and len(np.unique(labels)) < len(
        labels
    )


def _pooled(parts: list[tuple[float, NoiseSource]], *, recurs: bool) -> VarianceTerm:
    """One unit's noise in a weighted mean over strata."""
    name = parts[0][1].name
    variances = [weight**2 * source.variance for weight, source in parts]
    total, n = sum(variances), sum(source.n for _, source in parts)
    own = zip(variances, parts, strict=True)
    df = 1 / sum((v / total) ** 2 / source.df for v, (_, source) in own) if total else n - 1
    if not recurs:
        return VarianceTerm((name,), total, df, n)
    labels = np.concatenate([source.influence[0] for _, source in parts])
    moves = np.concatenate([weight * source.influence[1] for weight, source in parts])
    sums = np.bincount(np.unique(labels, return_inverse=True)[1], moves)
    # Strata that move as one have no more freedom than each has alone.
    freedom = max(source.df / (source.n - 1) for _, source in parts) * (len(sums) - 1)
    variance = float(sums @ sums)
    return VarianceTerm(
        (name,), variance if variance > 1e-24 * total else 0.0, min(df, freedom), len(sums)
    )
