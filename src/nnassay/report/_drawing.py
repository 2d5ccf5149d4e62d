"""Lays a figure's panels out at a paper's column width, without touching pyplot's state."""

import io
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from nnassay.report._page import Figure
from nnassay.report._panels import wrapped

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure as Canvas

COLUMN_INCHES = 3.4
DPI = 200
_GAP_INCHES = 0.2
FONT = "DejaVu Sans"
"""Matplotlib ships it, so a figure is the same on every machine."""
_UNNAMED = re.compile(r"|_nolegend_|_(child|container)\d+")

_STYLE: dict[Any, Any] = {
    "font.family": FONT,
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.labelsize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "legend.columnspacing": 1.2,
    "legend.handlelength": 1.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.linewidth": 0.6,
    "grid.color": "#E6E6E6",
    "grid.linewidth": 0.5,
    "hatch.linewidth": 0.7,
    "pdf.fonttype": 42,
    # Labels hold users' text, where $ is a dollar sign.
    "text.parse_math": False,
}


class Drawn(NamedTuple):
    """A figure's file in each format, and the characters that no font could draw."""

    files: dict[str, bytes]
    lacking: str = ""


def columns(figure: Figure) -> int:
    """One column of a paper for up to three panels, and the page's width for more."""
    return 1 if len(figure.panels) <= 3 else 2


def draw(figure: Figure, formats: Sequence[str]) -> Drawn:
    """The same rows give the same bytes."""
    import matplotlib.style
    import matplotlib.text

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The report names such characters once, where matplotlib would warn of each in each file.
        warnings.filterwarnings("ignore", r"Glyph \d+ .*missing|Matplotlib currently does not")
        canvas = _laid_out(figure)
        texts = canvas.findobj(matplotlib.text.Text)
        fallbacks, lacking = _fonts_for("".join(each.get_text() for each in texts))
        if fallbacks:
            matplotlib.rcParams["font.family"] = [FONT, *fallbacks]
            canvas = _laid_out(figure)
        files = {}
        for form in formats:
            buffer = io.BytesIO()
            undated = {"CreationDate": None} if form == "pdf" else None
            canvas.savefig(buffer, format=form, dpi=DPI, metadata=undated)
            files[form] = buffer.getvalue()
            # Solving the layout takes longer than drawing, and the first solution serves all.
            canvas.set_layout_engine(None)
    return Drawn(files, lacking)


def _laid_out(figure: Figure) -> "Canvas":
    import matplotlib.figure

    across = columns(figure)
    lines = [figure.panels[i : i + across] for i in range(0, len(figure.panels), across)]
    heights = [max(panel.height for panel in line) for line in lines]
    titles = [
        "\n".join(wrapped(line, 40) for line in panel.title.split("\n")) for panel in figure.panels
    ]
    title_height = 0.14 * (1 + max(title.count("\n") for title in titles))
    size = (COLUMN_INCHES * across, sum(heights) + title_height * len(lines) + 0.35)
    canvas = matplotlib.figure.Figure(size, layout="constrained")
    # Without a gap, a title would read as a second line of the axis label above it.
    gap = _GAP_INCHES * len(lines) / size[1]
    grid = canvas.add_gridspec(len(lines), across, height_ratios=heights, hspace=gap)
    legend: dict[str, Any] = {}
    for i, (panel, title) in enumerate(zip(figure.panels, titles, strict=True)):
        axes = canvas.add_subplot(grid[i])
        panel.draw(axes)
        _spell_out_powers(axes)
        axes.set_title(title)
        legend |= _labelled(axes)
    if legend:
        _add_legend(canvas, legend, across)
    return canvas


def _labelled(axes: "Axes") -> dict[str, Any]:
    """Matplotlib's own list leaves out a user's label that starts with an underscore."""
    marks = {*axes.lines, *axes.patches, *axes.collections}
    drawn: list[Any] = [each for each in axes.get_children() if each in marks]
    labels = {str(each.get_label() or ""): each for each in drawn + axes.containers}
    return {label: each for label, each in labels.items() if not _UNNAMED.fullmatch(label)}


def _add_legend(canvas: "Canvas", entries: dict[str, Any], across: int) -> None:
    """In as many columns as fit the width. The figure grows by the lines that it then needs."""
    labels = [wrapped(label, 48) for label in entries]
    for count in range(min(4 * across, len(labels)), 0, -1):
        blanks = [" "] * len(labels)  # Before 3.10, a legend drops such a label too.
        legend = canvas.legend(entries.values(), blanks, loc="outside lower center", ncols=count)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)
        width, height = (side / canvas.dpi for side in legend.get_window_extent().size)
        if width <= COLUMN_INCHES * across or count == 1:
            break
        legend.remove()
    canvas.set_figheight(canvas.get_figheight() + max(0, height - 0.35))


def _spell_out_powers(axes: "Axes") -> None:
    """Matplotlib labels a log axis in mathtext, which is off."""
    from matplotlib import ticker

    for axis in (axes.xaxis, axes.yaxis):
        if isinstance(axis.get_major_formatter(), ticker.LogFormatter):
            axis.set_major_formatter(lambda value, _: f"{value:g}".replace("e+", "e"))
            axis.set_minor_formatter(ticker.NullFormatter())


def _fonts_for(text: str) -> tuple[list[str], str]:
    """The installed families that the text needs beside `FONT`, and the characters none has."""
    from matplotlib.font_manager import findfont, fontManager

    lacking = _lacking(findfont(FONT), "".join(dict.fromkeys(filter(str.isprintable, text))))
    # Last Resort has a box for every character. TrueType goes first, as a PDF embeds it best.
    upright = [f for f in fontManager.ttflist if f.style == "normal" and "Last Res" not in f.name]
    upright.sort(key=lambda f: (f.fname.endswith(".otf"), f.weight != 400, f.name, f.fname))
    families = []
    for font in upright:
        if lacking and (left := _lacking(font.fname, lacking)) != lacking:
            families.append(font.name)
            lacking = left
    return families, lacking


def _lacking(path: str, characters: str) -> str:
    from matplotlib.ft2font import FT2Font

    # Matplotlib's list is a cache, and may name a font that is gone.
    with suppress(OSError, RuntimeError):
        font = FT2Font(path)
        return "".join(each for each in characters if not font.get_char_index(ord(each)))
    return characters
