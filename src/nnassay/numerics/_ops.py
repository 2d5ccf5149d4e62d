"""What kind of thing each of PyTorch's operations does, and the base of our dispatch modes."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from nnassay.numerics._internals import TorchDispatchMode

Op = Any
"""One overload of an operation, as a dispatch mode is given it."""

_ALIASES = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "unsafe_chunk"}
_BLANKS = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones"),
}
_MOVES = {
    *("_to_copy", "clone", "copy", "fill", "zero", "full", "full_like", "scalar_tensor"),
    *("cat", "stack", "repeat", "flip", "roll", "constant_pad_nd", "tril", "triu", "diag_embed"),
    *("index", "index_select", "gather", "embedding", "masked_select", "masked_fill", "where"),
    *("select_backward", "slice_backward", "diagonal_backward", "select_scatter", "slice_scatter"),
}
_STEPS = {"sign", "sgn", "floor", "ceil", "round", "trunc", "floor_divide", "heaviside"}
# Derivatives that jump, and the argument that decides on which side of the jump they are taken.
_BRANCHES = {
    **dict.fromkeys(("threshold_backward", "hardtanh_backward", "leaky_relu_backward"), 1),
    **dict.fromkeys(("hardshrink_backward", "softshrink_backward", "_prelu_kernel_backward"), 1),
    **dict.fromkeys(("hardsigmoid_backward", "hardswish_backward"), 1),
    "elu_backward": 5,
}
_SAMPLES = {"bernoulli", "multinomial", "poisson", "binomial", "normal"}


@dataclass(frozen=True)
class Traits:
    """What the dispatch modes need to know of an operation.

    Attributes:
        name: Without the underscore of an in-place form.
        inert: It makes a view, or a tensor that is the same at every precision.
        blank: It makes a tensor of zeros, of ones or of no values yet.
        composite: It has no kernel of its own, and only calls other operations.
        reshapes: It changes its first argument's shape or strides in place.
        moves: It copies values, and computes none.
        stepwise: Its result is piecewise constant.
        branch: The position of the argument that picks the piece of a piecewise derivative.
        random: It uses a random generator.
        drawn: Its result is a random draw, with no gradient passing through.
        written: The positions and names of the arguments that it overwrites.
    """

    name: str
    inert: bool
    blank: bool
    composite: bool
    reshapes: bool
    pointwise: bool
    moves: bool
    stepwise: bool
    branch: int | None
    random: bool
    drawn: bool
    written: tuple[tuple[int, str], ...]


@cache
def traits(op: Op) -> Traits:
    name = op.overloadpacket.__name__.removesuffix("_")
    arguments = op._schema.arguments
    written = tuple((i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.is_write)
    reads = any("Tensor" in str(a.type) and not a.alias_info for a in arguments)
    random = torch.Tag.nondeterministic_seeded in op.tags
    reshapes = torch.Tag.inplace_view in op.tags
    aliases = op.is_view or reshapes or name in _ALIASES
    return Traits(
        name=name,
        inert=aliases or name in _BLANKS,
        blank=name in _BLANKS,
        composite=_has_kernel(op, "CompositeImplicitAutograd") and not _has_kernel(op, "CPU"),
        reshapes=reshapes,
        pointwise=_pointwise(op, name),
        moves=name in _MOVES,
        stepwise=name in _STEPS,
        branch=_BRANCHES.get(name),
        random=random,
        drawn=random and (not reads or name.endswith("_like") or name in _SAMPLES),
        written=written,
    )


def _has_kernel(op: Op, key: str) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )


def _pointwise(op: Op, name: str) -> bool:
    """PyTorch leaves the tag off some in-place forms and some derivatives."""
    plain = getattr(torch.ops.aten, name.removesuffix("_backward"), None)
    forms = (op, getattr(plain, op._overloadname, None))
    return any(form is not None and torch.Tag.pointwise in form.tags for form in forms)


class Mode(TorchDispatchMode):
    """A dispatch mode that does not import the compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors among an operation's arguments or results."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)


def is_overload(op: Op) -> bool:
    """Whether it is an ordinary operation, and not one that takes functions, as `cond` does."""
    return isinstance(op, torch._ops.OpOverload)


def inside_compiled_code() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_name != "compile_wrapper":
        frame = frame.f_back
    return frame is not None


def in_backward() -> Any:
    """The autograd node that is running, if one is."""
    return torch._C._current_autograd_node()
