"""Quicker kernels for float32 on x86 processors. They change only the rounding.

Linear layers go to oneDNN, since MKL is slower on the short, wide products of a sweep, and the
GELU that transformers writes as eight operations runs in place.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.activations import NewGELUActivation

# Below this width, intercepting every operation costs more than it saves.
_MIN_WIDTH = 256

_CAPABILITY = torch.backends.cpu.get_cpu_capability()
_PROCESSOR = (
    torch.cpu.get_capabilities().get("cpu_name", "")
    if hasattr(torch.cpu, "get_capabilities")
    else ""
)
# With the transposed weight of an addmm, oneDNN takes up to twice MKL's time. It wins only on
# AMD's AVX-512, where MKL is slow.
_ADDMM_TOO = _CAPABILITY == "AVX512" and any(name in _PROCESSOR for name in ("AMD", "EPYC"))
_LINEARS = (nn.functional.linear, torch.addmm) if _ADDMM_TOO else (nn.functional.linear,)


@contextmanager
def quick_kernels(
    blocks: nn.Module, device: torch.device, dtype: torch.dtype, width: int
) -> Iterator[None]:
    """A context for forward passes without gradients. It does nothing where it cannot help."""
    helps = (
        (device.type, dtype) == ("cpu", torch.float32)
        and width >= _MIN_WIDTH
        and _CAPABILITY.startswith("AVX")
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"))
    )
    with ExitStack() as stack:
        if helps:
            for parent in list(blocks.modules()):
                if names := [name for name, each in parent._modules.items() if _is_gelu(each)]:
                    stack.enter_context(swapped(parent, dict.fromkeys(names, _Gelu())))
            stack.enter_context(_OneDnn())
        yield


@contextmanager
def swapped(parent: nn.Module, parts: Mapping[str, nn.Module]) -> Iterator[None]:
    """Puts other modules under these names, until the block ends."""
    originals = {name: parent._modules[name] for name in parts}
    try:
        parent._modules.update(parts)
        yield
    finally:
        parent._modules.update(originals)


class _Gelu(nn.Module):
    """`x (1 + tanh u) / 2 = x sigmoid(2u)`, where `u = √(2/π) (x + 0.044715 x³)`."""

    def forward(self, x: Tensor) -> Tensor:
        slope = 2 * math.sqrt(2 / math.pi)
        return (x * x).mul_(0.044715 * slope).add_(slope).mul_(x).sigmoid_().mul_(x)


def _is_gelu(module: nn.Module | None) -> bool:
    """One that a user has hooked or patched stays in place."""
    if module is None or type(module) is not NewGELUActivation:
        return False
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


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
