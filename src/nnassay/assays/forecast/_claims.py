"""The predictors as arms, and what a forecast and a calibration claim."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnassay.assays.forecast._config import ForecastConfig
from nnassay.evidence import Arm, Role, schema
from nnassay.verdicts import Agreement, Claim

TRUTH = Arm("empirical_gap", Role.POSITIVE, "Measured")
FIXED = Arm("fixed_gap", Role.TREATMENT, "Frozen initialization operator")
VELOCITY = Arm("velocity_gap", Role.TREATMENT, "Linear extrapolation")
RETANGENT = Arm("retangent_gap", Role.TREATMENT, "Relinearization")
LOOKAHEAD = Arm("lookahead_gap", Role.TREATMENT, "Look-ahead interpolation")
BASELINE = Arm("baseline_gap", Role.BASELINE, "The gap at step s")

PREDICTORS = (FIXED, VELOCITY, RETANGENT, LOOKAHEAD)
TITLES = {arm.name: arm.about for arm in (TRUTH, *PREDICTORS, BASELINE)}

SCHEMA = schema(depth=int, width=int, step=int, note=str)

COSTS_LOSS, BEATS_BASELINE = "costs-loss", "beats-baseline"
CLAIMS = {
    COSTS_LOSS: "By the forecast, the rule ends with a higher loss than backprop.",
    BEATS_BASELINE: "The predictor errs less than the baseline forecast.",
    "measured-gap": "How far the rule's loss did end above backprop's.",
    "mae": "Each predictor's mean absolute error.",
    "relative-mae": "That error, as a share of the mean gap.",
    "correlation": "The correlation of forecast and measured gaps.",
    "within-correlation": "That correlation, among networks of one depth and width.",
}
_FIGURES = ("mae", "relative-mae", "correlation")


def cell_name(depth: int, width: int) -> str:
    """The stratum of the networks of one shape."""
    return f"depth {depth}, width {width}"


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
