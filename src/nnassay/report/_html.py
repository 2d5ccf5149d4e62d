"""The files of a report, and above all its one HTML page, which needs no network."""

import base64
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2

from nnassay.report import _drawing, _summary, _tables
from nnassay.report._methods import methods
from nnassay.report._page import Page
from nnassay.report._references import bibtex, references
from nnassay.report._rerun import shell_command
from nnassay.verdicts import Judgement

_MOST_ROWS = 500
_FIRST_NOTES = 6
# No element has this id. It makes each of the report's rules outweigh those of a notebook.
_ROOT = ":is(.nnassay, #nnassay)"

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("nnassay.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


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
    if cited := bibtex(methods(page, judgement, manifest)):
        yield "references.bib", cited.encode()
    yield "report.html", html(page, judgement, manifest, drawn=drawn).encode()


def html(
    page: Page,
    judgement: Judgement,
    manifest: Mapping[str, Any],
    *,
    drawn: Sequence[_drawing.Drawn] | None = None,
    embedded: bool = False,
) -> str:
    """The report.

    Args:
        drawn: The figures, where they have been drawn already.
        embedded: Whether it goes inside another page, such as a notebook.
    """
    drawn = drawn or [_drawing.draw(each, ["png"]) for each in page.figures]
    figures = [
        (figure, base64.b64encode(own.files["png"]).decode(), _drawing.columns(figure), own.lacking)
        for figure, own in zip(page.figures, drawn, strict=True)
    ]
    paragraph = methods(page, judgement, manifest)
    return _TEMPLATES.get_template("report.html.jinja").render(
        root=_ROOT,
        page=page,
        groups=_summary.groups(page, judgement),
        few=len(judgement.findings) <= _summary.FEW,
        intervals=any(each.low is not None for each in judgement.findings),
        notes=page.notes,
        first_notes=_FIRST_NOTES,
        figures=figures,
        methods=paragraph,
        references=references(paragraph),
        bibtex=bibtex(paragraph),
        rerun=shell_command(**manifest["command"]) if manifest["command"] else page.rerun,
        tables=[(table, *_tables.folded(table)) for table in page.tables],
        most_rows=_MOST_ROWS,
        settings={k: json.dumps(v, ensure_ascii=False) for k, v in manifest["config"].items()},
        manifest=manifest,
        embedded=embedded,
    )
