"""What the report of an audit says in words: its claims, its method and its call."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nnassay.assays.audit._config import PROFILES, ModelConfig, RuleConfig
from nnassay.assays.audit._levels import Levels
from nnassay.assays.audit._rows import Subject
from nnassay.data.sets._built_in import BUILT_IN
from nnassay.report import Rerun, Yours, counted, listed, python_call, settings_in
from nnassay.runs import Manifest

MEANINGS = {
    "stays-finite": "The network's states and outputs stay finite.",
    "scale-stable": "No block blows up the size of the state.",
    "reference-valid": "Backprop's gradient is still large enough to compare a rule's credit with.",
    "no-drift": "The gradient depends on the examples, and does not point one way for all.",
    "depth-useful": "Training the blocks does better than leaving them frozen.",
    "credit-aligned": "A layer's credit is closer to the gradient than random feedback is.",
}
_NETWORKS = {"mlp": "a residual MLP", "vit": "a vision transformer", "resnet": "a ResNet"}
# `nnassay.training` has these too, but it loads torch.
_OUR_RULES = ("bp", "fa", "dfa", "ep", "state-bridge", "credit-bridge")


def method(manifest: Manifest, subjects: Sequence[Subject]) -> str:
    config = manifest.config
    origin = _training(manifest, subjects) if "rules" in config else _model(config)
    return " ".join([origin, *_measures(manifest, subjects)])


def rerun(manifest: Manifest, levels: Levels) -> Rerun | None:
    """None for several networks, which only the study's command trains in one run."""
    config, subjects = manifest.config, levels.subjects
    profile = PROFILES[config["profile"]]
    config = {name: value for name, value in config.items() if (name, value) not in profile.items()}
    if "rules" not in config:
        return _call_for_model(config, levels)
    if len(levels.networks) > 1:
        return None
    names = dict.fromkeys(subject.where["rule"] for subject in subjects)
    ours = all(name.removesuffix("-raw") in _OUR_RULES for name in names)
    rules = list(names) if ours else Yours("rules", listed(names))
    (network,) = levels.networks
    settled = {
        "architecture": network if network in _NETWORKS else "mlp",
        "penalties": sorted({float(subject.where.get("penalty", 0)) for subject in subjects}),
    }
    settings = settings_in(config | settled, RuleConfig)
    if network not in _NETWORKS:
        settings["architecture"] = Yours("architecture")
    data = manifest.details["data"]
    if data in BUILT_IN:
        return python_call("audit", rules, data, **settings)
    # Tensors may have come with a test split of their own, and the run does not record which.
    test = Yours("test", "or None") if data == "the data" else None
    return python_call("audit", rules, Yours("data", None if test else data), test=test, **settings)


def _call_for_model(config: Mapping[str, Any], levels: Levels) -> Rerun:
    (subject,) = levels.subjects
    return python_call(
        "audit",
        Yours("model", config["model"]),
        Yours("data"),
        blocks=config["blocks"],
        credit=Yours("credit") if subject.layers else None,
        frozen=Yours("frozen") if isinstance(subject.twin, str) else subject.twin,
        step=config["step"] or None,
        earlier=Yours("earlier") if levels.judgement.evidence["step"].nunique() > 1 else None,
        **settings_in(config, ModelConfig),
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
    source = f" of {details['data']}" * (details["data"] != "the data")
    penalized = [subject.where for subject in subjects if "penalty" in subject.where]
    penalties = (
        f" A penalty on each block's output, of weight {listed(w['penalty'] for w in penalized)}, "
        f"was applied in runs of {listed(w['rule'] for w in penalized)}."
    )
    return (
        f"We trained {listed(trainings)}, each from {counted(config['seeds'], 'seed')}, on "
        f"{details['train']:,} examples{source}"
        f"{', cropped and flipped at random' * config['augment']}; bp is backprop. The optimizer "
        f"was AdamW with weight decay {config['weight_decay']:g}, a cosine schedule and batches of "
        f"{config['batch_size']}, and the rules shared each seed's first weights and batches."
        f"{penalties * bool(penalized)} Each rule's baseline was its twin, trained likewise with "
        f"the blocks frozen at initialization. Accuracy is on {details['test']:,} held-out "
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
    config, twin = manifest.config, subjects[0].twin
    examples = manifest.details["examples"]
    yield (
        f"Three measures were taken on {examples:,} held-out examples, in {min(examples, 10)} "
        "groups. Growth is the largest ratio of a block's median output norm to its median input "
        f"norm, and had to be below {config['max_growth']:g}. The reference gradient is the mean "
        "norm of each example's gradient at the last state, divided by 128, and had to be above "
        f"{config['min_gradient']:g}. Drift is the mean cosine between the groups' mean gradients "
        f"at the middle state, with an advisory threshold of {config['max_drift']:g}."
    )
    if twin is not None:
        given = "" if isinstance(twin, str) else f", which was taken as exactly {twin:g},"
        yield (
            f"For depth to be useful, accuracy had to exceed the frozen twin's{given} by a margin "
            f"of {config['margin']:g}."
        )
    if any(subject.layers for subject in subjects):
        yield (
            "For a layer's credit to be aligned, its cosine with backprop's gradient, on "
            f"{min(config['probe'], examples):,} examples, had to exceed that of the null: "
            f"{config['draws']} draws of fresh random feedback."
        )
