"""Read and change the activations of any `nn.Module`, through plain PyTorch hooks."""

from nnassay.sites._devices import (
    SharesCores,
    check_placed,
    dtype_name,
    place_of,
    placed,
    usable_device,
)
from nnassay.sites._hash import tensors_hash, weights_hash
from nnassay.sites._hooks import capture, edit
from nnassay.sites._paths import find_module, unwrap
from nnassay.sites._site import Site
from nnassay.sites._state import preserved

__all__ = [
    "SharesCores",
    "Site",
    "capture",
    "check_placed",
    "dtype_name",
    "edit",
    "find_module",
    "place_of",
    "placed",
    "preserved",
    "tensors_hash",
    "unwrap",
    "usable_device",
    "weights_hash",
]
