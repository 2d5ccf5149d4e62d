"""A record of every operation of a run, with the line and the module that called it."""

import linecache
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from nnassay.numerics._ops import Op, Traits, in_backward, tensors_in, traits
from nnassay.numerics._shadows import WIDE

Edge = tuple[Any, int]
"""An autograd node and which of its outputs; for a leaf, the tensor's id and 0."""

_TORCH = str(Path(torch.__file__).parent / "_")[:-1]
_OURS = str(Path(__file__).parent)
# The files that call the user's function.
_ENTRIES = [str(Path(_OURS, name)) for name in ("backward/_problem.py", "forward/_computation.py")]


@dataclass(frozen=True)
class CallSite:
    """A line of the user's.

    Attributes:
        module: The path of the innermost module that was running.
        function: The function of torch's that the line called, if it is written in Python.
    """

    file: str = ""
    line: int = 0
    module: str = ""
    function: str = ""

    def __str__(self) -> str:
        parts = [f"module {self.module}"] if self.module else []
        if self.file:
            code = linecache.getline(self.file, self.line).strip()
            parts.append(f"{Path(self.file).name}:{self.line}" + (f" `{code}`" if code else ""))
        return ", ".join(parts)


def call_site(paths: Mapping[nn.Module, str]) -> CallSite:
    """The innermost line that is neither torch's nor ours, within the function being checked."""
    file, line, module, function = "", 0, "", ""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename not in _ENTRIES and not (file and module):
        code = frame.f_code
        if not module and code.co_name in ("forward", "_call_impl"):
            owner = frame.f_locals.get("self")
            module = paths.get(owner, "") if isinstance(owner, nn.Module) else ""
        if not file and not code.co_filename.startswith((_TORCH, _OURS)):
            file, line = code.co_filename, frame.f_lineno
        elif not file and not function and code.co_filename.endswith("functional.py"):
            function = code.co_name
        frame = frame.f_back
    return CallSite(file, line, module, function)


@dataclass(eq=False)
class Value:
    """A tensor as it was when an operation read or wrote it, and its shadow.

    Attributes:
        sources: The results that had been written to its storage by then, the latest last.
        step: The operation whose result it is.
    """

    real: Tensor
    shadow: Tensor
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
    place: CallSite
    node: Any
    sequence: int
    inputs: list[Value]
    outputs: list[int] = field(default_factory=list)

    @property
    def name(self) -> str:
        name, function = self.traits.name.lstrip("_"), self.place.function
        if name == "lift_fresh":
            return "result from outside PyTorch's operations"
        return name if function in name else f"{function} ({name})"

    def __str__(self) -> str:
        return self.name + (f" ({self.place})" if str(self.place) else "")


class Tape:
    """Holds tensors by reference, and copies one only when it is about to be overwritten.

    Args:
        readable: Turns a shadow into plain float64 values.
        edges: Whether to note each tensor's place in the autograd graph.
    """

    def __init__(
        self,
        paths: Mapping[nn.Module, str],
        readable: Callable[[Tensor], Tensor] = lambda shadow: shadow,
        *,
        edges: bool = False,
    ) -> None:
        self.steps: list[Step] = []
        self.results: dict[Step, list[Value]] = {}
        self._paths, self._readable, self._edges = paths, readable, edges
        self._written: dict[Any, list[Value]] = defaultdict(list)
        self._exposed: dict[Any, list[Value]] = defaultdict(list)

    def value(self, real: Tensor, shadow: Tensor) -> Value:
        edge = None
        if self._edges and real.requires_grad:
            edge = (real.grad_fn or id(real), real.output_nr)
        storage = _storage(real)
        value = Value(real, self._readable(shadow), id(real), edge, tuple(self._written[storage]))
        self._exposed[storage].append(value)
        return value

    def before(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        pairs: list[tuple[Tensor, Tensor]],
    ) -> Step:
        """Starts the record of an operation whose float arguments and their shadows are `pairs`."""
        step = Step(
            op=op,
            traits=traits(op),
            plain=[None if isinstance(each, Tensor | list) else each for each in args],
            options={key: each for key, each in kwargs.items() if not isinstance(each, Tensor)},
            selects=any(each.dtype not in WIDE for each in tensors_in(args)),
            place=call_site(self._paths),
            node=in_backward(),
            sequence=torch._C._autograd._get_sequence_nr(),
            inputs=[self.value(*pair) for pair in pairs],
        )
        for position, name in step.traits.written:
            for target in tensors_in(args[position] if position < len(args) else kwargs.get(name)):
                self.before_writing(target)
        self.steps.append(step)
        return step

    def before_writing(self, tensor: Tensor) -> None:
        self._copy(_storage(tensor))

    def outlive(self, restored: Container[Any]) -> None:
        """Keeps what the run wrote to these storages, which are about to be put back."""
        for storage in [each for each, made in self._written.items() if made and each in restored]:
            self._copy(storage)

    def _copy(self, storage: Any) -> None:
        for value in self._exposed.pop(storage, ()):
            value.real, value.shadow = value.real.detach().clone(), value.shadow.clone()

    def before_reshaping(self, tensor: Tensor) -> None:
        """The record keeps the shape that the tensor has now, as `stft` transposes in place."""
        for value in self._exposed[_storage(tensor)]:
            if value.real is tensor:
                value.real = tensor.view_as(tensor)

    def after(self, step: Step, real: Tensor, shadow: Tensor) -> None:
        value = self.value(real, shadow)
        value.step = step
        step.outputs.append(value.identity)
        self.results.setdefault(step, []).append(value)
        self._written[_storage(real)].append(value)

    def maker(self, node: Any) -> Step:
        """The forward operation that an autograd node differentiates."""
        found = bisect_right(self.steps, node._sequence_nr(), key=lambda step: step.sequence)
        return self.steps[min(found, len(self.steps) - 1)]

    def named(self, node: Any) -> tuple[str, CallSite]:
        """The operation that an autograd node stands for, and where it is in the user's code."""
        step = self.maker(node)
        if not isinstance(node, BackwardCFunction):
            return step.name, step.place
        function = node._forward_cls  # type: ignore[attr-defined]
        code = function.backward.__code__
        place = CallSite(code.co_filename, code.co_firstlineno, step.place.module)
        return f"{function.__name__}.backward", place


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout is torch.strided else id(tensor)
