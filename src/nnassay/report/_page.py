"""What an assay puts in its report, as data, and the words that its sentences share."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import pandas as pd

from nnassay.report._panels import Intervals
from nnassay.report._rerun import Rerun
from nnassay.verdicts import Judgement

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PANELS_A_FIGURE = 12
_MOST_PANELS = 48


class Panel(Protocol):
    """One set of axes."""

    @property
    def title(self) -> str: ...

    @property
    def height(self) -> float:
        """In inches, at a column's width."""

    def draw(self, axes: "Axes") -> None: ...


@dataclass(frozen=True)
class Figure:
    """Panels under one caption. `name` is the stem of its files."""

    name: str
    caption: str
    panels: Sequence[Panel]


@dataclass(frozen=True)
class Table:
    """`name` is the stem of its files.

    Columns named estimate, low and high show as one, except in the CSV.
    """

    name: str
    caption: str
    rows: pd.DataFrame


@dataclass(frozen=True)
class Page:
    """All of a report but its verdicts.

    Attributes:
        method: What was measured, on what, against which controls and by which margins. The report
            adds the intervals, the rule for a verdict, the correction and the versions.
        claims: What each claim says, in a plain sentence, by its name.
        rerun: How to make the run again, where the manifest holds no command.
        packages: Those that the measuring rests on, beside NumPy and SciPy.
        usage: Code that uses what the run made.
    """

    title: str
    method: str
    notes: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    claims: Mapping[str, str] = field(default_factory=dict)
    rerun: Rerun | None = None
    packages: tuple[str, ...] = ("torch",)
    usage: Rerun | None = None


def paged(name: str, caption: str, panels: Sequence[Panel]) -> list[Figure]:
    """As many figures as these panels need to stay legible; none if there are no panels."""
    if len(panels) > _MOST_PANELS:
        caption += (
            f" The first {_MOST_PANELS} of {len(panels)} panels are drawn; the tables hold all."
        )
    starts = range(0, min(len(panels), _MOST_PANELS), _PANELS_A_FIGURE)
    return [
        Figure(f"{name}-{i + 1}" if i else name, caption, panels[start : start + _PANELS_A_FIGURE])
        for i, start in enumerate(starts)
    ]


def general_page(assay: str, notes: Sequence[str], judgement: Judgement) -> Page:
    """What any run's claims and rows allow: each arm's level, and each contrast."""
    page = Page(
        title=f"A run of '{assay}'",
        method=f"The rows were measured by '{assay}', which has no page of its own here.",
        notes=list(notes),
    )
    if not judgement.claims:
        return page
    scope = list(dict.fromkeys(name for claim in judgement.claims for name in claim.scope))
    for name, rows, label, caption in (
        ("arms", judgement.arms, "arm", "Each arm's mean"),
        ("contrasts", judgement.contrasts, "control", "Each arm minus each of its controls"),
    ):
        if rows.empty:
            continue
        by = [*scope, "metric", *(["claim", "arm"] if name == "contrasts" else [])]
        telling = [each for each in by if each == "arm" or rows[each].nunique() > 1]
        panels = [
            Intervals(
                ", ".join(own[telling].iloc[0].dropna().astype(str)),
                own.assign(label=own[label], role=own["role"].fillna("diagnostic")),
                own["metric"].iloc[0] + (", minus the control's" if name == "contrasts" else ""),
            )
            for _, own in rows.groupby(list(dict.fromkeys(by)), sort=False, dropna=False)
        ]
        page.figures.extend(paged(name, f"{caption}, with 95% intervals.", panels))
        page.tables.append(Table(name, f"{caption}, with 95% intervals.", rows))
    return page


def listed(several: Iterable[object], last: str = "and") -> str:
    """`a, b and c`, with each once. Semicolons part phrases that have commas of their own."""
    words = list(dict.fromkeys(map(str, several)))
    if len(words) < 2:
        return "".join(words)
    if any(", " in word for word in words):
        return f"{'; '.join(words[:-1])}; {last} {words[-1]}"
    return f"{', '.join(words[:-1])} {last} {words[-1]}"


def counted(count: int, noun: str) -> str:
    """`1 seed`, or `2,000 seeds`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
