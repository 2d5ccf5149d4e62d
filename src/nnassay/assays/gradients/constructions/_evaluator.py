"""The model of floating point in which the theorems hold.

Each product is rounded. Sums run left to right, with the bias last. The backward pass sums in the
same way, and then multiplies by the slope.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nnassay._errors import InputError
from nnassay.assays.gradients.constructions._units import ACTIVATIONS, Array, Layer, Unit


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
