"""The report as one HTML file that needs no network."""

import base64
import json
from collections.abc import Mapping
from typing import Any

import jinja2

from nnassay.report import _drawing, _tables
from nnassay.report._page import Page
from nnassay.verdicts import Judgement

_MOST_ROWS = 500

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("nnassay.report", "."),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def html(
    page: Page,
    judgement: Judgement,
    manifest: Mapping[str, Any],
    *,
    images: Mapping[str, bytes] | None = None,
    embedded: bool = False,
) -> str:
    """The report.

    Args:
        images: Each figure's PNG, where it has been drawn already.
        embedded: Whether it goes inside another page, such as a notebook.
    """
    images = images or {each.name: _drawing.draw(each, ["png"])[0] for each in page.figures}
    figures = [
        (figure, base64.b64encode(images[figure.name]).decode(), _drawing.columns(figure))
        for figure in page.figures
    ]
    return _TEMPLATES.get_template("report.html.jinja").render(
        page=page,
        findings=judgement.findings,
        figures=figures,
        tables=[(table, _tables.cells(table)) for table in page.tables],
        most_rows=_MOST_ROWS,
        settings={k: json.dumps(v, ensure_ascii=False) for k, v in manifest["config"].items()},
        manifest=manifest,
        embedded=embedded,
    )
