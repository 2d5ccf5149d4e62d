"""The blocks of a user's model: finds them, checks that they are a chain, and freezes them."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import groupby, pairwise

import torch
from torch import Tensor, nn

from nnassay._errors import InputError, blamed_on
from nnassay.sites import Site, edit, find_module, tensors_hash, unwrap
from nnassay.training._chain import Chain, Inputs, checked_logits

_FIX = "Name blocks that follow one another, in the order in which they run."


def chain_of(
    model: nn.Module, given: str | Sequence[str | nn.Module] | None, inputs: Inputs
) -> tuple[Chain, int]:
    """The chain of the given blocks, or of those that are found; and the number of classes.

    Steps without parameters, such as an activation or a pooling, may lie between blocks.
    """
    blocks = _largest_list(unwrap(model)) if given is None else _paths(model, given)
    seen = _Pass(model, blocks, inputs)
    is_head = seen.left[blocks[-1]].shape == seen.logits.shape and blocks[-1] not in seen.after
    if given is None and is_head:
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


def frozen_baseline(chain: Chain, train: Callable[[nn.Module], object]) -> nn.Module:
    """A fresh copy of the model, which the user's function has trained with frozen blocks."""
    baseline = copy.deepcopy(chain.model)
    _initialize(baseline)
    blocks = [find_module(baseline, path).requires_grad_(False) for path in chain.blocks]

    def hashes() -> list[str]:
        return [tensors_hash(dict(part.named_parameters())) for part in (*blocks, baseline)]

    before = hashes()
    with blamed_on("The function `frozen`", "It gets the baseline, and trains it in place."):
        train(baseline.train())
    after = hashes()
    for path, old, new in zip(chain.blocks, before, after, strict=False):
        if old != new:
            raise InputError(
                f"The function `frozen` changed the frozen block '{path}'. Let it update only the "
                "parameters that have requires_grad."
            )
    if before[-1] == after[-1]:
        raise InputError(
            "The function `frozen` got the baseline and changed none of its parameters. Let it "
            "train, in place, the model that it is given."
        )
    return baseline.eval()


def _initialize(model: nn.Module) -> None:
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.fill_(torch.nan).grad = None
    # A module may set its children's weights again, so it goes after them.
    for module in reversed(list(model.modules())):
        for name in ("reset_parameters", "_reset_parameters"):
            getattr(module, name, lambda: None)()
    for name, parameter in model.named_parameters():
        if parameter.isnan().any():
            raise InputError(
                f"No reset_parameters() initializes '{name}' anew. Train a baseline with frozen "
                "blocks yourself, and give it as `frozen`."
            )


def _paths(model: nn.Module, given: str | Sequence[str | nn.Module]) -> list[str]:
    """The paths of the given blocks, or of a given list's members."""
    if isinstance(given, str):
        members = find_module(model, given)
        if isinstance(members, nn.ModuleList | nn.Sequential):
            return [f"{given}.{name}".lstrip(".") for name in members._modules]
        return [given]
    names = {module: name for name, module in unwrap(model).named_modules()}
    paths = [names.get(each) if isinstance(each, nn.Module) else each for each in given]
    for at, path in enumerate(paths):
        if not isinstance(path, str):
            raise InputError(
                f"Block {at} is no module of the model. Give paths, such as 'blocks.0'."
            )
        if paths.index(path) != at:
            raise InputError(f"The block '{path}' is named twice. Name each once, in order.")
        find_module(model, path)
    if not paths:
        raise InputError("The list of blocks is empty. Name them, or leave `blocks` out.")
    return list(map(str, paths))


def _largest_list(model: nn.Module) -> list[str]:
    """The `ModuleList`, or the run of like siblings, that holds the most parameters."""
    rows = [row for row in _lists(model) if len(row) > 1]
    if not rows:
        raise InputError(
            f"Found no list of blocks in {type(model).__name__}. Name them in order, as in "
            "blocks=['layer1', 'layer2']; model.named_modules() lists the names."
        )
    return max(rows, key=lambda row: sum(_size(model.get_submodule(path)) for path in row))


def _lists(model: nn.Module) -> Iterator[list[str]]:
    for parent, module in model.named_modules():
        children = [(f"{parent}.{name}".lstrip("."), c) for name, c in module.named_children()]
        if isinstance(module, nn.ModuleList):
            yield [path for path, _ in children]
            continue
        weighted = [(path, child) for path, child in children if _size(child)]
        for kind, alike in groupby(weighted, key=lambda each: type(each[1])):
            # A ModuleList is never called, so its members are the candidates.
            if not issubclass(kind, nn.ModuleList):
                yield [path for path, _ in alike]


def _size(module: nn.Module) -> int:
    return sum(each.numel() for each in module.parameters())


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
            self.logits = checked_logits(model, inputs)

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
