"""What the report of a graft of activations says in words: its claims, method and call."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations._config import ActivationsConfig
from nnassay.report import Rerun, Yours, listed, python_call, settings_in
from nnassay.runs import Manifest

MEANINGS = {
    "transfers": "The graft gives the recipient the donor's skill.",
    "retains": "The recipient keeps what it could do before the graft.",
    "site-specific": "The donor's state at this site does better than that of its other layers.",
    "generalizes": "The graft works on kinds of item that its fit never saw.",
    "ablation-hurts": "The donor needs the ablated module for the skill.",
    "rescues": "The intact donor's state gives the ablated donor its skill back.",
}
_NULLS = {
    arms.SHAM_MAP: "a random orthogonal map",
    arms.NOISE: "a random step of the graft's length",
    arms.SHUFFLED_TOKENS: "the donor's states at shuffled positions",
    arms.RANDOM_SUBSPACE: "random directions (for the subspace graft)",
    arms.RANDOM_VECTOR: "a random vector of the same length (for steering)",
}


def method(manifest: Manifest, *, pairs: bool) -> str:
    config, details = manifest.config, manifest.details
    ran = [each["arm"] for each in details["arms"]]
    sizes = {(each["stratum"], each["split"]): each["items"] for each in details["splits"]}
    target, control = (
        "/".join(str(sizes.get((stratum, split), 0)) for split in ("fit", "select", "test"))
        for stratum in ("target", "control")
    )
    others = [arm.name for arm in arms.TREATMENTS[1:] if arm.name in ran]
    nulls = listed(about for arm, about in _NULLS.items() if arm.name in ran)
    units = (
        "Donors, recipients and items are crossed units of replication, and each adds its "
        "variance; where each donor has one recipient, the pair is one unit."
        if pairs
        else "Items are the unit of replication, so the findings hold for these checkpoints only."
    )
    sentences = [
        f"The donor ({config['donor']}) and the recipient ({config['recipient']}) ran on the same "
        f"inputs. The donor's state at {_place(config['donor_site'])} was mapped into the "
        f"recipient's state h at {_place(config['recipient_site'])}, and blended as "
        f"h + α(map(donor) − h) with α = {config['strength']:g}. The target items, which need the "
        f"skill, were split {target} into fit, select and test, and the control items {control}. "
        "Maps were fitted on the fit split, claims were judged on test, and nothing was searched "
        "for. The primary treatment was a Procrustes rotation fitted on task-free inputs"
        f"{f'; the exploratory ones were {listed(others)}' * bool(others)}. The baseline was the "
        f"untouched recipient, and the positive control the donor. The nulls were {nulls}, with "
        f"{config['draws']} draws each"
        f"{', and the same treatment from an unrelated donor' * config['unrelated']}. A transfer "
        f"had to gain a margin of {config['margin']:g} in target {config['metric']}, and retention "
        f"to lose less than {config['retain_margin']:g} on the control items.",
        *_further(config, ran),
        units,
    ]
    return " ".join(sentences)


def rerun(config: Mapping[str, Any]) -> Rerun:
    donor, recipient = (_Site(config[f"{role}_site"]) for role in ("donor", "recipient"))
    given = {name: Yours(name) for name in ("task_free", "unrelated", "seen") if config[name]}
    if config["metric"] != "accuracy":
        given["metric"] = Yours("metric", config["metric"])
    return python_call(
        "graft_activations",
        *(Yours(role, config[role]) for role in ("donor", "recipient")),
        site=donor if donor == recipient else (donor, recipient),
        target=Yours("target"),
        control=Yours("control"),
        **given,
        **settings_in(config, ActivationsConfig),
    )


@dataclass(frozen=True)
class _Site:
    """Writes a stored site as code."""

    fields: Mapping[str, Any]

    def __repr__(self) -> str:
        path, options = self.fields["path"], _options(self.fields)
        return f"nnassay.Site({path!r}, {options})" if options else repr(path)


def _options(site: Mapping[str, Any]) -> str:
    unusual = {k: v for k, v in site.items() if v is not None and (k, v) != ("side", "output")}
    return ", ".join(f"{name}={value!r}" for name, value in unusual.items() if name != "path")


def _place(site: Mapping[str, Any]) -> str:
    return f"'{site['path']}'" + (f" ({options})" if (options := _options(site)) else "")


def _further(config: Mapping[str, Any], ran: list[str]) -> Iterator[str]:
    if layers := [f"'{p}'" for p in config["donor_layers"] if arms.from_layer(p).name in ran]:
        yield f"For site specificity, the nulls were the donor's states at {listed(layers)}."
    if config["seen"]:
        yield (
            "For generalization, the treatments were fitted again without the target items marked "
            "unseen, and tested on such items."
        )
    if config["ablate"] is not None:
        yield (
            f"For the rescue, the output of the donor's '{config['ablate']}' was set to zero and "
            "its intact state put back at the site, with a random orthogonal map as the null."
        )
