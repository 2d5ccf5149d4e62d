"""Draws what `judge` found: figures, tables and one HTML page. It computes nothing."""

from nnassay.report._files import report_files
from nnassay.report._html import html
from nnassay.report._page import Figure, Page, Table, paged
from nnassay.report._panels import Bars, Curves, Heat, Intervals

__all__ = [
    "Bars",
    "Curves",
    "Figure",
    "Heat",
    "Intervals",
    "Page",
    "Table",
    "html",
    "paged",
    "report_files",
]
