"""Feeds a batch to a model, and reads what comes back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from nnassay._errors import InputError
from nnassay.sites import place_of


def arguments(model: nn.Module, inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tensor is the one argument, a tuple is several, and a dict is keywords.

    They are copies on the model's device and in its dtype, since it may change them in place.
    """
    device, dtype = place_of(model)

    def moved(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, copy=True)

    own = tree_map_only(Tensor, moved, inputs)
    if isinstance(own, Mapping):
        return (), dict(own)
    return tuple(own) if isinstance(own, tuple | list) else (own,), {}


def output_of(model: nn.Module, inputs: Any) -> Any:
    args, kwargs = arguments(model, inputs)
    return model(*args, **kwargs)


def logits_in(output: Any) -> Tensor | None:
    """The part named `logits`, a tuple's first floating-point tensor, or a dict's only one."""
    if isinstance(output, Tensor):
        return output if output.is_floating_point() else None
    if isinstance(output, tuple | list):
        return next((each for each in map(logits_in, output) if each is not None), None)
    named = output if isinstance(output, Mapping) else getattr(output, "__dict__", {})
    if (logits := named.get("logits", getattr(output, "logits", None))) is not None:
        return logits_in(logits)
    # Of several, the first is as likely to be the features, and would give a wrong accuracy.
    found = [each for each in named.values() if isinstance(each, Tensor)]
    found = [each for each in found if each.is_floating_point()]
    return found[0] if len(found) == 1 else None


def item_scores(returned: Any, count: int) -> list[float]:
    """What a metric returned for a batch of `count` items."""
    values = as_array(returned)
    if values.shape not in ((count,), (count, 1)) or values.dtype.kind not in "biuf":
        raise InputError(
            f"The metric returned {values.dtype} values of shape {values.shape} for {count} "
            "items. Return one score for each item, and no mean; for a loss, use "
            "reduction='none' and negate it."
        )
    return values.astype(float).ravel().tolist()


def as_array(held: Any) -> NDArray[Any]:
    """From tensors on any device and in any dtype, too."""
    if isinstance(held, Tensor):
        held = held.detach().cpu()
        return (held.double() if held.is_floating_point() else held).numpy()
    if isinstance(held, list | tuple) and any(isinstance(each, Tensor) for each in held):
        held = [as_array(each) for each in held]
    return np.asarray(held)
