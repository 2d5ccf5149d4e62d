"""Learning rules, the networks and the loop that train by them, and the blocks of a model."""

from collections.abc import Callable
from functools import partial

from nnassay._errors import InputError, blamed_on
from nnassay.training._batches import Batches
from nnassay.training._blocks import chain_of, frozen_baseline
from nnassay.training._bridges import CreditBridge, StateBridge
from nnassay.training._chain import Chain, Inputs, Trace, checked_logits, logits_of
from nnassay.training._loop import Recipe, Training, check_training
from nnassay.training._mlp import Feedback, Mlp, MlpState, squared_losses
from nnassay.training._networks import built_by, plain_mlp
from nnassay.training._probes import fingerprint, spread
from nnassay.training._rule import Rule, Step, checked_credits, credits_of, features_last
from nnassay.training._rules import (
    Backprop,
    DirectFeedback,
    DisplacementEP,
    EquilibriumPropagation,
    FeedbackAlignment,
    dfa_feedback,
)
from nnassay.training._tracing import read_mlp

__all__ = [
    "RULES",
    "Batches",
    "Chain",
    "Feedback",
    "Inputs",
    "Mlp",
    "MlpState",
    "Recipe",
    "Rule",
    "RuleSource",
    "Step",
    "Trace",
    "Training",
    "built_by",
    "chain_of",
    "check_training",
    "checked_credits",
    "checked_logits",
    "credits_of",
    "dfa_feedback",
    "features_last",
    "fingerprint",
    "frozen_baseline",
    "is_built_in",
    "logits_of",
    "plain_mlp",
    "read_mlp",
    "rule_of",
    "spread",
    "squared_losses",
]

RuleSource = str | Rule | type[Rule]

RULES: dict[str, Callable[[], Rule]] = {
    "bp": Backprop,
    "fa": FeedbackAlignment,
    "dfa": partial(DirectFeedback, normalize=True),
    "ep": EquilibriumPropagation,
    "ep-displacement": DisplacementEP,
    "state-bridge": partial(StateBridge, normalize=True),
    "credit-bridge": partial(CreditBridge, normalize=True),
    "dfa-raw": partial(DirectFeedback, name="dfa-raw"),
    "state-bridge-raw": partial(StateBridge, name="state-bridge-raw"),
    "credit-bridge-raw": partial(CreditBridge, name="credit-bridge-raw"),
}
"""`-raw` leaves a credit as it is, where the source normalizes it."""


def is_built_in(rule: Rule) -> bool:
    return type(rule).__module__.startswith(f"{__name__}.")


def rule_of(source: object) -> Rule:
    """The rule that a name, a class or an instance stands for."""
    if isinstance(source, str) and source.casefold() in RULES:
        return RULES[source.casefold()]()
    if isinstance(source, type) and issubclass(source, Rule):
        with blamed_on(f"{source.__name__}()", "Make the rule yourself, and give that."):
            source = source()
    kind = type(source).__name__
    if not isinstance(source, Rule):
        what = repr(source) if isinstance(source, str) else f"of the type {kind}"
        raise InputError(
            f"There is no rule {what}. Use {', '.join(RULES)}, or a subclass of nnassay.Rule."
        )
    if not hasattr(source, "normalize"):
        raise InputError(f"The rule {kind} was not set up. Call super().__init__() in its own.")
    if not isinstance(source.name, str):
        raise InputError(f"The rule {kind} has the name {source.name!r}. Give it a string.")
    return source
