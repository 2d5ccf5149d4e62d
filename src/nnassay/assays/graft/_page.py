"""The report of a graft: its tables, figures and methods."""

from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import pandas as pd

from nnassay.assays.graft import _design as arms
from nnassay.assays.graft._design import MAPS, GraftConfig
from nnassay.report import (
    Bars,
    Curves,
    Figure,
    Heat,
    Intervals,
    Page,
    Rerun,
    Table,
    Yours,
    listed,
    paged,
    python_call,
    settings_in,
)
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement, estimate_by, matching

MEANINGS = {
    "transfers": "The donor's task vector gives the recipient the skill.",
    "own-vector-works": "The recipient's own task vector gives it the skill.",
    "share-recovered": "The share of the own vector's gain that the donor's vector recovers.",
}
CASE = ["donor", "recipient", "task"]

_BARS = {
    arms.ZERO_SHOT.name: "zero-shot",
    arms.FEW_SHOT.name: "few-shot",
    arms.OWN_VECTOR.name: "own vector",
    arms.GRAFT.name: "transferred vector",
}
_SAMPLES = 4


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config, evidence = manifest.config, judgement.evidence
    tested = matching(evidence, {"split": "test", "metric": "accuracy"})
    levels = judgement.arms.rename(columns={"stratum": "task"})
    order = pd.DataFrame(manifest.details["cases"])[CASE].merge(
        pd.DataFrame({"arm": arm.name, "about": arm.about} for arm in arms.TESTED), how="cross"
    )
    levels = order.merge(levels, on=[*CASE, "arm"])
    contrasts = judgement.contrasts.rename(columns={"stratum": "task"})
    searched = tested[tested["arm"].isin([a.name for a in arms.SEARCHED if a not in arms.RANDOM])]
    choices = order.merge(searched.drop_duplicates([*CASE, "arm"]))[
        [*CASE, "arm", *arms.SETTING_COLUMNS]
    ]
    shown = order.merge(tested[tested["arm"].isin([arms.GRAFT.name, arms.OWN_VECTOR.name])])
    samples = shown.groupby([*CASE, "arm", "value"], sort=False).head(_SAMPLES)
    samples = samples.assign(result=samples["value"].map({1: "right", 0: "wrong"}))
    figures_shown = ["estimate", "low", "high", "n", "method"]

    # With one pair of models, the title names them and the tables need not.
    one_pair = len(config["donor"]) == 1
    key = ["task"] if one_pair else CASE
    pair = f"{config['donor'][0]} to {config['recipient'][0]}" if one_pair else "model to model"
    return Page(
        title=f"Does a task vector carry over from {pair}?",
        method=_method(manifest, halved=(evidence["step"] == "layers-1").any()),
        claims=MEANINGS,
        rerun=_rerun(config),
        packages=("torch", "transformers"),
        notes=[*manifest.notes, *_fallbacks(evidence)],
        figures=_figures(levels, contrasts, choices, evidence, config["margin"]),
        tables=[
            Table(
                "arms",
                "Each arm's accuracy on test.",
                levels[[*key, "arm", "role", "estimate", "low", "high", "n", "about"]],
            ),
            Table(
                "contrasts",
                "Each claim's arm minus each of its controls.",
                contrasts[[*key, "arm", "control", *figures_shown]],
            ),
            Table(
                "choices",
                "What each search chose on select. Each draw of a random null has its own choice.",
                choices[[*key, "arm", *arms.SETTING_COLUMNS]],
            ),
            Table(
                "samples",
                "The first right and wrong replies on test.",
                samples[[*key, "arm", "item", "expected", "said", "result"]],
            ),
            Table(
                "prompts",
                "The first test item as each model saw it. The edit is at the last token.",
                pd.DataFrame(manifest.details["prompts"]),
            ),
            Table(
                "splits",
                "The items in each split, and the rows that the maps were fitted on.",
                pd.DataFrame(manifest.details["cases"]).drop(columns=CASE[:2] if one_pair else []),
            ),
        ],
    )


def _fallbacks(evidence: pd.DataFrame) -> list[str]:
    checks = matching(evidence, {"metric": "logit-error"}).dropna(subset="note")
    models = checks["donor"].where(checks["arm"] == arms.DONOR_NO_OP.name, checks["recipient"])
    return [
        f"{model} ran on plain hooks, which are slower, and not on the fast path: {why}."
        for model, why in dict(zip(models, checks["note"], strict=True)).items()
    ]


def _figures(
    levels: pd.DataFrame,
    contrasts: pd.DataFrame,
    choices: pd.DataFrame,
    evidence: pd.DataFrame,
    margin: float,
) -> list[Figure]:
    """`levels` holds each arm's estimate, with the cases in the order to draw them in."""
    scored = matching(evidence, {"split": "select", "metric": "accuracy"})
    grid, dose = (matching(scored, {"step": step}) for step in ("grid", "dose"))
    about_layers = (
        "Every donor layer into every recipient layer, on a few select items. This sweep took no "
        "part in the choice."
    )
    if grid.empty:
        grid = matching(scored, {"arm": arms.GRAFT.name})
        grid = grid[grid["step"].str.startswith("layers-")]
        grid = grid.drop_duplicates([*CASE, *arms.SETTING_COLUMNS, "item"])
        about_layers = (
            "What the search scored of each donor layer, in the recipient layers that it kept. A "
            "pair that fell behind has fewer items. The setting full_grid scores every pair alike."
        )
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
        *paged("layers", about_layers, heat),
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
    # From left to right.
    ways = " | ".join(
        "replace" if row.mode == "replace" else f"α = {row.strength:g}"
        for row in cells.sort_values("recipient_layer").drop_duplicates("mode").itertuples()
    )
    counts = cells.groupby(["recipient_layer", "donor_layer"])["item"].nunique()
    items = " to ".join(map(str, sorted({counts.min(), counts.max()})))
    names = ("recipient layer", "donor layer", f"accuracy on {items} items")
    marked = next(
        ((row.recipient_layer, row.donor_layer, "chosen") for row in chosen.itertuples()), None
    )
    return Heat(f"{title} ({cells['map'].iloc[0]}, {ways})", rates, names, marked)


def _method(manifest: Manifest, *, halved: bool) -> str:
    """A folder whose search was not `halved` also drew new examples for each few-shot item."""
    search = " (successive halving, from 2 items to all)" if halved else ""
    examples = ", given the vector's sets of examples in turn," if halved else ""
    config = manifest.config
    pairs = zip(config["donor"], config["recipient"], strict=True)
    tasks = listed(
        f"'{each['task']}' ({each['fit']}/{each['select']}/{each['test']})"
        for each in manifest.details["cases"]
    )
    maps = listed(config["maps"] or MAPS, "or")
    maps += "" if config["maps"] else ", as the widths allow"
    return (
        f"We grafted task vectors {listed(f'from {a} into {b}' for a, b in pairs)}, for the "
        f"task{'s' if config['task'][1:] else ''} {tasks}, where the counts are the items of three "
        "disjoint splits: fit, select and test. A task vector is the mean last-token state at a "
        f"block's output over {config['vector_prompts']} {config['shots']}-shot prompts from the "
        f"fit split, in the template {config['template']!r}. Maps from donor to recipient were "
        "fitted on task-free rows: prompts of other tasks, and prose. The layers, the "
        f"map ({maps}) and whether to replace the state or to add to it (at strength "
        f"{listed((f'{s:g}' for s in config['strengths']), 'or')}) were chosen on the select "
        f"split, by the same search for the graft and for each null{search}. Accuracy is exact "
        "match of the greedy continuation on the test split. The baselines were the zero-shot "
        "recipient and the commonest answer. "
        "The nulls were the donor's vector through a random orthogonal map, the "
        "same through a map fitted on mismatched rows, and a random vector of the same norm "
        f"({config['draws']} draws each), the donor's vector of an unrelated task, and the map's "
        f"intercept alone. The positive controls were the few-shot recipient{examples} and the "
        f"recipient's own task vector. The margin was {config['margin']:g} in accuracy, and the "
        "donor had to gain as much from examples. Items are the unit of replication, so the "
        "findings hold for these checkpoints only."
    )


def _rerun(config: Mapping[str, Any]) -> Rerun:
    settings = settings_in(config, GraftConfig)
    models = (Yours(role, ", ".join(config[role])) for role in ("donor", "recipient"))
    return python_call("graft", *models, Yours("task", listed(config["task"])), **settings)
