"""Learning rules: one file each, behind the interface `Rule`."""

from collections.abc import Callable
from functools import partial

from nnassay.training._bp import Backprop
from nnassay.training._credit_bridge import CreditBridge
from nnassay.training._dfa import DirectFeedback
from nnassay.training._ep import EquilibriumPropagation
from nnassay.training._fa import FeedbackAlignment
from nnassay.training._feedback import dfa_feedback, fa_feedback
from nnassay.training._positions import features_last
from nnassay.training._rule import Rule, checked_credits, credits_of
from nnassay.training._state_bridge import StateBridge
from nnassay.training._step import Step

__all__ = [
    "RULES",
    "Rule",
    "Step",
    "checked_credits",
    "credits_of",
    "dfa_feedback",
    "fa_feedback",
    "features_last",
]

RULES: dict[str, Callable[[], Rule]] = {
    "bp": Backprop,
    "fa": FeedbackAlignment,
    "dfa": partial(DirectFeedback, normalize=True),
    "ep": EquilibriumPropagation,
    "state-bridge": partial(StateBridge, normalize=True),
    "credit-bridge": partial(CreditBridge, normalize=True),
    "dfa-raw": partial(DirectFeedback, name="dfa-raw"),
    "state-bridge-raw": partial(StateBridge, name="state-bridge-raw"),
    "credit-bridge-raw": partial(CreditBridge, name="credit-bridge-raw"),
}
"""The built-in rules. `-raw` leaves a credit as it is, where the source normalizes it."""
