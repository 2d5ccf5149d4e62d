"""How much loss will this rule cost against backprop, and how good are such forecasts?"""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from nnassay._errors import InputError
from nnassay.assays.forecast._calibration_page import layout
from nnassay.assays.forecast._claims import BEATS_BASELINE, COSTS_LOSS, calibration_claims
from nnassay.assays.forecast._config import CalibrationConfig, ForecastConfig
from nnassay.assays.forecast._examples import batch_of
from nnassay.assays.forecast._table import evidence_from
from nnassay.data import table_digest
from nnassay.evidence import Role
from nnassay.runs import Manifest, Result, Runner

if TYPE_CHECKING:
    from torch import nn

__all__ = ["BEATS_BASELINE", "COSTS_LOSS", "calibration", "forecast", "forecast_with"]

MAX_RUNS = 100_000

Data = str | os.PathLike[str] | tuple[Any, Any]


def forecast(
    data: Data,
    model: "nn.Module | Callable[[], nn.Module] | None" = None,
    *,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Predicts from the first steps how far feedback alignment's loss will lie above backprop's.

    Training is full-batch descent on the squared loss. The finding `costs-loss` holds the forecast
    gap for each shape of network, and is invalid if the last step lies past the forecast's horizon.
    Its interval covers initializations and feedback draws, and not the predictor's own error:
    `measure=True` trains on to the last step, and adds the findings of `calibration`.

    Args:
        data: A pair `(x, y)` of tensors or arrays, with labels or real-valued targets; or what
            `--data` takes.
        model: A chain of `nn.Linear` layers and elementwise activations, which comes back as it
            was; or a function that makes one, called once for each initialization. By default,
            MLPs are built from `depths`, `widths`, `activation` and `bias`.
        out: A folder to write the run to. The same call on it again resumes.
        workers: How many processes share the jobs.
        progress: Whether to show progress on stderr.
        **settings: `rule`, `steps`, `observed`, `rate`, `relative_rate`, `measure`, `depths`,
            `widths`, `activation`, `bias`, `inits`, `draws`, `examples`, `predictors`, `margin`,
            `seed`, `device` and `dtype`, as the manual describes them.

    Raises:
        InputError: For data, a model, a setting or a folder that cannot serve.
    """
    return forecast_with(data, model, settings, out=out, workers=workers, progress=progress)


def forecast_with(
    data: Data,
    model: "nn.Module | Callable[[], nn.Module] | None",
    settings: Mapping[str, Any],
    *,
    out: str | os.PathLike[str] | None,
    workers: int,
    progress: bool = True,
    per_cell: bool = True,
) -> Result:
    """`forecast`, with settings that may come from a file.

    Args:
        per_cell: Whether each shape of network gets findings, or only the calibration does.
    """
    config = ForecastConfig.of(settings)
    runner = Runner(out, workers, progress)
    _check_settings(config, model)
    batch = batch_of(data, config)
    # Only now does torch load, so that the faults above are reported at once.
    from nnassay.assays.forecast._assay import run_forecast

    return run_forecast(batch, model, config, runner, per_cell=per_cell)


def calibration(
    rows: pd.DataFrame | str | os.PathLike[str],
    *,
    interval: Literal["jackknife", "bootstrap"] = "jackknife",
    bootstrap_samples: int = 10_000,
    bootstrap_seed: int = 2027,
    baseline: str | None = None,
    decimal: Literal["point", "comma"] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Result:
    """Sets each predictor's forecasts against the measured gaps.

    The findings are the estimates `mae`, `relative-mae` and `correlation` for each predictor, with
    `within-correlation` if there are several cells, and `beats-baseline` if there is a baseline.

    Examples:
        >>> import pandas as pd, nnassay
        >>> rows = pd.DataFrame({
        ...     "depth": 2, "width": 64, "init_seed": [0, 1, 2, 3],
        ...     "empirical_gap": [0.50, 0.40, 0.60, 0.50],
        ...     "my_gap": [0.56, 0.44, 0.55, 0.45],
        ... })
        >>> [(f.claim, f.figures) for f in nnassay.calibration(rows).findings[:2]]
        [('mae', '0.05 [0.04, 0.06]'), ('relative-mae', '0.10 [0.08, 0.13]')]

    Args:
        rows: A DataFrame or a file, with the columns `depth`, `width`, `init_seed` and
            `empirical_gap`, and one for each predictor whose name ends in `_gap`.
        interval: The stratified jackknife over initializations, or their percentile bootstrap,
            which is too short where a cell has few.
        bootstrap_samples: How many resamples the bootstrap draws.
        bootstrap_seed: Its seed.
        baseline: The predictor that the others must beat; by default `baseline_gap`, if any.
        decimal: The decimal mark, for a file whose numbers could be read either way.
        out: A folder to write the run to.

    Raises:
        InputError: The table cannot be read as it is. The message names the row or column.
    """
    bootstrap = {"bootstrap_samples": bootstrap_samples, "bootstrap_seed": bootstrap_seed}
    config = CalibrationConfig.of(
        {"interval": interval, "baseline": baseline, "decimal": decimal, **bootstrap}
    )
    evidence, notes = evidence_from(rows, config)
    manifest = Manifest(
        assay="calibration",
        config=config.model_dump(exclude={"decimal"}),
        hashes={"data in the table": table_digest(evidence)},
        notes=notes,
    )
    named = {role: list(evidence["arm"][evidence["role"] == role].unique()) for role in Role}
    resampling = {"resamples": config.bootstrap_samples, "seed": config.bootstrap_seed}
    claims = calibration_claims(
        named[Role.TREATMENT],
        next(iter(named[Role.BASELINE]), None),
        cells=evidence["stratum"].nunique(),
        bootstrap=resampling if config.interval == "bootstrap" else {},
    )
    return Runner(out).saved(Result(manifest, list(claims), evidence, layout))


def _check_settings(config: ForecastConfig, model: object) -> None:
    """Refuses settings that another would overrule."""
    given = config.model_fields_set
    if config.rate is not None and "relative_rate" in given:
        raise InputError("Both rate and relative_rate are given. Give one of them.")
    if model is not None and (idle := given & {"depths", "widths", "activation", "bias"}):
        raise InputError(f"The model sets its own {', '.join(sorted(idle))}. Leave that out.")
    runs = len(config.depths) * len(config.widths) * config.inits * config.draws
    if runs > MAX_RUNS:
        raise InputError(f"That makes {runs:,} runs, and the limit is {MAX_RUNS:,}. Ask for fewer.")
