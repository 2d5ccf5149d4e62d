"""What the reports of a forecast and a calibration say in words: claims, method and call."""

from collections.abc import Mapping
from typing import Any

from nnassay.assays.forecast._arms import TITLES, TRUTH
from nnassay.assays.forecast._claims import BEATS_BASELINE, COSTS_LOSS
from nnassay.assays.forecast._config import CalibrationConfig, ForecastConfig
from nnassay.data.sets._built_in import BUILT_IN
from nnassay.report import Rerun, Yours, counted, listed, python_call, settings_in
from nnassay.verdicts import Judgement, matching

MEANINGS = {
    COSTS_LOSS: "By the forecast, the rule ends with a higher loss than backprop.",
    BEATS_BASELINE: "The predictor errs less than the baseline forecast.",
    "measured-gap": "How far the rule's loss did end above backprop's.",
    "mae": "Each predictor's mean absolute error.",
    "relative-mae": "That error, as a share of the mean gap.",
    "correlation": "The correlation of forecast and measured gaps.",
    "within-correlation": "That correlation, among networks of one depth and width.",
}
_RULES = {"fa": "feedback alignment (FA)", "dfa": "direct feedback alignment (DFA)"}


def method_of_forecast(config: Mapping[str, Any], judgement: Judgement) -> str:
    rule, steps = config["rule"].upper(), config["steps"]
    rate = (
        f"{config['rate']:g}"
        if config["rate"]
        else f"{config['relative_rate']:g} n over the largest eigenvalue of the initial tangent "
        "kernel"
    )
    networks = (
        f"an MLP ({config['model']}) with {counted(config['depths'][0], 'hidden layer')}"
        if config["model"]
        else f"MLPs with {config['activation']} activations and {'' if config['bias'] else 'no '}"
        f"biases, of depth {listed(config['depths'])} (hidden layers) and width "
        f"{listed(config['widths'])}"
    )
    source = f" of {config['data']}" * (config["data"] != "the data")
    method = (
        f"We trained {networks} by backprop and by {_RULES[config['rule']]}, from "
        f"{counted(config['inits'], 'initialization')} with "
        f"{counted(config['draws'], 'feedback draw')}{' each' * (config['inits'] > 1)}, for "
        f"{counted(config['observed'], 'full-batch step')} on the squared loss of "
        f"n = {config['examples']:,} examples{source}, at a learning rate of {rate}. Each residual "
        f"was then rolled out to step {steps} under the rule's linearized operator, and the gap is "
        f"{rule}'s loss minus backprop's."
    )
    if any(claim.name == COSTS_LOSS for claim in judgement.claims):
        method += (
            f" The claim was that the mean gap, as forecast by look-ahead interpolation, exceeds "
            f"{config['margin']:g}. "
            "It was invalid if a run diverged, or unless most runs' horizons reached the last "
            "step; a horizon ends where a rollout turns upward, or where the look-ahead's "
            "correction to relinearization is no longer small. The forecast's interval covers the "
            "spread between runs, and not the predictor's own error."
        )
    if config["measure"]:
        method += (
            f" After all forecasts were stored, every run was trained to step {steps}. The "
            f"baseline forecast was that the gap stays as it is at step {config['observed']}. "
            + method_of_calibration(judgement, baseline_told=True)
        )
    return method


def method_of_calibration(judgement: Judgement, *, baseline_told: bool = False) -> str:
    claims = [claim for claim in judgement.claims if claim.name == "mae"]
    asked = claims[0].agreement
    assert asked is not None
    tested = [claim for claim in judgement.claims if claim.name == BEATS_BASELINE]
    truth = matching(judgement.evidence, {"metric": "gap", "arm": TRUTH.name})
    cells = truth["stratum"].nunique()
    clusters = "initializations" if claims[0].units == ("seed",) else "feedback draws"
    names = (
        TITLES[claim.arm].lower() if baseline_told else f"'{claim.arm}'"
        for claim in tested or claims
    )
    method = (
        f"The forecasts of {listed(names)} were set against {counted(len(truth), 'measured gap')} "
        f"in {counted(cells, 'cell')} of depth and width, by their mean absolute error (MAE), that "
        "error over the size of the mean gap, and Pearson's correlation"
        f"{', pooled and within cells' * (cells > 1)}. Cells are fixed, and the {clusters} in each "
        "are the clusters."
    )
    if asked.resamples:
        method += (
            f" The bootstrap drew {asked.resamples:,} resamples with seed {asked.seed}, and its "
            f"intervals are too short where a cell has few {clusters}."
        )
    if tested:
        baseline = "the baseline" + f" '{tested[0].baselines[0]}'" * (not baseline_told)
        method += f" A predictor's MAE, over that of {baseline}, had to be below 1."
    return method


def call_of_forecast(config: Mapping[str, Any]) -> Rerun:
    data = config["data"]
    if config["model"]:
        config = {name: each for name, each in config.items() if name not in ("depths", "widths")}
    return python_call(
        "forecast",
        data if data in BUILT_IN else Yours("data", None if data == "the data" else data),
        model=Yours("model", config["model"]) if config["model"] else None,
        **settings_in(config, ForecastConfig),
    )


def call_of_calibration(config: Mapping[str, Any]) -> Rerun:
    return python_call("calibration", Yours("rows"), **settings_in(config, CalibrationConfig))
