"""The report of a reliance run."""

from collections.abc import Iterator
from pathlib import PurePath

import pandas as pd

from nnassay.assays.reliance import _arms as arms
from nnassay.assays.reliance._claims import heads_arm
from nnassay.assays.reliance._reading import commonest, disagreements, readings
from nnassay.assays.reliance._wording import MEANINGS, method, rerun
from nnassay.report import Bars, Figure, Intervals, Page, Table, paged
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement, Verdict, matching

_SAMPLES, _QUOTED = 4, 2
_STRATA_A_PANEL = 3
_ESTIMATE = ["estimate", "low", "high", "n"]


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config = manifest.config
    order = pd.DataFrame({"stratum": config["strata"]}).merge(
        pd.DataFrame({"arm": arm.name, "about": arm.about} for arm in arms.ARMS), how="cross"
    )
    levels = order.merge(matching(judgement.arms, {"metric": config["metric"]}))
    changes = _changes(matching(judgement.evidence, {"metric": config["metric"]}))
    heads = _heads(judgement)
    tables = [
        Table("arms", "Each arm's mean.", levels[["stratum", "arm", *_ESTIMATE, "about"]]),
        Table(
            "contrasts",
            "Each claim's arm minus its control, paired by item.",
            judgement.contrasts[["stratum", "claim", "arm", "control", *_ESTIMATE, "method"]],
        ),
        Table("samples", "The items that the add-on helped most, and harmed most.", changes),
        Table("heads", "Each head's accuracy, and its commonest outputs with their counts.", heads),
        Table(
            "prompts",
            "The first item of each stratum, as each model saw it.",
            pd.DataFrame(manifest.details.get("prompts", [])).drop_duplicates(),
        ),
    ]
    add_on = f"the adapter {PurePath(config['adapter']).name}" if config.get("adapter") else ""
    return Page(
        title=f"Does {config['model']} lean on {add_on or 'its add-on'}?",
        method=method(config, judgement),
        claims=MEANINGS,
        rerun=rerun(config, heads=not heads.empty),
        packages=("torch", "transformers") if "template" in config else ("torch",),
        notes=[
            *readings(judgement.findings),
            *_quotations(judgement, changes),
            *_head_notes(heads, config["arms"]),
            *manifest.notes,
        ],
        figures=_figures(manifest, levels, judgement.contrasts, heads),
        tables=[table for table in tables if not table.rows.empty],
    )


def gains(title: str, contrasts: pd.DataFrame, metric: str, margin: float) -> Intervals:
    """Each claim's paired difference, against the margin."""
    second = contrasts["claim"].duplicated()
    labels = contrasts["claim"].mask(second, contrasts["claim"] + " (sham)")
    return Intervals(title, contrasts.assign(label=labels), f"gain in {metric}", (margin, "margin"))


def _figures(
    manifest: Manifest, levels: pd.DataFrame, contrasts: pd.DataFrame, heads: pd.DataFrame
) -> list[Figure]:
    strata, metric, margin = (manifest.config[key] for key in ("strata", "metric", "margin"))
    bars = levels.assign(group=levels["stratum"], label=levels["arm"])
    limits = (0, 1.02) if metric == "accuracy" else None
    groups = (strata[i : i + _STRATA_A_PANEL] for i in range(0, len(strata), _STRATA_A_PANEL))
    by_head = heads.assign(label=heads["stratum"], role="diagnostic").groupby("head", sort=False)
    return [
        *paged(
            "arms",
            f"Each arm's {metric}, with 95% intervals.",
            [Bars("", bars[bars["stratum"].isin(each)], metric, limits=limits) for each in groups],
        ),
        *paged(
            "contrasts",
            "Each claim's paired difference. It holds when the 95% interval lies beyond the "
            "margin. A cross marks a difference from the sham.",
            [
                gains(stratum, rows, metric, margin)
                for stratum, rows in contrasts.groupby("stratum", sort=False)
            ],
        ),
        *paged(
            "heads",
            "Each head's accuracy by stratum, with 95% intervals.",
            [Intervals(head, rows, "accuracy") for head, rows in by_head],
        ),
    ]


def _changes(scored: pd.DataFrame) -> pd.DataFrame:
    """The items of each stratum on which on and off differ most, in each direction."""
    on, off = (
        matching(scored, {"arm": arm.name})[["stratum", "item", "expected", "said", "value"]]
        for arm in (arms.ON, arms.OFF)
    )
    pairs = off.merge(on.drop(columns="expected"), on=["stratum", "item"], suffixes=(" off", " on"))
    gain = pairs["value on"] - pairs["value off"]
    pairs = pairs.assign(change=(gain > 0).map({True: "helped", False: "harmed"}), size=gain.abs())
    largest = pairs[pairs["size"] > 0].sort_values("size", ascending=False, kind="stable")
    shown = largest.groupby(["stratum", "change"]).head(_SAMPLES)
    shown = shown.sort_values(["stratum", "change"], kind="stable")
    columns = ["stratum", "change", "item", "expected", "said off", "said on"]
    return shown[[*columns, "value off", "value on"]].dropna(axis="columns", how="all")


def _quotations(judgement: Judgement, changes: pd.DataFrame) -> Iterator[str]:
    """Sample outputs for each stratum where the add-on was shown to help or to override."""
    for finding in judgement.findings if "said on" in changes else ():
        change = {"helps": "helped", "overrides": "harmed"}.get(finding.claim)
        if change and finding.verdict == Verdict.SUPPORTED:
            rows = matching(changes, finding.where | {"change": change}).head(_QUOTED)
            for item, off, on in rows[["item", "said off", "said on"]].itertuples(index=False):
                yield (
                    f"{finding.where['stratum']}, {change}: for {item[:60]!r}, off said "
                    f"{off.strip()[:60]!r} and on said {on.strip()[:60]!r}."
                )


def _heads(judgement: Judgement) -> pd.DataFrame:
    keys, scope = ["head", "stratum"], {"metric": arms.HEAD_ACCURACY}
    levels = matching(judgement.arms, scope).reindex(columns=[*keys, *_ESTIMATE])
    if levels.empty:
        return levels
    return levels.merge(commonest(matching(judgement.evidence, scope), keys))


def _head_notes(heads: pd.DataFrame, names: list[str]) -> Iterator[str]:
    yield from disagreements(heads)
    if not heads.empty and heads_arm(names) != arms.ORACLE.name:
        yield "Without an oracle, the heads' accuracies include the effect of earlier mistakes."
