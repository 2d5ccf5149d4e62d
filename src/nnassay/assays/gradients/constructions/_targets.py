"""Theorem 3.1: any values and any unrelated gradients at a set of points, in 9 layers.

| layer | units for each point |
|---|---|
| 1 | two comparators of x with the point, after two taps H and L that all points share |
| 2 | the comparators sharpened, and the taps times wH and wL |
| 3 | an indicator of the point, and a carrier that joins the taps |
| 4 | a gate, which is live at the point alone |
| 5-8 | links of gain A, which make wH and wL so small that they vanish in the forward pass |
| 9 | the value |

wH brings the gradient to within a rounding of its target, and wL adds what is left.
"""

import numpy as np
from scipy.linalg import block_diag

from nnassay._errors import InputError
from nnassay.assays.gradients.constructions._evaluator import trace
from nnassay.assays.gradients.constructions._units import Array, B, Layer, Unit, power_above


def through(unit: Unit, x: Array, values: Array, gradients: Array, upstream: Array) -> list[Layer]:
    epsilon = unit.erased_weight(float(np.abs(x).max()))
    gaps = np.abs(x[:, None].astype(np.float64) - x) + np.diag(np.full(len(x), np.inf))
    targets = zip(*(each.tolist() for each in (x, values, gradients, upstream)), strict=True)
    lanes = [
        _lane(unit, point, min(gap, B), value, _gain(unit, epsilon, value, gradient, y))
        for (point, value, gradient, y), gap in zip(targets, gaps.min(axis=1).tolist(), strict=True)
    ]
    layers = [(unit.rounded(w), unit.rounded(b)) for w, b in _side_by_side(unit, epsilon, lanes)]
    own = np.arange(len(x))
    high, low = 4 * own + 2, 4 * own + 3
    arriving = trace(layers, unit, x, upstream).signals[2][own, high]
    weights, biases = layers[1]
    with np.errstate(all="ignore"):
        wanted = gradients / unit.rounded(epsilon * unit.d0)
        weights[high, 0] = np.where(wanted == 0, 0, wanted / arriving)
        weights[low, 1] = np.where(
            wanted == 0, 0, (wanted - arriving * weights[high, 0]) / arriving
        )
        biases[high], biases[low] = (
            unit.z0 - unit.at * weights[i, j] for i, j in ((high, 0), (low, 1))
        )
    return layers


def _gain(unit: Unit, epsilon: float, value: float, gradient: float, y: float) -> float:
    ratio = abs(gradient / y / (value or 1)) if gradient else 0
    if unit.z0 == 0:
        links = 4 if unit.a0 else 3
        return max(4 * B, power_above((ratio / epsilon / unit.d0**8) ** (1 / links)))
    gain = max(2, power_above((ratio * B * 2 ** (unit.p + 4) / epsilon) ** (1 / 4)))
    if gain > 2**unit.p:
        raise InputError(
            f"A gradient of {gradient:g} is too large for {unit.activation} in {unit.dtype}, "
            f"beside a value of {value:g} and an upstream gradient of {y:g}. Use float64 or tanh."
        )
    return gain


def _lane(unit: Unit, point: float, gap: float, value: float, gain: float) -> list[Layer]:
    """One point's layers. The second takes the comparators alone, until the taps are joined on."""
    sharp, z0, a0 = power_above(B / gap), unit.z0, unit.a0
    dull = -4 * B * (unit.mid + 0.25)
    gate = [[4 * B / unit.top, 1]], [z0 - a0 - 4 * B]
    if value == 0:  # A twin without the carrier cancels the value, and leaves the gradient.
        gate = [*gate[0], [4 * B / unit.top, 0]], [*gate[1], z0 - 4 * B]
    each = np.eye(len(gate[1]))
    links = [unit.link(gain * each)] * 4
    if a0 == 0:  # The last link must give a value that the output's weight can scale.
        links[-1] = unit.zt * each, np.full(len(each), unit.zt)
    layers = [
        ([[sharp], [-sharp]], [-sharp * point, sharp * point]),
        (4 * B * np.eye(4, 2), [dull, dull, z0, z0]),
        ([[-2 * B, -2 * B, 0, 0], [0, 0, 1, 1]], [B + 4 * B * unit.lo, z0 - 2 * a0]),
        gate,
        *links,
        (np.array([[value] if value else [1, -1]]) / unit.at, [0]),
    ]
    return [(np.array(w, dtype=np.float64), np.array(b, dtype=np.float64)) for w, b in layers]


def _side_by_side(unit: Unit, epsilon: float, lanes: list[list[Layer]]) -> list[Layer]:
    weights, biases = (
        [[layer[i] for layer in same] for same in zip(*lanes, strict=True)] for i in (0, 1)
    )
    first = np.vstack([[[epsilon]] * 2, *weights[0]]), np.hstack([[unit.zt] * 2, *biases[0]])
    hidden = [
        (block_diag(*w), np.hstack(b)) for w, b in zip(weights[1:-1], biases[1:-1], strict=True)
    ]
    hidden[0] = np.pad(hidden[0][0], ((0, 0), (2, 0))), hidden[0][1]
    return [first, *hidden, (np.hstack(weights[-1]), np.zeros(1))]
