"""Finds a fault that a shadow run does not share.

A few of PyTorch's derivatives, such as that of `prod`, take a safer route under a dispatch mode.
So the two backward passes are compared node by node, by hooks.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nnassay.assays.gradients._claims import Blame, Cause
from nnassay.assays.gradients.rounding.errors import dense, distance, largest
from nnassay.assays.gradients.runners.numbers import Float64
from nnassay.assays.gradients.runners.problem import Problem, nodes
from nnassay.assays.gradients.runners.shadow import Shadow
from nnassay.assays.gradients.runners.tape import Tape

_Sent = list[tuple[Any, Any]]


def first_departure(problem: Problem, tolerance: float) -> Blame | None:
    plain: _Sent = []
    shadowed: _Sent = []
    tape = Tape(problem.state.paths)
    with ExitStack() as hooks:
        problem.run(between=partial(_listen, plain, hooks))
        problem.run(Shadow(Float64(), tape), between=partial(_listen, shadowed, hooks))
    for (_, given), (node, safer) in zip(plain, shadowed, strict=False):
        for real, other in zip(given, safer, strict=False):
            if real is None or other is None or real.shape != other.shape:
                continue
            if (
                distance(
                    dense(real), dense(other).to(torch.promote_types(other.dtype, torch.double))
                )
                > tolerance
            ):
                name, place = tape.named(node)
                return Blame(name, str(place), _cause(dense(real), dense(other)))
    return None


def _listen(sent: _Sent, hooks: ExitStack, outputs: list[Tensor]) -> None:
    def note(node: Any, gradients: Any, _: Any) -> None:
        sent.append((node, [None if each is None else each.clone() for each in gradients]))

    for node in nodes(outputs):
        if not hasattr(node, "variable"):
            hooks.enter_context(node.register_hook(partial(note, node)))


def _cause(real: Tensor, other: Tensor) -> Cause:
    if real.isnan().any():
        return Cause.SINGULAR
    if real.isinf().any():
        return Cause.OVERFLOW
    return Cause.UNDERFLOW if largest(real) < largest(other) else Cause.CANCELLATION
