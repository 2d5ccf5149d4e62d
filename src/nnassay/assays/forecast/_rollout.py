"""The first s steps of training, and rolling a residual forward from them: r ← r - (η/n)·K·r."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nnassay.assays.forecast._mlp import State, loss
from nnassay.assays.forecast._operator import Operator, operator

Losses = NDArray[np.float64]


class Observed:
    """All that a predictor may see of one training run. Nothing here takes a step after s.

    Attributes:
        losses: At the steps 0 to s.
        first: The state at step 0.
        middle: At s // 2.
        last: At s.
        ahead: How many steps lie between s and the one to be forecast.
    """

    def __init__(self, start: State, rate: float, observed: int, steps: int) -> None:
        self.rate, self.ahead, self.first = rate, steps - observed, start
        losses = []
        for step, state in enumerate(start.descent(rate, observed)):
            losses.append(loss(state.residual))
            if step == observed // 2:
                self.middle = state
        self.last, self.losses = state, np.array(losses)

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
        losses, before = [loss(anchor)], torch.zeros_like(anchor)
        falling = True
        for step, residual in enumerate(self.rolled(self.kernel, anchor, self.ahead)):
            losses.append(loss(residual))
            falling = falling and 2 * step < self.ahead and losses[-1] <= losses[-2]
            if falling:
                before, anchor = before + anchor, residual
        return np.array(losses), anchor, before

    def rolled(self, kernel: Operator, residual: Tensor, steps: int) -> Iterator[Tensor]:
        """The residual after each step."""
        for _ in range(steps):
            residual = residual.add(kernel(residual), alpha=-self.rate / len(residual))
            yield residual

    def losses_toward(self, other: State, at: Tensor) -> Losses:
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

        return np.array([loss(start), *map(loss, self.rolled(kernel, start, self.ahead))])
