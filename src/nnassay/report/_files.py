"""Every file of a report."""

from collections.abc import Iterator, Mapping
from typing import Any

from nnassay.report import _drawing, _tables
from nnassay.report._html import html
from nnassay.report._page import Page
from nnassay.verdicts import Judgement


def report_files(
    page: Page, judgement: Judgement, manifest: Mapping[str, Any]
) -> Iterator[tuple[str, bytes]]:
    """Each file's path within the run folder, and its content."""
    for table in [_tables.findings_table(judgement), *page.tables]:
        yield f"tables/{table.name}.csv", _tables.csv(table).encode()
        yield f"tables/{table.name}.tex", _tables.latex(table).encode()
    drawn = []
    for figure in page.figures:
        drawn.append(_drawing.draw(figure, ["pdf", "png"]))
        for form, content in drawn[-1].files.items():
            yield f"figures/{figure.name}.{form}", content
    yield "report.html", html(page, judgement, manifest, drawn=drawn).encode()
