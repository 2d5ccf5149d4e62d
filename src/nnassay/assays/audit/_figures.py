"""An audit's figures: the verdicts, the penalty sweep, each layer's credit, and the history."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from nnassay.assays.audit._claims import GROUPED, Subject
from nnassay.report import VERDICT_COLOURS, Curves, Figure, paged, wrapped
from nnassay.runs import slug
from nnassay.verdicts import Claim, Finding, Judgement, estimate_by, matching

if TYPE_CHECKING:
    from matplotlib.axes import Axes


LAYER_METRICS = ("cosine", "nudge", "correlation")
_SCALES = {
    "growth": "log",
    "gradient-norm": "log-mean",
    "gradient-median": "log",
    "state-norm": "log",
}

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

_POINTS: dict[str, dict[str, Any]] = {
    "a seed": {"marker": "o", "ms": 2.2, "mfc": "white"},
    "median": {"marker": "D", "ms": 2.5},
}


@dataclass(frozen=True)
class Estimates:
    """What the figures and tables show, each with its interval."""

    judgement: Judgement
    subjects: Sequence[Subject]
    _made: dict[tuple[str, ...], pd.DataFrame] = field(default_factory=dict)

    def on(self, network: str) -> list[Subject]:
        return [subject for subject in self.subjects if subject.network == network]

    @property
    def networks(self) -> list[str]:
        return list(dict.fromkeys(subject.network for subject in self.subjects))

    def judged(self, name: str, subject: Subject) -> tuple[Claim, Finding] | None:
        pairs = zip(self.judgement.claims, self.judgement.findings, strict=True)
        return next(((c, f) for c, f in pairs if (c.name, c.where) == (name, subject.where)), None)

    def of(self, metric: str, *by: str, split: str = "test") -> pd.DataFrame:
        """A metric's estimate for each network, subject, arm and value of `by`."""
        if (split, metric, *by) not in self._made:
            rows = matching(self.judgement.evidence, {"split": split, "metric": metric})
            keys, scale = ["network", "subject", "arm", "role", *by], _SCALES.get(metric, "linear")
            self._made[split, metric, *by] = estimate_by(rows, keys, (*GROUPED, "item"), scale)
        return self._made[split, metric, *by]

    def null_of(self, metric: str, subjects: pd.DataFrame) -> pd.DataFrame:
        """At each layer, over all these subjects that did not diverge."""
        rows = matching(self.judgement.evidence, {"metric": metric, "role": "null"})
        return estimate_by(subjects.merge(rows).dropna(subset="value"), ["layer"])


@dataclass(frozen=True)
class VerdictBars:
    """Horizontal bars in the colour of their verdict, with each seed's point and the threshold.

    Rows have a `label` and a `verdict`. Points have a `label`, a `kind` and an `estimate`.
    """

    title: str
    rows: pd.DataFrame
    points: pd.DataFrame
    axis: str
    threshold: float
    log: bool = False

    @property
    def height(self) -> float:
        return 0.6 + 0.17 * max(len(self.rows), 2)

    def draw(self, axes: "Axes") -> None:
        rows = self.rows.reset_index(drop=True)
        left, right = self._limits()
        base = left if self.log else 0
        for verdict, own in rows.dropna(subset="estimate").groupby("verdict"):
            colour = VERDICT_COLOURS[verdict]
            axes.barh(own.index, own["estimate"] - base, 0.7, base, color=colour, label=verdict)
        axes.hlines(rows.index, rows["low"], rows["high"], color="black", linewidth=0.8)
        line = dict(zip(rows["label"], rows.index, strict=True))
        for kind, own in self.points.groupby("kind"):
            at = own["label"].map(line)
            axes.plot(own["estimate"], at, "k", ls="", mew=0.5, label=kind, **_POINTS[kind])
        for index in rows.index[rows["estimate"].isna()]:
            across = axes.get_yaxis_transform()
            axes.text(0.02, index, "not finite", transform=across, va="center", fontsize=7)
        axes.axvline(self.threshold, color="black", linestyle="--", lw=0.8, label="threshold")
        axes.set_yticks(rows.index, [wrapped(label, 30) for label in rows["label"]])
        axes.set(xscale="log" if self.log else "linear", xlim=(left, right))
        axes.set(xlabel=wrapped(self.axis, 34), ylim=(len(rows) - 0.4, -0.6))
        ticks: dict[str, Any] = {"numticks": 5} if self.log else {"nbins": 4}
        axes.locator_params(axis="x", **ticks)
        axes.minorticks_off()
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x")

    def _limits(self) -> tuple[float, float]:
        """Room for every point. An interval far wider than the rest runs off the axes."""
        spots = [*self.rows["estimate"], *self.points["estimate"], self.threshold]
        ends = [*self.rows["low"], *self.rows["high"]]
        with np.errstate(divide="ignore"):
            inner, outer = (np.log10(v) if self.log else np.array(v) for v in (spots, ends))
        inner = np.append(inner[np.isfinite(inner)], [] if self.log else [0])
        low, high = inner.min(), inner.max()
        span = max(high - low, 1 if self.log else 0.01)
        shown = np.append(inner, outer[np.isfinite(outer)].clip(low - span, high + span))
        limits = np.array([shown.min() - 0.1 * span, shown.max() + 0.06 * span])
        return tuple(10**limits if self.log else limits)


@dataclass(frozen=True)
class _Sweep(Curves):
    """Curves whose `x` counts along `names`, since penalties include 0 and span decades."""

    names: Sequence[str] = ()

    def draw(self, axes: "Axes") -> None:
        super().draw(axes)
        axes.set_xticks(range(len(self.names)), self.names)


def figures(estimates: Estimates, config: Mapping[str, Any]) -> Iterator[Figure]:
    for network in estimates.networks:
        subjects = estimates.on(network)
        claims = [name for name in _BARRED if estimates.judged(name, subjects[0])]
        drawn: dict[str, tuple[str, Iterable[VerdictBars | Curves]]] = {
            "audit": (
                "Each claim with its 95% interval and threshold, in the colour of its verdict.",
                (_bars(estimates, name, subjects) for name in claims),
            ),
            "penalty": (
                "The penalty on each block's output, with 95% intervals.",
                _sweep(estimates, subjects, config),
            ),
            "layers": (_LAYERS_CAPTION, _layers(estimates, _least_penalized(subjects))),
            "history": (
                "Growth and the reference gradient through training, with 95% intervals.",
                _history(estimates, _least_penalized(subjects), config),
            ),
        }
        for name, (caption, panels) in drawn.items():
            if len(estimates.networks) > 1:
                name, caption = slug(name, network), f"On the {network}. {caption}"
            yield from paged(name, caption, list(panels))


def _least_penalized(subjects: Sequence[Subject]) -> pd.DataFrame:
    """Each rule at its smallest penalty, which keeps a figure's lines few."""
    return _treatments(subjects).drop_duplicates("rule")[["network", "subject"]]


def _treatments(subjects: Sequence[Subject]) -> pd.DataFrame:
    return pd.DataFrame(
        [
            (s.network, s.name, s.where.get("rule"), float(s.where.get("penalty", 0)))
            for s in subjects
        ],
        columns=["network", "subject", "rule", "penalty"],
    )


def _bars(estimates: Estimates, name: str, subjects: Sequence[Subject]) -> VerdictBars:
    judged = [pair for subject in subjects if (pair := estimates.judged(name, subject))]
    claim, network = judged[0][0], {"network": subjects[0].network}
    rows = pd.DataFrame(
        [(c.arm, str(f.verdict), f.estimate, f.low, f.high) for c, f in judged],
        columns=["label", "verdict", "estimate", "low", "high"],
    ).astype({"estimate": float, "low": float, "high": float})
    seeds = matching(estimates.of(claim.metric, "seed"), network).dropna(subset="seed")
    points = seeds[seeds["role"] == "treatment"].assign(kind="a seed")
    if claim.baselines:
        baselines = points["arm"].map({subject.name: subject.frozen for subject in subjects})
        frozen = seeds.set_index(["arm", "seed"])["estimate"]
        points["estimate"] -= frozen.reindex(zip(baselines, points["seed"], strict=True)).to_numpy()
    if name == "reference-valid":
        medians = matching(estimates.of("gradient-median"), network)
        points = pd.concat([points, medians.assign(kind="median")])
    return VerdictBars(
        title=name if claim.primary else f"{name} (advisory)",
        rows=rows,
        points=points.rename(columns={"arm": "label"}),
        axis="accuracy minus the frozen baseline's" if claim.baselines else _AXES[claim.metric],
        threshold=claim.margin,
        log=claim.scale != "linear",
    )


def _sweep(
    estimates: Estimates, subjects: Sequence[Subject], config: Mapping[str, Any]
) -> Iterator[Curves]:
    """Of each rule that was trained with several penalties."""
    swept = _treatments(subjects)
    swept = swept[swept.duplicated("rule", keep=False)]
    penalties = sorted(swept["penalty"].unique())
    placed = swept.assign(x=swept["penalty"].map(penalties.index), label=swept["rule"])
    for metric in ("accuracy", "growth", "gradient-norm") if penalties else ():
        rows = placed.merge(estimates.of(metric)).drop(columns="role")
        if rows["estimate"].notna().any():
            names = [f"{penalty:g}" for penalty in penalties]
            yield _Sweep(
                "", rows, ("penalty", _AXES[metric]), names=names, **_vertical(metric, config)
            )


def _layers(estimates: Estimates, shown: pd.DataFrame) -> Iterator[Curves]:
    for metric in LAYER_METRICS:
        own = shown.merge(matching(estimates.of(metric, "layer"), {"role": "treatment"}))
        if own["estimate"].notna().any():
            rows = pd.concat([own, estimates.null_of(metric, shown).assign(subject="null")])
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


def _history(
    estimates: Estimates, shown: pd.DataFrame, config: Mapping[str, Any]
) -> Iterator[Curves]:
    for metric in _LINES:
        rows = shown.merge(estimates.of(metric, "step", split="history")).drop(columns="role")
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
