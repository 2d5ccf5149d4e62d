"""Runs a pair of the user's, or a factory's, and turns what was found into a result."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay.assays.match._claims import CLAIMS, SCHEMA, MatchConfig, claim_for
from nnassay.assays.match._measure import Match, match
from nnassay.assays.match._page import layout
from nnassay.assays.match._pair import Pair
from nnassay.evidence import to_table
from nnassay.numerics import (
    WIDE,
    Computation,
    Workspace,
    check_torch,
    converted,
    pytree,
    spacing,
    undisturbed,
)
from nnassay.runs import Manifest, Result, Runner
from nnassay.sites import dtype_name, tensors_hash, usable_device


def run_check(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    inputs: Any,
    config: MatchConfig,
    runner: Runner,
    notes: Sequence[str] = (),
) -> Result:
    check_torch()
    with undisturbed():
        workspace = Workspace(config.seed)
        pair = Pair(
            Computation("reference", reference, inputs, workspace),
            Computation("candidate", candidate, inputs, workspace),
        )
        found = match(pair)
    given = {str(i): each for i, each in enumerate(pytree.tree_leaves(pair.reference.inputs))}
    dense = {k: x for k, x in given.items() if isinstance(x, Tensor) and x.layout is torch.strided}
    dtypes = {dtype_name(each.dtype) for side in pair.sides for each in side.plain.values()}
    manifest = Manifest(
        assay="match",
        config={"reference": _name(reference), "candidate": _name(candidate)} | config.model_dump(),
        hashes={"inputs": tensors_hash({k: x.resolve_conj() for k, x in dense.items()})},
        details={"dtypes": sorted(dtypes), "outputs": len(pair.names)},
        notes=[*notes, *notes_on(pair)],
    )
    return runner.saved(result_of(manifest, rows_of(found, None)))


def run_factory(make: Callable[..., Any], config: MatchConfig, runner: Runner) -> Result:
    """A factory that takes a `dtype` is given it. What another makes is converted afterwards."""
    device = config.device and usable_device(config.device)
    dtype = getattr(torch, config.dtype) if config.dtype else None
    # The factory's own random weights and inputs are then the same in each run.
    torch.manual_seed(config.seed)
    parameter = inspect.signature(make).parameters.get("dtype")
    if parameter and (dtype or parameter.default is parameter.empty):
        made, dtype = make(dtype=dtype or torch.float32), None
    else:
        made = make()
    if not (isinstance(made, tuple | list) and len(made) == 3 and all(map(callable, made[:2]))):
        raise InputError(
            f"The factory returned a {type(made).__name__}. It must return (reference, candidate, "
            "inputs): two functions or modules, and a tuple of their arguments."
        )
    reference, candidate, inputs = made
    if dtype or device:
        workspace = Workspace(config.seed)
        for role, side in (("reference", reference), ("candidate", candidate)):
            Computation(role, side, inputs, workspace)
        held = {each.dtype for root in workspace.state.roots for each in root.parameters()}
        if dtype and spacing({torch.float64, *(held & WIDE.keys())}) > spacing([dtype]):
            raise InputError(
                f"The factory's weights are coarser than {config.dtype}, and would keep their "
                "rounding, which would then read as a fault. Give the factory a dtype argument."
            )
        inputs = converted(inputs, (), workspace.state.roots, dtype, device)
    return run_check(reference, candidate, inputs, config, runner)


def rows_of(found: Match, check: str | None) -> list[dict[str, Any]]:
    outcomes = zip(CLAIMS, (found.same_maths, found.as_accurate), strict=True)
    tolerances = {"atol": found.atol, "rtol": found.rtol}
    return [outcome.row(claim, check) | tolerances for claim, outcome in outcomes]


def result_of(manifest: Manifest, rows: list[dict[str, Any]]) -> Result:
    claims = [claim_for(row["claim"], row["check"]) for row in rows]
    return Result(manifest, claims, to_table(rows, SCHEMA).to_pandas(), layout)


def notes_on(pair: Pair) -> list[str]:
    notes = []
    for side in pair.sides:
        if side.blind and side.repeats:
            notes.append(f"Only the outputs of the {side.role} are seen, because {side.blind}.")
        if side.ignored:
            notes.append(f"Not compared, of the {side.role}: {', '.join(side.ignored)}.")
    for (name, _), a, b in zip(pair.names, *map(pair.plain, pair.sides), strict=True):
        if a.dtype != b.dtype:
            kinds = f"{dtype_name(a.dtype)} in the reference, and {dtype_name(b.dtype)}"
            return [*notes, f"The dtype of {name} is {kinds} in the candidate."]
    return notes


def _name(fn: Any) -> str:
    return getattr(fn, "__name__", type(fn).__name__)
