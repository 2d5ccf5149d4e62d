"""The operator K that moves the residual: to first order, r ← r - (η/n)·K·r.

    K[(i,c),(j,c')] = Σ_layers (⟨h_i, h_j⟩ + 1 if the layer has a bias) · ⟨δ_BP[i,c], δ_rule[j,c']⟩

It equals J_BP·J_ruleᵀ, and no Jacobian is ever formed. For backprop it is the tangent kernel; for
FA and DFA it is not symmetric.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor
from torch.nn import functional

from nnassay.assays.forecast._mlp import State

Operator = Callable[[Tensor], Tensor]
"""From a residual of shape (n, outputs) to K·r, of the same shape."""

_MOST_ENTRIES = 2**24


def matrix(state: State) -> Tensor:
    """K, of shape (n·outputs, n·outputs), from Gram products."""
    n, outputs = state.residual.shape
    units = torch.eye(outputs).to(state.residual)[:, None].expand(outputs, n, outputs)
    true = state.signals(units, None)
    sent = state.signals(units, state.feedback) if state.feedback else true

    def gram(layer: int) -> Tensor:
        h = state.inputs[layer]
        return (h @ h.T).add_(state.mlp.layers[layer].bias is not None)

    def term(layer: int) -> Tensor:
        overlap = true[layer].flatten(0, 1) @ sent[layer].flatten(0, 1).T
        return overlap.view(outputs, n, outputs, n).mul_(gram(layer)[:, None])

    total = reduce(Tensor.add_, map(term, range(len(true) - 1)))
    # The last layer's signals are unit vectors, so it adds to the blocks with c = c' alone.
    total.diagonal(dim1=0, dim2=2).add_(gram(-1)[..., None])
    return total.permute(1, 0, 3, 2).reshape(n * outputs, n * outputs)


def apply(state: State, residual: Tensor) -> Tensor:
    """K·r without K: the rule's update for `residual`, pushed forward to the outputs."""
    changes = state.gradient(residual)
    moved = functional.linear(state.inputs[0], *changes[0])
    for layer, change, h, slope in zip(
        state.mlp.layers[1:], changes[1:], state.inputs[1:], state.slopes, strict=True
    ):
        moved = functional.linear(h, *change).addmm_(moved.mul_(slope), layer.weight.T)
    return moved


def operator(state: State, uses: int) -> Operator:
    """K as a matrix where that is small, and takes fewer multiplications over so many uses."""
    n, outputs = state.residual.shape
    weights = sum(layer.weight.numel() for layer in state.mlp.layers)
    units = sum(len(layer.weight) for layer in state.mlp.layers)
    size = n * outputs
    as_matrix = 2 * size * weights + size**2 * (units + uses)
    if size * max(size, units) > _MOST_ENTRIES or as_matrix > 4 * n * weights * uses:
        return partial(apply, state)
    formed = matrix(state)
    return lambda residual: (formed @ residual.flatten()).view_as(residual)


def top_eigenvalue(state: State) -> float:
    """λmax of backprop's K, by Lanczos iteration; 0 if K is zero or overflows."""
    like, size = state.residual, state.residual.numel()

    def product(vector: NDArray[np.float64]) -> NDArray[np.float64]:
        return apply(state, torch.tensor(vector).to(like).view_as(like)).cpu().double().numpy()

    start = np.random.default_rng(0).normal(size=size)
    if not (first := product(start)).any() or not np.isfinite(first).all():
        return 0.0
    kernel = LinearOperator((size, size), product, dtype=float)
    tolerance = max(1e-6, torch.finfo(like.dtype).eps)
    return float(eigsh(kernel, 1, v0=start, tol=tolerance, return_eigenvectors=False)[0])
