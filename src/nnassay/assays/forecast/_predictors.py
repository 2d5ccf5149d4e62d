"""Four ways to roll one training run out from step s. A gap is the rule's rollout minus BP's."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nnassay.assays.forecast._arms import FIXED, LOOKAHEAD, RETANGENT, VELOCITY
from nnassay.assays.forecast._mlp import loss
from nnassay.assays.forecast._operator import operator
from nnassay.assays.forecast._rollout import Losses, Observed

_RIPPLE = 1e-4
"""A rise by this share of a rollout's first loss is rounding, as once it has converged."""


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
    rolled = seen.rolled(operator(seen.first, steps), start, steps)
    losses = np.array([loss(start), *map(loss, rolled)])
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
