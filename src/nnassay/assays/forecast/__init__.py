"""How much loss will this rule cost against backprop, and how good are such forecasts?

`_claims` has the arms and claims, and `_predictors` the ways to forecast. `_assay` sets a run up,
and `_measure` makes its rows. `calibration` needs only `_table` and its page, and so no torch.
"""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import pandas as pd

from nnassay._errors import InputError
from nnassay._settings import checks_keywords
from nnassay.assays.forecast._calibration_page import layout
from nnassay.assays.forecast._claims import BEATS_BASELINE, COSTS_LOSS, calibration_claims
from nnassay.assays.forecast._config import GAUSSIAN, CalibrationConfig, ForecastConfig
from nnassay.assays.forecast._table import evidence_from
from nnassay.data import load_data_set, table_digest
from nnassay.evidence import Role
from nnassay.runs import Manifest, Result, Runner

if TYPE_CHECKING:
    import torch
    from torch import nn

__all__ = ["BEATS_BASELINE", "COSTS_LOSS", "calibration", "forecast"]

MAX_RUNS = 100_000


@checks_keywords
def forecast(
    data: Any,
    model: "nn.Module | Callable[[], nn.Module] | None" = None,
    *,
    rule: Literal["fa", "dfa"] = "fa",
    steps: int = 50,
    observed: int = 10,
    rate: float | None = None,
    relative_rate: float | None = None,
    measure: bool = False,
    calibration_only: bool = False,
    inits: int | None = None,
    draws: int = 4,
    depths: int | Sequence[int] | None = None,
    widths: int | Sequence[int] | None = None,
    activation: str | None = None,
    bias: bool | None = None,
    examples: int | None = None,
    predictors: str | Sequence[str] | None = None,
    margin: float = 0.0,
    seed: int = 0,
    device: "str | torch.device | None" = None,
    dtype: "str | torch.dtype | None" = None,
    out: str | os.PathLike[str] | None = None,
    workers: int = 1,
    progress: bool = True,
) -> Result:
    """Predicts from the first steps how far feedback alignment's loss will lie above backprop's.

    Training is full-batch descent on the squared loss. The finding `costs-loss` holds the forecast
    gap for each shape of network, and is invalid if the last step lies past the forecast's horizon.
    Its interval covers initializations and feedback draws, and not the predictor's own error.

    Args:
        data: `(x, y)`, a `Dataset` or a `DataLoader`, with labels or real-valued targets; or what
            `--data` takes; or `gaussian`, the study's 64 examples of pure noise.
        model: A chain of `nn.Linear` layers and elementwise activations, which comes back as it
            was; or a function that makes one, called once for each initialization. By default,
            MLPs are built from `depths`, `widths`, `activation` and `bias`.
        rule: Feedback alignment, or direct feedback alignment.
        steps: The step to forecast.
        observed: How many steps are trained first.
        rate: The learning rate. By default it follows from `relative_rate`.
        relative_rate: The rate in units of n / λmax of the first tangent kernel; 0.5 by default.
        measure: Whether to train on to the last step, and add the findings of `calibration`.
        calibration_only: Whether to give those findings alone, and none for each shape of network.
        inits: Initializations of each shape; 5.
        draws: Of the feedback matrices, for each initialization.
        depths: Numbers of hidden layers; 2.
        widths: Their widths; 128.
        activation: Such as `tanh` or `gelu`; `relu`.
        bias: Whether layers have biases; no.
        examples: How many to draw. By default all, or at most 2,000 of a named data set.
        predictors: Of `fixed`, `velocity`, `retangent` and `lookahead`, which always runs; all.
        margin: The smallest gap worth the claim.
        seed: Seeds every random choice.
        device: By default the model's own, or else a GPU if there is one.
        dtype: By default the model's own, or else float32.
        out: A folder to write the run to. The same call on it again resumes.
        workers: How many processes share the jobs.
        progress: Whether to show progress on stderr.

    Raises:
        InputError: For data, a model, a setting or a folder that cannot serve.
    """
    config = ForecastConfig.from_arguments(locals())
    runner = Runner(out, workers, progress)
    _check_settings(config, model, calibration_only)
    if isinstance(data, str | os.PathLike) and (data != GAUSSIAN or Path(data).exists()):
        data = load_data_set(data, regression=True)
    # Only now does torch load, so that the faults above are reported at once.
    from nnassay.assays.forecast._assay import run_forecast

    return run_forecast(data, model, config, runner, calibration_only)


@checks_keywords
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
    config = CalibrationConfig.from_arguments(locals())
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


def _check_settings(config: ForecastConfig, model: object, calibration_only: bool) -> None:
    """Refuses settings that another would overrule."""
    given = config.model_fields_set
    if calibration_only and not config.measure:
        raise InputError("A calibration needs the measured gaps. Add measure=True.")
    if config.rate is not None and "relative_rate" in given:
        raise InputError("Both rate and relative_rate are given. Give one of them.")
    if model is not None and (idle := given & {"depths", "widths", "activation", "bias"}):
        raise InputError(f"The model sets its own {', '.join(sorted(idle))}. Leave that out.")
    runs = len(config.depths) * len(config.widths) * config.inits * config.draws
    if runs > MAX_RUNS:
        raise InputError(f"That makes {runs:,} runs, and the limit is {MAX_RUNS:,}. Ask for fewer.")
