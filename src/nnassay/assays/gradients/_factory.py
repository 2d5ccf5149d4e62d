"""What a factory makes, in the dtype and on the device that the command asks for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from nnassay._errors import InputError
from nnassay.assays.gradients._config import GradientsConfig
from nnassay.assays.gradients.runners.problem import Problem
from nnassay.sites import usable_device


def made_by(make: Callable[[], Any], config: GradientsConfig) -> tuple[Callable[..., Any], Any]:
    device = config.device and usable_device(config.device)
    # The factory's own random weights and inputs are then the same in each run.
    torch.manual_seed(config.seed)
    made = make()
    if not (isinstance(made, tuple | list) and len(made) == 2 and callable(made[0])):
        raise InputError(
            f"The factory returned a {type(made).__name__}. It must return (fn, inputs): a "
            "function or a module, and a tuple of its arguments."
        )
    fn, inputs = made
    if config.dtype or device:
        inputs = _convert(fn, inputs, config.dtype and getattr(torch, config.dtype), device)
    return fn, inputs


def _convert(fn: Callable[..., Any], inputs: Any, dtype: Any, device: str | None) -> Any:
    """Casts and moves the inputs, and every module that the function calls."""
    problem = Problem(fn, inputs, None, 0)
    for module in problem.state.roots:
        module.to(device=device, dtype=dtype)
    for name, leaf in problem.leaves.items():
        if not name.startswith("inputs"):
            leaf.data = leaf.data.to(device=device, dtype=dtype)
    return pytree.tree_map_only(
        Tensor,
        lambda each: each.to(device=device, dtype=dtype if each.is_floating_point() else None),
        problem.inputs,
    )
