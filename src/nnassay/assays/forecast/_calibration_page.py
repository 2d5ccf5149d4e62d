"""The report of a calibration. A forecast that was measured shows the same figures and table."""

import pandas as pd

from nnassay.assays.forecast._arms import TITLES, TRUTH
from nnassay.assays.forecast._panels import Diagonal, Whiskers, greys
from nnassay.assays.forecast._wording import MEANINGS, call_of_calibration, method_of_calibration
from nnassay.report import COLOURS, SHADES, Figure, Page, Table, paged
from nnassay.runs import Manifest
from nnassay.verdicts import Claim, Finding, Judgement, matching, standard_errors_by

_HEADINGS = {"mae": "MAE", "relative-mae": "Relative MAE", "correlation": "Correlation"}
_SCATTERS = 3
_MOST_SERIES = 12


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    return Page(
        title="How good are these forecasts?",
        method=method_of_calibration(judgement),
        claims=MEANINGS,
        rerun=call_of_calibration(manifest.config),
        packages=(),
        notes=manifest.notes,
        figures=figures(judgement),
        tables=[metrics_table(judgement)],
    )


def metrics_table(judgement: Judgement) -> Table:
    found = {(f.claim, f.where.get("predictor")): _cell(f) for f in judgement.findings}
    rows = [
        {"Predictor": TITLES.get(arm, arm)}
        | {heading: found[name, arm] for name, heading in _HEADINGS.items()}
        for arm in _predictors(judgement)
    ]
    caption = "Each predictor, with 95% intervals. The findings say why a figure is undefined."
    return Table("finite_time_metrics_ci", caption, pd.DataFrame(rows))


def figures(judgement: Judgement) -> list[Figure]:
    predictors = _predictors(judgement)
    unit = next(iter(predictors.values())).units[0]
    gaps = matching(judgement.evidence, {"metric": "gap"})
    keys = ["stratum", "depth", "width", "seed", "draw"]
    wide = gaps.pivot(index=keys, columns="arm", values="value").reset_index()
    truth = wide[TRUTH.name]
    if truth.isna().all():
        return []

    def scatter(arm: str, letter: str = "") -> Diagonal:
        rows = pd.DataFrame({"depth": wide["depth"], "predicted": wide[arm], "measured": truth})
        return Diagonal(letter + TITLES.get(arm, arm), rows)

    arms, reach = list(predictors), truth.abs().max()
    letters = (f"({letter}) " for letter in "abcdef")
    colours = [SHADES[i % len(SHADES)] for i in range(len(arms))]
    if "baseline" in gaps["role"].unique():
        colours[-1] = COLOURS["baseline"]
    panels: list[Whiskers | Diagonal] = [
        _measured(next(letters), wide[keys].assign(value=truth), unit, reach),
        *(scatter(arm, next(letters)) for arm in arms[:_SCATTERS]),
        *(
            Whiskers(
                f"{next(letters)}Residuals by {by}",
                _residuals(wide, arms[:_MOST_SERIES], by, unit),
                (by, "predicted − measured"),
                colours,
                reach,
            )
            for by in ("depth", "width")
        ),
    ]
    caption = (
        "The measured gap, each run's forecast against it, and the mean signed residuals. Bars are "
        f"one standard error over {'initializations' if unit == 'seed' else 'feedback draws'}. "
        f"A panel draws up to {_MOST_SERIES} widths or predictors, and no run that diverged."
    )
    further = [scatter(arm) for arm in arms[_SCATTERS:]]
    return [
        Figure("finite_time_calibration", caption, panels),
        *paged("further_predictors", "Each run's forecast against its measured gap.", further),
    ]


def _cell(finding: Finding) -> str:
    """Three significant digits throughout, so that a column reads evenly."""
    if finding.estimate is None:
        return "undefined"
    value, *ends = (
        f"{each:z#.3g}".removesuffix(".")
        for each in (finding.estimate, finding.low, finding.high)
        if each is not None
    )
    return f"{value} [{', '.join(ends) or 'no interval'}]"


def _predictors(judgement: Judgement) -> dict[str, Claim]:
    """Each predictor's first figure, in the claims' order, which has the baseline last."""
    return {claim.arm: claim for claim in judgement.claims if claim.name == "mae"}


def _measured(letter: str, rows: pd.DataFrame, unit: str, reach: float) -> Whiskers:
    means = standard_errors_by(rows, ["width", "depth"], unit)
    widths = means["width"].unique()
    means = means[means["width"].isin(widths[:: -(-len(widths) // _MOST_SERIES)])]
    means = means.assign(x=means["depth"], label="width " + means["width"].astype(str))
    colours = greys(means["width"].nunique())
    return Whiskers(f"{letter}Measured gap", means, ("depth", "gap"), colours, reach, joined=True)


def _residuals(wide: pd.DataFrame, arms: list[str], by: str, unit: str) -> pd.DataFrame:
    keys = wide[["stratum", by, unit]]
    means = [
        standard_errors_by(keys.assign(value=wide[arm] - wide[TRUTH.name]), [by], unit).assign(
            label=TITLES.get(arm, arm)
        )
        for arm in arms
    ]
    return pd.concat(means).rename(columns={by: "x"})
