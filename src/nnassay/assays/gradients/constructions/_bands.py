"""Theorem 3.2: the value 0, and a gradient that is prescribed on each octave of the upstream y.

The chain rule makes a gradient proportional to y. Underflow does not. In backward order:

1. Unit j scales y so that it underflows exactly when |y| is at most edge j.
2. Layers of gain 21/32 drive whatever is left down to the smallest subnormal, which they keep.
3. Differences of neighbouring units leave that number in y's own band, and zero elsewhere.
4. Powers of two amplify it exactly.
5. Each band's weight gives its gradient, through a tap.
"""

import math

import numpy as np

from nnassay.assays.gradients.constructions._units import Array, Layer, Unit, power_above

_GAIN = 21 / 32


def banded(unit: Unit, gradients: Array, lowest: int, bound: float) -> list[Layer]:
    count, limits = len(gradients), np.finfo(unit.dtype)
    edges, epsilon = np.eye(count + 1), unit.erased_weight(bound)
    # How many of the smallest subnormal a product may be, and still vanish after the slope.
    vanishing = 0.5 if unit.d0 == 1 else 2.5
    # Large enough that the band weights vanish in the forward pass.
    height = power_above(float(np.abs(gradients).max()) or 1) * 2.0 ** (unit.p + 5) / epsilon
    rise = round(math.log2(height)) - (limits.minexp - unit.p)
    steps = [min(unit.p, rise - done) for done in range(0, rise, unit.p)]
    backward = [
        np.diag(2.0 ** (count // 2 - np.arange(count + 1))) / unit.d0,
        edges * vanishing * 2.0 ** (limits.minexp + 2),
        *[edges * _GAIN / unit.d0] * _layers_to_settle(unit, count),
        (np.eye(count + 1, count) - np.eye(count + 1, count, -1)) / unit.d0,
        *(np.eye(count) * 2.0**step / unit.d0 for step in steps),
    ]
    bands = gradients[:, None].astype(np.float64) / (height * epsilon * unit.d0)
    output = np.full((1, count + 1), 2.0 ** -(lowest + count // 2 + unit.p + 2) / unit.d0)
    return [
        (np.array([[epsilon]]), np.array([unit.zt])),
        unit.link(bands, before=unit.at),
        *map(unit.link, reversed(backward)),
        (output, -unit.a0 * output.sum(axis=1)),
    ]


def _layers_to_settle(unit: Unit, count: int) -> int:
    """Counted on multiples of the smallest subnormal, with two to spare for double rounding."""
    multiple, layers = 2**count, 2
    while multiple > 1:
        multiple, layers = round(round(multiple * _GAIN / unit.d0) * unit.d0), layers + 1
    return layers
