"""The arithmetics in which shadow values are computed: float64, perturbed, and 1,280 bits."""

import math
import operator
from collections.abc import Callable
from functools import cache
from typing import Any

import mpmath
import numpy as np
import torch
from torch import Tensor

from nnassay._errors import first_line
from nnassay.numerics._ops import Mode, Op, tensors_in, traits

MOST_WORK = 60_000
"""Scalar operations, which take a second or two."""

_BOX = 0x7FFD << 48
_mp = mpmath.mp.clone()
_mp.prec = 1280


class NoPreciseForm(Exception):
    """An operation cannot be run in the reference's arithmetic."""


class Float64:
    """PyTorch's own. `eps` is the spacing of an arithmetic's numbers near 1."""

    name = "float64"
    eps = torch.finfo(torch.float64).eps

    def apply(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            raise NoPreciseForm(
                f"{traits(op).name} cannot be run in float64 ({first_line(error)})"
            ) from None

    def readable(self, shadow: Tensor) -> Tensor:
        return shadow


class Perturbed(Float64):
    """Float64 with the last bits of each result disturbed.

    Where float64 itself loses a value, it cannot give the right one. But an answer that moves when
    its last bits do is seen to rest on them.
    """

    def __init__(self) -> None:
        self._count = 0

    def apply(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        result = super().apply(op, args, kwargs)
        kind = traits(op)
        if isinstance(result, Tensor) and result.is_floating_point() and not kind.moves:
            self._count += 1
            # Towards zero, so that a sine or a probability stays in its range.
            result.mul_(1 - (1 + self._count % 3) * self.eps / 2)
        return result


def _total(terms: Any) -> Any:
    """A sum in which what is left of terms that cancel exactly is zero."""
    total = _mp.fsum(terms)
    return 0 if abs(total) < _mp.ldexp(max(map(abs, terms), default=0), -1200) else total


def _variance(terms: Any, correction: float = 1) -> Any:
    mean = _total(terms) / _mp.mpf(len(terms))
    squares = _mp.fsum((term - mean) ** 2 for term in terms)
    return squares / (len(terms) - correction) if len(terms) > correction else None


def _clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = min if min is not None and x < min else x
    return max if max is not None and x > max else x


_NAMED = "exp expm1 log log1p log10 sqrt sin cos tan asin acos atan atan2 erf erfc hypot"
_POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: getattr(_mp, name) for name in _NAMED.split()},
    **{name: getattr(_mp, name) for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
    **{name: getattr(_mp, name) for name in ("sign", "floor", "ceil")},
    **{name: getattr(operator, name) for name in ("neg", "abs", "mul", "pow")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
    "add": lambda a, b, alpha=1: _total([a, b * alpha]),
    "sub": lambda a, b, alpha=1: _total([a, -b * alpha]),
    "rsub": lambda a, b, alpha=1: _total([b, -a * alpha]),
    "div": operator.truediv,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / _mp.sqrt(x),
    "log2": lambda x: _mp.log(x, 2),
    "exp2": lambda x: 2**x,
    "sigmoid": lambda x: 1 / (1 + _mp.exp(-x)),
    "sgn": _mp.sign,
    "relu": lambda x: _clamp(x, 0),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, top: _clamp(x, max=top),
    "maximum": max,
    "minimum": min,
    "isnan": _mp.isnan,
    "isinf": _mp.isinf,
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _total,
    "mean": lambda terms: _total(terms) / _mp.mpf(len(terms)),
    "prod": _mp.fprod,
    "amax": max,
    "amin": min,
    "var": _variance,
}


class Exact(Float64):
    """Arithmetic of 1,280 bits and any exponent, for small cases that float64 cannot settle.

    A shadow is still a float64 tensor. A number that float64 cannot hold is stored in a list, and
    the tensor holds a NaN whose payload is its position there. So every operation that only moves
    values works as it is, and arithmetic alone needs the table below. PyTorch's decompositions
    reduce most other operations to that table.
    """

    name = "1,280-bit arithmetic"
    # Finer than this does not show in the float64 values that it is read as.
    eps = 1e-300

    def __init__(self) -> None:
        self._pool: list[Any] = []
        self._work = 0

    def readable(self, shadow: Tensor) -> Tensor:
        """The nearest float64 values, except that none turns into zero or infinity."""
        if shadow.is_complex() or shadow.layout is not torch.strided:
            raise NoPreciseForm("complex and sparse tensors have no exact form")
        values = [_nearest(each) for each in self._unboxed(shadow).flat]
        return torch.tensor(values, dtype=torch.float64, device=shadow.device).view(shadow.shape)

    def apply(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        kind = traits(op)
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if kind.inert or not any(each.is_floating_point() for each in tensors):
            return op(*args, **kwargs)
        moves = kind.moves or (kind.name == "scatter" and "reduce" not in kwargs)
        if moves and kwargs.get("dtype") in (None, torch.float64):
            return op(*args, **kwargs)
        if (exact := self._computed(op, args, kwargs)) is None:
            return self._decomposed(op, args, kwargs)
        plain = [self.readable(each) if _is_float(each) else each for each in args]
        result = self._boxed(exact, super().apply(op, plain, kwargs))
        return args[0].copy_(result) if kind.written else result

    def _computed(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        name = traits(op).name
        name = f"a{name}" if name in ("max", "min") and len(args) == 1 else name
        if "out" in kwargs or kwargs.get("rounding_mode") or op is torch.ops.aten.var.default:
            return None
        if name in _POINTWISE:
            operands = [self._unboxed(a) if isinstance(a, Tensor) else a for a in args]
            self._spend(np.broadcast(*operands).size)
            each = np.frompyfunc(lambda *x: _real(_POINTWISE[name], x, kwargs), len(args), 1)
            with np.errstate(all="ignore"):
                return each(*operands)
        if name in _REDUCTIONS and args[0].numel():
            terms = self._unboxed(args[0].reshape(args[0].shape or 1))
            dims = np.ravel(args[1] if len(args) > 1 and args[1] is not None else [])
            over = [int(dim) % terms.ndim for dim in dims] or list(range(terms.ndim))
            rows = np.moveaxis(terms, over, range(-len(over), 0))
            self._spend(terms.size)
            size = math.prod(terms.shape[dim] for dim in over)
            # var takes its correction by name, or in its older form as `unbiased`.
            own = [*args[2:3], *([kwargs["correction"]] if "correction" in kwargs else [])]
            own = [each for each in own if name == "var" and each is not None]
            return [_REDUCTIONS[name](list(row), *own) for row in rows.reshape(-1, size)]
        if name in ("mm", "bmm"):
            left, right = self._unboxed(args[0]), self._unboxed(args[1].mT)
            self._spend(left.size * right.shape[-2])
            terms = left[..., None, :] * right[..., None, :, :]
            return [_total(list(row)) for row in terms.reshape(-1, left.shape[-1])]
        return None

    def _decomposed(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        with _Through(self):
            if op in _decompositions():
                return _decompositions()[op](*args, **kwargs)
            result = op.decompose(*args, **kwargs)
        if result is NotImplemented:
            raise NoPreciseForm(f"{traits(op).name} has no exact form")
        return result

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > MOST_WORK:
            raise NoPreciseForm("the case is too large for exact arithmetic")

    def _unboxed(self, tensor: Tensor) -> np.ndarray[Any, Any]:
        values = np.array(tensor.detach().cpu().double().numpy(), order="C")
        numbers = [
            self._pool[bits ^ _BOX] if bits >> 48 == _BOX >> 48 else _mp.mpf(value)
            for value, bits in zip(values.flat, values.view(np.int64).ravel().tolist(), strict=True)
        ]
        return np.array(numbers, dtype=object).reshape(values.shape)

    def _boxed(self, exact: Any, rounded: Tensor) -> Tensor:
        """`rounded` gives the shape, and IEEE's answer wherever there is no real one."""
        values = rounded.cpu().numpy().flatten()
        for i, number in enumerate(np.ravel(np.array(exact, dtype=object))):
            if number is None:
                continue
            if not rounded.is_floating_point() or float(number) == number or _mp.isnan(number):
                values[i] = float(number)
            elif abs(_mp.mag(number)) > 10**6:
                raise NoPreciseForm("a value is too far out of range for exact arithmetic")
            else:
                values.view(np.int64)[i] = _BOX | len(self._pool)
                self._pool.append(number)
        return torch.from_numpy(values).to(rounded.device).view(rounded.shape)


class _Through(Mode):
    """Sends the parts of a decomposed operation to the same arithmetic."""

    def __init__(self, arithmetic: Exact) -> None:
        super().__init__()
        self._arithmetic = arithmetic

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._arithmetic.apply(op, list(args), kwargs or {})


@cache
def _decompositions() -> dict[Op, Callable[..., Any]]:
    from torch._decomp import decomposition_table

    return dict(decomposition_table)


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _real(function: Callable[..., Any], operands: Any, options: dict[str, Any]) -> Any:
    try:
        result = function(*operands, **options)
    except (ZeroDivisionError, ValueError):
        return None
    return None if isinstance(result, _mp.mpc) else result


def _nearest(number: Any) -> float:
    value = float(number)
    if value == 0 and number != 0:
        return math.copysign(math.ulp(0), _mp.sign(number))
    return math.nextafter(value, 0) if math.isinf(value) and _mp.isfinite(number) else value
