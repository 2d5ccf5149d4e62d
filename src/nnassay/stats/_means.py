"""A mean, or a difference of means, with the interval that fits its design.

The variance is the sum over the sources of noise, with Satterthwaite's degrees of freedom.
That one rule gives the one-sample, the paired and Welch's t interval, and the crossed one.
For rates, the items' share of the variance moves with the value under test, which gives the
score intervals and keeps an interval from closing up at 0 or 1.
"""

import math
from collections.abc import Callable

from nnassay.stats import _rates
from nnassay.stats._design import DRAW, Sample, Source, outermost, sources
from nnassay.stats._estimate import Estimate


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
    units = _units(noise)
    if len(units) > 1:
        method = f"t interval over {_listed(units)}, Satterthwaite's degrees of freedom"
    elif len(noise) > 1:
        method = f"Welch's t interval over {units[0]}s"
    else:
        method = f"{'paired ' if noise[0].paired else ''}t interval over {units[0]}s"
    largest = max(noise, key=lambda source: source.variance)
    df = _satterthwaite(noise)
    return Estimate(value, len(largest.values), largest.unit, method, lambda _: variance, df)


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
    extra = sum(source.variance for source in others)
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
        lambda truth: model(truth) + extra,
        _satterthwaite([*finest, *others]) if others else math.inf,
        limits=(0.0, 1.0) if len(arms) == 1 else (-1.0, 1.0),
    )


def _satterthwaite(noise: list[Source]) -> float:
    total = sum(source.variance for source in noise)
    return 1 / sum((source.variance / total) ** 2 / (len(source.values) - 1) for source in noise)


def _units(noise: list[Source]) -> list[str]:
    return list(dict.fromkeys(source.unit for source in noise))


def _listed(units: list[str]) -> str:
    return " and ".join(f"{unit}s" for unit in units)
