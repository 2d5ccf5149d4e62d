"""Hands the model back as it was given, even if a switch fails half-way."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from nnassay.sites import edit, preserved


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients.

    Afterwards each module has the attributes, submodules and hooks that it had, and each
    parameter its `requires_grad`, which PEFT's own switch changes. Weights are not copied.
    """
    attributes = [vars(module) for module in model.modules()]
    inner = [each for held in attributes for each in held.values() if isinstance(each, dict)]
    saved = [(table, dict(table)) for table in attributes + inner]
    trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    with preserved(model), torch.no_grad():
        try:
            model.eval()
            # Under an edit, even of nothing, a compiled model runs eagerly and so sees each switch.
            with edit(model, {}):
                yield
        finally:
            for table, content in saved:
                _restore(table, content)
            for parameter, requires_grad in trainable:
                parameter.requires_grad_(requires_grad)


def _restore(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    """Leaves an unchanged table alone, since some are read-only."""
    if list(table) != list(content) or any(table[key] is not content[key] for key in content):
        table.clear()
        table.update(content)
