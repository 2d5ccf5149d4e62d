"""Runs the user's function wholly in float64, on its own branches, and changes none of its tensors.

Parameters and constants are replaced as each operation reads them, and casts such as `.float()`
give float64. Random draws are the real run's.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nnassay.assays.gradients.runners.numbers import Float64, Mode
from nnassay.assays.gradients.runners.ops import Op, in_backward, tensors_in, traits
from nnassay.assays.gradients.runners.shadow import dropped
from nnassay.assays.gradients.runners.tape import Tape
from nnassay.assays.gradients.runners.twins import WIDE, OnlyNarrow


class Double(Mode):
    def __init__(self, draws: Sequence[Tensor], tape: Tape | None = None) -> None:
        super().__init__()
        self.tape, self.twins = tape, OnlyNarrow()
        self._draws, self._numbers = deque(draws), Float64()

    def true(self, tensor: Tensor) -> Tensor:
        return self.twins.of(tensor.detach())

    def __torch_dispatch__(self, op: Op, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kind, kwargs = traits(op), kwargs or {}
        floats: list[Tensor] = []
        wide = [self.twins.widened(each, floats) for each in args]
        options = {key: self.twins.widened(each, floats) for key, each in kwargs.items()}
        step = None
        if self.tape:
            pairs = [(each, self.twins.of(each)) for each in floats]
            step = self.tape.before(op, args, kwargs, pairs)
        if kind.name == "native_dropout" and self._draws:
            result: Any = dropped(wide, self._draws.popleft())
        else:
            result = self._numbers.apply(op, wide, options)
        if kind.drawn and self._draws and self._draws[0].shape == result.shape:
            result.copy_(self._draws.popleft())
        if self.tape and step:
            for each in tensors_in(result):
                if each.dtype in WIDE:
                    self.tape.after(step, each, self.twins.of(each))
        if kind.name == "_to_copy" and in_backward() and not torch.is_grad_enabled():
            return self._narrow(result, kwargs.get("dtype"))
        return result

    def _narrow(self, result: Tensor, dtype: torch.dtype | None) -> Tensor:
        """Autograd insists on a gradient of its leaf's dtype, so the precise one is its twin."""
        if dtype not in WIDE or dtype is result.dtype:
            return result
        narrow = result.to(dtype)
        self.twins.pair(narrow, result)
        return narrow
