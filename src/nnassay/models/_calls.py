"""Feeds a batch to a model, and reads what comes back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from nnassay.sites import place_of, unwrap

# Of the largest value: above float32's rounding, and below any change that could matter.
_TOLERANCE = 1e-5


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


@contextmanager
def on_outputs(model: Any, visit: Callable[[Any], None]) -> Iterator[None]:
    """Hands `visit` the output of each forward pass, whatever a metric then does with it."""
    with ExitStack() as stack:
        for module in {model, unwrap(model)} if _takes_hooks(model) else ():
            stack.enter_context(module.register_forward_hook(lambda _, __, output: visit(output)))
        yield


@contextmanager
def watched(model: Any) -> Iterator[list[Tensor]]:
    """A sketch of each forward pass: one fixed mix of the logits at each position.

    Whole logits would not fit in memory for a metric that generates text.
    """
    sketches: list[Tensor] = []

    def keep(output: Any) -> None:
        for logits in _watched_parts(output):
            finite = torch.atleast_2d(logits.detach().float()).nan_to_num(nan=1, posinf=2, neginf=3)
            mix = torch.arange(finite.shape[-1], device=finite.device).cos()
            sketches.append((finite @ mix).flatten().cpu())

    with on_outputs(model, keep):
        yield sketches


def _takes_hooks(model: Any) -> bool:
    return isinstance(model, nn.Module) and not isinstance(model, torch.jit.ScriptModule)


def _watched_parts(output: Any) -> list[Tensor]:
    """The logits or, where no part is known for them, every floating-point tensor."""
    if (logits := logits_in(output)) is not None:
        return [logits]
    parts = tree_leaves(output if isinstance(output, Mapping) else getattr(output, "__dict__", ()))
    return [each for each in parts if isinstance(each, Tensor) and each.is_floating_point()]


def differ(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    """Whether two lists of tensors differ by more than rounding."""
    if [each.shape for each in first] != [each.shape for each in second]:
        return True
    return any(
        not torch.allclose(a, b, 0, _TOLERANCE * float(a.nan_to_num().abs().max()), equal_nan=True)
        for a, b in zip(first, second, strict=True)
        if a.numel()
    )
