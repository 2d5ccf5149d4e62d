"""Does a layer's credit `a` say anything about the loss? Three measures, each with its null.

    cosine        cos(a, ∂CE/∂h)                               against fresh random feedback
    nudge         CE(h - η‖h‖·a/‖a‖) - CE(h)                   against random directions
    correlation   corr over v of ⟨a, v⟩, CE(h + η‖h‖·v) - CE(h)   against fresh random feedback

Steps are scaled to ‖h‖, since a fixed one is lost in rounding once the states have grown. The last
two need no gradient, so they still mean something when the reference has collapsed.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from nnassay.assays.audit._chain import Chain, Trace
from nnassay.assays.audit._rows import RANDOM_DIRECTION, RANDOM_FEEDBACK, Row
from nnassay.assays.audit.diagnostics._vectors import cosines, directions, norms
from nnassay.evidence import Arm
from nnassay.training import dfa_feedback, features_last

STEP = 0.01
DIRECTIONS = 32


def credit_rows(
    chain: Chain, trace: Trace, at: int, credit: Tensor, draws: int, generator: torch.Generator
) -> list[Row]:
    """A row of each measure for each example, and for each draw of its null."""
    state, gradient = trace.states[at], trace.gradients[at]
    lengths = STEP * norms(state)[:, None]

    def change(direction: Tensor) -> Tensor:
        return chain.loss_change(trace, at, (lengths * direction).view(state.shape))

    own, random = directions(credit), _RandomFeedback(trace.error, state, draws, generator)
    changes, foreseen, guessed = [], [], []
    for _ in range(DIRECTIONS):
        direction = directions(torch.randn(state.shape, generator=generator))
        changes.append(change(direction))
        foreseen.append((own * direction).sum(dim=1))
        guessed.append(random.along(direction))
    true = torch.stack(changes)
    rows = [
        *_own("cosine", cosines(credit, gradient)),
        *_null("cosine", RANDOM_FEEDBACK, random.along(directions(gradient))),
        *_own("nudge", change(-own)),
        *_null("nudge", RANDOM_DIRECTION, true),
        *_own("correlation", _correlation(torch.stack(foreseen), true)),
        *_null("correlation", RANDOM_FEEDBACK, _correlation(torch.stack(guessed), true[:, None])),
    ]
    return [row | {"layer": at} for row in rows]


class _RandomFeedback:
    """DFA's credit from fresh matrices, at length 1. It is kept for one position only."""

    def __init__(
        self, error: Tensor, state: Tensor, draws: int, generator: torch.Generator
    ) -> None:
        self._shape, width = state.shape, features_last(state).shape[-1]
        signals = [error @ dfa_feedback(error.shape[1], width, generator) for _ in range(draws)]
        positions = state[0].numel() // width
        self._credits = torch.stack([directions(each) for each in signals]) / positions**0.5

    def along(self, direction: Tensor) -> Tensor:
        """Each draw's inner product with each example's direction."""
        by_feature = features_last(direction.view(self._shape))
        summed = by_feature.reshape(len(direction), -1, by_feature.shape[-1]).sum(dim=1)
        return (self._credits * summed).sum(dim=-1)


def _correlation(first: Tensor, second: Tensor) -> Tensor:
    """Pearson's, along the first axis."""
    pair = torch.broadcast_tensors(first - first.mean(dim=0), second - second.mean(dim=0))
    return cosines(*(each.flatten(1).T for each in pair)).view(pair[0].shape[1:])


def _own(metric: str, values: Tensor) -> Iterator[Row]:
    for item, value in enumerate(values.tolist()):
        yield {"metric": metric, "item": str(item), "value": value}


def _null(metric: str, arm: Arm, values: Tensor) -> Iterator[Row]:
    for draw, value in enumerate(values.mean(dim=1).tolist()):
        yield {**arm.columns, "metric": metric, "draw": draw, "value": value}
