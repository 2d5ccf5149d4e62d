"""What an audit measures of a trained network, as rows of evidence.

Lengths and directions are taken in float64 on the CPU, with no epsilon: `cosine_similarity` has
one, and so gives 0.15 for a collapsed gradient with itself.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor, nn

from nnassay._seeds import derive_seed
from nnassay.assays.audit._claims import RANDOM_DIRECTION, RANDOM_FEEDBACK, Row
from nnassay.evidence import Arm
from nnassay.training import Chain, Inputs, Trace, dfa_feedback, features_last, logits_of

_GROUPS = 10
_REFERENCE_BATCH = 128
_STEP = 0.01
_DIRECTIONS = 32


Fetch = Callable[[Tensor], tuple[Inputs, Tensor]]
"""From the numbers of some examples to their inputs and labels."""


def shuffled(count: int, seed: int) -> Tensor:
    """The order in which examples are measured, since data often comes sorted by class."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(derive_seed(seed, "test")))


def accuracy_rows(model: nn.Module, fetch: Fetch, chosen: Tensor, at_once: int) -> list[Row]:
    """Whether each example is right; undefined where its logits are not finite."""
    values = []
    for inputs, labels in map(fetch, chosen.split(at_once)):
        with torch.no_grad():
            logits = logits_of(model, inputs)
        right = (logits.argmax(dim=1) == labels.cpu()).double()
        values += right.where(logits.isfinite().all(dim=1), torch.nan).tolist()
    return [
        {"metric": "accuracy", "item": str(item), "value": value}
        for item, value in zip(chosen.tolist(), values, strict=True)
    ]


def stability_rows(chain: Chain, fetch: Fetch, chosen: Tensor, at_once: int) -> list[Row]:
    """Growth, the reference gradient and drift, on each of 10 groups of the chosen examples.

    A pass takes `at_once` examples, which changes no figure.
    """
    groups = torch.arange(len(chosen)) % _GROUPS
    count, middle = int(groups.max()) + 1, len(chain.blocks) // 2
    lengths, references, sums, finite_logits = [], [], torch.zeros(()), True
    for part, group in zip(chosen.split(at_once), groups.split(at_once), strict=True):
        trace = chain.trace(*fetch(part))
        lengths.append(state_norms(trace.states))
        references.append(reference_norms(trace.gradients[-1]))
        sums = sums + nn.functional.one_hot(group, count).T.double() @ flat(trace.gradients[middle])
        finite_logits &= bool(trace.logits.isfinite().all())
    length, reference = torch.cat(lengths), torch.cat(references)
    values = {
        "growth": [growth(length[groups == i]) for i in range(count)],
        "gradient-norm": [float(reference[groups == i].mean()) for i in range(count)],
        "drift": drift(sums).tolist(),
    }
    medians = length.quantile(0.5, dim=0).tolist()
    return [
        _finite_row(chain, length, finite_logits),
        {"metric": "gradient-median", "value": float(reference.quantile(0.5))},
        *({"metric": "state-norm", "layer": at, "value": v} for at, v in enumerate(medians)),
        *(
            {"metric": metric, "group": i, "value": value}
            for metric, own in values.items()
            for i, value in enumerate(own)
        ),
    ]


def history_rows(trace: Trace) -> list[Row]:
    """The two measures that are cheap enough to follow through training."""
    return [
        {"metric": "growth", "value": growth(state_norms(trace.states))},
        {"metric": "gradient-norm", "value": float(reference_norms(trace.gradients[-1]).mean())},
    ]


def _finite_row(chain: Chain, lengths: Tensor, finite_logits: bool) -> Row:
    places = [f"the input of '{chain.blocks[0]}'", *(f"the output of '{b}'" for b in chain.blocks)]
    finite = [*lengths.isfinite().all(dim=0).tolist(), finite_logits]
    if all(finite):
        return {"metric": "non-finite", "value": 0.0, "note": "every state and logit is finite"}
    first = [*places, "the logits"][finite.index(False)]
    return {"metric": "non-finite", "value": 1.0, "note": f"NaN or infinity first shows in {first}"}


def state_norms(states: Sequence[Tensor]) -> Tensor:
    """Of shape (examples, states)."""
    return torch.stack([norms(state) for state in states], dim=1)


def growth(lengths: Tensor) -> float:
    """The largest of median‖h_{l+1}‖ / median‖h_l‖ over the blocks."""
    medians = lengths.quantile(0.5, dim=0)
    return float((medians[1:] / medians[:-1]).max())


def reference_norms(last_gradient: Tensor) -> Tensor:
    """Each example's ‖∂CE/∂h_L‖ under a mean loss over 128, at which the threshold was set.

    Their mean is judged, since a healthy network that is sure of most examples has a median near 0.
    """
    return norms(last_gradient) / _REFERENCE_BATCH


def drift(batch_gradients: Tensor) -> Tensor:
    """The mean cosine between batches' mean gradients, as each batch's jackknife pseudo-value.

    A gradient that points one way whatever the batch holds tells little about the examples. Pairs
    share batches, so an interval over the plain cosines would be too narrow.
    """
    count, units = len(batch_gradients), directions(batch_gradients)
    with_others = (units @ units.T).fill_diagonal_(0).sum(dim=1)
    over_all = with_others.sum() / (count * (count - 1))
    without = (with_others.sum() - 2 * with_others) / ((count - 1) * (count - 2))
    return count * over_all - (count - 1) * without


def credit_rows(
    chain: Chain, trace: Trace, at: int, credit: Tensor, draws: int, generator: torch.Generator
) -> list[Row]:
    """Three measures of the credit `a` at one state, for each example and each draw of the null.

        cosine        cos(a, ∂CE/∂h)                                against fresh random feedback
        nudge         CE(h - η‖h‖·a/‖a‖) - CE(h)                    against random directions
        correlation   corr over v of ⟨a, v⟩, CE(h + η‖h‖·v) - CE(h)   against fresh random feedback

    Steps are scaled to ‖h‖, since a fixed one is lost in rounding once the states have grown. The
    last two need no gradient, so they still mean something when the reference has collapsed.
    """
    state, gradient = trace.states[at], trace.gradients[at]
    lengths = _STEP * norms(state)[:, None]

    def change(direction: Tensor) -> Tensor:
        return chain.loss_change(trace, at, (lengths * direction).view(state.shape))

    own, random = directions(credit), _RandomFeedback(trace.error, state, draws, generator)
    changes, foreseen, guessed = [], [], []
    for _ in range(_DIRECTIONS):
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


def flat(tensor: Tensor) -> Tensor:
    """One float64 row for each example, on the CPU."""
    return tensor.detach().cpu().double().reshape(len(tensor), -1)


def norms(tensor: Tensor) -> Tensor:
    return flat(tensor).norm(dim=1)


def directions(tensor: Tensor) -> Tensor:
    """Each row at length 1. A row of zeros stays as it is, and so has a cosine of 0."""
    rows = flat(tensor)
    return rows / rows.norm(dim=1, keepdim=True).clamp_min(torch.finfo(rows.dtype).tiny)


def cosines(first: Tensor, second: Tensor) -> Tensor:
    return (directions(first) * directions(second)).sum(dim=1)
