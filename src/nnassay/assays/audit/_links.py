"""Checks, in one forward pass, that a model's blocks are a chain."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from nnassay._errors import InputError, blamed_on
from nnassay.assays.audit._chain import Chain, Inputs, logits_of
from nnassay.sites import Site, edit, unwrap

_FIX = "Name blocks that follow one another, in the order in which they run."


def chain_of(
    model: nn.Module, blocks: Sequence[str], inputs: Inputs, *, found: bool = False
) -> tuple[Chain, int]:
    """The chain, and the number of classes.

    Steps without parameters, such as an activation or a pooling, may lie between blocks.

    Args:
        found: Whether the blocks were not named by the user, and so may end with the head.
    """
    seen = _Pass(model, blocks, inputs)
    is_head = seen.left[blocks[-1]].shape == seen.logits.shape and blocks[-1] not in seen.after
    if found and is_head:
        return chain_of(model, blocks[:-1], inputs)
    branches = len(blocks) > 1 and all(seen.is_added(*pair) for pair in pairwise(blocks))
    for before, after in pairwise(blocks):
        feeding = seen.feeding(seen.entered[after])
        if before not in feeding:
            raise InputError(
                f"The blocks are not a chain: '{after}' does not take the output of '{before}'. "
                + _FIX
            )
        if len(feeding) > 1 and not branches:
            raise InputError(
                f"The blocks are not a chain: the output of '{feeding[0]}' reaches '{after}' "
                f"around '{before}'. Name modules that include their skip connections."
            )
        if stranger := seen.after.get(before):
            raise InputError(
                f"The blocks are not a chain: '{stranger}' runs between '{before}' and '{after}'. "
                "Add it to the blocks, or name the modules that hold it."
            )
    if blocks[-1] not in seen.feeding(seen.logits):
        raise InputError(f"The logits do not depend on the output of '{blocks[-1]}'. {_FIX}")
    return Chain(model, blocks, branches), seen.logits.shape[1]


def tried_logits(model: nn.Module, inputs: Inputs) -> Tensor:
    """`logits_of` for a model that has not yet been seen to run."""
    fix = "Give them as its forward takes them."
    with blamed_on(type(model).__name__, fix, when="on the examples"):
        logits = logits_of(model, inputs)
    if (logits >= 0).all() and ((logits.sum(dim=1) - 1).abs() < 1e-2).all():
        raise InputError(
            f"{type(model).__name__} returns probabilities. Give it without its last softmax."
        )
    return logits


class _Pass:
    """A pass whose graph is cut at each block's output.

    Attributes:
        after: For each block, the first module with parameters to run before the next block.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[str], inputs: Inputs) -> None:
        self.entered: dict[str, Tensor] = {}
        self.left: dict[str, Tensor] = {}
        self.after: dict[str, str] = {}
        self._last: str | None = None
        edits = {Site(path, side="input"): partial(self._enter, path) for path in blocks}
        edits |= {Site(path): partial(self._leave, path) for path in blocks}
        with ExitStack() as stack:
            stack.enter_context(edit(model, edits))
            for name, module in unwrap(model).named_modules():
                if next(module.parameters(recurse=False), None) is not None:
                    stack.enter_context(module.register_forward_pre_hook(partial(self._ran, name)))
            self.logits = tried_logits(model, inputs)

    def feeding(self, tensor: Tensor) -> list[str]:
        """The blocks whose outputs reach the tensor without passing through another block."""
        if not tensor.requires_grad:
            return []
        outputs = list(self.left.values())
        found = torch.autograd.grad(tensor.sum(), outputs, allow_unused=True, retain_graph=True)
        return [path for path, each in zip(self.left, found, strict=True) if each is not None]

    def is_added(self, before: str, after: str) -> bool:
        """Whether the model adds the first block's output to its input, to feed the second."""
        state, branch, following = self.entered[before], self.left[before], self.entered[after]
        if not state.shape == branch.shape == following.shape or _same(branch, following):
            return False
        return _same(state + branch, following)

    def _enter(self, path: str, state: Tensor) -> Tensor:
        _check_real(state, "takes", path)
        self.entered[path], self._last = state, None
        return state.clone()

    def _leave(self, path: str, state: Tensor) -> Tensor:
        _check_real(state, "returns", path)
        self.left[path], self._last = state.detach().requires_grad_(), path
        return self.left[path].clone()

    def _ran(self, name: str, *_: object) -> None:
        if self._last is not None:
            self.after.setdefault(self._last, name)


def _check_real(state: Tensor, verb: str, path: str) -> None:
    if not state.is_floating_point():
        raise InputError(
            f"'{path}' {verb} {state.dtype}, which has no gradient. Name only blocks that take and "
            "return floating-point states."
        )


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
