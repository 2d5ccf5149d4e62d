"""`nnassay report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from nnassay.cli import _options as shared
from nnassay.cli._verdicts import check_required, conclude


def report(
    folder: Annotated[Path, Argument(metavar="DIR", help="A finished run's folder.")],
    require: shared.Require = None,
) -> None:
    """Judge a run's evidence again, and redraw its report.

    It needs no model.

    \b
    Example:
      nnassay report runs/first
    """
    from nnassay._catalog import rebuild
    from nnassay.runs import RunFolder

    if require:
        RunFolder(folder).manifest()
        claims = [claim.name for claim in RunFolder(folder).claims() if claim.kind != "estimate"]
        check_required(require, dict.fromkeys(claims))
    conclude(rebuild(folder), folder, require)
