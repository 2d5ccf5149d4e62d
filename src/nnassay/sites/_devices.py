"""Where a model runs."""

import torch

from nnassay._errors import InputError, first_line


def usable_device(device: str | None) -> str:
    """The device that was asked for, once it is seen to work; by default a GPU if there is one."""
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"Cannot use the device '{device}': {first_line(error)}. Try --device cpu."
        ) from None
    return device


class SharesCores:
    """The part of a `Measure` that keeps torch's threads to one worker's share."""

    def share_machine(self, workers: int) -> None:
        torch.set_num_threads(max(1, torch.get_num_threads() // workers))
