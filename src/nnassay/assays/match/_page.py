"""The report of a match."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from nnassay.assays.match._claims import ALLOWANCES, AS_ACCURATE, MOST_ERROR, SAME_MATHS
from nnassay.report import Figure, Margins, Page, Rerun, Table, Yours, python_call
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement

_MEANINGS = {
    SAME_MATHS: "The two computations agree once rounding is taken away.",
    AS_ACCURATE: f"The candidate's rounding error is within {MOST_ERROR} times the reference's.",
}
_CHECKS = {
    "batch": ("two texts, one at a time", "the two in one batch"),
    "left-padding": ("texts of two lengths, one at a time", "one batch, padded on the left"),
    "right-padding": ("texts of two lengths, one at a time", "one batch, padded on the right"),
    "pad-token": ("a text padded on the left", "the same with another token under the mask"),
    "kv-cache": ("one pass", "the last tokens one at a time, through the cache"),
    "causal": ("the first half of a text", "the same positions of the whole text"),
    "sdpa": ("eager attention", "scaled_dot_product_attention"),
    "merged-adapter": ("the adapter, unmerged", "its merged weights"),
}


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config = manifest.config
    verdicts = {(x.claim, x.where.get("check")): str(x.verdict) for x in judgement.findings}
    rows = judgement.evidence
    checks = [each if isinstance(each, str) else None for each in rows["check"]]
    keys = list(zip(rows["claim"], checks, strict=True))
    rows = rows.assign(
        verdict=[verdicts.get(key) for key in keys], label=[check or claim for claim, check in keys]
    )
    drawn = rows.dropna(subset="value")
    caption = (
        f"The gap with rounding taken away ({SAME_MATHS}) and the candidate's rounding error "
        f"({AS_ACCURATE}), each in units of its limit. Zero is at the left edge."
    )
    if "model" in config:
        title = f"Does {config['model']} agree with itself?"
        parts = [(str(claim), own) for claim, own in drawn.groupby("claim", sort=False)]
    else:
        title = f"Does {config['candidate']} match {config['reference']}?"
        parts = [("", drawn)]
    panels = [Margins(own, "multiple of the limit", "limit", name) for name, own in parts]
    return Page(
        title=title,
        method=_method(config),
        claims=_MEANINGS,
        rerun=_rerun(config),
        notes=[*manifest.notes, *_tolerances(rows)],
        figures=[Figure("gaps", caption, panels)] if len(drawn) else [],
        tables=_tables(rows),
        packages=("torch", "transformers") if "model" in config else ("torch",),
    )


def _tables(rows: pd.DataFrame) -> list[Table]:
    def table(name: str, caption: str, own: pd.DataFrame, *columns: str) -> list[Table]:
        shown = own[["check", *columns]].dropna(axis=1, how="all")
        return [Table(name, caption, shown)] if len(own) else []

    places = ("operation", "source", "reference_operation", "reference_source")
    faults = rows.dropna(subset="operation")
    tolerated = rows[rows["claim"] == SAME_MATHS].dropna(subset="atol")
    sizes = ("claim", "verdict", "output", "measured", "limit")
    explained = "The tolerances of assert_close that rounding alone explains."
    named = pd.DataFrame(
        [(name, *sides) for name, sides in _CHECKS.items() if name in set(rows["check"])],
        columns=["check", "reference", "candidate"],
    )
    return [
        *table("checks", "What each check compares.", named, "reference", "candidate"),
        *table("faults", "The first operation at fault.", faults, "claim", *places),
        *table("gaps", "Each gap and error, relative to its output's size.", rows, *sizes),
        *table("tolerances", explained, tolerated, "atol", "rtol", "top_token_differs"),
    ]


def _tolerances(rows: pd.DataFrame) -> list[str]:
    """A note for a single pair. A model's checks each have their own, in a table."""
    if rows["atol"].isna().all() or rows["check"].notna().any():
        return []
    atol, rtol = rows["atol"].max(), rows["rtol"].max()
    return [f"For assert_close on these inputs, rounding explains atol={atol:g}, rtol={rtol:g}."]


def _rerun(config: Mapping[str, Any]) -> Rerun:
    if "model" in config:
        names = ("adapter", "tokens", "seed", "device", "dtype")
        settings = {name: config[name] for name in names} | {"any_base": config["any_base"] or None}
        return python_call("check_model", config["model"], **settings)
    sides = (Yours(role, config[role]) for role in ("reference", "candidate"))
    return python_call("check_match", *sides, Yours("inputs"), seed=config["seed"])


def _method(config: Mapping[str, Any]) -> str:
    if "model" in config:
        what = (
            f"We compared pairs of ways to compute the logits of {config['model']} in "
            f"{config['dtype']}, on texts of up to {config['tokens']} tokens."
        )
    else:
        what = f"We compared {config['candidate']} with the reference {config['reference']}."
    return (
        f"{what} Each side ran as it is, and again with every operation computed in float64 while "
        "its tensors kept their dtype. The gap is the distance between the two float64 runs, and a "
        "side's error is that of its plain run from its float64 run, in the Euclidean and the "
        "maximum norm. The maths counted as the same if the gap was below 1e-10, or within "
        f"{ALLOWANCES} times the larger of float32's error and the movement seen when the stored "
        "values and kernel results that only one side had were moved by half a unit in the last "
        f"place. The candidate counted as equally accurate within {MOST_ERROR} times the "
        "reference's error, or one rounding of the output if that was more. The check is not "
        "statistical, so it has no interval and no correction, and a finding holds at the given "
        "inputs and weights only."
    )
