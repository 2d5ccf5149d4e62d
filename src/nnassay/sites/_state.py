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
    modes = [(module, module.training, dict(module._buffers.items())) for module in modules]
    buffers = [(each, each.detach().clone()) for model in models for each in model.buffers()]
    # `torch.manual_seed` seeds every GPU, and not only those that these models are on.
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(devices=list(gpus)):
        try:
            yield
        finally:
            for module, training, slots in modes:
                module.training = training
                # A TorchScript module has a fixed set of buffers, in a table that is no dict.
                if isinstance(module._buffers, dict):
                    module._buffers.clear()
                for name, buffer in slots.items():
                    module._buffers[name] = buffer
            with torch.no_grad():
                for held, value in buffers:
                    if not held.equal(value):
                        held.copy_(value)
