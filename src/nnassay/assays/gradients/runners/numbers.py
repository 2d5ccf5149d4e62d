"""The arithmetic in which a shadow run computes its twins."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from nnassay._errors import first_line
from nnassay.assays.gradients.runners.ops import Op, traits


class NoWideForm(Exception):
    """An operation cannot be run in the reference's arithmetic."""


class Mode(TorchDispatchMode):
    """A dispatch mode that does not import the compiler, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


class Float64:
    """PyTorch's own. `eps` is the spacing of an arithmetic's numbers near 1."""

    name = "float64"
    eps = torch.finfo(torch.float64).eps

    def apply(self, op: Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            raise NoWideForm(
                f"{traits(op).name} cannot be run in float64 ({first_line(error)})"
            ) from None

    def readable(self, twin: Tensor) -> Tensor:
        return twin


class Nudged(Float64):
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
