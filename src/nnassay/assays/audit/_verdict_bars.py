"""Horizontal bars in the colour of their verdict, with each seed's point and the threshold."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nnassay.report import VERDICT_COLOURS, wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS: dict[str, dict[str, Any]] = {
    "a seed": {"marker": "o", "ms": 2.2, "mfc": "white"},
    "median": {"marker": "D", "ms": 2.5},
}


@dataclass(frozen=True)
class VerdictBars:
    """Rows have a `label` and a `verdict`. Points have a `label`, a `kind` and an `estimate`."""

    title: str
    rows: pd.DataFrame
    points: pd.DataFrame
    axis: str
    threshold: float
    log: bool = False

    @property
    def height(self) -> float:
        return 0.6 + 0.17 * max(len(self.rows), 2)

    def draw(self, axes: "Axes") -> None:
        rows = self.rows.reset_index(drop=True)
        left, right = self._limits()
        base = left if self.log else 0
        for verdict, own in rows.dropna(subset="estimate").groupby("verdict"):
            colour = VERDICT_COLOURS[verdict]
            axes.barh(own.index, own["estimate"] - base, 0.7, base, color=colour, label=verdict)
        axes.hlines(rows.index, rows["low"], rows["high"], color="black", linewidth=0.8)
        line = dict(zip(rows["label"], rows.index, strict=True))
        for kind, own in self.points.groupby("kind"):
            at = own["label"].map(line)
            axes.plot(own["estimate"], at, "k", ls="", mew=0.5, label=kind, **_POINTS[kind])
        for index in rows.index[rows["estimate"].isna()]:
            across = axes.get_yaxis_transform()
            axes.text(0.02, index, "not finite", transform=across, va="center", fontsize=7)
        axes.axvline(self.threshold, color="black", linestyle="--", lw=0.8, label="threshold")
        axes.set_yticks(rows.index, [wrapped(label, 30) for label in rows["label"]])
        axes.set(xscale="log" if self.log else "linear", xlim=(left, right))
        axes.set(xlabel=wrapped(self.axis, 34), ylim=(len(rows) - 0.4, -0.6))
        ticks: dict[str, Any] = {"numticks": 5} if self.log else {"nbins": 4}
        axes.locator_params(axis="x", **ticks)
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")

    def _limits(self) -> tuple[float, float]:
        """Room for every point. An interval far wider than the rest runs off the axes."""
        spots = [*self.rows["estimate"], *self.points["estimate"], self.threshold]
        ends = [*self.rows["low"], *self.rows["high"]]
        with np.errstate(divide="ignore"):
            inner, outer = (np.log10(v) if self.log else np.array(v) for v in (spots, ends))
        inner = np.append(inner[np.isfinite(inner)], [] if self.log else [0])
        low, high = inner.min(), inner.max()
        span = max(high - low, 1 if self.log else 0.01)
        shown = np.append(inner, outer[np.isfinite(outer)].clip(low - span, high + span))
        limits = np.array([shown.min() - 0.1 * span, shown.max() + 0.06 * span])
        return tuple(10**limits if self.log else limits)
