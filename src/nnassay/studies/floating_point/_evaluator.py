"""Evaluates an MLP in the model of floating point where the theorems hold, and with no rounding.

Each product is rounded. Sums run left to right, with the bias last. The backward pass sums in the
same way, and then multiplies by the slope.

Every float is a rational with a power of two below the line, so 8,192 bits hold a ReLU network's
sums and products exactly. The other activations are not rational, and are taken to that many bits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import mpmath
import numpy as np
from numpy.typing import NDArray
from scipy import special

from nnassay import InputError

Array = NDArray[Any]
Layer = tuple[Array, Array]
"""Weights of shape (out, in), and biases."""

B = 2.0**11
"""At -B and below, every activation is dead: it has its lowest value, and a slope of exactly 0."""


def _gelu_slope(z: Array) -> Array:
    return special.ndtr(z) + z * np.exp(-z * z / 2) / math.sqrt(2 * math.pi)


def _swish_slope(z: Array) -> Array:
    return special.expit(z) * (1 + z * special.expit(-z))


# The value, the slope, and the name in torch.nn.
ACTIVATIONS: dict[str, tuple[Callable[[Array], Array], Callable[[Array], Array], str]] = {
    "relu": (lambda z: np.maximum(z, 0), lambda z: z > 0, "ReLU"),
    "elu": (lambda z: np.where(z > 0, z, np.expm1(z)), lambda z: np.exp(np.minimum(z, 0)), "ELU"),
    "gelu": (lambda z: z * special.ndtr(z), _gelu_slope, "GELU"),
    "swish": (lambda z: z * special.expit(z), _swish_slope, "SiLU"),
    "sigmoid": (special.expit, lambda z: special.expit(z) * special.expit(-z), "Sigmoid"),
    "tanh": (np.tanh, lambda z: 1 - np.tanh(z) ** 2, "Tanh"),
}


@dataclass(frozen=True)
class Unit:
    """One activation in one format. Each attribute is exact in that format.

    Attributes:
        p: The format's fraction bits.
        lo: The value of a dead unit.
        z0, a0, d0: The input, value and slope of a live unit.
        zt, at: The input and value of a tap, whose value is not zero and whose slope is `d0`.
        top: The value at B.
        mid: The value at 0.
    """

    activation: str
    dtype: np.dtype[Any]
    p: int
    lo: float
    z0: float
    a0: float
    d0: float
    zt: float
    at: float
    top: float
    mid: float

    @classmethod
    def of(cls, activation: str, dtype: object) -> "Unit":
        name, form = str(activation).lower(), str(dtype).removeprefix("torch.")
        name = "swish" if name == "silu" else name
        if name not in ACTIVATIONS:
            raise InputError(
                f"There is no activation '{activation}'. Use {', '.join(ACTIVATIONS)}."
            )
        if form not in ("float32", "float64"):
            raise InputError(f"The dtype cannot be '{dtype}'. Use float32 or float64.")
        p = int(np.finfo(form).nmant)
        # So small that tanh(s) rounds to s, and its slope to 1.
        s = 2.0 ** -(p // 2 + 3)
        points = {
            "sigmoid": (0, 0, 0.5, 0.25, 0, 0.5, 1, 0.5),
            "elu": (-1, 0, 0, 1, s, s, B, 0),
            "tanh": (-1, 0, 0, 1, s, s, 1, 0),
        }.get(name, (0, B, B, 1, B, B, B, 0))
        return cls(name, np.dtype(form), p, *points)

    def erased_weight(self, bound: float) -> float:
        """A tap's weight, at which rounding erases any |x| up to the bound. The slope survives."""
        return 2.0 ** -(self.p + 4) * self.at / power_above(bound or 1)

    def link(self, weights: Array, before: float | None = None) -> Layer:
        """Weights between live units, with the biases that keep them live."""
        return weights, self.z0 - (self.a0 if before is None else before) * weights.sum(axis=1)

    def rounded(self, values: Any) -> Array:
        with np.errstate(over="ignore"):
            return np.array(values, dtype=self.dtype)


def power_above(value: float) -> float:
    """The least power of two that is not below the value."""
    fraction, exponent = math.frexp(value)
    return value if fraction == 0.5 or math.isinf(value) else 2.0 ** (exponent - 1) * 2


@dataclass(frozen=True)
class Trace:
    """One row for each point.

    Attributes:
        states: The input, each hidden layer's values, and the output.
        signals: The gradient at the input, and at each layer's sums.
    """

    states: list[Array]
    signals: list[Array]


def trace(layers: Sequence[Layer], unit: Unit, x: Array, y: Array) -> Trace:
    refuse_flush_to_zero()
    value, slope, _ = ACTIVATIONS[unit.activation]
    states, slopes = [x[:, None]], []
    with np.errstate(all="ignore"):
        for weights, biases in layers[:-1]:
            z = (_in_order(states[-1], weights.T) + biases).astype(np.float64)
            states.append(unit.rounded(value(z)))
            slopes.append(unit.rounded(slope(z)))
        states.append(_in_order(states[-1], layers[-1][0].T) + layers[-1][1])
        signals = [y[:, None]]
        for (weights, _), factor in zip(layers[::-1], [*slopes[::-1], 1], strict=True):
            signals.append(_in_order(signals[-1], weights) * factor)
    return Trace(states, signals[::-1])


def refuse_flush_to_zero() -> None:
    if np.float32(2.0**-126) * np.float32(0.5) == 0:
        raise InputError(
            "The processor is set to flush subnormal numbers to zero, and these networks compute "
            "with them. Call torch.set_flush_denormal(False), and load no library built with "
            "-ffast-math."
        )


def _in_order(rows: Array, weights: Array) -> Array:
    """rows @ weights, term by term. A weight of zero is no connection."""
    total = np.zeros((len(rows), weights.shape[1]), rows.dtype)
    for column, own in zip(rows.T, weights, strict=True):
        used = own.nonzero()[0]
        total[:, used] += column[:, None] * own[used]
    return total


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


def without_rounding(
    layers: Sequence[Layer], activation: str, x: float, y: float
) -> tuple[float, float]:
    """The value at x, and y times the slope."""
    units = [(_mp.mpf(x), _mp.mpf(y))]
    for depth, (weights, biases) in enumerate(layers, start=1):
        sums = []
        for row, bias in zip(weights, biases.tolist(), strict=True):
            terms = [(float(row[i]), units[i]) for i in np.flatnonzero(row)]
            z = _mp.fsum([bias, *(w * value for w, (value, _) in terms)])
            dz = _mp.fsum(w * change for w, (_, change) in terms)
            value, slope = _activated(activation, z) if depth < len(layers) else (z, 1)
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
