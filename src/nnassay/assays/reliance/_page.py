"""The report of a reliance run: what its findings mean, its figures and its tables."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import pandas as pd

from nnassay.assays.reliance import _claims as claims
from nnassay.assays.reliance._claims import ARMS, CAUSES, CONTRASTS, OFF, ON, ORACLE, SHAM
from nnassay.report import (
    Bars,
    Figure,
    Intervals,
    Page,
    Rerun,
    Table,
    Yours,
    counted,
    listed,
    paged,
    python_call,
    settings_in,
)
from nnassay.runs import Manifest
from nnassay.verdicts import Finding, Judgement, Verdict, matching

MEANINGS = {name: f"{each.reading.capitalize()}." for name, each in CONTRASTS.items()} | {
    claims.RETAINS: "The model is no worse on the tasks that it must keep.",
    claims.SHARE: "The share of the gap to the reference that switching the add-on off closes.",
    claims.HEAD_ACCURACY: "How often each of the add-on's heads is right.",
    claims.SPOILS: "How often the context turns a right answer into a wrong one.",
    claims.MENDS: "How often the context turns a wrong answer into a right one.",
    claims.KL: "How far the predictions have moved from the base's, as a lower bound.",
}
# What the arms and the claims come to, for the two add-ons that have plainer words.
_OF_CONTEXT = {
    ON.name: "the item's own context",
    OFF.name: "no context",
    ORACLE.name: "the item's gold context",
    SHAM.name: "the context of an item from another cluster",
    "helps": "the context helps",
    "overrides": "the model knows better, and the context overrules it",
    "interface-fails": "a better retriever would help",
    "content-matters": "the item's own context does better than another item's",
}
_OF_FINE_TUNE = {
    ON.name: "the fine-tuned model",
    OFF.name: "the base model",
    "helps": "the fine-tune helps",
    "overrides": "the base knows better, and the fine-tune overrules it",
}
_SCORES = {
    "contains": "An item scored 1 if the greedy continuation contained an answer.",
    "f1": "F1 is the token overlap of the greedy continuation with the nearest answer.",
    "score": "The score is a function of the item and its greedy continuation.",
    "log-odds": "Log-odds are those of the positive response against the negative one.",
    "signed log-prob": "A labelled text scored its log-probability, negated if it is negative.",
    "log-prob a token": "Texts and last turns scored their mean log-probability a token.",
}
_SAMPLES, _QUOTED, _MOST_NAMED, _STRATA_A_PANEL = 4, 2, 10, 3
_ESTIMATE = ["estimate", "low", "high", "n"]
_NEAR_ZERO = 0.1
# Intervals further apart than this leave no accuracy that describes both strata.
_DISAGREEMENT = 0.1


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config, words = manifest.config, _words(manifest.config)
    own = [(c.scope["stratum"], c.metric) for c in judgement.claims if c.kind == "contrast"]
    metrics = pd.DataFrame(list(dict.fromkeys(own)), columns=["stratum", "metric"])
    about = [{"arm": arm.name, "about": words.get(arm.name, arm.about)} for arm in ARMS]
    levels = metrics.merge(pd.DataFrame(about), how="cross").merge(judgement.arms)
    scored = judgement.evidence.merge(metrics)
    pairs, heads = _pairs(scored), _heads(judgement)
    changes, churn = _changes(pairs), _churn(pairs)
    lost = pairs[pairs["stratum"].isin(churn["stratum"]) & (pairs["gain"] < 0)]
    several = ["metric"] if metrics["metric"].nunique() > 1 else []
    tables = [
        Table(
            "arms", "Each arm's mean.", levels[["stratum", *several, "arm", *_ESTIMATE, "about"]]
        ),
        Table(
            "contrasts",
            "Each claim's arm minus its control, paired by item.",
            judgement.contrasts[["stratum", "claim", "arm", "control", *_ESTIMATE, "method"]],
        ),
        Table(
            "won-and-lost",
            "Items that are right only with the add-on (won), and only without it (lost).",
            churn,
        ),
        Table(
            "lost",
            "Every item that was lost, with both replies.",
            lost[["stratum", "item", "expected", "said off", "said on"]].dropna(axis=1, how="all"),
        ),
        Table("samples", "The items that the add-on helped most, and harmed most.", changes),
        Table("heads", "Each head's accuracy, and its commonest outputs with their counts.", heads),
        Table(
            "prompts",
            "The first item of each stratum, as the model saw it.",
            pd.DataFrame(manifest.details.get("prompts", [])).drop_duplicates(),
        ),
    ]
    meanings = {name: f"{words[name].capitalize()}." for name in CONTRASTS if name in words}
    return Page(
        title=_title(config),
        method=_method(manifest, scored),
        claims=MEANINGS | meanings,
        rerun=_rerun(config, set(metrics["metric"]), heads=not heads.empty),
        packages=("torch", "transformers") if "template" in config else ("torch",),
        notes=[
            *readings(judgement.findings, words),
            *_quotations(judgement, changes),
            *_head_notes(heads, config["arms"]),
            *manifest.notes,
            *_near_zero(manifest, levels),
            *_churn_notes(churn),
        ],
        figures=_figures(config, levels, judgement.contrasts, heads),
        tables=[table for table in tables if not table.rows.empty],
    )


def readings(findings: Sequence[Finding], words: Mapping[str, str] | None = None) -> Iterator[str]:
    """For each subject, what its supported claims say. A cause is named only if it was tested."""
    verdicts: dict[str, dict[str, Verdict | None]] = {}
    for each in findings:
        if each.claim in CONTRASTS:
            verdicts.setdefault(", ".join(each.where.values()), {})[each.claim] = each.verdict
    for subject, own in verdicts.items():
        held = [name for name, verdict in own.items() if verdict == Verdict.SUPPORTED]
        degraded = "path-degraded" in held
        told = [name for name in held if degraded or name not in CAUSES]
        parts = [(words or {}).get(name, CONTRASTS[name].reading) for name in told]
        if degraded and not own.keys() & CAUSES:
            parts.append("why the path falls short cannot be told without a no-injection model")
        elif degraded and not {*held} & {*CAUSES}:
            parts.append("neither cause of that is established")
        if parts:
            yield f"{subject}: {'; '.join(parts)}."


def disagreements(levels: pd.DataFrame) -> Iterator[str]:
    """Warns of each head whose strata must not be pooled. Rows have a `head` and a `stratum`."""
    for head, rows in levels.dropna(subset=["low", "high"]).groupby("head", sort=False):
        best, worst = rows.loc[rows["low"].idxmax()], rows.loc[rows["high"].idxmin()]
        if best["low"] - worst["high"] > _DISAGREEMENT:
            yield (
                f"The strata disagree on the head '{head}': {best['estimate']:.2f} on "
                f"{best['stratum']}, and {worst['estimate']:.2f} on {worst['stratum']}. A pooled "
                "accuracy would describe neither."
            )


def commonest(rows: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Each group's five commonest outputs, with their counts."""

    def top_five(said: pd.Series) -> str:
        counts = said.value_counts(sort=False).sort_values(ascending=False, kind="stable")
        return ", ".join(f"{output} ({count})" for output, count in counts.head(5).items())

    return rows.groupby(list(by), sort=False)["said"].agg(top_five).reset_index(name="commonest")


def contrasts_told(names: list[str]) -> str:
    """The differences that these arms can test, each with its claim's name."""
    told = []
    for name in claims.possible(names):
        above, below, _, past_sham = CONTRASTS[name]
        sham = " and minus sham" if past_sham and SHAM.name in names else ""
        told.append(f"{above.name} minus {below.name}{sham} ({name})")
    return listed(told)


def gains(title: str, contrasts: pd.DataFrame, metric: str, margin: float) -> Intervals:
    """Each claim's paired difference, against the margin."""
    # With no-break spaces, a long label wraps after the claim's name.
    minus = "\N{NO-BREAK SPACE}−\N{NO-BREAK SPACE}"
    labels = contrasts["claim"] + ": " + contrasts["arm"] + minus + contrasts["control"]
    rows = contrasts.assign(label=labels)
    return Intervals(title, rows, f"difference in {metric}", (margin, "margin"))


def _words(config: Mapping[str, Any]) -> Mapping[str, str]:
    return _OF_CONTEXT if config.get("context") else _OF_FINE_TUNE if "base" in config else {}


def _title(config: Mapping[str, Any]) -> str:
    if "base" in config:
        return f"What did {config['model']} win and lose against {config['base']}?"
    if config.get("adapter"):
        return f"Does {config['model']} lean on the adapter {PurePath(config['adapter']).name}?"
    return f"Does {config['model']} lean on its {'context' if config.get('context') else 'add-on'}?"


def _figures(
    config: Mapping[str, Any], levels: pd.DataFrame, contrasts: pd.DataFrame, heads: pd.DataFrame
) -> list[Figure]:
    bars = []
    for metric, rows in levels.groupby("metric", sort=False):
        rows = rows.assign(group=rows["stratum"], label=rows["arm"])
        limits = (0, 1.02) if metric in claims.SHARES else None
        panels = rows.groupby(rows["stratum"].factorize()[0] // _STRATA_A_PANEL)
        bars += [Bars("", each, metric, limits=limits) for _, each in panels]
    kept = config.get("keep", ())
    differences = [
        gains(name, rows, metric, -config["retain_margin"] if name in kept else config["margin"])
        for (name, metric), rows in contrasts.groupby(["stratum", "metric"], sort=False)
    ]
    by_head = heads.assign(label=heads["stratum"], role="diagnostic").groupby("head", sort=False)
    return [
        *paged(
            "arms", f"Each arm's {listed(levels['metric'].unique())}, with 95% intervals.", bars
        ),
        *paged(
            "contrasts",
            "Each claim's paired difference. The claim holds when the 95% interval lies to the "
            "right of the margin.",
            differences,
        ),
        *paged(
            "heads",
            "Each head's accuracy by stratum, with 95% intervals.",
            [Intervals(head, rows, "accuracy") for head, rows in by_head],
        ),
    ]


def _pairs(scored: pd.DataFrame) -> pd.DataFrame:
    """Each item's score and reply with the add-on off and on."""
    on, off = (
        matching(scored, {"arm": arm.name})[["stratum", "item", "expected", "said", "value"]]
        for arm in (ON, OFF)
    )
    pairs = off.merge(on.drop(columns="expected"), on=["stratum", "item"], suffixes=(" off", " on"))
    return pairs.assign(gain=pairs["value on"] - pairs["value off"])


def _churn(pairs: pd.DataFrame) -> pd.DataFrame:
    """What a net effect hides, in each stratum whose scores are all 0 or 1."""
    counts = [
        (stratum, len(own), int((own["gain"] > 0).sum()), int((own["gain"] < 0).sum()))
        for stratum, own in pairs.groupby("stratum", sort=False)
        if own[["value off", "value on"]].isin([0, 1]).all(axis=None)
    ]
    return pd.DataFrame(counts, columns=["stratum", "items", "won", "lost"])


def _churn_notes(churn: pd.DataFrame) -> Iterator[str]:
    for stratum, items, won, lost in churn.head(_MOST_NAMED).itertuples(index=False):
        yield f"{stratum}: of {counted(items, 'item')}, on won {won:,} and lost {lost:,}."


def _changes(pairs: pd.DataFrame) -> pd.DataFrame:
    """The items of each stratum on which on and off differ most, in each direction."""
    gain = pairs["gain"]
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
            replies = rows[rows["said off"] != rows["said on"]][["item", "said off", "said on"]]
            for item, off, on in replies.fillna("").itertuples(index=False):
                yield (
                    f"{finding.where['stratum']}, {change}: for {item[:60]!r}, off said "
                    f"{off.strip()[:60]!r} and on said {on.strip()[:60]!r}."
                )


def _heads(judgement: Judgement) -> pd.DataFrame:
    keys, scope = ["head", "stratum"], {"metric": claims.HEAD_ACCURACY}
    levels = matching(judgement.arms, scope).reindex(columns=[*keys, *_ESTIMATE])
    if levels.empty:
        return levels
    return levels.merge(commonest(matching(judgement.evidence, scope), keys))


def _head_notes(heads: pd.DataFrame, names: list[str]) -> Iterator[str]:
    yield from disagreements(heads)
    if not heads.empty and ORACLE.name not in names:
        yield "Without an oracle, the heads' accuracies include the effect of earlier mistakes."


def _near_zero(manifest: Manifest, levels: pd.DataFrame) -> Iterator[str]:
    """A small model often knows the answer, and says " the"."""
    alone = matching(levels, {"arm": OFF.name, "metric": "accuracy"})
    low = alone[alone["estimate"] < _NEAR_ZERO] if _words(manifest.config) else alone[:0]
    scoring = manifest.details.get("scoring", {})
    if strata := [name for name in low["stratum"] if scoring.get(name, {}).get("generated")]:
        yield (
            f"{listed(strata)}: off is near 0, yet a model may know an answer and begin with "
            "another word. Give each item choices or a wrong answer (--field wrong=NAME), to score "
            "which one the model prefers."
        )


def _method(manifest: Manifest, scored: pd.DataFrame) -> str:
    config, words = manifest.config, _words(manifest.config)
    sizes = matching(scored, {"arm": ON.name})["stratum"].value_counts()
    strata = (
        ("the strata " if len(sizes) > 1 else "the stratum ")
        + listed(f"'{name}' ({counted(sizes[name], 'item')})" for name in config["strata"])
        if len(sizes) <= _MOST_NAMED
        else f"{len(sizes)} strata of {sizes.min():,} to {sizes.max():,} items"
    )
    named = "; ".join(
        f"{arm.name}, {words.get(arm.name, arm.about)}"
        + (f" ({config[arm.name]})" if arm.name in config else "")
        for arm in ARMS
        if arm.name in config["arms"]
    )
    add_on = "with its context" if config.get("context") else "with its add-on"
    if config.get("adapter"):
        add_on = f"with the adapter {config['adapter']}"
    elif "base" in config:
        add_on = f"and of its base, {config['base']}"
    metrics = list(scored["metric"].unique())
    kept = (
        f" In {listed(map(repr, config['keep']))}, only on and off were scored, and on had to come "
        f"within {config['retain_margin']:g} of off (retains)."
        if config.get("keep")
        else ""
    )
    scoring = "".join(_scoring(manifest, metrics)) if "template" in config else ""
    units = "Items, or their clusters where they have any," if "cluster" in scored else "Items"
    return (
        f"We measured the {listed(metrics)} of {config['model']} {add_on}, in {strata}. "
        f"Every item was scored in each arm: {named}.{scoring} In each stratum alone, these "
        f"differences were tested against a margin of {config['margin']:g}, paired by item: "
        f"{contrasts_told(config['arms'])}.{kept} A claim was invalid if switching the add-on off "
        f"changed no logit. {units} are the unit of replication, so the findings hold for these "
        "checkpoints only."
    )


def _scoring(manifest: Manifest, metrics: Sequence[str]) -> Iterator[str]:
    config = manifest.config
    ways = manifest.details.get("scoring", {"": {"generated": True}}).values()
    form = f" in the template {config['template']!r}" if config["template"] else ""
    yield f" Prompts were {config['shots']}-shot{form}"
    yield ", inside the chat template." if any(each.get("chat") for each in ways) else "."
    if config.get("system"):
        yield f" The system prompt was {config['system']!r}."
    if "accuracy" in metrics and any(each["generated"] for each in ways):
        yield " A pair was right on an exact match of the greedy continuation."
    if "accuracy" in metrics and any(each.get("chosen") for each in ways):
        how = "log-probability a character" if config["per_length"] else "summed log-probability"
        yield f" The model's answer was the choice with the highest {how}."
    yield from (f" {_SCORES[name]}" for name in metrics if name in _SCORES)


def _rerun(config: Mapping[str, Any], metrics: set[str], *, heads: bool) -> Rerun:
    # With a context, the items give the oracle and the sham. Any other arm has its own argument.
    implied = (ON.name, OFF.name, *((ORACLE.name, SHAM.name) if config.get("context") else ()))
    given: dict[str, Any] = {
        name.replace("-", "_"): Yours(name.replace("-", "_"), config.get(name))
        for name in (*config["arms"], *(["base"] if "base" in config else []))
        if name not in implied
    }
    kept = config.get("keep", [])
    claimed = [name for name in config["strata"] if name not in kept]
    switched = not (config.get("adapter") or _words(config))
    kind = claims.LanguageConfig if "template" in config else claims.RelianceConfig
    return python_call(
        "reliance",
        Yours("model", config["model"]),
        Yours("strata", listed(claimed[:_MOST_NAMED])),
        metric=Yours("metric")
        if "score" in metrics
        else min(metrics & {"contains", "f1"}, default=None),
        switch=Yours("switch", "or None, for a PEFT adapter") if switched else None,
        adapter=config.get("adapter"),
        keep=Yours("keep", listed(kept[:_MOST_NAMED])) if kept else None,
        heads=Yours("heads") if heads else None,
        **given,
        **settings_in(config, kind),
    )
