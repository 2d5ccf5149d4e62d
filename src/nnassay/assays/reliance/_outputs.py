"""Watches a model's logits, whatever the metric does with them."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from nnassay.models import logits_in
from nnassay.sites import unwrap

# Of the largest value: above float32's rounding, and below any change that could matter.
_TOLERANCE = 1e-5


@contextmanager
def watched(model: nn.Module) -> Iterator[list[Tensor]]:
    """A sketch of each forward pass: one fixed mix of the logits at each position.

    Whole logits would not fit in memory for a metric that generates text.
    """
    sketches: list[Tensor] = []

    def keep(_: nn.Module, args: Any, output: Any) -> None:
        for logits in _watched_parts(output):
            finite = torch.atleast_2d(logits.float()).nan_to_num(nan=1, posinf=2, neginf=3)
            mix = torch.arange(finite.shape[-1], device=finite.device).cos()
            sketches.append((finite @ mix).flatten().cpu())

    with ExitStack() as stack:
        for module in {model, unwrap(model)}:
            stack.enter_context(module.register_forward_hook(keep))
        yield sketches


def _watched_parts(output: Any) -> list[Tensor]:
    """The logits or, where no part is known for them, every floating-point tensor."""
    if (logits := logits_in(output)) is not None:
        return [logits]
    parts = tree_leaves(output if isinstance(output, Mapping) else getattr(output, "__dict__", ()))
    return [each for each in parts if isinstance(each, Tensor) and each.is_floating_point()]


def differ(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether two lists of tensors differ by more than rounding."""
    if [each.shape for each in first] != [each.shape for each in second]:
        return True
    return any(
        not torch.allclose(a, b, 0, _TOLERANCE * float(a.nan_to_num().abs().max()), equal_nan=True)
        for a, b in zip(first, second, strict=True)
        if a.numel()
    )
