"""The report of an audit."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from nnassay.assays.audit._figures import figures
from nnassay.assays.audit._levels import LAYER_METRICS, Levels
from nnassay.assays.audit._rows import Subject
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
    origin = _training(manifest) if "rules" in config else _model(config)
    return Page(
        title=question,
        method=f"{origin} {_method(manifest)}",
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


def _training(manifest: Manifest) -> str:
    config, details = manifest.config, manifest.details
    networks = "; ".join(
        f"{each['network']}: "
        + ", ".join(f"{name} {value}" for name, value in each.items() if name != "network")
        for each in details["networks"]
    )
    return (
        f"Each rule, and its twin with blocks frozen at initialization, was trained from "
        f"{config['seeds']} seed(s) on {details['train']:,} examples of {details['data']}"
        f"{', cropped and flipped at random' * config['augment']} ({networks}; AdamW with weight "
        f"decay {config['weight_decay']:g}, a cosine schedule and batches of "
        f"{config['batch_size']}). Rules share each seed's first weights and batches. Accuracy is "
        f"on {details['test']:,} held-out examples."
    )


def _model(config: Mapping[str, Any]) -> str:
    blocks = config["blocks"]
    return (
        f"The model was measured in evaluation mode, at its {len(blocks)} blocks from "
        f"'{blocks[0]}' to '{blocks[-1]}'. The findings hold for this checkpoint only."
    )


def _method(manifest: Manifest) -> str:
    config = manifest.config
    return (
        f"On {manifest.details['examples']:,} examples in up to 10 groups, growth is the largest "
        "ratio of a block's median output norm to its median input norm, and must be below "
        f"{config['max_growth']:g}. The reference gradient is the mean norm of each example's "
        "gradient at the last state, divided by 128, and must be above "
        f"{config['min_gradient']:g}. Drift is the mean cosine between the groups' mean gradients "
        f"at the middle state, and should be below {config['max_drift']:g}. Depth is useful when "
        f"accuracy exceeds the frozen twin's by {config['margin']:g}. A layer's credit is aligned "
        f"when its cosine with the gradient beats {config['draws']} fresh random feedback "
        "matrices. Each verdict rests on a 95% interval over the seeds and the examples, with "
        "Holm's correction across rules."
    )
