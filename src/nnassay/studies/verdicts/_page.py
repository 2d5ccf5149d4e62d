"""The report of the verdicts study."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from nnassay.report import (
    COLOURS,
    MARKERS,
    Figure,
    Page,
    Table,
    counted,
    listed,
    settings_in,
    shell_command,
)
from nnassay.runs import Manifest
from nnassay.studies.verdicts import _claims as words
from nnassay.verdicts import Judgement, matching

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MEANINGS = {
    "rarely-false": f"A false claim is supported less than {words.MOST_FALSE:.0%} of the time.",
    "covers": f"The 95% interval holds the truth more than {words.LEAST_COVERAGE:.0%} of the time.",
    "keeps-power": f"Power is less than {words.MOST_POWER_LOST:g} below the textbook test's.",
    words.OUT_OF_SCOPE: "No interval holds in these designs, so these rates have no target.",
}
_OFFSETS = {words.OURS: -0.27, words.TEXTBOOK: 0.0, words.USUAL: 0.27}


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    rates = judgement.arms.rename(columns={"stratum": "design"})
    power = judgement.contrasts.rename(columns={"stratum": "design"})
    drawn = rates[rates["design"].isin(power["design"])]
    targets = {claim.scope["stratum"] for claim in judgement.claims if claim.name == "covers"}
    drawn = drawn[(drawn["metric"] != words.COVERED) | drawn["design"].isin(targets)]

    def panel(title: str, effect: str, metric: str, target: float | None) -> _Rates:
        return _Rates(title, matching(drawn, {"effect": effect, "metric": metric}), target)

    panels = [
        panel("False support", words.NONE, words.SUPPORTED, words.MOST_FALSE),
        panel("Power", words.PLANTED, words.SUPPORTED, None),
        panel("Coverage with no effect", words.NONE, words.COVERED, words.LEAST_COVERAGE),
        panel("Coverage with an effect", words.PLANTED, words.COVERED, words.LEAST_COVERAGE),
    ][: 4 if targets else 2]
    lost = _Rates("Our power minus the textbook test's", power, -words.MOST_POWER_LOST)
    figures = ["estimate", "low", "high", "n"]
    return Page(
        title="How often is a verdict wrong?",
        method=_method(manifest.config),
        claims=_MEANINGS,
        rerun=shell_command(
            ["study", manifest.assay], settings_in(manifest.config, words.StudyConfig)
        ),
        packages=(),
        figures=[
            Figure("rates", "Each way of judging, with 95% Monte Carlo intervals.", panels),
            Figure("power", "Power on the same tables, with 95% Monte Carlo intervals.", [lost]),
        ]
        if len(drawn)
        else [],
        tables=[
            Table(
                "rates",
                "The share of tables with a supported claim, or with an interval that covers.",
                rates[["design", "effect", "metric", "arm", *figures]],
            ),
            Table("power", f"{lost.title}.", power[["design", *figures]]),
        ],
    )


def _method(config: Mapping[str, Any]) -> str:
    designs = config["designs"]
    return (
        f"We simulated {counted(len(designs), 'design')} ({listed(designs)}), each "
        f"{config['tables']:,} times with the truth on the claim's margin, and as often with a "
        "planted effect unless it was out of scope. Every table of results was judged three ways: "
        "by nnassay, by the design's textbook test, and by the usual practice, which takes the "
        "best of each family on test and a percentile bootstrap over the rows that are there. The "
        "thresholds for nnassay were a rate of false support below "
        f"{words.MOST_FALSE:g} and coverage above {words.LEAST_COVERAGE:g}, and its power was to "
        f"lie within a margin of {words.MOST_POWER_LOST:g} below the textbook test's on the same "
        "tables."
    )


@dataclass(frozen=True)
class _Rates:
    """A line for each design, on which each way of judging has its point and interval."""

    title: str
    rows: pd.DataFrame
    target: float | None

    @property
    def height(self) -> float:
        return 0.5 + 0.19 * self.rows["design"].nunique()

    def draw(self, axes: "Axes") -> None:
        places, designs = self.rows["design"].factorize()
        several = self.rows["arm"].nunique() > 1
        for arm, offset in _OFFSETS.items():
            own = (self.rows["arm"] == arm.name).to_numpy()
            if own.any():
                y, colour = places[own] + offset * several, COLOURS[arm.role]
                estimate, low, high = 100 * self.rows[own][["estimate", "low", "high"]].to_numpy().T
                axes.hlines(y, low, high, color=colour, linewidth=1)
                axes.plot(estimate, y, MARKERS[arm.role], color=colour, label=arm.name, ms=2.2)
        if self.target is not None:
            axes.axvline(100 * self.target, color="black", ls="--", lw=0.8, label="target")
        for place in range(0, len(designs), 2):
            axes.axhspan(place - 0.5, place + 0.5, color="#F3F3F3", zorder=0, linewidth=0)
        axes.set_yticks(range(len(designs)), designs)
        axes.set(xlabel="% of tables", ylim=(len(designs) - 0.5, -0.5))
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")
