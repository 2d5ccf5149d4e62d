"""Groups of bars."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from nnassay.report._style import series, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Bars:
    """Groups of bars. Rows have a `group`, a `label` and a `role`.

    Attributes:
        limits: Of the vertical axis: a rate's by default, and the data's if None.
        threshold: A level that some bars are judged against, and its name.
    """

    title: str
    rows: pd.DataFrame
    axis: str
    height: float = 2.1
    limits: tuple[float, float] | None = (0, 1.02)
    threshold: tuple[float, str] | None = None

    def draw(self, axes: "Axes") -> None:
        groups = list(dict.fromkeys(self.rows["group"]))
        order = self.rows.assign(place=pd.factorize(self.rows["label"])[0]).reset_index(drop=True)
        within = order.groupby("group")["place"]
        width = 0.84 / within.size().max()
        # A group that lacks some of the labels has its own bars centred.
        offsets = within.rank() - (within.transform("size") + 1) / 2
        placed = order.assign(x=order["group"].map(groups.index) + width * offsets)
        for label, rows, colour, repeat in series(placed):
            x = rows["x"]
            axes.bar(
                x,
                rows["estimate"],
                width * 0.88,
                label=label,
                facecolor="white" if repeat else colour,
                edgecolor=colour,
                hatch="//////" if repeat else None,
                linewidth=0.8,
            )
            axes.vlines(x, rows["low"], rows["high"], color="black", linewidth=0.8)
        if self.threshold:
            at, name = self.threshold
            axes.axhline(at, color="black", linestyle="--", linewidth=0.8, label=name)
        axes.set_xticks(range(len(groups)), [wrapped(g, max(6, 50 // len(groups))) for g in groups])
        axes.set(ylabel=self.axis, ylim=self.limits, xlim=(-0.55, len(groups) - 0.45))
        axes.tick_params(axis="x", length=0)
