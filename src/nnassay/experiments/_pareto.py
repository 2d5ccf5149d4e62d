"""Every arm's target score against its control score."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nnassay.report import COLOURS, MARKERS, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LINE_INCHES = 0.1
_GAP_POINTS = 22
_LONGEST_LABEL = 28
_LONGEST_LEVEL_TICK = 5


@dataclass(frozen=True)
class Pareto:
    """Rows have an `arm`, a `role`, and an estimate with its interval for each stratum.

    Many arms land on one spot, so their names stand in a column at the side, each with a line to
    its point. Rows that are not `named` share a hollow marker, which the legend calls `others`.

    Attributes:
        margins: What a treatment must gain on the target, and what the control may lose.
        strata: What the axes call the control stratum and the target.
        limits: Of both axes for a rate, which is also written beside each name. Otherwise None.
    """

    title: str
    rows: pd.DataFrame
    metric: str
    margins: tuple[float, float]
    limits: tuple[float, float] | None
    strata: tuple[str, str] = ("control", "target")
    others: str = ""

    @property
    def height(self) -> float:
        return max(2.2, 0.4 + _LINE_INCHES * int(self.rows["named"].sum()))

    def draw(self, axes: "Axes") -> None:
        for (named, role), rows in self.rows.groupby(["named", "role"]):
            x, y, colour = rows["estimate_control"], rows["estimate_target"], COLOURS[role]
            axes.hlines(y, rows["low_control"], rows["high_control"], colour, lw=0.8)
            axes.vlines(x, rows["low_target"], rows["high_target"], colour, lw=0.8)
            face, edge = (colour, "white") if named else ("white", colour)
            label = role if named else self.others
            axes.plot(x, y, MARKERS[role], mfc=face, mec=edge, mew=0.4, ms=4.5, label=label)
        for base in self.rows[self.rows["role"] == "baseline"].itertuples():
            margin: dict[str, Any] = {"color": "black", "ls": "--", "lw": 0.6, "zorder": 1}
            axes.axhline(base.estimate_target, color=COLOURS["baseline"], lw=0.4, ls=":", zorder=1)
            axes.axhline(base.estimate_target + self.margins[0], label="margins", **margin)
            axes.axvline(base.estimate_control - self.margins[1], **margin)
        across, up = (wrapped(f"{stratum} {self.metric}".strip(), 28) for stratum in self.strata)
        axes.set(xlabel=across, ylabel=up)
        axes.set(xlim=self.limits or axes.get_xlim(), ylim=self.limits or axes.get_ylim())
        axes.locator_params(axis="x", nbins=3)
        longest = max(len(label.get_text()) for label in axes.get_xticklabels())
        axes.tick_params(axis="x", labelrotation=45 if longest > _LONGEST_LEVEL_TICK else 0)
        self._name_points(axes)

    def _name_points(self, axes: "Axes") -> None:
        rows = self.rows[self.rows["named"]].sort_values(["estimate_target", "estimate_control"])
        points = axes.transLimits.transform(rows[["estimate_control", "estimate_target"]])
        heights = (np.arange(len(rows)) + 0.5) / len(rows)
        for row, (x, y), height in zip(rows.itertuples(), points, heights, strict=True):
            colour = COLOURS[row.role]
            leader: dict[str, Any] = {"color": colour, "lw": 0.3, "alpha": 0.5}
            axes.plot([x, 1], [y, y], zorder=1, transform=axes.transAxes, **leader)
            # The gap is in points, since one that grew with the axes would defeat the layout.
            axes.annotate(
                self._label(row),
                (1, y),
                (_GAP_POINTS, height),
                "axes fraction",
                ("offset points", "axes fraction"),
                leader | {"arrowstyle": "-", "relpos": (0, 0.5), "shrinkA": 0, "shrinkB": 0},
                color=colour,
                size=5.5,
                va="center",
            )

    def _label(self, row: Any) -> str:
        name = row.arm if len(row.arm) <= _LONGEST_LABEL else f"{row.arm[:14]}…{row.arm[-13:]}"
        scores = f" ({row.estimate_control:.2f}, {row.estimate_target:.2f})"
        return name + scores if self.limits else name
