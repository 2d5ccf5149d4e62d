"""Sends float32 linear layers to oneDNN on x86 processors.

PyTorch sends them to MKL, which is slower on the short, wide products of a sweep.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Below this width, intercepting every operation costs more than it saves.
_MIN_WIDTH = 256

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
# On AVX2, oneDNN takes nearly twice MKL's time with the transposed weight of an addmm.
_LINEARS = (
    (nn.functional.linear, torch.addmm) if _CAPABILITY == "AVX512" else (nn.functional.linear,)
)


def quick_linears(
    device: torch.device, dtype: torch.dtype, width: int
) -> AbstractContextManager[Any]:
    """A context for forward passes without gradients. It does nothing where it cannot help."""
    helps = (
        (device.type, dtype) == ("cpu", torch.float32)
        and width >= _MIN_WIDTH
        and _CAPABILITY.startswith("AVX")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )
    return _OneDnn() if helps else nullcontext()


class _OneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in _LINEARS and not kwargs and len(args) == 3:
            # GPT-2 writes its linear layers as addmm, with the weight transposed.
            inputs, weight, bias = (args[1], args[2].T, args[0]) if func is torch.addmm else args
            plain_bias = bias is None or (_is_plain(bias) and bias.shape == weight.shape[:1])
            if _is_plain(inputs) and _is_plain(weight) and weight.ndim == 2 and plain_bias:
                return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
        return func(*args, **(kwargs or {}))


def _is_plain(tensor: Tensor) -> bool:
    dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return dense and tensor.dtype == torch.float32 and tensor.is_cpu and tensor.numel() > 0
