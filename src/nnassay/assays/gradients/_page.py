"""The report of a gradient check."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from nnassay.report import VERDICT_COLOURS, Figure, Page, Table, wrapped
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_DRAWN = 30


@dataclass(frozen=True)
class _Errors:
    """Each tensor's error over its tolerance, on a log axis whose left edge stands for zero."""

    rows: pd.DataFrame
    title: str = ""

    @property
    def height(self) -> float:
        return 0.8 + sum(0.05 + 0.11 * (label.count("\n") + 1) for label in self._labels)

    @property
    def _labels(self) -> list[str]:
        return [wrapped(name, 34) for name in self.rows["tensor"]]

    def draw(self, axes: "Axes") -> None:
        rows = self.rows.reset_index(drop=True)
        edge = min(0.1, rows["value"][rows["value"] > 0].min(skipna=True) / 10)
        for verdict, own in rows.groupby("verdict"):
            marker = "o" if verdict == "supported" else "X"
            colour = VERDICT_COLOURS[verdict]
            values = own["value"].clip(lower=edge)
            axes.plot(values, own.index, marker, color=colour, label=verdict, ms=4, clip_on=False)
        axes.axvline(1, color="black", linestyle="--", linewidth=0.8, label="tolerance")
        axes.set(xscale="log", xlabel="error over tolerance", ylim=(len(rows) - 0.5, -0.5))
        axes.set_xlim(edge, max(10, 3 * rows["value"].max()))
        axes.set_yticks(rows.index, self._labels)
        axes.locator_params(axis="x", numticks=4)
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="y")


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    verdicts = {finding.where["tensor"]: str(finding.verdict) for finding in judgement.findings}
    rows = judgement.evidence.assign(verdict=lambda own: own["tensor"].map(verdicts))
    measured = rows.dropna(subset="value")
    drawn = measured.nlargest(_MOST_DRAWN, "value")
    caption = (
        "Each tensor's error, in units of its tolerance. An error of zero is at the left edge."
    )
    if len(drawn) < len(rows):
        caption += f" Of {len(rows)} tensors, the {len(drawn)} with the largest errors are drawn."
    tables = [
        Table(
            "errors",
            "Each tensor's relative error.",
            rows[["tensor", "verdict", "error", "tolerance"]],
        )
    ]
    if len(faults := rows.dropna(subset="cause")):
        columns = ["tensor", "entry", "autograd", "true", "operation", "source", "cause"]
        tables.insert(0, Table("faults", "Where each wrong gradient went wrong.", faults[columns]))
    config = manifest.config
    cast = f", under autocast to {config['autocast']}," if config["autocast"] else ""
    return Page(
        title=f"Is the gradient of {config['function']} the true one?",
        method=(
            f"Autograd's gradient in {' and '.join(config['dtypes'])}{cast} was compared with that "
            "of a more precise run in lock step, which shared its random draws and branches. That "
            "gradient was compared with central differences in float64. Several outputs were "
            "summed with fixed random weights. A gradient must keep half of the digits that "
            "ordinary rounding would leave. A finding holds at the given inputs and weights only."
        ),
        notes=manifest.notes,
        figures=[Figure("errors", caption, [_Errors(drawn)])] if len(drawn) else [],
        tables=tables,
    )
