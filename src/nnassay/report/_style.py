"""What all forms of figure share: a colour and a marker for each role, and wrapped labels."""

import textwrap
from collections.abc import Iterator

import pandas as pd

# From Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = {
    "baseline": "#7F7F7F",
    "positive": "#0072B2",
    "treatment": "#D55E00",
    "null": "#CC79A7",
    "diagnostic": "#009E73",
}
MARKERS = {"baseline": "s", "positive": "^", "treatment": "o", "null": "X", "diagnostic": "D"}
VERDICT_COLOURS = {
    "supported": "#009E73",
    "refuted": "#D55E00",
    "inconclusive": "#E69F00",
    "invalid": "#7F7F7F",
}

SHADES = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#7F7F7F")
"""For series that have no role, such as widths."""
SHAPES = "osD^vP*X"


def wrapped(text: object, width: int) -> str:
    return textwrap.fill(str(text), width, max_lines=4, placeholder="…")


def series(rows: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame, str, int]]:
    """Each label's rows and colour, and how many earlier labels have that colour too."""
    used: list[str] = []
    for i, (label, own) in enumerate(rows.groupby("label", sort=False)):
        colour = COLOURS[own["role"].iloc[0]] if "role" in own else SHADES[i % len(SHADES)]
        yield label, own, colour, used.count(colour)
        used.append(colour)
