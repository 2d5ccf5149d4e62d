"""The report of a graft of activations. Each kind of pair has panels of its own."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd

from nnassay.assays.graft.activations import _design as arms
from nnassay.assays.graft.activations._design import MATCHED, ActivationsConfig
from nnassay.evidence import Arm
from nnassay.experiments import Pareto
from nnassay.report import (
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
    wrapped,
)
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement, estimate_by, matching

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
_ARM = ["stratum", "arm", "role"]
_PORTABLE = (arms.IDENTITY, arms.PROCRUSTES_TASK, arms.PRIMARY)
_RANK_LABELS = {
    arms.SUBSPACE.name: "contrast directions",
    arms.RANDOM_SUBSPACE.name: "random directions",
    arms.PRIMARY.name: "full graft",
}
_CAPTIONS = {
    "graft": ("arms", "Each arm on test."),
    "seen-split": ("rule-or-cache", "Each arm of the seen/unseen split, on test."),
    "rescue": ("mechanism", "Ablation and rescue, on test."),
    "portability": ("portability", "Each donor into each recipient, on the target's test split."),
    "layers": ("layers", "The task-free ridge graft from layer to layer, on select."),
    "dose": ("dose", "Each strength, on select."),
    "rank": ("subspace", "Each number of directions, on select."),
}


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config, details = manifest.config, manifest.details
    found = _estimates(judgement)
    contrasts = judgement.contrasts.drop(columns=["step", "metric"])
    tables = [
        Table("costs", "What each arm needs.", pd.DataFrame(details["costs"])),
        Table("glossary", "The arms.", pd.DataFrame(details["arms"])),
        *(Table(*_CAPTIONS[step], found[step]) for step in _CAPTIONS if not found[step].empty),
        Table("contrasts", "Each claim's arm minus each of its controls.", contrasts),
        Table("splits", "The items in each split.", pd.DataFrame(details["splits"])),
    ]
    names = config["donor"], config["recipient"]
    between = "" if names[0] == names[1] else ", from {} to {}".format(*names)
    return Page(
        title=f"Does a skill carry over in the activations{between}?",
        method=_method(manifest, pairs=len(found["portability"]) > 0),
        claims=MEANINGS,
        rerun=_rerun(config),
        notes=list(manifest.notes),
        figures=list(_Figures(manifest, found)),
        tables=tables,
    )


def _estimates(judgement: Judgement) -> dict[str, pd.DataFrame]:
    """The estimates, with intervals, that each figure is drawn from."""
    evidence = judgement.evidence
    units = {c.scope["pairs"]: c.units for c in judgement.claims if "pairs" in c.scope}

    def of_each_kind(step: str, by: list[str]) -> pd.DataFrame:
        rows = matching(evidence, {"step": step})
        return pd.concat(
            estimate_by(matching(rows, {"pairs": kind}), ["pairs", *by], own)
            for kind, own in units.items()
        )

    tested = matching(evidence, {"step": "graft", "stratum": "target"})
    several = tested["donor"].nunique() * tested["recipient"].nunique() > 1
    portable = tested[tested["arm"].isin([arm.name for arm in _PORTABLE]) & several]
    return {
        "graft": of_each_kind("graft", _ARM),
        "seen-split": of_each_kind("seen-split", _ARM),
        "dose": of_each_kind("dose", [*_ARM, "strength"]),
        "rank": of_each_kind("rank", [*_ARM, "rank"]),
        "layers": of_each_kind("layers", ["donor_layer", "recipient_layer"]),
        "rescue": estimate_by(matching(evidence, {"step": "rescue"}), _ARM, MATCHED),
        "portability": estimate_by(portable, ["arm", "donor", "recipient"], MATCHED),
    }


class _Figures:
    """Iterates over the figures that the run has rows for."""

    def __init__(self, manifest: Manifest, found: dict[str, pd.DataFrame]) -> None:
        self._config, self._details, self._found = manifest.config, manifest.details, found
        self._metric = self._config["metric"]
        self._is_rate = self._metric == "accuracy"
        self._limits = (-0.04, 1.04) if self._is_rate else None

    def __iter__(self) -> Iterator[Figure]:
        yield from paged(
            "pareto",
            "Every arm on test, with 95% intervals, and any accuracies beside its name as "
            "(control, target). The grey line is the untouched recipient. A useful graft lies "
            "above and to the right of the dashed margins.",
            list(self._pareto()),
        )
        yield from paged(
            "layers-and-dose",
            "Sweeps on select, with 95% intervals: the task-free ridge graft from layer to layer, "
            "if layers were named, and both strata against the strength. No claim rests on them.",
            [*self._layers(), *self._dose(arms.RIDGE_FREE), *self._dose(arms.PRIMARY)],
        )
        yield from paged(
            "subspace",
            "The primary graft within k directions, on select, with 95% bands. The claims use "
            f"k = {self._details['rank']}, which was fixed beforehand.",
            list(self._subspace()),
        )
        yield from paged(
            "portability",
            "Each donor into each recipient, on test, with 95% intervals over items.",
            list(self._portability()),
        )
        yield from paged(
            "mechanism",
            f"The donor with the output of '{self._config['ablate']}' set to zero, and then given "
            "its intact state at the site. On test, with 95% intervals.",
            list(self._mechanism()),
        )
        yield from paged(
            "rule-or-cache",
            "Maps and adapter fitted without the unseen target items, on test, with 95% intervals. "
            "The task-free map uses no target item, so the split cannot tell against it.",
            list(self._rule_or_cache()),
        )

    def _by_kind(self, step: str) -> Iterator[tuple[str, pd.DataFrame]]:
        return iter(self._found[step].dropna(subset="estimate").groupby("pairs", sort=False))

    def _pareto(self) -> Iterator[Pareto]:
        margins = self._config["margin"], self._config["retain_margin"]
        unrelated = [arms.from_unrelated(treatment).name for treatment in arms.TREATMENTS]
        for kind, rows in self._by_kind("graft"):
            target, control = (matching(rows, {"stratum": s}) for s in ("target", "control"))
            both = target.merge(control, on=["arm", "role"], suffixes=("_target", "_control"))
            both["named"] = ~both["arm"].isin(unrelated)
            if not both.empty:
                others = "null: unrelated donor"
                yield Pareto(kind, both, self._metric, margins, self._limits, others=others)

    def _layers(self) -> Iterator[Heat]:
        for kind, rows in self._by_kind("layers"):
            (x, x_name), (y, y_name) = (
                _layer_axis(rows, role, self._details["layers"][role])
                for role in ("recipient", "donor")
            )
            title = f"{kind}\n{arms.RIDGE_FREE.name}"
            yield self._heat(title, rows.assign(x=x, y=y), (x_name, y_name))

    def _dose(self, arm: Arm) -> Iterator[Curves]:
        for kind, rows in self._by_kind("dose"):
            own = matching(rows, {"arm": arm.name}).drop(columns="role")
            if not own.empty:
                points = own.assign(x=own["strength"], label=own["stratum"])
                names = ("strength α", self._metric)
                yield Curves(f"{kind}\n{arm.name}", points, names, 1.6, self._limits)

    def _subspace(self) -> Iterator[Curves]:
        for kind, rows in self._by_kind("rank"):
            ranked, full = rows.dropna(subset="rank"), rows[rows["rank"].isna()]
            ends = ranked["rank"].min(), ranked["rank"].max()
            line = [full.assign(rank=end, role="positive") for end in ends]
            points = pd.concat([ranked, *line])
            points = points.assign(
                x=points["rank"].astype(float), label=points["arm"].map(_RANK_LABELS)
            )
            names = ("directions k", f"target {self._metric}")
            # Only a few powers of two are sure to leave room for a tick at each.
            ticked = ends[1] in (2, 4, 8, 16, 32, 64, 128)
            yield Curves(kind, points, names, 1.8, self._limits, ("log", "linear"), ticked=ticked)

    def _portability(self) -> Iterator[Heat]:
        for arm in _PORTABLE:
            rows = matching(self._found["portability"], {"arm": arm.name})
            if not rows.empty:
                cells = rows.assign(x=rows["recipient"], y=rows["donor"])
                yield self._heat(arm.name, cells, ("recipient", "donor"))

    def _mechanism(self) -> Iterator[Intervals]:
        for stratum, rows in self._found["rescue"].groupby("stratum", sort=False):
            labels = rows["arm"].replace({arms.DONOR.name: "intact"})
            yield Intervals(stratum, rows.assign(label=labels), self._metric)

    def _rule_or_cache(self) -> Iterator[Intervals]:
        names = [arm.name for arm in (arms.DONOR, *arms.REFITTED, arms.BASELINE)]
        for kind, rows in self._by_kind("seen-split"):
            shown = pd.DataFrame({"arm": names}).merge(rows)
            labels = shown["arm"] + ", " + shown["stratum"]
            yield Intervals(kind, shown.assign(label=labels), f"target {self._metric}")

    def _heat(self, title: str, cells: pd.DataFrame, names: tuple[str, str]) -> Heat:
        limits = (0, 1) if self._is_rate else None
        axes_names = (*names, f"target {self._metric}")
        return Heat(title, cells, axes_names, height=2.0, limits=limits, written=self._is_rate)


def _layer_axis(rows: pd.DataFrame, role: str, paths: list[str]) -> tuple[pd.Categorical, str]:
    """Each row's layer, in the order given, and the axis's name. That takes a shared parent."""
    parents = {path.rpartition(".")[0] for path in paths}
    start = parents.pop() if len(parents) == 1 else ""
    layers = pd.Categorical(rows[f"{role}_layer"], paths, ordered=True)
    if not start:
        return layers, f"{role} layer"
    short = layers.rename_categories(lambda path: path.removeprefix(f"{start}."))
    return short, wrapped(f"{role} layer, in {start}", 28)


def _method(manifest: Manifest, *, pairs: bool) -> str:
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
        f"{f'; the exploratory ones were {listed(others)}' if others else ''}. The baseline was "
        f"the untouched recipient, and the positive control the donor. The nulls were {nulls}, "
        f"with {config['draws']} draws each"
        f"{', and the same treatment from an unrelated donor' if config['unrelated'] else ''}. "
        "A transfer "
        f"had to gain a margin of {config['margin']:g} in target {config['metric']}, and retention "
        f"to lose less than {config['retain_margin']:g} on the control items.",
        *_further(config, ran),
        units,
    ]
    return " ".join(sentences)


def _rerun(config: Mapping[str, Any]) -> Rerun:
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
