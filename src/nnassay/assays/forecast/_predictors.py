"""Four ways to roll a training run out from step s, and the step up to which they hold.

To first order, training moves the residual by r ← r - (η/n)·K·r, where

    K[(i,c),(j,c')] = Σ_layers (⟨h_i, h_j⟩ + 1 if the layer has a bias) · ⟨δ_BP[i,c], δ_rule[j,c']⟩

That equals J_BP·J_ruleᵀ, and no Jacobian is ever formed. For backprop it is the tangent kernel; for
FA and DFA it is not symmetric. A forecast gap is the rule's rollout minus backprop's.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial, reduce
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator, eigsh
from torch import Tensor
from torch.nn import functional

from nnassay.assays.forecast._claims import FIXED, LOOKAHEAD, RETANGENT, VELOCITY
from nnassay.training import MlpState, squared_losses

Losses = NDArray[np.float64]

Operator = Callable[[Tensor], Tensor]
"""From a residual of shape (n, outputs) to K·r, of the same shape."""

_MOST_ENTRIES = 2**24
_MOST_HELD = 2**20


_RIPPLE = 1e-4
"""A rise by this share of a rollout's first loss is rounding, as once it has converged."""


LARGEST_CORRECTION = 0.2
"""As a share of the rule's predicted loss."""

_CONVERGED = 0.01
"""Below this share of L_s, a loss no longer sets the scale for a correction."""


class Observed:
    """All that a predictor may see of one training run. Nothing here takes a step after s.

    Attributes:
        losses: At the steps 0 to s.
        first: The state at step 0.
        middle: At s // 2.
        last: At s.
        ahead: How many steps lie between s and the one to be forecast.
    """

    def __init__(self, start: MlpState, rate: float, observed: int, steps: int) -> None:
        self.rate, self.ahead, self.first = rate, steps - observed, start
        self.middle = self.last = start

        def residuals() -> Iterator[Tensor]:
            for step, state in enumerate(start.descent(rate, observed)):
                self.middle, self.last = state if step == observed // 2 else self.middle, state
                yield state.residual

        self.losses = squared_losses(residuals())

    @cached_property
    def kernel(self) -> Operator:
        """K_s, which the relinearization and the look-ahead both use."""
        return operator(self.last, 2 * self.ahead)

    @cached_property
    def relinearized(self) -> tuple[Losses, Tensor, Tensor]:
        """The rollout of K_s from r_s, and its anchor.

        The anchor lies half way to the last step, or sooner if the loss stops falling.

        Returns:
            The losses from step s on, the residual at the anchor, and the sum of those before it.
        """
        anchor = self.last.residual
        losses: list[float] = []
        before, falling = torch.zeros_like(anchor), True
        rollout = self.rolled(self.kernel, anchor, self.ahead)
        # Reading a loss waits for the device, so a stretch of steps is read at a time.
        while stretch := list(islice(rollout, max(1, _MOST_HELD // anchor.numel()))):
            for residual, loss in zip(stretch, squared_losses(stretch), strict=True):
                if losses:
                    falling = falling and 2 * len(losses) - 2 < self.ahead and loss <= losses[-1]
                    if falling:
                        before, anchor = before + anchor, residual
                losses.append(loss)
        return np.array(losses), anchor, before

    def rolled(self, kernel: Operator, residual: Tensor, steps: int) -> Iterator[Tensor]:
        """This residual, and the one after each step."""
        yield residual
        for _ in range(steps):
            residual = residual.add(kernel(residual), alpha=-self.rate / len(residual))
            yield residual

    def losses_toward(self, other: MlpState, at: Tensor) -> Losses:
        """The losses from step s on, under an operator that is linear in the residual's progress.

        K = K_s + β(K_other - K_s), with β = ⟨r - r_s, d⟩/‖d‖² and d = `at` - r_s. So K is K_s at
        r_s, and K_other at the residual `at`.
        """
        start, second = self.last.residual, operator(other, self.ahead)
        way = (at - start).flatten()
        axis = (way / way.norm() / way.norm()).nan_to_num(0)
        offset = axis @ start.flatten()

        def kernel(residual: Tensor) -> Tensor:
            return self.kernel(residual).lerp_(second(residual), axis @ residual.flatten() - offset)

        return squared_losses(self.rolled(kernel, start, self.ahead))


class Rollout(NamedTuple):
    """The predicted losses from step s on.

    Attributes:
        stable: For how many steps after s the predicted loss does not turn upward.
        fell_back: Whether the predictor's own losses were replaced by safer ones.
    """

    losses: Losses
    stable: int
    fell_back: bool = False


def fixed(seen: Observed) -> Rollout:
    """K_0, from r_0."""
    start, steps = seen.first.residual, len(seen.losses) - 1 + seen.ahead
    losses = squared_losses(seen.rolled(operator(seen.first, steps), start, steps))
    return Rollout(losses[-1 - seen.ahead :], max(_stable(losses) - (steps - seen.ahead), 0))


def retangent(seen: Observed) -> Rollout:
    """K_s, from r_s."""
    losses = seen.relinearized[0]
    return Rollout(losses, _stable(losses))


def velocity(seen: Observed) -> Rollout:
    """K_s + α(K_s - K_{s/2}), with α = ⟨r_s - r, r_{s/2} - r_s⟩/‖r_{s/2} - r_s‖².

    It falls back to relinearization if the predicted loss ever exceeds L_s.
    """
    losses = seen.losses_toward(seen.middle, seen.middle.residual)
    if not losses.max() <= losses[0]:
        return retangent(seen)._replace(fell_back=True)
    return Rollout(losses, _stable(losses))


def lookahead(seen: Observed) -> Rollout:
    """K_s + β(K' - K_s), with K' taken at the weights that relinearization predicts half way.

    With the Jacobian frozen at s, those weights are one update on the sum of the predicted
    residuals. So it costs two operators, as `velocity` does, but the second lies ahead and not
    behind. If its loss turns upward, it falls back to the lowest so far.
    """
    _, anchor, before = seen.relinearized
    losses = seen.losses_toward(seen.last.after(before, seen.rate), anchor)
    stable = _stable(losses)
    return Rollout(np.fmin.accumulate(losses), stable, stable < seen.ahead)


def _stable(losses: Losses) -> int:
    falling = losses <= np.fmin.accumulate(losses) + _RIPPLE * losses[0]
    return int(np.logical_and.accumulate(falling[1:]).sum())


PREDICT: dict[str, Callable[[Observed], Rollout]] = {
    FIXED.name: fixed,
    VELOCITY.name: velocity,
    RETANGENT.name: retangent,
    LOOKAHEAD.name: lookahead,
}


@np.errstate(invalid="ignore")
def horizons(rule: Mapping[str, Rollout], bp: Mapping[str, Rollout]) -> dict[str, int]:
    """For how many steps after s each predictor holds, going by the rollouts alone.

    FA's operator usually has an eigenvalue with a negative real part. A frozen operator feeds that
    mode for ever, where a real network aligns and removes it, so a rollout that turns upward has
    left the truth. Before that, the look-ahead is a first-order correction to relinearization, and
    can be trusted only while the correction is small.
    """
    ahead, frozen = LOOKAHEAD.name, RETANGENT.name
    correction = sum(np.abs(each[ahead].losses - each[frozen].losses) for each in (rule, bp))
    scale = np.maximum(rule[ahead].losses, _CONVERGED * rule[ahead].losses[0])
    small = int(np.logical_and.accumulate(correction <= LARGEST_CORRECTION * scale)[1:].sum())
    shared = min(small, *(each[name].stable for each in (rule, bp) for name in (ahead, frozen)))
    return {name: min(shared, rule[name].stable, bp[name].stable) for name in rule}


def matrix(state: MlpState) -> Tensor:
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


def apply(state: MlpState, residual: Tensor) -> Tensor:
    """K·r without K: the rule's update for `residual`, pushed forward to the outputs."""
    changes = state.gradient(residual)
    moved = functional.linear(state.inputs[0], *changes[0])
    for layer, change, h, slope in zip(
        state.mlp.layers[1:], changes[1:], state.inputs[1:], state.slopes, strict=True
    ):
        moved = functional.linear(h, *change).addmm_(moved.mul_(slope), layer.weight.T)
    return moved


def operator(state: MlpState, uses: int) -> Operator:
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


def top_eigenvalue(state: MlpState) -> float:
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
