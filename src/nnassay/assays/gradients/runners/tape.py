"""A record of every operation of a run, kept only when there is a fault to trace."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from nnassay.assays.gradients.runners.ops import Op, Traits, in_backward, tensors_in, traits
from nnassay.assays.gradients.runners.places import Place, here
from nnassay.assays.gradients.runners.twins import WIDE

Edge = tuple[Any, int]
"""An autograd node and which of its outputs; for a leaf, the tensor's id and 0."""


@dataclass(eq=False)
class Value:
    """A tensor as it was when an operation read or wrote it, and its twin.

    Attributes:
        sources: The results that had been written to its storage by then, the latest last.
        step: The operation whose result it is.
    """

    real: Tensor
    twin: Tensor
    identity: int
    edge: Edge | None
    sources: tuple["Value", ...] = ()
    step: "Step | None" = None


@dataclass(eq=False)
class Step:
    """One operation.

    Attributes:
        plain: Its arguments, with None for each tensor and each list.
        selects: Whether it takes a mask or indices.
        node: The autograd node in whose backward pass it ran.
        sequence: How many autograd nodes there were by then.
        outputs: The identities of its results.
    """

    op: Op
    traits: Traits
    plain: list[Any]
    options: dict[str, Any]
    selects: bool
    place: Place
    node: Any
    sequence: int
    inputs: list[Value]
    outputs: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        name, function = self.traits.name.lstrip("_"), self.place.function
        return name if function in name else f"{function} ({name})"


class Tape:
    """Holds tensors by reference, and copies one only when it is about to be overwritten.

    Args:
        readable: Turns a twin into plain float64 values.
        edges: Whether to note each tensor's place in the autograd graph.
    """

    def __init__(
        self,
        paths: Mapping[nn.Module, str],
        readable: Callable[[Tensor], Tensor] = lambda twin: twin,
        *,
        edges: bool = False,
    ) -> None:
        self.steps: list[Step] = []
        self._paths, self._readable, self._edges = paths, readable, edges
        self._written: dict[Any, list[Value]] = defaultdict(list)
        self._exposed: dict[Any, list[Value]] = defaultdict(list)

    def value(self, real: Tensor, twin: Tensor) -> Value:
        edge = None
        if self._edges and real.requires_grad:
            edge = (real.grad_fn or id(real), real.output_nr)
        storage = _storage(real)
        value = Value(real, self._readable(twin), id(real), edge, tuple(self._written[storage]))
        self._exposed[storage].append(value)
        return value

    def before(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        pairs: list[tuple[Tensor, Tensor]],
    ) -> Step:
        """Starts the record of an operation whose float arguments and their twins are `pairs`."""
        step = Step(
            op=op,
            traits=traits(op),
            plain=[None if isinstance(each, Tensor | list) else each for each in args],
            options={key: each for key, each in kwargs.items() if not isinstance(each, Tensor)},
            selects=any(each.dtype not in WIDE for each in tensors_in(args)),
            place=here(self._paths),
            node=in_backward(),
            sequence=torch._C._autograd._get_sequence_nr(),
            inputs=[self.value(*pair) for pair in pairs],
        )
        for position, name in step.traits.written:
            for target in tensors_in(args[position] if position < len(args) else kwargs.get(name)):
                for value in self._exposed.pop(_storage(target), ()):
                    value.real, value.twin = value.real.detach().clone(), value.twin.clone()
        self.steps.append(step)
        return step

    def after(self, step: Step, real: Tensor, twin: Tensor) -> None:
        value = self.value(real, twin)
        value.step = step
        step.outputs.append(value.identity)
        self._written[_storage(real)].append(value)

    def maker(self, node: Any) -> Step:
        """The forward operation that an autograd node differentiates."""
        found = bisect_right(self.steps, node._sequence_nr(), key=lambda step: step.sequence)
        return self.steps[min(found, len(self.steps) - 1)]

    def named(self, node: Any) -> tuple[str, Place]:
        """The operation that an autograd node stands for, and where it is in the user's code."""
        step = self.maker(node)
        if not isinstance(node, BackwardCFunction):
            return step.name, step.place
        function = node._forward_cls  # type: ignore[attr-defined]
        code = function.backward.__code__
        place = Place(code.co_filename, code.co_firstlineno, step.place.module)
        return f"{function.__name__}.backward", place


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout is torch.strided else id(tensor)
