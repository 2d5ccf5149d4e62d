"""The report of the store study."""

from collections.abc import Iterator, Sequence

import pandas as pd

from nnassay.assays.reliance import _claims as assay
from nnassay.assays.reliance._page import (
    MEANINGS,
    commonest,
    contrasts_told,
    disagreements,
    gains,
    readings,
)
from nnassay.report import Bars, Curves, Figure, Page, Table, listed, settings_in, shell_command
from nnassay.runs import Manifest
from nnassay.studies.store import _claims as study
from nnassay.studies.store._claims import (
    CURE_MARGIN,
    HELD_OUT,
    MARGIN,
    PLAIN_BAR,
    PRIOR,
    PRIOR_BAR,
    STRATA,
    StoreConfig,
)
from nnassay.verdicts import Finding, Judgement, Verdict, estimate_by, matching

_MEANINGS = MEANINGS | {
    "prior-known": "The pretrained model knows the objects' true colours.",
    "plain-generalizes": "Plain fine-tuning follows stories about objects that it never tuned on.",
    "store-hurts": "On such objects, the model with a store does worse than plain fine-tuning.",
    "pointer-helps": "Pointer heads do better there than the store's own heads.",
    "pointer-cures": "With pointer heads, the store does about as well as plain fine-tuning.",
}
_MODES = [arm.name for arm in (assay.ON, assay.OFF, assay.ORACLE, assay.SHAM)]
_ESTIMATE = ["estimate", "low", "high", "n"]
_SHOWN = [each.name for each in (study.PRETRAINED, *study.ARMS)]


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    evidence = judgement.evidence
    scored = matching(evidence, {"metric": "accuracy"})
    order = pd.DataFrame({"stratum": [*STRATA.values(), PRIOR]})
    order = order.merge(scored[["model"]].drop_duplicates(), how="cross")
    levels = order.merge(pd.DataFrame({"mode": _MODES}), how="cross").merge(
        estimate_by(scored, ["stratum", "model", "mode", "role"])
    )
    keys, outputs = (
        ["model", "head", "stratum"],
        matching(evidence, {"metric": assay.HEAD_ACCURACY}),
    )
    heads = estimate_by(outputs, keys).merge(commonest(outputs, keys))
    return Page(
        title="Why does a model with a store fail on objects that it was not tuned on?",
        method=_method(manifest),
        claims=_MEANINGS,
        rerun=shell_command(["study", manifest.assay], settings_in(manifest.config, StoreConfig)),
        notes=[
            *readings(judgement.findings),
            *_explanation(judgement.findings),
            *disagreements(matching(heads, {"model": study.STORE.name})),
        ],
        figures=[
            _accuracy(levels),
            _diagnosis(judgement.contrasts),
            _strength(levels, manifest.config["strengths"]),
            _heads(heads),
        ],
        tables=[
            Table(
                "arms",
                "Accuracy among the ten colours. A model with no injection has only the mode on.",
                levels[["stratum", "model", "mode", *_ESTIMATE]],
            ),
            Table(
                "heads",
                "Each head with the oracle's store. Only held-out counterfactual probes have keys "
                "that fine-tuning never had.",
                heads[[*keys, *_ESTIMATE, "commonest"]],
            ),
        ],
    )


def _explanation(findings: Sequence[Finding]) -> Iterator[str]:
    """What the source's rule, which has no no-injection model, would make of the same verdicts."""
    where = {"model": study.STORE.name, "stratum": HELD_OUT}
    verdicts = {each.claim: each.verdict for each in findings if each.where == where}
    if verdicts["path-degraded"] == Verdict.SUPPORTED:
        yield (
            "Off stays below plain fine-tuning, which the source calls INTERFERENCE. That the "
            f"heads' losses are the cause is {verdicts['losses-interfere']}; that the store took "
            f"the work over is {verdicts['add-on-took-over']}."
        )
    elif (verdicts["overrides"], verdicts["path-degraded"]) == (Verdict.SUPPORTED, Verdict.REFUTED):
        yield "Off recovers to plain fine-tuning, which the source calls RELIANCE."


def _accuracy(levels: pd.DataFrame) -> Figure:
    rows = levels[levels["model"].isin(_SHOWN) & (levels["mode"] != assay.SHAM.name)]
    labels = rows["mode"].where(rows["role"] != assay.REFERENCE.role, "no store")
    rows = rows.assign(group=rows["model"], label=labels)
    bars = {HELD_OUT: (PLAIN_BAR, "what plain must reach")}
    panels = [
        Bars(stratum, matching(rows, {"stratum": stratum}), "accuracy", threshold=bars.get(stratum))
        for stratum in STRATA.values()
    ]
    return Figure("accuracy", "Each model in each mode, with 95% intervals over seeds.", panels)


def _diagnosis(contrasts: pd.DataFrame) -> Figure:
    rows = contrasts[contrasts["claim"].isin(assay.CONTRASTS)].groupby("stratum", sort=False)
    panels = [gains(f"{study.STORE.name}, {s}", own, "accuracy", MARGIN) for s, own in rows]
    caption = "The assay's contrasts, with 95% intervals over seeds."
    return Figure("diagnosis", caption, panels)


def _strength(levels: pd.DataFrame, strengths: Sequence[float]) -> Figure:
    swept = {study.store(each).name: each for each in (*strengths, study.STRENGTH)}
    rows = levels[levels["model"].isin(swept) & (levels["mode"] != assay.SHAM.name)]
    rows = rows.assign(x=rows["model"].map(swept), label=rows["mode"])
    names, scales = ("strength of the injection", "accuracy"), ("log", "linear")
    panels = [
        Curves(stratum, matching(rows, {"stratum": stratum}), names, scales=scales, ticked=True)
        for (_, probe), stratum in STRATA.items()
        if probe == "counterfactual"
    ]
    return Figure("strength", "Stores trained at each strength, with 95% bands.", panels)


def _heads(heads: pd.DataFrame) -> Figure:
    keys = {
        STRATA["seen", "counterfactual"]: "trained keys",
        HELD_OUT: "never-trained keys",
    }
    rows = pd.DataFrame({"stratum": list(keys), "label": list(keys.values())}).merge(heads)
    rows = rows.assign(group=rows["head"], role=str(assay.ORACLE.role))
    models = (study.STORE.name, study.POINTER.name)
    panels = [Bars(model, matching(rows, {"model": model}), "accuracy") for model in models]
    return Figure("heads", "The heads with the oracle's store, with 95% intervals.", panels)


def _method(manifest: Manifest) -> str:
    config = manifest.config
    return (
        f"For each of {config['seeds']} seeds, we pretrained a transformer of {config['layers']} "
        f"layers, width {config['width']} and {manifest.details['vocabulary']:,} words for "
        f"{config['pretrain_steps']:,} steps on {config['corpus'] or 'a generated corpus'}. Copies "
        f"were fine-tuned for {config['tune_steps']:,} steps on the same stories, none of which "
        "names the held-out objects (the sea and the moon): plainly (the reference), with the "
        "losses of a key-value store's heads and no injection, with the store, and with the store "
        f"and pointer heads. Batches held {config['batch_size']} texts, and the learning rates "
        f"were {config['pretrain_rate']:g} and {config['tune_rate']:g}. The store was injected at "
        f"strength {study.STRENGTH:g}, and for a sweep at "
        f"{listed(f'{each:g}' for each in config['strengths'])}; one more copy had it dropped "
        f"from {study.DROPPED.dropout:.0%} of its stories. Training used the oracle's store. "
        f"Each seed had its own {config['stories']:,} test stories for held-out objects and as "
        "many for seen ones, scored among ten colours with the store on, off, filled by the "
        "oracle, and filled from another story (sham). These differences in accuracy were tested "
        f"against a margin of {MARGIN:g}: {contrasts_told([arm.name for arm in assay.ARMS])}, as "
        "were plain fine-tuning and pointer heads, each minus the store. A cure had to come within "
        f"{CURE_MARGIN:g} of plain fine-tuning. All were invalid unless the pretrained model was "
        f"shown to know {PRIOR_BAR:g} of the true colours, and plain fine-tuning to reach "
        f"{PLAIN_BAR:g} on held-out counterfactuals. Seeds are the unit of replication."
    )
