"""The private parts of PyTorch that this layer rests on, which a new release may take away."""

import pkgutil

import torch

from nnassay._errors import InputError

_NEEDED = (
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._pytree:keystr",
    "torch.utils._pytree:tree_leaves",
    "torch.utils._pytree:tree_map_only",
    "torch.utils._pytree:tree_map_with_path",
    "torch:_ops.OpOverload.decompose",
    "torch:_C._dispatch_has_kernel",
    "torch:_C._dispatch_has_kernel_for_dispatch_key",
    "torch:_C._current_autograd_node",
    "torch:_C._autograd._get_sequence_nr",
    "torch:_C._FunctionBase._sequence_nr",
    "torch:ops.aten.add.Tensor._schema",
    "torch:ops.aten.add.Tensor._overloadname",
    "torch:Tensor._neg_view",
)


def check_torch() -> None:
    """Raises `InputError`, in one line, if this PyTorch lacks one of them."""
    for name in _NEEDED:
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError):
            raise InputError(
                f"This check needs {name.replace(':', '.')}, a private part of PyTorch that "
                f"version {torch.__version__} lacks. Upgrade nnassay, or use PyTorch 2.13."
            ) from None


check_torch()

from torch.utils import _pytree as pytree  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

__all__ = ["TorchDispatchMode", "check_torch", "pytree"]
