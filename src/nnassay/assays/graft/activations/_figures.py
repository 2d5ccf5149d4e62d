"""The figures of a graft of activations. Each kind of pair has panels of its own."""

from collections.abc import Iterator

import pandas as pd

from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations._claims import MATCHED
from nnassay.evidence import Arm
from nnassay.experiments import Pareto
from nnassay.report import Curves, Figure, Heat, Intervals, paged, wrapped
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement, estimate_by, matching

_ARM = ["stratum", "arm", "role"]
_PORTABLE = (arms.IDENTITY, arms.PROCRUSTES_TASK, arms.PRIMARY)
_RANK_LABELS = {
    arms.SUBSPACE.name: "contrast directions",
    arms.RANDOM_SUBSPACE.name: "random directions",
    arms.PRIMARY.name: "full graft",
}


def estimates(judgement: Judgement) -> dict[str, pd.DataFrame]:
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


class Figures:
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
