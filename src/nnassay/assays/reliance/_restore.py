"""Hands the model back as it was given, even if a switch fails half-way."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from nnassay.sites import preserved


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients.

    Afterwards each module has the attributes, submodules and hooks that it had, and each
    parameter its `requires_grad`, which PEFT's own switch changes. Weights are not copied.
    """
    attributes = [vars(module) for module in model.modules()]
    tables = [
        *attributes,
        *(v for held in attributes for v in held.values() if isinstance(v, dict)),
    ]
    saved = [(table, dict(table)) for table in tables]
    trainable = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    with preserved(model), torch.no_grad():
        try:
            model.eval()
            yield
        finally:
            for table, content in saved:
                table.clear()
                table.update(content)
            for parameter, requires_grad in trainable:
                parameter.requires_grad_(requires_grad)
