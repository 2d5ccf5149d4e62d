"""An audit's figures: the verdicts, the penalty sweep, each layer's credit, and the history."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from nnassay.assays.audit._levels import LAYER_METRICS, Levels
from nnassay.assays.audit._rows import Subject
from nnassay.assays.audit._verdict_bars import VerdictBars
from nnassay.report import Curves, Figure, paged
from nnassay.runs import slug
from nnassay.verdicts import matching

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_AXES = {
    "growth": "largest growth in a block",
    "gradient-norm": "mean gradient norm, last state",
    "drift": "cosine between groups' gradients",
    "accuracy": "accuracy",
    "cosine": "cosine with the gradient",
    "nudge": "change in loss after a nudge",
    "correlation": "correlation with the change",
}
_LAYERS_CAPTION = (
    "Each layer's credit: its cosine with backprop's gradient, the change in loss after a step of "
    "1% of the state's length against it, and how well it foretells that change along random "
    "directions. Layer 0 is the first block's input. Bands are 95% intervals; the tables hold each "
    "arm's own null."
)
_LINES = {"growth": "max_growth", "gradient-norm": "min_gradient"}
_BARRED = ("scale-stable", "reference-valid", "no-drift", "depth-useful")


@dataclass(frozen=True)
class _Sweep(Curves):
    """Curves whose `x` counts along `names`, since penalties include 0 and span decades."""

    names: Sequence[str] = ()

    def draw(self, axes: "Axes") -> None:
        super().draw(axes)
        axes.set_xticks(range(len(self.names)), self.names)


def figures(levels: Levels, config: Mapping[str, Any]) -> Iterator[Figure]:
    for network in levels.networks:
        subjects = levels.on(network)
        claims = [name for name in _BARRED if levels.judged(name, subjects[0])]
        drawn: dict[str, tuple[str, Iterable[VerdictBars | Curves]]] = {
            "audit": (
                "Each claim with its 95% interval and threshold, in the colour of its verdict.",
                (_bars(levels, name, subjects) for name in claims),
            ),
            "penalty": (
                "The penalty on each block's output, with 95% intervals.",
                _sweep(levels, subjects, config),
            ),
            "layers": (_LAYERS_CAPTION, _layers(levels, _plainest(subjects))),
            "history": (
                "Growth and the reference gradient through training, with 95% intervals.",
                _history(levels, _plainest(subjects), config),
            ),
        }
        for name, (caption, panels) in drawn.items():
            if len(levels.networks) > 1:
                name, caption = slug(name, network), f"On the {network}. {caption}"
            yield from paged(name, caption, list(panels))


def _plainest(subjects: Sequence[Subject]) -> pd.DataFrame:
    """Each rule at its smallest penalty, which keeps a figure's lines few."""
    return _cases(subjects).drop_duplicates("rule")[["network", "subject"]]


def _cases(subjects: Sequence[Subject]) -> pd.DataFrame:
    return pd.DataFrame(
        [
            (s.network, s.name, s.where.get("rule"), float(s.where.get("penalty", 0)))
            for s in subjects
        ],
        columns=["network", "subject", "rule", "penalty"],
    )


def _bars(levels: Levels, name: str, subjects: Sequence[Subject]) -> VerdictBars:
    judged = [pair for subject in subjects if (pair := levels.judged(name, subject))]
    claim, network = judged[0][0], {"network": subjects[0].network}
    rows = pd.DataFrame(
        [(c.arm, str(f.verdict), f.estimate, f.low, f.high) for c, f in judged],
        columns=["label", "verdict", "estimate", "low", "high"],
    ).astype({"estimate": float, "low": float, "high": float})
    seeds = matching(levels.of(claim.metric, "seed"), network).dropna(subset="seed")
    points = seeds[seeds["role"] == "treatment"].assign(kind="a seed")
    if claim.baselines:
        twins = points["arm"].map({subject.name: subject.twin for subject in subjects})
        frozen = seeds.set_index(["arm", "seed"])["estimate"]
        points["estimate"] -= frozen.reindex(zip(twins, points["seed"], strict=True)).to_numpy()
    if name == "reference-valid":
        medians = matching(levels.of("gradient-median"), network)
        points = pd.concat([points, medians.assign(kind="median")])
    return VerdictBars(
        title=name if claim.primary else f"{name} (advisory)",
        rows=rows,
        points=points.rename(columns={"arm": "label"}),
        axis=_AXES[claim.metric] + " minus the frozen twin's" * bool(claim.baselines),
        threshold=claim.margin,
        log=claim.scale != "linear",
    )


def _sweep(
    levels: Levels, subjects: Sequence[Subject], config: Mapping[str, Any]
) -> Iterator[Curves]:
    """Of each rule that was trained with several penalties."""
    cases = _cases(subjects)
    cases = cases[cases.duplicated("rule", keep=False)]
    penalties = sorted(cases["penalty"].unique())
    placed = cases.assign(x=cases["penalty"].map(penalties.index), label=cases["rule"])
    for metric in ("accuracy", "growth", "gradient-norm") if penalties else ():
        rows = placed.merge(levels.of(metric)).drop(columns="role")
        if rows["estimate"].notna().any():
            names = [f"{penalty:g}" for penalty in penalties]
            yield _Sweep(
                "", rows, ("penalty", _AXES[metric]), names=names, **_vertical(metric, config)
            )


def _layers(levels: Levels, shown: pd.DataFrame) -> Iterator[Curves]:
    for metric in LAYER_METRICS:
        own = shown.merge(matching(levels.of(metric, "layer"), {"role": "treatment"}))
        if own["estimate"].notna().any():
            rows = pd.concat([own, levels.null_of(metric, shown).assign(subject="null")])
            rows = rows.drop(columns="role").assign(
                label=rows["subject"], x=rows["layer"].astype(int)
            )
            yield Curves(
                "",
                rows,
                ("layer", _AXES[metric]),
                limits=None,
                ticked=rows["layer"].max() < 16,
            )


def _history(levels: Levels, shown: pd.DataFrame, config: Mapping[str, Any]) -> Iterator[Curves]:
    for metric in _LINES:
        rows = shown.merge(levels.of(metric, "step", split="history")).drop(columns="role")
        if rows["step"].nunique() > 1 and rows["estimate"].notna().any():
            yield Curves(
                "",
                rows.assign(label=rows["subject"], x=rows["step"].astype(int)),
                ("epoch" if "rules" in config else "step", _AXES[metric]),
                **_vertical(metric, config),
            )


def _vertical(metric: str, config: Mapping[str, Any]) -> dict[str, Any]:
    if metric not in _LINES:
        return {"limits": None}
    line = (config[_LINES[metric]], "threshold")
    return {"limits": None, "scales": ("linear", "log"), "levels": (line,)}
