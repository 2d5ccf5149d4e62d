"""What an assay puts in its report, as data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

import pandas as pd

from nnassay.report._rerun import Rerun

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
    """

    title: str
    method: str
    notes: list[str] = field(default_factory=list)
    figures: list[Figure] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    claims: Mapping[str, str] = field(default_factory=dict)
    rerun: Rerun | None = None
    packages: tuple[str, ...] = ("torch",)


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
