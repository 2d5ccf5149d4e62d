"""Decides whether the branches that rounding flipped have changed a gradient."""

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor

from nnassay.assays.gradients._claims import Blame, Cause, Fault, Outcome
from nnassay.assays.gradients.rounding import errors
from nnassay.assays.gradients.rounding.causes import blame_of, diagnose
from nnassay.assays.gradients.rounding.comparison import Comparison
from nnassay.assays.gradients.rounding.trail import Entry, trail
from nnassay.assays.gradients.runners.numbers import NoWideForm
from nnassay.assays.gradients.runners.problem import Problem
from nnassay.assays.gradients.runners.shadow import Flip, Shadow

Gradients = Mapping[str, Tensor]


def flipped(
    problem: Problem, followed: Comparison, independent: Callable[[], Gradients]
) -> dict[str, Outcome]:
    """The tensors whose gradient is another once the telling flips are undone."""
    telling = partial(_is_telling, eps=followed.eps)
    if not followed.trusted or not any(map(telling, followed.shadow.flips)):
        return {}
    try:
        shadow = Shadow(type(followed.numbers)(), departs=telling)
        gradients: Gradients = {
            name: errors.dense(shadow.true(each))
            for name, each in problem.run(shadow).gradients.items()
        }
    except NoWideForm:
        gradients = independent()
    wrong = {}
    for name in problem.leaves:
        real, true = _both(
            problem.plain.gradients.get(name), gradients.get(name), problem.leaves[name]
        )
        error = errors.distance(real, true)
        if (
            error > followed.tolerance
            and not followed.readings[name].cancels
            and true.isfinite().all()
        ):
            wrong[name] = real, true, error
    if not wrong:
        return {}
    taped = followed if followed.tape else Comparison(problem, followed.numbers, taped=True)
    blame = _blame(next(filter(telling, taped.shadow.flips)), taped)
    found = {}
    for name, (real, true, error) in wrong.items():
        index = errors.worst_entry(real, true)
        fault = Fault(errors.at_entry(index), real[index].item(), true[index].item(), blame)
        found[name] = Outcome.refuted(fault, error, followed.tolerance)
    return found


def _is_telling(flip: Flip, eps: float) -> bool:
    """Among many branches, a few lie within rounding of the boundary by chance."""
    return flip.guard or flip.count > flip.total * min(0.2, 1e5 * eps)


def _both(real: Tensor | None, true: Tensor | None, leaf: Tensor) -> tuple[Tensor, Tensor]:
    """On one of the two routes, the tensor may go unused."""
    unused = leaf.new_zeros(()).expand(leaf.shape)
    return (unused if real is None else errors.dense(real)), (
        unused.double() if true is None else true
    )


def _blame(flip: Flip, taped: Comparison) -> Blame:
    assert flip.step and taped.tape
    if flip.guard:
        # The test did its job. The fault is in the value that should not have met it.
        (tested,) = flip.step.inputs
        entry = Entry.at(tested, errors.index_of(flip.first, tested.real))
        if entry.error > taped.tolerance and (links := trail(entry, taped.eps)):
            return diagnose(links, taped.eps).blame(taped.tape)
    return blame_of(flip.step, Cause.FLIP, taped.tape)
