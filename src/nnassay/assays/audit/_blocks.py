"""Finds a model's blocks."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from torch import nn

from nnassay._errors import InputError
from nnassay.sites import find_module, unwrap


def block_paths(model: nn.Module, given: str | Sequence[str | nn.Module] | None) -> list[str]:
    """The paths of the given blocks, of a given list's members, or of those that are found."""
    if given is None:
        return _found(unwrap(model))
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


def _found(model: nn.Module) -> list[str]:
    """The `ModuleList`, or the run of like siblings, that holds the most parameters."""
    rows = [row for row in _rows(model) if len(row) > 1]
    if not rows:
        raise InputError(
            f"Found no list of blocks in {type(model).__name__}. Name them in order, as in "
            "blocks=['layer1', 'layer2']; model.named_modules() lists the names."
        )
    return max(rows, key=lambda row: sum(_size(model.get_submodule(path)) for path in row))


def _rows(model: nn.Module) -> Iterator[list[str]]:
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
