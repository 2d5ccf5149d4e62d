"""Read and change the activations of any `nn.Module`, through plain PyTorch hooks."""

from nnassay.sites._devices import SharesCores, usable_device
from nnassay.sites._hash import tensors_hash
from nnassay.sites._hooks import capture, edit
from nnassay.sites._paths import find_module, unwrap, wrappers
from nnassay.sites._site import Site
from nnassay.sites._state import preserved

__all__ = [
    "SharesCores",
    "Site",
    "capture",
    "edit",
    "find_module",
    "preserved",
    "tensors_hash",
    "unwrap",
    "usable_device",
    "wrappers",
]
