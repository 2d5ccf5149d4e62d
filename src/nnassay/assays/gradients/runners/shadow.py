"""Runs each operation twice, forward and backward: as it is, and on more precise twins.

The twins follow the real run's random draws, indices and branches, so the two differ by rounding
alone. A branch that the twin would not have taken is logged as a flip.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nnassay.assays.gradients.runners.numbers import Float64, Mode, NoWideForm
from nnassay.assays.gradients.runners.ops import Op, Traits, in_backward, tensors_in, traits
from nnassay.assays.gradients.runners.sums import Sums
from nnassay.assays.gradients.runners.tape import Step, Tape
from nnassay.assays.gradients.runners.twins import WIDE, Twins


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


class Shadow(Mode):
    """The dispatch mode that does so.

    Args:
        departs: Picks the flips at which the twin takes its own branch.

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
        numbers: Float64,
        tape: Tape | None = None,
        departs: Callable[[Flip], bool] | None = None,
    ) -> None:
        super().__init__()
        self.numbers, self.tape, self._departs = numbers, tape, departs
        self.twins = Twins(discrete=departs is not None)
        self.draws: list[Tensor] = []
        self.flips: list[Flip] = []
        self.dtypes: set[torch.dtype] = set()
        self.operations = self.terms = self.work = 0
        self.last_sum = 0.0
        self.sums = Sums()

    def true(self, tensor: Tensor) -> Tensor:
        return self.numbers.readable(self.twins.of(tensor.detach()))

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = traits(op), kwargs or {}
        if kind.inert:
            return op(*args, **kwargs)
        floats: list[Tensor] = []
        wide = [self.twins.widened(each, floats) for each in args]
        options = {key: self.twins.widened(each, floats) for key, each in kwargs.items()}
        step = None
        if self.tape:
            pairs = [(each, self.twins.of(each)) for each in floats]
            step = self.tape.before(op, args, kwargs, pairs)
        if kind.drawn or not (floats or kwargs.get("dtype") in WIDE):
            real = op(*args, **kwargs)
            if kind.drawn:
                self.draws.append(real.clone())
            twin = [each.to(WIDE.get(each.dtype), copy=True) for each in tensors_in(real)]
        elif kind.name == "_local_scalar_dense":
            if args[0].dtype not in WIDE and op(*args) != op(*wide):
                raise NoWideForm("rounding decides which way the Python code goes")
            return op(*args)
        elif kind.random:
            real, twin = self._same_noise(op, args, kwargs, wide, options)
        else:
            real, twin = self._both(op, args, kwargs, wide, options, step)
        for result, its_twin in zip(tensors_in(real), tensors_in(twin), strict=False):
            self._keep(kind, result, its_twin, floats, step)
        return real

    def _both(
        self, op: Op, args: Any, kwargs: Any, wide: list[Any], options: Any, step: Step | None
    ) -> tuple[Any, Any]:
        kind = traits(op)
        if kind.written:  # Both runs may write to one tensor of integers, where the real must win.
            twin = self.numbers.apply(op, wide, options)
            return op(*args, **kwargs), twin
        real = op(*args, **kwargs)
        twin = self.numbers.apply(op, wide, options)
        if kind.branch is not None:
            wide[kind.branch] = args[kind.branch].double()
            led = self.numbers.apply(op, wide, options)
            own, other = (self.numbers.readable(next(tensors_in(each))) for each in (twin, led))
            flipped = (own - other).abs() > 0.1 * self.numbers.readable(wide[0]).abs()
            return real, twin if self._parts(flipped, step) else led
        if kind.stepwise and real.is_floating_point():
            flipped = (self.numbers.readable(twin) - real).abs() > 0.5
            return real, twin if self._parts(flipped, step) else real.to(torch.float64, copy=True)
        return real, twin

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
            twin = self.numbers.apply(op, wide, options)
        return op(*args, **kwargs), twin

    def _keep(
        self, kind: Traits, real: Tensor, twin: Tensor, floats: list[Tensor], step: Step | None
    ) -> None:
        if self._departs and real.shape != twin.shape:
            raise NoWideForm("rounding decides the shape of a tensor")
        if real.dtype not in WIDE:
            follows = any(each.dtype in WIDE for each in floats)
            if follows and real.shape == twin.shape and not kind.random:
                guard = kind.name in ("eq", "ne") and len(floats) == 1
                follows = not self._parts(real != twin, step, guard=guard)
            if self._departs:
                self.twins.pair(real, real.clone() if follows else twin)
            return
        self.twins.pair(real, twin)
        self.dtypes.add(real.dtype.to_real())
        self.operations += not kind.moves
        if not (kind.moves or kind.pointwise):
            self.terms += max((size for each in floats for size in each.shape), default=0)
        self.work += real.numel()
        if self.tape and step:
            self.tape.after(step, real, self.twins.of(real))
        if kind.name in ("sum", "mean") and floats and not in_backward():
            count = floats[0].numel() if kind.name == "mean" else 1
            self.last_sum = floats[0].norm().nan_to_num(0, 0).item() / max(count, 1)
        if in_backward():
            self.sums.note(kind, real, floats)

    def _parts(self, flipped: Tensor, step: Step | None, *, guard: bool = False) -> bool:
        """Logs any flips, and says whether the twin keeps its own branches."""
        if not (count := int(flipped.count_nonzero())):
            return False
        self.flips.append(Flip(count, flipped.numel(), guard, int(flipped.byte().argmax()), step))
        return self._departs is not None and self._departs(self.flips[-1])


def dropped(args: list[Any], kept: Tensor) -> tuple[Tensor, Tensor]:
    """What the fused dropout gives for these arguments, had it drawn this mask."""
    values, rate, training = args
    return values * kept * (1 if training is False or rate == 1 else 1 / (1 - rate)), kept
