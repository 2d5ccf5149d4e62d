"""Where a model runs."""

from collections.abc import Iterator, Mapping
from typing import Any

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
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"Cannot use the device '{device}': {first_line(error)}. Try --device cpu."
        ) from None
    return device


def input_device(model: Any) -> torch.device:
    """Where a transformers model takes its inputs. An offloaded one moves them itself."""
    return torch.device("cpu") if model.device.type == "meta" else model.device


class Weights(Mapping[str, object]):
    """A model's state dict, in which a weight that `device_map` offloaded is read on request."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._state = model, model.state_dict()

    def __iter__(self) -> Iterator[str]:
        return iter(self._state)

    def __len__(self) -> int:
        return len(self._state)

    def __getitem__(self, name: str) -> object:
        if not getattr(self._state[name], "is_meta", False):
            return self._state[name]
        from accelerate.utils import align_module_device

        path, _, own_name = name.rpartition(".")
        owner = self._model.get_submodule(path)
        with align_module_device(owner):
            return getattr(owner, own_name)


class SharesCores:
    """The part of a `Measure` that keeps torch's threads to one worker's share."""

    def share_machine(self, workers: int) -> None:
        torch.set_num_threads(max(1, torch.get_num_threads() // workers))
