"""The report of a graft."""

import pandas as pd

from nnassay.assays.graft import _arms as arms
from nnassay.assays.graft._figures import CASE, figures
from nnassay.assays.graft._wording import MEANINGS, method, rerun
from nnassay.report import Page, Table
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement, matching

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
        method=method(manifest),
        claims=MEANINGS,
        rerun=rerun(config),
        packages=("torch", "transformers"),
        notes=[*manifest.notes, *_fallbacks(evidence)],
        figures=figures(levels, contrasts, choices, evidence, config["margin"]),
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
