"""`nnassay compare`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnassay.cli import _options as shared
from nnassay.cli._verdicts import check_required, conclude


def compare(
    rows: Annotated[
        Path,
        Argument(
            metavar="ROWS.csv",
            help="Columns arm, role and value, and any of seed, item, draw and stratum.",
        ),
    ],
    *,
    out: shared.Out,
    margin: Annotated[
        float, Option(metavar="X", help="The smallest improvement worth the claim.")
    ] = 0.0,
    lower_is_better: Annotated[
        bool, Option("--lower-is-better", help="For losses and error rates.")
    ] = False,
    decimal: shared.Decimal = None,
    require: shared.Require = None,
) -> None:
    """In a table of results, does a method beat its controls?

    A role is treatment, baseline, null, positive or diagnostic.

    \b
    Claim: beats-controls

    \b
    Example:
      nnassay compare results.csv --margin 0.02 --out runs/compared
    """
    from nnassay.assays import compare as assay

    check_required(require, [assay.CLAIM])
    result = assay.compare(rows, margin, lower_is_better=lower_is_better, decimal=decimal, out=out)
    conclude(result, out, require)
