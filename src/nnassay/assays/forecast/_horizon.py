"""Up to which step a forecast holds, estimated from the rollouts alone.

FA's operator usually has an eigenvalue with a negative real part. A frozen operator feeds that
mode for ever, where a real network aligns and removes it, so a rollout that turns upward has left
the truth. Before that, the look-ahead is a first-order correction to relinearization, and can be
trusted only while the correction is small.
"""

from collections.abc import Mapping

import numpy as np

from nnassay.assays.forecast._arms import LOOKAHEAD, RETANGENT
from nnassay.assays.forecast._predictors import Rollout

LARGEST_CORRECTION = 0.2
"""As a share of the rule's predicted loss."""

_CONVERGED = 0.01
"""Below this share of L_s, a loss no longer sets the scale for a correction."""


@np.errstate(invalid="ignore")
def horizons(rule: Mapping[str, Rollout], bp: Mapping[str, Rollout]) -> dict[str, int]:
    """For how many steps after s each predictor holds."""
    ahead, frozen = LOOKAHEAD.name, RETANGENT.name
    correction = sum(np.abs(each[ahead].losses - each[frozen].losses) for each in (rule, bp))
    scale = np.maximum(rule[ahead].losses, _CONVERGED * rule[ahead].losses[0])
    small = int(np.logical_and.accumulate(correction <= LARGEST_CORRECTION * scale)[1:].sum())
    shared = min(small, *(each[name].stable for each in (rule, bp) for name in (ahead, frozen)))
    return {name: min(shared, rule[name].stable, bp[name].stable) for name in rule}
