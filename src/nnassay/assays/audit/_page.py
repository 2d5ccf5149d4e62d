"""The report of an audit: its tables, notes and method, and the call that makes it again."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from nnassay.assays.audit._claims import CLAIMS, Subject
from nnassay.assays.audit._config import PROFILES, ModelConfig, RuleConfig
from nnassay.assays.audit._figures import LAYER_METRICS, Estimates, figures
from nnassay.data import BUILT_IN_SETS
from nnassay.report import Page, Rerun, Table, Yours, counted, listed, python_call, settings_in
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement, matching

_DRIFT_EXAMPLES = 1280
_NETWORKS = {"mlp": "a residual MLP", "vit": "a vision transformer", "resnet": "a ResNet"}
# `nnassay.training` has these too, but it loads torch.
_OUR_RULES = ("bp", "fa", "dfa", "ep", "ep-displacement", "state-bridge", "credit-bridge")


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config = manifest.config
    estimates = Estimates(
        judgement, [Subject.stored(each) for each in manifest.details["subjects"]]
    )
    profile = PROFILES[config["profile"]].items()
    given = {name: value for name, value in config.items() if (name, value) not in profile}
    if "rules" in config:
        question = f"Does each rule train the deep layers, on {manifest.details['data']}?"
        origin = _training(manifest, estimates.subjects)
        rerun = _call_for_rules(given, manifest.details, estimates)
    else:
        question = f"Were the blocks of this {config['model']} trained soundly?"
        origin, rerun = _model(config), _call_for_model(given, estimates)
    return Page(
        title=question,
        method=" ".join([origin, *_measures(manifest, estimates.subjects)]),
        claims=CLAIMS,
        rerun=rerun,
        notes=[*manifest.notes, *_crossings(estimates, config), *_cautions(estimates, manifest)],
        figures=list(figures(estimates, config)),
        tables=list(_tables(estimates)),
    )


def _tables(estimates: Estimates) -> Iterator[Table]:
    network = ["network"] if len(estimates.networks) > 1 else []

    def rows(metrics: Sequence[str], by: Sequence[str], shown: Sequence[str]) -> pd.DataFrame:
        parts = [estimates.of(metric, *by).assign(metric=metric) for metric in metrics]
        return pd.concat(parts)[[*network, "metric", *shown, "estimate", "low", "high", "n"]]

    yield Table(
        "arms",
        "Each arm's measures on held-out examples. A blank estimate is not finite.",
        rows(("accuracy", "growth", "gradient-norm", "gradient-median", "drift"), [], ["arm"]),
    )
    yield Table(
        "layers",
        "Each state's median norm, and its credit's measures with their nulls.",
        rows(("state-norm", *LAYER_METRICS), ["layer"], ["subject", "layer", "arm"]),
    )


def _crossings(estimates: Estimates, config: Mapping[str, Any]) -> Iterator[str]:
    """When each training went bad."""
    growth, gradient = (
        estimates.of(m, "step", split="history") for m in ("growth", "gradient-norm")
    )
    most, least = config["max_growth"], config["min_gradient"]
    faults = {
        f"growth first passed {most:g}": growth[growth["estimate"] > most],
        f"the gradient first fell below {least:g}": gradient[gradient["estimate"] < least],
        "the states were first not finite": growth[growth["estimate"].isna()],
    }
    unit = "epoch" if "rules" in config else "step"
    for subject in estimates.subjects if growth["step"].nunique() > 1 else ():
        whose = {"network": subject.network, "arm": subject.name}
        steps = {fault: matching(rows, whose)["step"] for fault, rows in faults.items()}
        if said := [f"{fault} at {unit} {at.min()}" for fault, at in steps.items() if len(at)]:
            on = f" on the {subject.network}" if len(estimates.networks) > 1 else ""
            yield f"For '{subject.name}'{on}, {', and '.join(said)}."


def _cautions(estimates: Estimates, manifest: Manifest) -> Iterator[str]:
    collapsed = []
    for subject in estimates.subjects:
        reference, depth = (
            estimates.judged(c, subject) for c in ("reference-valid", "depth-useful")
        )
        if subject.layers and reference and reference[1].verdict == "refuted":
            collapsed.append(f"'{subject.name}'")
        if subject.name == "bp" and depth and depth[1].verdict != "supported":
            yield (
                f"Backprop itself was not shown to need the blocks of the {subject.network}, so "
                "this data may be too easy for any rule to pass depth-useful."
            )
    if collapsed:
        yield (
            f"The reference gradient has collapsed for {', '.join(dict.fromkeys(collapsed))}, so a "
            "cosine with it says little. The nudge and the correlation need no reference."
        )
    examples = manifest.details["examples"]
    sizes = f" Its threshold was set on groups of 128 examples, not {max(examples // 10, 1)}."
    yield "no-drift is advisory: collapsed runs pass it." + (
        sizes if examples != _DRIFT_EXAMPLES else ""
    )


def _training(manifest: Manifest, subjects: Sequence[Subject]) -> str:
    config, details = manifest.config, manifest.details
    trainings = []
    for each in details["networks"]:
        own = (subject for subject in subjects if subject.network == each["network"])
        size = (
            f" of {counted(each['depth'], 'block')} and width {each['width']}"
            if "depth" in each
            else ""
        )
        trainings.append(
            f"{_NETWORKS.get(each['network'], 'our network')}{size} by the rules "
            f"{listed(subject.where['rule'] for subject in own)} "
            f"({counted(each['epochs'], 'epoch')}, from a learning rate of {each['rate']:g})"
        )
    source = f" of {details['data']}" if details["data"] != "the data" else ""
    augmented = ", cropped and flipped at random" if config["augment"] else ""
    penalized = [subject.where for subject in subjects if "penalty" in subject.where]
    penalties = (
        f" A penalty on each block's output, of weight {listed(w['penalty'] for w in penalized)}, "
        f"was applied in runs of {listed(w['rule'] for w in penalized)}."
    )
    return (
        f"We trained {listed(trainings)}, each from {counted(config['seeds'], 'seed')}, on "
        f"{details['train']:,} examples{source}{augmented}; bp is backprop. The optimizer "
        f"was AdamW with weight decay {config['weight_decay']:g}, a cosine schedule and batches of "
        f"{config['batch_size']}, and the rules shared each seed's first weights and batches."
        f"{penalties if penalized else ''} Each rule's baseline was the same network, trained "
        f"with its blocks frozen at initialization. Accuracy is on {details['test']:,} held-out "
        "examples."
    )


def _model(config: Mapping[str, Any]) -> str:
    blocks = config["blocks"]
    span = f"from '{blocks[0]}' to '{blocks[-1]}'" if len(blocks) > 1 else f"'{blocks[0]}'"
    return (
        f"We audited one checkpoint of our model ({config['model']}) in evaluation mode, at its "
        f"{counted(len(blocks), 'block')} {span}. The findings hold for that checkpoint only."
    )


def _measures(manifest: Manifest, subjects: Sequence[Subject]) -> Iterator[str]:
    config, frozen = manifest.config, subjects[0].frozen
    examples = manifest.details["examples"]
    yield (
        f"Three measures were taken on {examples:,} held-out examples, in {min(examples, 10)} "
        "groups. Growth is the largest ratio of a block's median output norm to its median input "
        f"norm, and had to be below {config['max_growth']:g}. The reference gradient is the mean "
        "norm of each example's gradient at the last state, divided by 128, and had to be above "
        f"{config['min_gradient']:g}. Drift is the mean cosine between the groups' mean gradients "
        f"at the middle state, with an advisory threshold of {config['max_drift']:g}."
    )
    if frozen is not None:
        given = "" if isinstance(frozen, str) else f", which was taken as exactly {frozen:g},"
        yield (
            f"For depth to be useful, accuracy had to exceed the frozen baseline's{given} by a "
            f"margin of {config['margin']:g}."
        )
    if any(subject.layers for subject in subjects):
        yield (
            "For a layer's credit to be aligned, its cosine with backprop's gradient, on "
            f"{min(config['probe'], examples):,} examples, had to exceed that of the null: "
            f"{config['draws']} draws of fresh random feedback."
        )


def _call_for_rules(
    config: Mapping[str, Any], details: Mapping[str, Any], estimates: Estimates
) -> Rerun:
    penalties: dict[tuple[str, str], list[float]] = {}
    for each in estimates.subjects:
        own = penalties.setdefault((each.network, each.where["rule"]), [])
        own.append(float(each.where.get("penalty", 0)))
    names = [rule for _, rule in penalties]
    network, first = estimates.networks[0], next(iter(penalties.values()))
    ours = all(name.removesuffix("-raw") in _OUR_RULES for name in names)
    settings = settings_in({**config, "architecture": network, "penalties": first}, RuleConfig)
    if network not in _NETWORKS:
        settings["architecture"] = Yours("architecture")
    rules: list[Any] = list(names)
    if len(estimates.networks) > 1 or any(own != first for own in penalties.values()):
        sizes = {each["network"]: each for each in details["networks"]}
        rules = [
            (
                rule,
                {"architecture": on if on in _NETWORKS else Yours("architecture"), "penalties": own}
                | {name: each for name, each in sizes[on].items() if name != "network"},
            )
            for (on, rule), own in penalties.items()
        ]
    given, data = rules if ours else Yours("rules", listed(names)), details["data"]
    if data in BUILT_IN_SETS:
        return python_call("audit", given, data, **settings)
    # Tensors may have come with a test split of their own, and the run does not record which.
    test = Yours("test", "or None") if data == "the data" else None
    return python_call("audit", given, Yours("data", None if test else data), test=test, **settings)


def _call_for_model(config: Mapping[str, Any], estimates: Estimates) -> Rerun:
    (subject,) = estimates.subjects
    return python_call(
        "audit",
        Yours("model", config["model"]),
        Yours("data"),
        blocks=config["blocks"],
        credit=Yours("credit") if subject.layers else None,
        frozen=Yours("frozen") if isinstance(subject.frozen, str) else subject.frozen,
        step=config["step"] or None,
        earlier=Yours("earlier") if estimates.judgement.evidence["step"].nunique() > 1 else None,
        **settings_in(config, ModelConfig),
    )
