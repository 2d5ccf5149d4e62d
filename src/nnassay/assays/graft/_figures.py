"""The figures of a graft."""

from pathlib import PurePath

import pandas as pd

from nnassay.assays.graft import _arms as arms
from nnassay.report import Bars, Curves, Figure, Heat, Intervals, paged
from nnassay.verdicts import estimate_by, matching

CASE = ["donor", "recipient", "task"]

_BARS = {
    arms.ZERO_SHOT.name: "zero-shot",
    arms.FEW_SHOT.name: "few-shot",
    arms.OWN_VECTOR.name: "own vector",
    arms.GRAFT.name: "transferred vector",
}


def figures(
    levels: pd.DataFrame,
    contrasts: pd.DataFrame,
    choices: pd.DataFrame,
    evidence: pd.DataFrame,
    margin: float,
) -> list[Figure]:
    """`levels` holds each arm's estimate, with the cases in the order to draw them in."""
    grid, dose = (matching(evidence, {"step": s, "metric": "accuracy"}) for s in ("grid", "dose"))
    every_arm, gaps, heat, curves = [], [], [], []
    for labels, rows in levels.groupby(CASE, sort=False):
        case = dict(zip(CASE, labels, strict=True))
        title = f"{_pair(*labels[:2])}\n{case['task']}"
        every_arm.append(Intervals(title, rows.assign(label=rows["arm"]), "accuracy on test"))
        gap = matching(contrasts, case | {"claim": "transfers"})
        if not gap.empty:
            axis = "graft's accuracy minus the control's"
            gaps.append(
                Intervals(title, gap.assign(label=gap["control"]), axis, (margin, "margin"))
            )
        if not (cells := matching(grid, case)).empty:
            heat.append(_heat(title, cells, matching(choices, case | {"arm": arms.GRAFT.name})))
        if not (doses := matching(dose, case)).empty:
            points = estimate_by(doses, ["arm", "role", "strength"])
            points = points.assign(x=points["strength"], label=points["arm"].map(_BARS))
            curves.append(Curves(title, points, ("strength α", "accuracy on select")))
    bars = [
        Bars(_pair(*pair), _bars(rows), "accuracy on test")
        for pair, rows in levels.groupby(CASE[:2], sort=False)
    ]
    return [
        *paged(
            "transfer",
            "The recipient's accuracy, with 95% intervals. The best null is the one with the "
            "highest mean on test.",
            bars,
        ),
        *paged(
            "contrasts",
            "The graft's paired gain over each control. A transfer needs every 95% interval to "
            "lie beyond the margin.",
            gaps,
        ),
        *paged("arms", "Every arm's accuracy, with 95% intervals.", every_arm),
        *paged(
            "layers",
            "Every donor layer into every recipient layer, on a few select items. This sweep "
            "took no part in the choice.",
            heat,
        ),
        *paged(
            "strength",
            "Adding α times the contrast, at each arm's chosen layers and map, with 95% bands. "
            "These are the select items that the choice was made on, which flatters it.",
            curves,
        ),
    ]


def _pair(donor: str, recipient: str) -> str:
    return f"{PurePath(donor).name or donor} → {PurePath(recipient).name or recipient}"


def _bars(levels: pd.DataFrame) -> pd.DataFrame:
    named = levels[levels["arm"].isin(_BARS)]
    nulls = levels[levels["role"] == "null"].sort_values("estimate", kind="stable")
    best = nulls.drop_duplicates("task", keep="last")
    rows = pd.concat([named.assign(label=named["arm"].map(_BARS)), best.assign(label="best null")])
    return rows.assign(group=rows["task"])


def _heat(title: str, cells: pd.DataFrame, chosen: pd.DataFrame) -> Heat:
    rates = estimate_by(cells, ["recipient_layer", "donor_layer"])
    rates = rates.rename(columns={"recipient_layer": "x", "donor_layer": "y"})
    first = cells.iloc[0]
    way = "replace" if first["mode"] == "replace" else f"α = {first['strength']:g}"
    names = ("recipient layer", "donor layer", f"accuracy on {cells['item'].nunique()} items")
    marked = next(
        ((row.recipient_layer, row.donor_layer, "chosen") for row in chosen.itertuples()), None
    )
    return Heat(f"{title} ({first['map']}, {way})", rates, names, marked)
