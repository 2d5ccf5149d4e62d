"""What a forecast and a calibration claim."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnassay.assays.forecast._arms import LOOKAHEAD, TRUTH, cell_name
from nnassay.assays.forecast._config import ForecastConfig
from nnassay.verdicts import Agreement, Claim

COSTS_LOSS, BEATS_BASELINE = "costs-loss", "beats-baseline"
_FIGURES = ("mae", "relative-mae", "correlation")


def cell_claims(depth: int, width: int, config: ForecastConfig) -> Iterator[Claim]:
    """That the rule will cost loss, if training is stable and most runs reach the last step."""
    shared: dict[str, Any] = {
        "where": {"rule": config.rule, "depth": str(depth), "width": str(width)},
        "scope": {"stratum": cell_name(depth, width)},
        "units": units_of(config),
    }
    check: dict[str, Any] = {"kind": "exact", **shared}
    preflights = (
        Claim(name="trains", arm=LOOKAHEAD.name, metric="diverged", **check),
        Claim(name="reaches", arm=LOOKAHEAD.name, metric="past-horizon", quantile=0.5, **check),
    )
    yield Claim(
        name=COSTS_LOSS,
        kind="threshold",
        arm=LOOKAHEAD.name,
        metric="gap",
        subject=f"the forecast gap at step {config.steps}",
        margin=config.margin,
        preflights=preflights,
        **shared,
    )
    if config.measure:
        trains = Claim(name="trains", arm=TRUTH.name, metric="diverged", **check)
        yield Claim(
            name="measured-gap",
            kind="estimate",
            arm=TRUTH.name,
            metric="gap",
            subject=f"the measured gap at step {config.steps}",
            preflights=(trains,),
            **shared,
        )


def units_of(config: ForecastConfig) -> tuple[str]:
    """Initializations are the replicates; where there is only one, its feedback draws are."""
    return ("seed",) if config.inits > 1 else ("draw",)


def calibration_claims(
    predictors: Sequence[str],
    baseline: str | None,
    *,
    cells: int,
    units: tuple[str] = ("seed",),
    bootstrap: Mapping[str, int] | None = None,
) -> Iterator[Claim]:
    """That each predictor errs less than the baseline, and the figures of each and of it.

    Args:
        bootstrap: `resamples` and `seed`, for the figures. A verdict always rests on the
            jackknife, as the percentile interval is too short with few clusters.
    """
    shared: dict[str, Any] = {"metric": "gap", "units": units}
    baselines = () if baseline is None else (baseline,)
    for arm in predictors if baselines else ():
        yield Claim(
            name=BEATS_BASELINE,
            kind="threshold",
            arm=arm,
            where={"predictor": arm},
            baselines=baselines,
            agreement=Agreement(statistic="mae-ratio", truth=TRUTH.name),
            margin=1,
            direction="below",
            scale="log",
            **shared,
        )
    for arm in (*predictors, *baselines):
        for name in (*_FIGURES, "within-correlation") if cells > 1 else _FIGURES:
            asked = Agreement.model_validate(
                {"statistic": name, "truth": TRUTH.name, **(bootstrap or {})}
            )
            where = {"predictor": arm}
            yield Claim(name=name, kind="estimate", arm=arm, where=where, agreement=asked, **shared)
