"""Read and change the activations of any `nn.Module`, through plain PyTorch hooks."""

from nnassay.sites._devices import (
    SharesCores,
    check_dtype,
    check_placed,
    dtype_name,
    float64_device,
    place_of,
    placed,
    usable_device,
)
from nnassay.sites._hooks import capture, edit
from nnassay.sites._site import Site, Span, find_module, unwrap
from nnassay.sites._state import forked_rng, preserved, tensors_hash, weights_hash

__all__ = [
    "SharesCores",
    "Site",
    "Span",
    "capture",
    "check_dtype",
    "check_placed",
    "dtype_name",
    "edit",
    "find_module",
    "float64_device",
    "forked_rng",
    "place_of",
    "placed",
    "preserved",
    "tensors_hash",
    "unwrap",
    "usable_device",
    "weights_hash",
]
