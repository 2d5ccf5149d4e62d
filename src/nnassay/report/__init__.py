"""Draws what `judge` found: figures, tables and one HTML page. It computes nothing."""

from nnassay.report._html import html, report_files
from nnassay.report._page import Figure, Page, Table, counted, general_page, listed, paged
from nnassay.report._panels import (
    COLOURS,
    MARKERS,
    SHADES,
    SHAPES,
    VERDICT_COLOURS,
    Bars,
    Curves,
    Heat,
    Intervals,
    Margins,
    wrapped,
)
from nnassay.report._rerun import Rerun, Yours, python_call, settings_in, shell_command
from nnassay.report._summary import plain_text

__all__ = [
    "COLOURS",
    "MARKERS",
    "SHADES",
    "SHAPES",
    "VERDICT_COLOURS",
    "Bars",
    "Curves",
    "Figure",
    "Heat",
    "Intervals",
    "Margins",
    "Page",
    "Rerun",
    "Table",
    "Yours",
    "counted",
    "general_page",
    "html",
    "listed",
    "paged",
    "plain_text",
    "python_call",
    "report_files",
    "settings_in",
    "shell_command",
    "wrapped",
]
