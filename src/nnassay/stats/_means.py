"""A mean, or a difference of means, with the interval that fits its design.

The variance is the sum over the sources of noise, with Satterthwaite's degrees of freedom.
That one rule gives the one-sample, the paired and Welch's t interval, and the crossed one.
For rates, the variance moves with the value under test, which gives the score intervals and
keeps an interval from closing up at 0 or 1, or passing them.
"""

import math
from collections.abc import Callable, Mapping

from nnassay.stats import _rates
from nnassay.stats._design import DRAW, Sample, Source, outermost, sources
from nnassay.stats._estimate import Estimate

# Where the variance of 2 or 3 seeds comes out low by chance, Satterthwaite's rule also gives them
# too little say in the degrees of freedom: beside many items, coverage falls to 87% and 92%.
# These weights bring it to about 93.5% at the worst ratio of variances, as 4 seeds have it.
_WEIGHT_OF_FEW = {2: 8.0, 3: 1.7}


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
    noise = outermost(found, arms)
    silent = not any(source.variance for source in noise)
    clustered = any(source.unit != DRAW for source in found if source.unit not in _units(noise))
    # Seeds with items of their own are judged on their means, unless those all agree.
    if all(arm.is_rate for arm in arms) and (silent or not clustered):
        as_rate = _score(value, arms, found if silent else noise)
        if as_rate:
            return as_rate
    if silent:
        # A difference that is the same in every unit would have an interval of no width.
        noise = outermost([source for arm in arms for source in sources(arm)], arms)
    variance = sum(source.variance for source in noise)
    if not variance:
        # A single arm's sign test counts the scarcest unit, which is the cautious choice.
        alone = len(arms) == 1
        source = min(noise, key=lambda each: len(each.values)) if alone else noise[0]
        method = f"no interval, as every {source.unit} gives the same value"
        return Estimate(value, len(source.values), source.unit, method, unanimous=alone)
    return _student(value, arms, noise, variance)


def _student(value: float, arms: list[Sample], noise: list[Source], variance: float) -> Estimate:
    """The t interval. For a rate, the variance is Wilson's at the effective number of items."""
    units = _units(noise)
    if len(units) > 1:
        method = f"t interval over {_listed(units)}, Satterthwaite's degrees of freedom"
    elif len(noise) > 1:
        method = f"Welch's t interval over {units[0]}s"
    else:
        method = f"{'paired ' if noise[0].paired else ''}t interval over {units[0]}s"
    largest, limits = max(noise, key=lambda source: source.variance), _limits(arms)
    is_rate = limits is not None and len(arms) == 1
    return Estimate(
        value,
        len(largest.values),
        largest.unit,
        f"Wilson interval with the variance of {_listed(units)}" if is_rate else method,
        _rates.in_proportion(value, variance) if is_rate else lambda _: variance,
        _freedom(noise),
        limits,
    )


def _score(value: float, arms: list[Sample], noise: list[Source]) -> Estimate | None:
    """The score interval, where the finest unit holds yes/no outcomes; otherwise None."""
    unit = next((each.unit for each in reversed(noise) if each.unit != DRAW), DRAW)
    finest = [source for source in noise if source.unit == unit]
    others = [source for source in noise if source.unit != unit and source.variance]
    model: Callable[[float], float]
    if len(arms) == 1:
        name, model = "Wilson interval", _rates.wilson(finest[0].values)
    elif finest[0].paired:
        name, model = "Tango's paired score interval", _rates.tango(finest[0].values)
    elif len(finest) == 2 and not finest[1].lent:
        name, model = "Newcombe's score interval", _rates.newcombe(*(s.values for s in finest))
    else:
        return None
    # Rates near 0 or 1 are skewed, which matters over a few seeds and not over many draws.
    skewed = [source for source in others if len(arms) == 1 and source.unit != DRAW]
    moving = _rates.in_proportion(value, sum(source.variance for source in skewed))
    fixed = sum(source.variance for source in others if source.unit not in _units(skewed))
    method = f"{name} over {unit}s"
    if others:
        method += f", with the variance of {_listed(_units(others))} added"
    largest = max([*finest, *others], key=lambda source: source.variance)
    shown = finest[0] if largest.unit == DRAW else largest
    return Estimate(
        value,
        len(shown.values),
        shown.unit,
        method,
        lambda truth: model(truth) + moving(truth) + fixed,
        _freedom([*finest, *others]) if others else math.inf,
        _limits(arms),
    )


def _limits(arms: list[Sample]) -> tuple[float, float] | None:
    if not all(arm.is_rate for arm in arms):
        return None
    return (0.0, 1.0) if len(arms) == 1 else (-1.0, 1.0)


def _freedom(noise: list[Source]) -> float:
    plain = _satterthwaite(noise, {})
    return min(plain, _satterthwaite(noise, _WEIGHT_OF_FEW)) if len(_units(noise)) > 1 else plain


def _satterthwaite(noise: list[Source], weights: Mapping[int, float]) -> float:
    parts = [(len(s.values), s.variance * weights.get(len(s.values), 1)) for s in noise]
    total = sum(variance for _, variance in parts)
    return 1 / sum((variance / total) ** 2 / (n - 1) for n, variance in parts)


def _units(noise: list[Source]) -> list[str]:
    return list(dict.fromkeys(source.unit for source in noise))


def _listed(units: list[str]) -> str:
    return " and ".join(f"{unit}s" for unit in units)
