"""What a comparison understood of its input, and its report."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from nnassay import stats
from nnassay.assays.compare._claims import OVERALL
from nnassay.evidence import Role
from nnassay.report import (
    COLOURS,
    SHADES,
    SHAPES,
    Figure,
    Intervals,
    Page,
    Table,
    Yours,
    counted,
    listed,
    paged,
    python_call,
    wrapped,
)
from nnassay.runs import Manifest
from nnassay.verdicts import Claim, Judgement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_QUESTIONS = {
    "beats-controls": (
        "Does each treatment beat its controls?",
        "The treatment beats every baseline and null by the margin.",
    ),
    "no-worse": (
        "Is each treatment no worse than the baseline?",
        "The treatment is no worse than any baseline, within the margin.",
    ),
    "equivalent": (
        "Is each treatment equivalent to the baseline?",
        "The treatment is within the margin of every baseline, either way.",
    ),
}
_FEW_STRATA = 6
_STRATA_A_PANEL = 60
_ARMS_A_PANEL = 4
_MOST_FORESTS = 8
_MOST_NAMED = 5


def understood(evidence: pd.DataFrame) -> str:
    """The arms, units and counts that were read, for the user to check before the verdict."""
    rows = evidence[evidence["split"] == "test"]
    lines = [
        f"Read {counted(len(rows), 'row')}: {_named(rows, 'metric')}; {_named(rows, 'stratum')}"
    ]
    for (arm, role), own in rows.groupby(["arm", "role"], sort=False):
        parts = _units(own) or [counted(len(own), "independent row")]
        parts += [f"{lost:,} missing"] if (lost := int(own["value"].isna().sum())) else []
        lines.append(f"  {arm} ({role}): {', '.join(parts)}")
    return "\n".join(lines)


def _named(rows: pd.DataFrame, column: str) -> str:
    names = rows[column].unique()
    if len(names) > _MOST_NAMED:
        return f"{len(names):,} {stats.plural(column)}"
    return f"{stats.plural(column) if len(names) > 1 else column} {listed(names)}"


def _units(rows: pd.DataFrame) -> list[str]:
    """Each stratum has items and clusters of its own."""
    counts = []
    for unit in ("seed", "item", "cluster", "draw", "repeat"):
        if unit in rows and rows[unit].notna().any():
            own = ["stratum", unit] if unit in ("item", "cluster") else [unit]
            counts.append(counted(len(rows[own].dropna().drop_duplicates()), unit))
    return counts


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    """The report of a comparison."""
    order = {role.value: place for place, role in enumerate(Role)}
    arms = judgement.arms.drop(columns="split").sort_values("arm")
    arms = arms.sort_values("role", key=lambda roles: roles.map(order), kind="stable")
    arms = arms.sort_values(["metric", "stratum"], kind="stable")
    tests = judgement.tests.drop(columns=["claim", "split"], errors="ignore")
    several = arms["stratum"].nunique() > 1
    idle = ["won", "lost"] if tests["won"].isna().all() else []
    tests = tests.drop(columns=idle if several else [*idle, "p_holm_strata"])
    name = judgement.claims[0].name
    title, meaning = _QUESTIONS[name]
    return Page(
        title=title,
        method=_method(judgement),
        claims={name: meaning},
        rerun=python_call("compare", Yours("rows"), **manifest.config),
        packages=(),
        notes=[*manifest.notes, *_across_strata(judgement)],
        figures=_figures(arms, tests, {claim.metric: claim for claim in judgement.claims}),
        tables=[
            Table("arms", "Each arm's mean, with its 95% interval.", arms),
            Table(
                "contrasts",
                "Each treatment minus each control. The p-values are one-sided and taken at the "
                "margin, so support needs 0.025: p against this control, and p_holm for the whole "
                "claim after Holm's correction within its stratum"
                f"{', or across all strata' if several else ''}."
                f"{' That also allows for absent rows.' if _allows_for_absence(judgement) else ''}",
                tests,
            ),
        ],
    )


def _figures(arms: pd.DataFrame, tests: pd.DataFrame, claims: dict[str, Claim]) -> list[Figure]:
    caption = "Each treatment minus each control, with 95% intervals."
    if arms["stratum"].nunique() > _FEW_STRATA:
        forests = [*_forests(tests, claims)]
        if len(forests) > _MOST_FORESTS:
            caption += f" {_MOST_FORESTS} of {len(forests)} panels are drawn; the tables hold all."
        return [
            Figure(f"contrasts-{place + 1}" if place else "contrasts", caption, [forest])
            for place, forest in enumerate(forests[:_MOST_FORESTS])
        ]
    titled = arms["stratum"].nunique() > 1
    levels = [
        Intervals(stratum if titled else "", rows.assign(label=rows["arm"]), _axis(claims[metric]))
        for (metric, stratum), rows in arms.groupby(["metric", "stratum"])
    ]
    gaps = [
        _gaps(
            f"{arm}\n{stratum}" if titled else arm,
            rows.assign(label="minus " + rows["control"]),
            claims,
        )
        for (_, stratum, arm), rows in tests.groupby(["metric", "stratum", "arm"], sort=False)
    ]
    return [
        *paged("arms", "Each arm's mean, with its 95% interval.", levels),
        *paged("contrasts", caption, gaps),
    ]


def _forests(tests: pd.DataFrame, claims: dict[str, Claim]) -> Iterator["_Forest"]:
    ordered = tests.sort_values("stratum", key=lambda names: names != OVERALL, kind="stable")
    for (metric, control), rows in ordered.groupby(["metric", "control"]):
        lines, arms = (rows[name].factorize()[0] for name in ("stratum", "arm"))
        for _, own in rows.groupby([arms // _ARMS_A_PANEL, lines // _STRATA_A_PANEL]):
            yield _Forest(f"Against {control}", own, claims[metric])


@dataclass(frozen=True)
class _Forest:
    """A line for each stratum, under the overall mean, with a marker for each treatment."""

    title: str
    rows: pd.DataFrame
    claim: Claim

    @property
    def height(self) -> float:
        return 0.75 + (0.12 + 0.02 * self.rows["arm"].nunique()) * self.rows["stratum"].nunique()

    def draw(self, axes: "Axes") -> None:
        (lines, strata), (places, arms) = (self.rows[c].factorize() for c in ("stratum", "arm"))
        for place, (arm, marker) in enumerate(zip(arms, SHAPES, strict=False)):
            own, colour = self.rows[places == place], SHADES[place]
            y = lines[places == place] + 0.2 * (place - (len(arms) - 1) / 2)
            axes.hlines(y, own["low"], own["high"], color=colour, linewidth=0.7)
            axes.plot(own["estimate"], y, marker, color=colour, label=arm, ms=2.2)
        axes.axvline(0, color=COLOURS["baseline"], linewidth=0.5, zorder=1)
        for bar in _bars(self.claim):
            axes.axvline(bar, color="black", linestyle="--", linewidth=0.8, label="margin")
        # Plain text, since so many ticks take seconds to lay out.
        side = axes.get_yaxis_transform()
        for line, name in enumerate(strata):
            label = name if len(name) <= 30 else f"{name[:14]}…{name[-15:]}"
            axes.text(-0.02, line, label, transform=side, ha="right", va="center", size=7)
        between = [line + 0.5 for line in range(len(strata) - 1)]
        axes.hlines(between, 0, 1, transform=side, color="#E6E6E6", linewidth=0.5, zorder=0)
        label = wrapped(_axis(self.claim, "difference in "), 36)
        axes.set(xlabel=label, ylim=(len(strata) - 0.5, -0.5), yticks=[])
        axes.locator_params(axis="x", nbins=5)


def _axis(claim: Claim, of: str = "") -> str:
    side = {"above": "higher", "below": "lower"}.get(claim.direction)
    better = f"({side} is better)".replace(" ", "\N{NO-BREAK SPACE}") if side else ""
    return f"{of}{claim.metric} {better}".rstrip()


def _bars(claim: Claim) -> tuple[float, ...]:
    if claim.direction == "within":
        return claim.margin, -claim.margin
    return (-claim.margin if claim.direction == "below" else claim.margin,)


def _gaps(title: str, rows: pd.DataFrame, claims: dict[str, Claim]) -> Intervals:
    claim = claims[rows["metric"].iloc[0]]
    kind = _Band if claim.direction == "within" else Intervals
    return kind(title, rows, _axis(claim, "difference in "), (_bars(claim)[0], "margin"))


class _Band(Intervals):
    """With the margin on both sides of zero."""

    def draw(self, axes: "Axes") -> None:
        assert self.threshold is not None
        super().draw(axes)
        axes.axvline(-self.threshold[0], color="black", linestyle="--", linewidth=0.8)


def _across_strata(judgement: Judgement) -> Iterator[str]:
    """One line on many strata, among which some are supported by chance."""
    pairs = zip(judgement.claims, judgement.findings, strict=True)
    found = [(claim, f.verdict) for claim, f in pairs if claim.detailed and not claim.overall]
    strata = {claim.scope["stratum"] for claim, _ in found}
    if len(strata) > 1:
        strict = {id(each.claim): each.p_holm_strata for each in judgement.comparisons}
        supported = [strict[id(claim)] for claim, verdict in found if verdict == "supported"]
        has_overall = len(found) < len(judgement.claims)
        yield (
            f"Of {len(found):,} findings in {len(strata):,} strata, {len(supported):,} are "
            f"supported, and {sum(p <= stats.TAIL for p in supported):,} remain so after Holm's "
            "correction across strata."
            f"{'' if has_overall else ' For one answer over all strata, add --overall.'}"
        )


def _method(judgement: Judgement) -> str:
    claims = judgement.claims
    rows = judgement.evidence[judgement.evidence["split"] == "test"]

    def named(kind: str, arms: Iterable[str]) -> list[str]:
        own = [f"'{arm}'" for arm in dict.fromkeys(arms)]
        return [f"the {kind}{'s' if len(own) > 1 else ''} {listed(own)}"] if own else []

    (treatments,) = named("treatment", (claim.arm for claim in claims))
    controls = named("baseline", (arm for claim in claims for arm in claim.baselines))
    controls += named("null", (arm for claim in claims for arm in claim.nulls))
    positives = named("positive control", (arm for claim in claims for arm in claim.positives))
    units, strata = _units(rows), rows["stratum"].nunique()
    return (
        f"We compared {treatments} with {', and with '.join(controls)}, on the mean of "
        f"{listed(repr(claim.metric) for claim in claims)}"
        f"{f', separately in each of {strata} strata' if strata > 1 else ''}"
        f"{''.join(f', beside {each}' for each in positives)}. The results made "
        f"{counted(len(rows), 'row')}{f', over {listed(units)}' if units else ''}. Differences "
        "were paired wherever two arms shared their seeds or items. Each treatment was claimed "
        f"to be {_claimed(claims)}.{''.join(f' {each}' for each in _allowances(judgement))}"
    )


def _allows_for_absence(judgement: Judgement) -> bool:
    return any(each.allows_for_absence for each in judgement.comparisons)


def _allowances(judgement: Judgement) -> Iterator[str]:
    """What was done about rows that could be read in two ways."""
    claims = judgement.claims
    if stats.CLUSTER in claims[0].units:
        yield (
            "Clusters and items were crossed random factors; where they did not fill a grid, each "
            "weighed by its share of the mean, with the CR2 variance."
        )
    if claims[0].steps and claims[0].missing == "drop":
        yield "Only the steps that all runs spanned were kept."
    if _allows_for_absence(judgement):
        yield (
            "Where uneven counts suggested that a share q of an arm's runs or rows was absent, a "
            "verdict also had to hold after a shift by the most that their absence could explain: "
            "the lesser of sqrt(q / (1 - q)) standard deviations and the shift from filling them "
            "in with the most extreme value."
        )
    if any(claim.overall and claim.overall.may_share_items for claim in claims):
        yield "An overall verdict also had to hold with the strata's items taken as shared."


def _claimed(claims: Sequence[Claim]) -> str:
    name, margin = claims[0].name, claims[0].margin
    if name == "equivalent":
        return f"within a margin of {margin:g} of each baseline"
    sides, which = {claim.direction for claim in claims}, ""
    better, worse = ("higher", "lower") if sides == {"above"} else ("lower", "higher")
    if len(sides) > 1:
        better, worse = "better", "worse"
        losses = listed(repr(claim.metric) for claim in claims if claim.direction == "below")
        which = f", where lower was better for {losses} only"
    if name == "no-worse":
        return f"no more than a margin of {-margin:g} {worse} than each baseline{which}"
    return f"{better} than each control by a margin of {margin:g}{which}"
