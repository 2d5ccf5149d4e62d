"""The report of the floating-point study."""

import pandas as pd

from nnassay.report import Curves, Figure, Page, Table, counted, listed, settings_in, shell_command
from nnassay.runs import Manifest
from nnassay.studies.floating_point import _claims as words
from nnassay.studies.floating_point._config import StudyConfig
from nnassay.studies.floating_point._panels import Chain, Counts, Reach
from nnassay.verdicts import Judgement, matching

_MEANINGS = {
    "bit-exact": "The network has exactly the values and the gradients that it was built for.",
    "needs-rounding": "Without rounding, the same weights miss those targets.",
    "checker-objects": "The gradient check passes none of these gradients.",
}


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config = StudyConfig.of(manifest.config)
    orders: dict[str, list[str]] = {
        "construction": list(words.CONSTRUCTIONS),
        "activation": list(config.activations),
    }
    rows = judgement.evidence.sort_values(
        [*orders, "format"],
        key=lambda own: own.map(orders[own.name].index) if own.name in orders else own,
        kind="stable",
    )
    counts = _counted(rows, words.MISSED, ["construction", "arm", "format", "activation"])
    controls = pd.concat(
        _counted(rows, metric, ["construction", "arm"]) for metric in (words.MET, words.PASSED)
    )
    form, activation = config.cells[0]
    example = matching(rows, {"format": form, "activation": activation})
    named = f"{activation} in {form}"
    spreads = matching(rows, {"metric": "orders of magnitude"})[["format", "activation", "value"]]
    return Page(
        title="Can a network's values and gradients be set apart?",
        method=_method(config),
        claims=_MEANINGS,
        rerun=shell_command(["study", manifest.assay], settings_in(manifest.config, StudyConfig)),
        figures=[
            _chains(example, named),
            Figure(
                "mismatches",
                "Points missed, out of those tried. Lemma 3.4 is not claimed for torch, whose "
                "order of sums is its own.",
                [
                    Counts(f"{construction}, {arm}", own)
                    for (construction, arm), own in counts.groupby(
                        ["construction", "arm"], sort=False
                    )
                ],
            ),
            _reach(rows),
            _upstream(example, named),
        ],
        tables=[
            Table(
                "mismatches",
                "Points missed.",
                counts.rename(columns={"sum": "missed", "count": "points"}),
            ),
            Table(
                "controls",
                "Points whose targets exact arithmetic met, or whose gradient the checker passed.",
                controls.rename(columns={"sum": "met or passed", "count": "points"}),
            ),
            Table(
                "spread",
                "Theorem 3.2: the orders of magnitude that |gradient / y| spans.",
                spreads.rename(columns={"value": "orders of magnitude"}),
            ),
        ],
    )


def _method(config: StudyConfig) -> str:
    return (
        "We built networks of one input for Theorems 3.1 and 3.2 and Lemmas 3.4 and 3.5 of "
        f"arXiv:2605.01702, with the activations {listed(config.activations)}, in "
        f"{listed(form for form, _ in config.cells)}. Each was built for "
        f"{counted(config.seeds, 'seed')} of random targets between 1e-3 and 1e3 in size, on "
        f"{config.points} points that lay on a grid, at random or at adjacent floats; Theorem 3.2 "
        f"for {config.bands} bands, at both edges, inside and with both signs. Each ran in an "
        "evaluator that rounds every product and sums from left to right, and as a stock PyTorch "
        "module, for which Lemma 3.4 is not claimed. A point counted as missed unless its value "
        "and its gradient both equalled the target. As controls, small networks were evaluated "
        "with no rounding, and given to nnassay's gradient check. Every check is exact, so none "
        "has a margin, an interval or a correction."
    )


def _counted(rows: pd.DataFrame, metric: str, by: list[str]) -> pd.DataFrame:
    values = matching(rows, {"metric": metric}).groupby(by, sort=False)["value"]
    return values.agg(["sum", "count"]).astype(int).reset_index()


def _chains(rows: pd.DataFrame, named: str) -> Figure:
    forward, backward = (
        matching(rows, {"metric": "running total", "stratum": each})
        for each in ("forward", "backward")
    )
    return Figure(
        "chains",
        f"Lemma 3.4, {named}. Forward, the two lanes cancel before the host is added. Backward, "
        "the first absorbs the host's gradient and the second leaves zero.",
        [
            Chain("Forward: the output", forward, (0, 1)),
            Chain("Backward: the input's gradient", backward, (-2, -1)),
        ],
    )


def _reach(rows: pd.DataFrame) -> Figure:
    panels = [
        Reach(form, own.pivot_table("value", "activation", "stratum", sort=False))
        for form, own in matching(rows, {"metric": "log2 of |y|"}).groupby("format")
    ]
    return Figure("range", "Lemma 3.4: the powers of two of y whose gradient is exactly 0.", panels)


def _upstream(rows: pd.DataFrame, named: str) -> Figure:
    own = matching(rows, {"metric": "|gradient|"})
    curves = own.assign(
        label=own["arm"], x=own["y"], **dict.fromkeys(("estimate", "low", "high"), own["value"])
    )
    spread = matching(rows, {"metric": "orders of magnitude"})["value"].iloc[0]
    title = f"|gradient / y| spans {spread:.1f} orders of magnitude"
    axes = ("upstream gradient y", "|gradient|")
    return Figure(
        "upstream",
        f"Theorem 3.2, {named}. The network's value is 0, and its gradient is chosen for each "
        "octave of y. The chain rule would give the straight line.",
        [Curves(title, curves, axes, 2.3, limits=None, scales=("log", "log"))],
    )
