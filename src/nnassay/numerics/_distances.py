"""How far a computed tensor is from its shadow, and how far it may be."""

import cmath
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

Index = tuple[int, ...]
_MOST_SUSPECTS = 16
PIECE = 1 << 16


def spacing(dtypes: Iterable[torch.dtype]) -> float:
    """The gap between 1 and the next number, in the coarsest of these."""
    return max(torch.finfo(dtype).eps for dtype in dtypes)


def gradient_tolerance(eps: float, operations: int, terms: int) -> float:
    """sqrt(r), at most 0.4, where r = sqrt(n u^2 + m v^2) is what independent roundings add up to.

    There are n operations with the unit roundoff u, and their sums have m terms in all, which are
    added in float32 or better, with the unit roundoff v. A gradient must keep half of the digits
    that r leaves. The other half is room for the function's own conditioning.
    """
    inner = min(eps, torch.finfo(torch.float32).eps)
    rounding = math.hypot(math.sqrt(max(operations, 1)) * eps, math.sqrt(terms) * inner) / 2
    return min(0.4, math.sqrt(rounding))


def dense(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense()


def as_real(tensor: Tensor) -> Tensor:
    """A complex tensor as pairs of real numbers, along a new last axis."""
    return torch.view_as_real(tensor.to_dense().resolve_conj()) if tensor.is_complex() else tensor


def largest(tensor: Tensor) -> float:
    low, high = (tensor.abs() if tensor.is_complex() else tensor).aminmax()
    return max(high.item(), -low.item())


def pieces(*tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Matching slices that fit in the cache. Arithmetic on a whole embedding is mostly paging."""
    first = tensors[0]
    if first.numel() <= PIECE:
        return iter([tensors])
    rows = max(1, PIECE * len(first) // first.numel())
    return zip(*(each.split(rows) for each in tensors), strict=True)


def relative_error(real: complex, true: complex) -> float:
    """Of one entry, and at most 1, where every digit is lost."""
    if real == true:
        return 0.0
    if not (cmath.isfinite(real) and cmath.isfinite(true)):
        return 1.0
    return min(1.0, abs(real - true) / max(abs(real), abs(true)))


def distance(real: Tensor, true: Tensor) -> float:
    """The relative error in the Euclidean norm or the maximum norm, whichever is more.

    An error no larger than the dtype's smallest number does not count, unless all is lost.
    """
    sizes = [_sizes(b - a) for a, b in pieces(real, true)]
    worst, missed = max(top for top, _ in sizes), math.hypot(*(norm for _, norm in sizes))
    if not all(math.isfinite(top) for top, _ in sizes):
        special = ~(true - real).isfinite()
        if (real != true)[special].any():
            return 1.0
        return distance(real.masked_fill(special, 0), true.masked_fill(special, 0))
    if worst <= 1e-300:
        return 0.0
    top = largest(real)
    if top == 0:
        return 1.0
    scale, quantum = max(top, largest(true)), _quantum(real)
    error = (worst - quantum) / scale
    if 1e-140 < scale < 1e140:
        size = torch.linalg.vector_norm(true).item()
        error = max(error, (missed - quantum * math.sqrt(real.numel())) / max(size, missed))
    return min(1.0, max(0.0, error))


def worst_entry(real: Tensor, true: Tensor, *, infinities: bool = False) -> Index:
    """A NaN if there is one, then an infinity that is wrong or, if asked, any infinity."""
    gaps = (true - real).abs().nan_to_num(1e300, 1e300).masked_fill(real == true, 0)
    if infinities:
        gaps = gaps.masked_fill(real.isinf() & (real == true), 1e299)
    return index_of(int(gaps.masked_fill(real.isnan(), math.inf).argmax()), real)


def small_suspects(real: Tensor, true: Tensor, allowed: float) -> list[Index]:
    """Entries that are wrong by themselves, however small: the zeros first, then the smallest."""
    sizes = true.abs()
    wrong = (true - real).abs() > allowed * torch.maximum(sizes, real.abs()) + 2 * _quantum(real)
    found = wrong.flatten().nonzero().flatten()
    order = sizes.flatten()[found].log() - 1000 * (real.flatten()[found] == 0)
    return [index_of(i, real) for i in found[order.argsort()[:_MOST_SUSPECTS]].tolist()]


def index_of(flat: int, tensor: Tensor) -> Index:
    return tuple(map(int, np.unravel_index(flat, tensor.shape)))


def at_entry(index: Index) -> str:
    return f"at entry {list(index)}" if index else "for this scalar"


def _sizes(tensor: Tensor) -> tuple[float, float]:
    return largest(tensor), torch.linalg.vector_norm(tensor).item()


def _quantum(tensor: Tensor) -> float:
    limits = torch.finfo(tensor.dtype)
    return limits.tiny * limits.eps
