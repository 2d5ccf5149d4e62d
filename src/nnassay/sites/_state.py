"""Hands the user's model back as it was given."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def preserved(*models: nn.Module) -> Iterator[None]:
    """Restores each module's train/eval mode and buffers, and the global RNG, on the way out.

    Buffers are restored in place, so those that modules share stay shared.
    """
    modules = [module for model in models for module in model.modules()]
    modes = [(module, module.training, dict(module._buffers)) for module in modules]
    buffers = [(each, each.detach().clone()) for model in models for each in model.buffers()]
    devices = {each.device for model in models for each in model.parameters() if each.is_cuda}
    with torch.random.fork_rng(devices=list(devices)):
        try:
            yield
        finally:
            for module, training, slots in modes:
                module.training = training
                module._buffers.clear()
                module._buffers.update(slots)
            with torch.no_grad():
                for buffer, value in buffers:
                    if not buffer.equal(value):
                        buffer.copy_(value)
