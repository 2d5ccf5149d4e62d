"""The report of the floating-point study."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from nnassay.report import (
    COLOURS,
    SHADES,
    VERDICT_COLOURS,
    Curves,
    Figure,
    Page,
    Table,
    counted,
    listed,
    settings_in,
    shell_command,
)
from nnassay.runs import Manifest
from nnassay.studies.floating_point._claims import CONSTRUCTIONS, MET, MISSED, PASSED, StudyConfig
from nnassay.verdicts import Judgement, matching

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_MEANINGS = {
    "bit-exact": "The network has exactly the values and the gradients that it was built for.",
    "needs-rounding": "Without rounding, the same weights miss those targets.",
    "checker-objects": "The gradient check passes none of these gradients.",
}


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config = StudyConfig.of(manifest.config)
    orders: dict[str, list[str]] = {
        "construction": list(CONSTRUCTIONS),
        "activation": list(config.activations),
    }
    rows = judgement.evidence.sort_values(
        [*orders, "format"],
        key=lambda own: own.map(orders[own.name].index) if own.name in orders else own,
        kind="stable",
    )
    counts = _counted(rows, MISSED, ["construction", "arm", "format", "activation"])
    controls = pd.concat(
        _counted(rows, metric, ["construction", "arm"]) for metric in (MET, PASSED)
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


@dataclass(frozen=True)
class Chain:
    """A sum's running total after each term. The axis is broken, so that zero has a place."""

    title: str
    rows: pd.DataFrame
    lanes: tuple[int, int]
    height: float = 1.6

    def draw(self, axes: "Axes") -> None:
        x, sizes = self.rows["x"].to_numpy(), self.rows["value"].abs().to_numpy()
        least, most = (int(np.floor(np.log10(f(sizes[sizes > 0])))) for f in (np.min, np.max))
        zero = least - 3
        heights = np.log10(np.where(sizes > 0, sizes, 10.0**zero))
        lanes = np.isin(x, x[list(self.lanes)])
        axes.plot(x, heights, color=COLOURS["baseline"], lw=0.8)
        axes.plot(x[~lanes], heights[~lanes], "s", color=COLOURS["baseline"], ms=3, label="host")
        axes.plot(x[lanes], heights[lanes], "o", color=COLOURS["treatment"], ms=4, label="±C lanes")
        powers = range(least, most + 2, max(1, (most + 1 - least) // 4))
        axes.set_yticks([zero, *powers], ["0", *(f"1e{power}" for power in powers)])
        axes.set(xticks=x, xlabel="terms added", ylabel="|running total|")
        axes.grid(axis="y")


@dataclass(frozen=True)
class Counts:
    """Misses out of points, by activation and format. Rows have a `sum` and a `count`."""

    title: str
    rows: pd.DataFrame
    height: float = 0.95

    def draw(self, axes: "Axes") -> None:
        (x, across), (y, down) = (
            pd.factorize(self.rows[each]) for each in ("activation", "format")
        )
        colours = [
            VERDICT_COLOURS["refuted" if missed else "supported"] for missed in self.rows["sum"]
        ]
        axes.bar(x, 0.9, 0.94, y - 0.45, color=colours, alpha=0.25)
        for at, (missed, total) in zip(
            zip(x, y, strict=True), self.rows[["sum", "count"]].to_numpy(int), strict=True
        ):
            axes.text(*at, f"{missed}/{total}", ha="center", va="center", fontsize=6)
        axes.set_xticks(range(len(across)), across)
        axes.set_yticks(range(len(down)), down)
        axes.set(xlim=(-0.5, len(across) - 0.5), ylim=(len(down) - 0.5, -0.5), frame_on=False)
        axes.tick_params(length=0)


@dataclass(frozen=True)
class Reach:
    """How large an upstream gradient is still silenced. Rows are activations, columns powers."""

    title: str
    rows: pd.DataFrame
    height: float = 1.6

    def draw(self, axes: "Axes") -> None:
        y, kept = range(len(self.rows)), self.rows["largest suppressed"]
        bars = axes.barh(y, kept, 0.7, color=SHADES[5], label="suppressed")
        axes.bar_label(bars, [f"{each:g}" for each in kept], label_type="center", fontsize=7)
        if "smallest leaking" in self.rows:
            leaks = self.rows["smallest leaking"]
            axes.plot(leaks, y, "X", color=COLOURS["treatment"], ms=4, label="first leak")
        axes.axvline(self.rows["overflow"].max(), color="black", ls="--", lw=0.8, label="overflow")
        axes.set_yticks(y, self.rows.index)
        axes.set(xlabel="log2 of |y|", ylim=(len(y) - 0.5, -0.5))
        axes.tick_params(axis="y", length=0)
