"""`FloatNetwork`, and its weights for each theorem of arXiv 2605.01702.

The recipes are our own, for a scalar input.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import block_diag

from nnassay import InputError
from nnassay.studies.floating_point._evaluator import (
    ACTIVATIONS,
    Array,
    B,
    Layer,
    Unit,
    power_above,
    trace,
)

if TYPE_CHECKING:
    import torch


MOST_POINTS = 1000
MOST_BANDS = 24
_GAIN = 21 / 32


class FloatNetwork:
    """An MLP from one number to one number, whose values and gradients can be set apart.

    Targets are first rounded to the dtype. Each construction is evaluated before it is returned,
    and is refused unless it meets every target bit for bit.

    Examples:
        >>> import nnassay
        >>> net = nnassay.FloatNetwork.through([1, 2], values=[5, 5], gradients=[-3, 0.25])
        >>> [each.tolist() for each in net.evaluate([1, 2])]
        [[5.0, 5.0], [-3.0, 0.25]]

    Args:
        layers: Each layer's weights, of shape (out, in), and biases.
        activation: `relu`, `elu`, `gelu`, `swish`, `sigmoid` or `tanh`, after all but the last.
        dtype: `float32` or `float64`.
    """

    def __init__(
        self,
        layers: Sequence[tuple[ArrayLike, ArrayLike]],
        *,
        activation: str = "relu",
        dtype: "str | torch.dtype" = "float32",
    ) -> None:
        self._unit = Unit.of(activation, dtype)
        self.layers = [(self._unit.rounded(w), self._unit.rounded(b)) for w, b in layers]
        widths = [1, *(biases.size for _, biases in self.layers[:-1]), 1]
        shapes = [((after, before), (after,)) for before, after in pairwise(widths)]
        if [(w.shape, b.shape) for w, b in self.layers] != shapes:
            raise InputError(
                "The layers do not chain from one input to one output. Give each as weights of "
                "shape (out, in) and biases of shape (out,)."
            )

    @classmethod
    def through(
        cls,
        points: ArrayLike,
        values: ArrayLike,
        gradients: ArrayLike,
        *,
        upstream: ArrayLike = 1.0,
        activation: str = "relu",
        dtype: "str | torch.dtype" = "float32",
    ) -> "FloatNetwork":
        """Nine layers with these values and these gradients (Theorem 3.1; Lemma 3.5 if all are 0).

        Args:
            upstream: The gradient that each point's backward pass starts from.
        """
        unit = Unit.of(activation, dtype)
        x = _numbers(unit, "points", points)
        if len(np.unique(x)) < len(x) or len(x) > MOST_POINTS:
            raise InputError(f"Give at most {MOST_POINTS} points, all different in {unit.dtype}.")
        v, g, y = (
            _numbers(unit, name, each, len(x))
            for name, each in (("values", values), ("gradients", gradients), ("upstream", upstream))
        )
        if g[y == 0].any():
            raise InputError("An upstream gradient of 0 always gives 0. Make that gradient 0 too.")
        return cls(_through(unit, x, v, g, y), activation=activation, dtype=dtype)._meeting(
            x, y, v, g
        )

    @classmethod
    def banded(
        cls,
        gradients: ArrayLike,
        *,
        lowest: int = -12,
        bound: float = 1.0,
        activation: str = "relu",
        dtype: "str | torch.dtype" = "float32",
    ) -> "FloatNetwork":
        """The value 0, and a gradient that depends on the upstream y as you choose (Theorem 3.2).

        For |x| <= bound and 2^(lowest+k) < |y| <= 2^(lowest+k+1), it is sign(y) * gradients[k].
        """
        unit = Unit.of(activation, dtype)
        g = _numbers(unit, "gradients", gradients)
        if len(g) > MOST_BANDS or not (isinstance(lowest, int) and abs(lowest) <= 64):
            raise InputError(f"Give at most {MOST_BANDS} bands, and a whole lowest from -64 to 64.")
        (limit,) = np.abs(_numbers(unit, "bound", bound, 1))
        network = cls(_banded(unit, g, lowest, float(limit)), activation=activation, dtype=dtype)
        edges = unit.rounded(2.0 ** (lowest + np.arange(len(g) + 1)))
        y = np.hstack([np.nextafter(edges[:-1], edges[1:]), edges[1:]])
        return network._meeting(np.repeat([-limit, limit], len(g)), y, 0 * y, np.tile(g, 2))

    def silenced(self, points: ArrayLike) -> "FloatNetwork":
        """The same values, and a gradient of exactly 0 at these points (Lemma 3.4).

        This one depends on the order of sums, so it holds in `evaluate` and may not in torch.
        """
        if len(self.layers) < 3:
            raise InputError("The two lanes need two hidden layers to cross in. Add a layer.")
        unit = self._unit
        x = _numbers(unit, "points", points)
        layers = _silenced(unit, self.layers, x)
        network = FloatNetwork(layers, activation=unit.activation, dtype=str(unit.dtype))
        return network._meeting(x, np.ones_like(x), self.evaluate(x)[0], 0 * x)

    def evaluate(self, x: ArrayLike, upstream: ArrayLike = 1.0) -> tuple[Array, Array]:
        """Each point's value and gradient, with every product rounded and sums left to right."""
        points = _numbers(self._unit, "x", x)
        y = _numbers(self._unit, "upstream", upstream, len(points))
        ran = trace(self.layers, self._unit, points, y)
        return ran.states[-1][:, 0], ran.signals[0][:, 0]

    def to_torch(self) -> "torch.nn.Sequential":
        """Stock `Linear` layers and activations, frozen. They take inputs of shape (n, 1)."""
        import torch
        from torch import nn

        modules: list[nn.Module] = []
        for weights, biases in self.layers:
            linear = nn.Linear(weights.shape[1], len(weights), device="meta")
            linear.weight, linear.bias = (
                nn.Parameter(torch.tensor(each), requires_grad=False) for each in (weights, biases)
            )
            modules += [linear, getattr(nn, ACTIVATIONS[self._unit.activation][2])()]
        return nn.Sequential(*modules[:-1])

    def _meeting(self, x: Array, y: Array, values: Array, gradients: Array) -> "FloatNetwork":
        found = self.evaluate(x, y)
        if len(missed := np.flatnonzero((found[0] != values) | (found[1] != gradients))):
            i = missed[0]
            raise InputError(
                f"The targets at x = {x[i]:g} and y = {y[i]:g} need weights beyond the range of "
                f"{self._unit.dtype}. Use float64, or targets and points nearer to 1 in size."
            )
        return self


def _numbers(unit: Unit, name: str, given: Any, count: int | None = None) -> Array:
    """A row of finite numbers. One number stands for `count` of them."""
    try:
        values = unit.rounded(np.asarray(given, dtype=np.float64)).ravel()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} must be a list or an array of numbers.") from None
    if not len(values) or not np.isfinite(values).all():
        raise InputError(f"{name} must hold one number or more, all finite in {unit.dtype}.")
    if count is not None and len(values) not in (1, count):
        raise InputError(f"{name} has {len(values)} numbers. Give one, or {count}.")
    return np.repeat(values, count // len(values)) if count else values


def _through(unit: Unit, x: Array, values: Array, gradients: Array, upstream: Array) -> list[Layer]:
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


def _silenced(unit: Unit, host: Sequence[Layer], x: Array) -> list[Layer]:
    """Lemma 3.4: the same values, and a gradient of exactly zero.

    Two identical live lanes have the output weights +C and -C. They come first in the output's sum,
    where they cancel before anything is added. They come last in the input gradient's sum, where
    the first absorbs all that the host sent back and the second takes it away.

    C is 2^(p+16), or more if the host is too steep at these points for that to absorb it.
    """
    # The lanes stay close enough to their live point that their slope is near 1.
    entry = np.full((2, 1), 0.25 / power_above(float(np.abs(x).max()) or 1)), np.full(2, unit.z0)
    link = unit.link(np.eye(2) / unit.d0)
    lane = [entry, *[link] * (len(host) - 2), (np.eye(1, 2) / unit.d0, np.zeros(1))]
    own, hosts = (_slopes(unit, each, x) for each in (lane, host))
    needed = power_above(2.0 ** (unit.p + 3) * float((hosts / own).max()))
    c = max(2.0 ** (unit.p + 16), needed)
    layers = [
        (np.vstack([host[0][0], entry[0]]), np.hstack([host[0][1], entry[1]])),
        *((block_diag(w, link[0]), np.hstack([b, link[1]])) for w, b in host[1:-1]),
        (np.hstack([host[-1][0], [[c / unit.d0, -c / unit.d0]]]), host[-1][1]),
    ]
    layers[-2] = np.roll(layers[-2][0], 2, axis=0), np.roll(layers[-2][1], 2)
    layers[-1] = np.roll(layers[-1][0], 2, axis=1), layers[-1][1]
    return layers


def _slopes(unit: Unit, layers: Sequence[Layer], x: Array) -> Array:
    own = [(unit.rounded(w), unit.rounded(b)) for w, b in layers]
    return np.abs(trace(own, unit, x, np.ones_like(x)).signals[0].astype(np.float64))


def _banded(unit: Unit, gradients: Array, lowest: int, bound: float) -> list[Layer]:
    """Theorem 3.2: the value 0, and a gradient that is prescribed on each octave of the upstream y.

    The chain rule makes a gradient proportional to y. Underflow does not. In backward order:

    1. Unit j scales y so that it underflows exactly when |y| is at most edge j.
    2. Layers of gain 21/32 drive whatever is left down to the smallest subnormal, which they keep.
    3. Differences of neighbouring units leave that number in y's own band, and zero elsewhere.
    4. Powers of two amplify it exactly.
    5. Each band's weight gives its gradient, through a tap.
    """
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
