"""The control: the same weights, with no rounding.

Every float is a rational with a power of two below the line, so 8,192 bits hold a ReLU network's
sums and products exactly. The other activations are not rational, and are taken to that many bits.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import mpmath
import numpy as np

from nnassay.studies.floating_point.network import FloatNetwork

_mp = mpmath.mp.clone()
_mp.prec = 8192
# Past this, each activation is within 2^-8192 of its straight tail.
_FAR = 6000


def _logistic(z: Any) -> Any:
    return 1 / (1 + _mp.exp(-z))


def _cdf(z: Any) -> Any:
    return _mp.ncdf(z) if abs(z) < 110 else _mp.mpf(z > 0)


_WITH_SLOPE: dict[str, Callable[[Any], tuple[Any, Any]]] = {
    "relu": lambda z: (z, 1) if z > 0 else (0, 0),
    "elu": lambda z: (z, 1) if z > 0 else (_mp.expm1(z), _mp.exp(z)),
    "gelu": lambda z: (z * _cdf(z), _cdf(z) + z * _mp.npdf(z)),
    "swish": lambda z: (z * _logistic(z), _logistic(z) * (1 + z * _logistic(-z))),
    "sigmoid": lambda z: (_logistic(z), _logistic(z) * _logistic(-z)),
    "tanh": lambda z: (_mp.tanh(z), _mp.sech(z) ** 2),
}


def evaluated(network: FloatNetwork, activation: str, x: float, y: float) -> tuple[float, float]:
    """The value, and y times the slope."""
    units = [(_mp.mpf(x), _mp.mpf(y))]
    for depth, (weights, biases) in enumerate(network.layers, start=1):
        sums = []
        for row, bias in zip(weights, biases.tolist(), strict=True):
            terms = [(float(row[i]), units[i]) for i in np.flatnonzero(row)]
            z = _mp.fsum([bias, *(w * value for w, (value, _) in terms)])
            dz = _mp.fsum(w * change for w, (_, change) in terms)
            value, slope = _activated(activation, z) if depth < len(network.layers) else (z, 1)
            sums.append((value, slope * dz))
        units = sums
    return float(units[0][0]), float(units[0][1])


@lru_cache(maxsize=256)
def _activated(activation: str, z: Any) -> tuple[Any, Any]:
    if abs(z) <= _FAR:
        return _WITH_SLOPE[activation](z)
    if z > 0 and activation not in ("sigmoid", "tanh"):
        return z, 1
    return (1 if z > 0 else -1 if activation in ("elu", "tanh") else 0), 0
