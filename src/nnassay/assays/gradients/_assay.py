"""Turns a check into a result."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from nnassay.assays.gradients._checker import Checker, unfused
from nnassay.assays.gradients._claims import SCHEMA, Outcome, claim_for
from nnassay.assays.gradients._config import GradientsConfig
from nnassay.assays.gradients._page import layout
from nnassay.assays.gradients.runners.numbers import NoWideForm
from nnassay.assays.gradients.runners.problem import Problem
from nnassay.evidence import to_table
from nnassay.runs import Manifest, Result, Runner
from nnassay.sites import dtype_name, tensors_hash


def run_check(
    fn: Callable[..., Any],
    inputs: Any,
    config: GradientsConfig,
    runner: Runner,
    hashes: dict[str, str] | None = None,
) -> Result:
    def problem_afresh() -> Problem:
        return Problem(fn, inputs, config.autocast and getattr(torch, config.autocast), config.seed)

    with _undisturbed():
        problem = problem_afresh()
        try:
            outcomes, notes = _check(problem, runner.progress)
        except NoWideForm as error:
            try:
                with unfused():
                    outcomes, notes = _check(problem_afresh(), runner.progress)
                notes.append(f"Plain kernels stood in for the fused ones, because {error}.")
            except NoWideForm:
                why = Outcome(f"there is no reference to compare with, because {error}")
                outcomes, notes = dict.fromkeys(problem.leaves, why), []
    given = {str(i): each for i, each in enumerate(pytree.tree_leaves(problem.inputs))}
    dtypes = sorted({dtype_name(each.dtype) for each in problem.leaves.values()})
    manifest = Manifest(
        assay="gradients",
        config={"function": getattr(fn, "__name__", type(fn).__name__), "dtypes": dtypes}
        | config.model_dump(),
        hashes={"inputs or weights": tensors_hash(given | problem.leaves), **(hashes or {})},
        notes=notes,
    )
    rows = to_table([outcome.row(name) for name, outcome in outcomes.items()], SCHEMA)
    claims = [claim_for(name) for name in outcomes]
    return runner.saved(Result(manifest, claims, rows.to_pandas(), layout))


def _check(problem: Problem, show_progress: bool) -> tuple[dict[str, Outcome], list[str]]:
    checker = Checker(problem, show_progress=show_progress)
    return checker.outcomes(), checker.notes


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Gives back Python's and NumPy's random state, whatever the function draws."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.inference_mode(False):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
