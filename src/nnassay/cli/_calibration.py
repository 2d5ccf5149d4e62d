"""`nnassay calibration`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from nnassay._errors import InputError
from nnassay.cli import _options as shared
from nnassay.cli._verdicts import check_required, conclude


def calibration(
    rows: Annotated[
        Path,
        Argument(
            metavar="ROWS.csv",
            help="Columns depth, width, init_seed, empirical_gap, and NAME_gap for each predictor.",
        ),
    ],
    *,
    out: shared.Out,
    interval: Annotated[
        Any, Option(parser=str, metavar="jackknife|bootstrap", help="How intervals are made.")
    ] = "jackknife",
    bootstrap_samples: Annotated[
        int, Option(metavar="N", help="The bootstrap's resamples.")
    ] = 10_000,
    bootstrap_seed: Annotated[int, Option(metavar="N", help="The bootstrap's seed.")] = 2027,
    baseline: Annotated[
        str | None,
        Option(metavar="COL", help="The predictor to beat. [default: baseline_gap, if any]"),
    ] = None,
    decimal: shared.Decimal = None,
    require: shared.Require = None,
) -> None:
    """In a table of forecasts, how good is each predictor?

    \b
    Claims: beats-baseline

    \b
    Example:
      nnassay calibration runs/study/tables/finite_time_rows.csv --out runs/calibrated
    """
    from nnassay.assays import forecast as assay

    check_required(require, [assay.BEATS_BASELINE])
    result = assay.calibration(
        rows,
        interval=interval,
        bootstrap_samples=bootstrap_samples,
        bootstrap_seed=bootstrap_seed,
        baseline=baseline,
        decimal=decimal,
    )
    if require and not any(finding.claim in require for finding in result.findings):
        raise InputError(
            f"{rows} has no baseline and predictor to compare. Name it with --baseline."
        )
    conclude(result, result.save(out), require)
