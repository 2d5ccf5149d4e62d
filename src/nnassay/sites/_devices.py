"""Where a model runs, and in what dtype."""

import copy
from itertools import chain
from operator import attrgetter

import torch
from torch import nn

from nnassay._errors import InputError, first_line


def usable_device(device: str | None) -> str:
    """The device that was asked for, once it is seen to work; by default a GPU if there is one."""
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device == "auto":
        raise InputError(
            "The device auto spreads a language model that is given by name or folder. Here, name "
            "one device, such as cpu or cuda, or leave the device out."
        )
    try:
        torch.device(device)
    except RuntimeError:
        raise InputError(f"There is no device '{device}'. Try --device cpu or cuda.") from None
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"Cannot use the device '{device}': {first_line(error)}. Try --device cpu."
        ) from None
    return device


def float64_device(device: torch.device | str) -> torch.device:
    """Where to do float64 work on tensors from this device: there, or on the CPU if it has none.

    Move first and convert then, as in `x.to(float64_device(x.device)).double()`.
    """
    device = torch.device(device)
    lacks = device.type == "mps" or (
        device.type == "xpu" and not torch.xpu.get_device_properties(device).has_fp64
    )
    return torch.device("cpu") if lacks else device


def check_dtype(device: torch.device | str, dtype: str | None) -> None:
    """Raises if the device cannot compute in this dtype."""
    if dtype == "float64" and device != "auto" and float64_device(device) != torch.device(device):
        raise InputError(f"The device {device} has no float64. Use float32, or the device cpu.")


def place_of(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where a model takes its inputs, and in what dtype. An offloaded one moves them itself."""
    held = chain(model.parameters(), model.buffers())
    first = next((each for each in held if each.is_floating_point()), torch.empty(0))
    return torch.device("cpu") if first.is_meta else first.device, first.dtype


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def placed(model: nn.Module, device: str | None, dtype: str | None) -> nn.Module:
    """The model itself, or a copy if it must move, or leave the inference mode that made it."""
    there = torch.empty(0, device=usable_device(device)).device if device else None
    check_dtype(there or place_of(model)[0], dtype)
    kind = getattr(torch, dtype) if dtype else None
    held = [each for each in (*model.parameters(), *model.buffers()) if each.is_floating_point()]
    usable = torch.is_inference_mode_enabled() or not any(each.is_inference() for each in held)
    if usable and all(there in (None, each.device) and kind in (None, each.dtype) for each in held):
        return model
    if there and kind is None and any(each.dtype == torch.float64 for each in held):
        check_dtype(there, "float64")
    moved = copy.deepcopy(model)
    buffers = list(moved.named_buffers(remove_duplicate=False))
    if kind == torch.float64:
        # Converted only once it has left a device that may have no float64.
        moved.to(there)
    moved.to(there, kind)
    # `to` keeps parameters tied, but converts a shared buffer once for each of its owners.
    first_names: dict[int, str] = {}
    for name, buffer in buffers:
        if (first := first_names.setdefault(id(buffer), name)) != name:
            owner, _, own = name.rpartition(".")
            setattr(attrgetter(owner)(moved) if owner else moved, own, attrgetter(first)(moved))
    return moved


def check_placed(model: nn.Module, role: str, device: str | None, dtype: str | None) -> None:
    """For a model that cannot be copied, as it is too large or the user's code refers to it."""
    at, kind = place_of(model)
    if device not in (None, at.type, str(at)) or dtype not in (None, dtype_name(kind)):
        raise InputError(
            f"The {role} is in {dtype_name(kind)} on {at}, and this assay does not convert a "
            "model that it is given. Convert it yourself, or leave device and dtype out."
        )


class SharesCores:
    """The part of a `Measure` that keeps torch's threads to one worker's share."""

    def share_machine(self, workers: int) -> None:
        torch.set_num_threads(max(1, torch.get_num_threads() // workers))
