"""The report of an audit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from nnassay.assays.audit._figures import figures
from nnassay.assays.audit._levels import LAYER_METRICS, Levels
from nnassay.assays.audit._rows import Subject
from nnassay.assays.audit._wording import MEANINGS, method, rerun
from nnassay.report import Page, Table
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement, matching

_DRIFT_EXAMPLES = 1280


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config = manifest.config
    levels = Levels(judgement, [Subject(**each) for each in manifest.details["subjects"]])
    question = (
        f"Does each rule train the deep layers, on {manifest.details['data']}?"
        if "rules" in config
        else f"Were the blocks of this {config['model']} trained soundly?"
    )
    return Page(
        title=question,
        method=method(manifest, levels.subjects),
        claims=MEANINGS,
        rerun=rerun(manifest, levels),
        notes=[*manifest.notes, *_crossings(levels, config), *_cautions(levels, manifest)],
        figures=list(figures(levels, config)),
        tables=list(_tables(levels)),
    )


def _tables(levels: Levels) -> Iterator[Table]:
    network = ["network"] if len(levels.networks) > 1 else []

    def rows(metrics: Sequence[str], by: Sequence[str], shown: Sequence[str]) -> pd.DataFrame:
        parts = [levels.of(metric, *by).assign(metric=metric) for metric in metrics]
        return pd.concat(parts)[[*network, "metric", *shown, "estimate", "low", "high", "n"]]

    yield Table(
        "arms",
        "Each arm's measures on held-out examples. A blank estimate is not finite.",
        rows(("accuracy", "growth", "gradient-norm", "gradient-median", "drift"), [], ["arm"]),
    )
    yield Table(
        "layers",
        "Each state's median norm, and its credit's measures with their nulls.",
        rows(("state-norm", *LAYER_METRICS), ["layer"], ["subject", "layer", "arm"]),
    )


def _crossings(levels: Levels, config: Mapping[str, Any]) -> Iterator[str]:
    """When each training went bad."""
    growth, gradient = (levels.of(m, "step", split="history") for m in ("growth", "gradient-norm"))
    most, least = config["max_growth"], config["min_gradient"]
    faults = {
        f"growth first passed {most:g}": growth[growth["estimate"] > most],
        f"the gradient first fell below {least:g}": gradient[gradient["estimate"] < least],
        "the states were first not finite": growth[growth["estimate"].isna()],
    }
    unit = "epoch" if "rules" in config else "step"
    for subject in levels.subjects if growth["step"].nunique() > 1 else ():
        whose = {"network": subject.network, "arm": subject.name}
        steps = {fault: matching(rows, whose)["step"] for fault, rows in faults.items()}
        if said := [f"{fault} at {unit} {at.min()}" for fault, at in steps.items() if len(at)]:
            on = f" on the {subject.network}" * (len(levels.networks) > 1)
            yield f"For '{subject.name}'{on}, {', and '.join(said)}."


def _cautions(levels: Levels, manifest: Manifest) -> Iterator[str]:
    collapsed = []
    for subject in levels.subjects:
        reference, depth = (levels.judged(c, subject) for c in ("reference-valid", "depth-useful"))
        if subject.layers and reference and reference[1].verdict == "refuted":
            collapsed.append(f"'{subject.name}'")
        if subject.name == "bp" and depth and depth[1].verdict != "supported":
            yield (
                f"Backprop itself was not shown to need the blocks of the {subject.network}, so "
                "this data may be too easy for any rule to pass depth-useful."
            )
    if collapsed:
        yield (
            f"The reference gradient has collapsed for {', '.join(dict.fromkeys(collapsed))}, so a "
            "cosine with it says little. The nudge and the correlation need no reference."
        )
    examples = manifest.details["examples"]
    sizes = f" Its threshold was set on groups of 128 examples, not {max(examples // 10, 1)}."
    yield "no-drift is advisory: collapsed runs pass it." + sizes * (examples != _DRIFT_EXAMPLES)
