"""Makes a model's twin with frozen blocks, and has the user's function train it."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import nn

from nnassay._errors import InputError, blamed_on
from nnassay.sites import find_module, tensors_hash

_INSTEAD = "Train a twin with frozen blocks yourself, and give it as `frozen`."


def fresh_twin(model: nn.Module, blocks: Sequence[str]) -> nn.Module:
    """A copy that each layer has initialized anew, with its blocks frozen."""
    twin = copy.deepcopy(model)
    with torch.no_grad():
        for parameter in twin.parameters():
            parameter.fill_(torch.nan).grad = None
    # A module may set its children's weights again, so it goes after them.
    for module in reversed(list(twin.modules())):
        for name in ("reset_parameters", "_reset_parameters"):
            getattr(module, name, lambda: None)()
    for name, parameter in twin.named_parameters():
        if parameter.isnan().any():
            raise InputError(f"No reset_parameters() initializes '{name}' anew. {_INSTEAD}")
    for path in blocks:
        find_module(twin, path).requires_grad_(False)
    return twin.train()


def trained_twin(
    model: nn.Module, blocks: Sequence[str], train: Callable[[nn.Module], object]
) -> nn.Module:
    twin = fresh_twin(model, blocks)
    parts = [*(find_module(twin, path) for path in blocks), twin]
    before = [tensors_hash(dict(part.named_parameters())) for part in parts]
    with blamed_on("The function `frozen`", "It gets the twin, and trains it in place."):
        train(twin)
    after = [tensors_hash(dict(part.named_parameters())) for part in parts]
    for path, old, new in zip(blocks, before, after, strict=False):
        if old != new:
            raise InputError(
                f"The function that trains the twin changed the frozen block '{path}'. Let it "
                "update only the parameters that have requires_grad."
            )
    if before[-1] == after[-1]:
        raise InputError(
            "The function that trains the twin changed none of its parameters. Let it train, in "
            "place, the model that it is given."
        )
    return twin
