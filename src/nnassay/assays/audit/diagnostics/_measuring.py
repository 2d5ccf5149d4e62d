"""Runs the diagnostics over examples, and gives their rows."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from nnassay._seeds import derive_seed
from nnassay.assays.audit._chain import Chain, Inputs, Trace, logits_of
from nnassay.assays.audit._rows import Row
from nnassay.assays.audit.diagnostics._credit import credit_rows
from nnassay.assays.audit.diagnostics._drift import drift
from nnassay.assays.audit.diagnostics._growth import growth, state_norms
from nnassay.assays.audit.diagnostics._reference import reference_norms
from nnassay.assays.audit.diagnostics._vectors import flat

GROUPS = 10

Fetch = Callable[[Tensor], tuple[Inputs, Tensor]]
"""From the numbers of some examples to their inputs and labels."""


def shuffled(count: int, seed: int) -> Tensor:
    """The order in which examples are measured, since data often comes sorted by class."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(derive_seed(seed, "test")))


def health_rows(chain: Chain, fetch: Fetch, chosen: Tensor, at_once: int) -> list[Row]:
    """Growth, the reference gradient and drift, on each of 10 groups of the chosen examples.

    A pass takes `at_once` examples, which changes no figure.
    """
    groups = torch.arange(len(chosen)) % GROUPS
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


def layer_rows(
    chain: Chain, trace: Trace, credits: Mapping[int, Tensor], draws: int, seed: int
) -> list[Row]:
    """The tests of each credit, given by the number of its state."""
    generator = torch.Generator().manual_seed(seed)
    return [
        row
        for at, credit in credits.items()
        for row in credit_rows(chain, trace, at, credit, draws, generator)
    ]


def _finite_row(chain: Chain, lengths: Tensor, finite_logits: bool) -> Row:
    places = [f"the input of '{chain.blocks[0]}'", *(f"the output of '{b}'" for b in chain.blocks)]
    finite = [*lengths.isfinite().all(dim=0).tolist(), finite_logits]
    if all(finite):
        return {"metric": "non-finite", "value": 0.0, "note": "every state and logit is finite"}
    first = [*places, "the logits"][finite.index(False)]
    return {"metric": "non-finite", "value": 1.0, "note": f"NaN or infinity first shows in {first}"}
