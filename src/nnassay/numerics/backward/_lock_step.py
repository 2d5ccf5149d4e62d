"""Two ways to run a forward and backward pass precisely: in lock step, or wholly in float64."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from nnassay.numerics._arithmetic import Float64, NoPreciseForm
from nnassay.numerics._ops import Mode, Op, Traits, in_backward, tensors_in, traits
from nnassay.numerics._shadows import WIDE, NarrowShadows, ShadowMemory
from nnassay.numerics._tape import Step, Tape


@dataclass(frozen=True)
class Flip:
    """Of `total` branches of one operation, rounding decided `count`.

    Attributes:
        guard: Whether it tests for one exact value, which rounding seldom gives by chance.
        first: The flat index of one of them.
    """

    count: int
    total: int
    guard: bool
    first: int
    step: Step | None


class LockStep(Mode):
    """Runs each operation twice, forward and backward: as it is, and on more precise shadows.

    The shadows follow the real run's random draws, indices and branches, so the two differ by
    rounding alone. A branch that the shadow would not have taken is logged as a flip.

    Args:
        departs: Picks the flips at which the shadow takes its own branch.

    Attributes:
        draws: Each random operation's result, in order.
        dtypes: Of all the results that were computed.
        operations: How many operations computed something.
        terms: The lengths of their sums, added up.
        last_sum: The size of the terms in the forward pass's last sum.
        work: How many numbers they made.
    """

    def __init__(
        self,
        arithmetic: Float64,
        tape: Tape | None = None,
        departs: Callable[[Flip], bool] | None = None,
    ) -> None:
        super().__init__()
        self.arithmetic, self.tape, self._departs = arithmetic, tape, departs
        self.shadows = ShadowMemory(discrete=departs is not None)
        self.draws: list[Tensor] = []
        self.flips: list[Flip] = []
        self.dtypes: set[torch.dtype] = set()
        self.operations = self.terms = self.work = 0
        self.last_sum = 0.0
        self.sums = SummedGradients()

    def true(self, tensor: Tensor) -> Tensor:
        return self.arithmetic.readable(self.shadows.of(tensor.detach()))

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = traits(op), kwargs or {}
        if kind.inert:
            if self.tape and kind.reshapes:
                self.tape.before_reshaping(args[0])
            return op(*args, **kwargs)
        floats: list[Tensor] = []
        wide = [self.shadows.widened(each, floats) for each in args]
        options = {key: self.shadows.widened(each, floats) for key, each in kwargs.items()}
        step = None
        if self.tape:
            pairs = [(each, self.shadows.of(each)) for each in floats]
            step = self.tape.before(op, args, kwargs, pairs)
        if kind.drawn or not (floats or kwargs.get("dtype") in WIDE):
            real = op(*args, **kwargs)
            if kind.drawn:
                self.draws.append(real.clone())
            shadow = [each.to(WIDE.get(each.dtype), copy=True) for each in tensors_in(real)]
        elif kind.name == "_local_scalar_dense":
            if args[0].dtype not in WIDE and op(*args) != op(*wide):
                raise NoPreciseForm("rounding decides which way the Python code goes")
            return op(*args)
        elif kind.random:
            real, shadow = self._same_noise(op, args, kwargs, wide, options)
        else:
            real, shadow = self._both(op, args, kwargs, wide, options, step)
        for result, its_shadow in zip(tensors_in(real), tensors_in(shadow), strict=False):
            self._keep(kind, result, its_shadow, floats, step)
        return real

    def _both(
        self, op: Op, args: Any, kwargs: Any, wide: list[Any], options: Any, step: Step | None
    ) -> tuple[Any, Any]:
        kind = traits(op)
        if kind.written:  # Both runs may write to one tensor of integers, where the real must win.
            shadow = self.arithmetic.apply(op, wide, options)
            return op(*args, **kwargs), shadow
        real = op(*args, **kwargs)
        shadow = self.arithmetic.apply(op, wide, options)
        if kind.branch is not None:
            wide[kind.branch] = args[kind.branch].double()
            led = self.arithmetic.apply(op, wide, options)
            own, other = (
                self.arithmetic.readable(next(tensors_in(each))) for each in (shadow, led)
            )
            flipped = (own - other).abs() > 0.1 * self.arithmetic.readable(wide[0]).abs()
            return real, shadow if self._parts(flipped, step) else led
        if kind.stepwise and real.is_floating_point():
            flipped = (self.arithmetic.readable(shadow) - real).abs() > 0.5
            return real, shadow if self._parts(flipped, step) else real.to(torch.float64, copy=True)
        return real, shadow

    def _same_noise(
        self, op: Op, args: Any, kwargs: Any, wide: list[Any], options: Any
    ) -> tuple[Any, Any]:
        """An operation that mixes draws with its input, such as a fused dropout."""
        if traits(op).name == "native_dropout":
            real = op(*args, **kwargs)
            self.draws.append(real[1])
            return real, dropped(wide, real[1])
        device = next(tensors_in(args)).device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            shadow = self.arithmetic.apply(op, wide, options)
        return op(*args, **kwargs), shadow

    def _keep(
        self, kind: Traits, real: Tensor, shadow: Tensor, floats: list[Tensor], step: Step | None
    ) -> None:
        if self._departs and real.shape != shadow.shape:
            raise NoPreciseForm("rounding decides the shape of a tensor")
        if real.dtype not in WIDE:
            follows = any(each.dtype in WIDE for each in floats)
            if follows and real.shape == shadow.shape and not kind.random:
                guard = kind.name in ("eq", "ne") and len(floats) == 1
                follows = not self._parts(real != shadow, step, guard=guard)
            if self._departs:
                self.shadows.pair(real, real.clone() if follows else shadow)
            return
        self.shadows.pair(real, shadow)
        self.dtypes.add(real.dtype.to_real())
        self.operations += not kind.moves
        if not (kind.moves or kind.pointwise):
            self.terms += max((size for each in floats for size in each.shape), default=0)
        self.work += real.numel()
        if self.tape and step:
            self.tape.after(step, real, self.shadows.of(real))
        if kind.name in ("sum", "mean") and floats and not in_backward():
            count = floats[0].numel() if kind.name == "mean" else 1
            self.last_sum = floats[0].norm().nan_to_num(0, 0).item() / max(count, 1)
        if in_backward():
            self.sums.note(kind, real, floats)

    def _parts(self, flipped: Tensor, step: Step | None, *, guard: bool = False) -> bool:
        """Logs any flips, and says whether the shadow keeps its own branches."""
        if not (count := int(flipped.count_nonzero())):
            return False
        self.flips.append(Flip(count, flipped.numel(), guard, int(flipped.byte().argmax()), step))
        return self._departs is not None and self._departs(self.flips[-1])


def dropped(args: list[Any], kept: Tensor) -> tuple[Tensor, Tensor]:
    """What the fused dropout gives for these arguments, had it drawn this mask."""
    values, rate, training = args
    return values * kept * (1 if training is False or rate == 1 else 1 / (1 - rate)), kept


class SummedGradients:
    """The gradients whose entries are sums of many terms, and do not stand alone.

    Among sums, some entries are near zero by chance and have no right digit. So only the others can
    be held to a tolerance entry by entry.
    """

    def __init__(self) -> None:
        self._sums: WeakSet[torch.UntypedStorage] = WeakSet()
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()

    def __contains__(self, gradient: Tensor) -> bool:
        return gradient.layout is not torch.strided or gradient.untyped_storage() in self._sums

    def note(self, kind: Traits, result: Tensor, floats: list[Tensor]) -> None:
        """Takes each operation of the backward pass."""
        if result.layout is not torch.strided:
            return
        if kind.pointwise and kind.name != "add":
            # A slope that depends on the inputs can spoil one entry. A constant mask cannot.
            varying = [each for each in floats if not self._is_constant(each)]
            summed = len(varying) == 1 and varying[0] in self
        elif kind.moves or kind.name == "add" or len(floats) == 1:
            summed = kind.name == "sum" or any(each in self for each in floats)
        else:
            summed = not kind.name.startswith(("index_", "scatter"))
        self._made.add(result.untyped_storage())
        if summed:
            self._sums.add(result.untyped_storage())

    def _is_constant(self, tensor: Tensor) -> bool:
        return not (
            tensor in self or tensor.requires_grad or tensor.untyped_storage() in self._made
        )


class Float64Run(Mode):
    """Runs a function wholly in float64, on its own branches, and changes none of its tensors.

    Parameters and constants are replaced as each operation reads them, and casts such as `.float()`
    give float64. Random draws are the real run's.
    """

    def __init__(self, draws: Sequence[Tensor], tape: Tape | None = None) -> None:
        super().__init__()
        self.tape, self.shadows = tape, NarrowShadows()
        self._draws, self._arithmetic = deque(draws), Float64()

    def true(self, tensor: Tensor) -> Tensor:
        return self.shadows.of(tensor.detach())

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = traits(op), kwargs or {}
        floats: list[Tensor] = []
        wide = [self.shadows.widened(each, floats) for each in args]
        options = {key: self.shadows.widened(each, floats) for key, each in kwargs.items()}
        step = None
        if self.tape:
            pairs = [(each, self.shadows.of(each)) for each in floats]
            step = self.tape.before(op, args, kwargs, pairs)
        if kind.name == "native_dropout" and self._draws:
            result: Any = dropped(wide, self._draws.popleft())
        else:
            result = self._arithmetic.apply(op, wide, options)
        if kind.drawn and self._draws and self._draws[0].shape == result.shape:
            result.copy_(self._draws.popleft())
        if self.tape and step:
            for each in tensors_in(result):
                if each.dtype in WIDE:
                    self.tape.after(step, each, self.shadows.of(each))
        if kind.name == "_to_copy" and in_backward() and not torch.is_grad_enabled():
            return self._narrow(result, kwargs.get("dtype"))
        return result

    def _narrow(self, result: Tensor, dtype: torch.dtype | None) -> Tensor:
        """Autograd insists on a gradient of its leaf's dtype, so the precise one is its shadow."""
        if dtype not in WIDE or dtype is result.dtype:
            return result
        narrow = result.to(dtype)
        self.shadows.pair(narrow, result)
        return narrow
