"""Read and change the activations of any `nn.Module`, through plain PyTorch hooks."""

from nnassay.sites._devices import SharesCores, Weights, input_device, usable_device
from nnassay.sites._hash import tensors_hash
from nnassay.sites._hooks import capture, edit
from nnassay.sites._paths import find_module, unwrap, wrappers
from nnassay.sites._site import Site
from nnassay.sites._state import preserved

__all__ = [
    "SharesCores",
    "Site",
    "Weights",
    "capture",
    "edit",
    "find_module",
    "input_device",
    "preserved",
    "tensors_hash",
    "unwrap",
    "usable_device",
    "wrappers",
]
