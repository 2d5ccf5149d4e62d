"""A network of one input and one output, evaluated in a stated order of rounding."""

from collections.abc import Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from nnassay._errors import InputError
from nnassay.studies.floating_point._constructions import banded, silenced, through
from nnassay.studies.floating_point._evaluator import ACTIVATIONS, Array, Unit, trace

if TYPE_CHECKING:
    import torch


MOST_POINTS = 1000
MOST_BANDS = 24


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
        return cls(through(unit, x, v, g, y), activation=activation, dtype=dtype)._meeting(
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
        network = cls(banded(unit, g, lowest, float(limit)), activation=activation, dtype=dtype)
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
        layers = silenced(unit, self.layers, x)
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
