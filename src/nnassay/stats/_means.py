"""A mean, or a difference of means, with the interval that fits its design.

The variance comes from the sources of noise. That one rule gives the one-sample, the paired and
Welch's t interval, and the crossed one. For rates, the variance moves with the value under test,
which gives the score intervals and keeps an interval from closing up at 0 or 1, or passing them.
"""

import math
from dataclasses import replace

from nnassay.stats import _rates
from nnassay.stats._design import DRAW, Sample, Source, outermost, sources
from nnassay.stats._estimate import Estimate
from nnassay.stats._spread import Spread, added, without_overlap


def mean(sample: Sample) -> Estimate:
    """An arm's mean."""
    return _estimate(sample.mean, [sample], sources(sample))


def difference(first: Sample, second: Sample) -> Estimate:
    """The first arm's mean minus the second's.

    Raises:
        UnpairedError: The arms share some of their seeds or items and not others.
    """
    return _estimate(first.mean - second.mean, [first, second], sources(first, second))


def _estimate(value: float, arms: list[Sample], found: list[Source]) -> Estimate:
    if not all(arm.means for arm in arms):
        return Estimate(value, 1, "row", "no interval, as an arm has a single row")
    if any(source.n == 1 for source in found):
        return Estimate(value, 1, "cluster", "no interval, as all items lie in one cluster")
    noise = outermost(found, arms)
    if all(arm.is_rate for arm in arms) and (rate := _of_rates(value, arms, found, noise)):
        return rate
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


def _student(value: float, arms: list[Sample], noise: list[Source]) -> Estimate:
    """The t interval. For a rate, it is at least Wilson's at the effective number of items."""
    units, net = _units(noise), without_overlap(noise, arms)
    variance, df = net or added(noise)
    limits = _limits(arms) if all(arm.is_rate for arm in arms) else None
    is_rate = limits is not None and len(arms) == 1
    method = f"{'Wilson-shaped ' * is_rate}t interval over {_listed(units)}"
    if len(units) > 1:
        method += f"{' less their overlap' if net else ''}, Satterthwaite's degrees of freedom"
    elif len(noise) > 1:
        method = f"Welch's {method}"
    elif noise[0].paired:
        method = f"paired {method}"
    if any(source.groups is not None for source in noise):
        method += ", with CR2 variance and Bell and McCaffrey's degrees of freedom for clusters"
    largest = max(noise, key=lambda source: source.variance)
    variance_at = _rates.over_seeds(value, variance) if is_rate else lambda _: variance
    return Estimate(value, largest.n, largest.name, method, variance_at, df, limits)


def _of_rates(
    value: float, arms: list[Sample], found: list[Source], noise: list[Source]
) -> Estimate | None:
    """The items' score interval or, where seeds or clusters vary, a t interval no narrower."""
    unit = next((each.unit for each in reversed(found) if each.unit != DRAW), DRAW)
    score = _score(value, arms, unit, found)
    if score is None or not any(s.variance for s in noise if s.name not in (unit, DRAW)):
        return score
    student = _student(value, arms, noise)
    own, least = student.variance_at, score.variance_at
    assert own is not None and least is not None
    # Puts the items' variance on the seeds' degrees of freedom, at which it gives the same ends.
    factor = (Spread(1, score.df).reach / Spread(1, student.df).reach) ** 2
    return replace(
        student,
        method=f"{student.method}, no narrower than the {unit}s' score interval",
        variance_at=lambda truth: max(own(truth), factor * least(truth)),
    )


def _score(value: float, arms: list[Sample], unit: str, found: list[Source]) -> Estimate | None:
    """The score interval over this unit, with any draws; None where the unit's design has none."""
    finest = [replace(source, groups=None) for source in found if source.unit == unit]
    draws = [source for source in found if source.unit == DRAW != unit and source.variance]
    if len(arms) == 1:
        name, model = "Wilson interval", _rates.wilson(finest[0].values)
    elif finest[0].paired:
        name, model = "Tango's paired score interval", _rates.tango(finest[0].values)
    elif len(finest) == 2 and not finest[1].lent:
        name, model = "Newcombe's score interval", _rates.newcombe(*(s.values for s in finest))
    else:
        return None
    extra = sum(source.variance for source in draws)
    largest = max([*finest, *draws], key=lambda source: source.variance)
    shown = finest[0] if largest.unit == DRAW else largest
    return Estimate(
        value,
        len(shown.values),
        unit,
        f"{name} over {unit}s{', with the variance of draws added' if draws else ''}",
        lambda truth: model(truth) + extra,
        added([*finest, *draws]).df if draws else math.inf,
        _limits(arms),
    )


def _limits(arms: list[Sample]) -> tuple[float, float]:
    return (0.0, 1.0) if len(arms) == 1 else (-1.0, 1.0)


def _units(noise: list[Source]) -> list[str]:
    return list(dict.fromkeys(source.name for source in noise))


def _listed(units: list[str]) -> str:
    *rest, last = (f"{unit}s" for unit in units)
    return f"{', '.join(rest)} and {last}" if rest else last
