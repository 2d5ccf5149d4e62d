"""The report of an experiment. It needs none of the user's code."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd

from nnassay.evidence import Role
from nnassay.experiments._design import BEATS_CONTROLS, RETAINS, ExperimentConfig
from nnassay.experiments._pareto import Pareto
from nnassay.report import (
    Curves,
    Figure,
    Heat,
    Intervals,
    Page,
    Table,
    Yours,
    counted,
    listed,
    paged,
    python_call,
    settings_in,
)
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement, estimate_by, matching

_MEANINGS = {
    BEATS_CONTROLS: "The treatment beats every baseline and null by the margin.",
    RETAINS: "The treatment does no more harm to these items than the margin.",
}
_ESTIMATE = ["estimate", "low", "high", "n", "method"]
_MOST_VALUES_NAMED = 12


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config, details = manifest.config, manifest.details
    arms = pd.DataFrame(config["arms"]).assign(about=lambda each: each["arm"].map(details["about"]))
    levels = arms[["arm", "about"]].merge(judgement.arms).sort_values("stratum", kind="stable")
    scored = matching(judgement.evidence, {"metric": config["metric"]})
    choices = _choices(config, matching(scored, {"split": "test"}))
    contrasts = judgement.contrasts
    tables = [
        Table(
            "arms",
            "Each arm on test. n counts the units that its method names.",
            levels[["stratum", "arm", "role", *_ESTIMATE, "about"]],
        ),
        Table(
            "contrasts",
            "Each treatment minus each of its controls, on test.",
            contrasts[["claim", "stratum", "arm", "control", *_ESTIMATE]],
        ),
        Table("choices", "What each search chose on select, and in how many draws.", choices),
        Table(
            "prompts", "The first test item as the model saw it.", pd.DataFrame(details["prompts"])
        ),
        Table("splits", "The items in each split.", pd.DataFrame(details["splits"])),
    ]
    treatments = arms.loc[arms["role"] == Role.TREATMENT, "arm"].tolist()
    subject = "each treatment" if treatments[1:] else f"'{treatments[0]}'"
    return Page(
        title=details["question"] or f"Does {subject} beat its controls?",
        method=_method(manifest, judgement),
        claims=_MEANINGS,
        rerun=python_call(
            "experiment",
            Yours("model", listed(config["model"])) if config["model"] else None,
            Yours("data"),
            Yours("arms", listed(arms["arm"])),
            metric=None if config["metric"] == "accuracy" else Yours("metric", config["metric"]),
            search=Yours("search") if not choices.empty else None,
            keep=Yours("keep", listed(config["keep"])) if config["keep"] else None,
            **{k: v for k, v in settings_in(config, ExperimentConfig).items() if v != []},
        ),
        notes=list(manifest.notes),
        figures=_figures(config, levels, contrasts, matching(scored, {"step": "round-1"}), choices),
        tables=[table for table in tables if not table.rows.empty],
    )


def _choices(config: Mapping[str, Any], tested: pd.DataFrame) -> pd.DataFrame:
    columns = list(dict.fromkeys(name for arm in config["arms"] for name in arm["search"]))
    searched = [arm["arm"] for arm in config["arms"] if arm["search"]]
    rows = pd.DataFrame({"arm": searched}, dtype=tested["arm"].dtype).merge(tested)
    keys = ["arm", *(["seed"] if config["replicates"] > 1 else []), *columns]
    draws = rows.drop_duplicates([*keys, "draw"])
    return draws.groupby(keys, sort=False, dropna=False).size().reset_index(name="draws")


def _figures(
    config: Mapping[str, Any],
    levels: pd.DataFrame,
    contrasts: pd.DataFrame,
    searched: pd.DataFrame,
    choices: pd.DataFrame,
) -> list[Figure]:
    metric = config["metric"]
    titled = levels["stratum"].nunique() > 1
    margins = {BEATS_CONTROLS: config["margin"], RETAINS: -config["retain_margin"]}
    every_arm = [
        Intervals(stratum if titled else "", rows.assign(label=rows["arm"]), f"{metric} on test")
        for stratum, rows in levels.groupby("stratum", sort=False)
    ]
    gaps = [
        Intervals(
            f"{arm}\n{stratum}" if titled else arm,
            rows.assign(label="minus " + rows["control"]),
            f"difference in {metric}",
            (margins[claim], "margin"),
        )
        for (claim, arm, stratum), rows in contrasts.groupby(
            ["claim", "arm", "stratum"], sort=False
        )
    ]
    return [
        *paged("arms", "Each arm on test, at its chosen setting, with 95% intervals.", every_arm),
        *paged(
            "contrasts",
            "Each treatment's paired difference from each control. A claim needs every 95% "
            "interval to lie beyond the margin.",
            gaps,
        ),
        *paged(
            "search",
            "The search's first round on select, averaged over draws and over any searched value "
            "that is not shown. The choice was made on these items, which flatters it."
            + (" A setting that harms the kept items is passed over." if config["keep"] else ""),
            list(_search(config, searched[~searched["stratum"].isin(config["keep"])], choices)),
        ),
        *paged(
            "gain-and-harm",
            "Each arm on test, with 95% intervals. A useful treatment lies above and to the right "
            "of the dashed margins.",
            list(_gain_and_harm(config, levels)),
        ),
    ]


def _search(
    config: Mapping[str, Any], rows: pd.DataFrame, choices: pd.DataFrame
) -> Iterator[Curves | Heat | Intervals]:
    """A curve for each arm where one number varies, and otherwise a panel for each arm."""
    axis = f"{config['metric']} on select"
    curves: dict[str, list[pd.DataFrame]] = {}
    for arm in config["arms"]:
        grid = {name: values for name, values in arm["search"].items() if len(values) > 1}
        names = sorted(grid, key=lambda name: -len(grid[name]))[:2]
        if not names:
            continue
        points = _means(matching(rows, {"arm": arm["arm"]}), ["role", *names])
        if len(names) == 2:
            x, y = (pd.Categorical(points[n], _drawn_order(grid[n]), ordered=True) for n in names)
            chosen = matching(choices, {"arm": arm["arm"]})
            marked: Any = (*chosen.iloc[0][names], "chosen") if len(chosen) == 1 else None
            cells = points[["estimate", "low", "high"]].assign(x=x, y=y)
            limits, titles = _range(rows), (names[0], names[1], axis)
            yield Heat(arm["arm"], cells, titles, marked, limits=limits, written=bool(limits))
        elif isinstance(grid[names[0]][0], str):
            yield Intervals(arm["arm"], points.assign(label=points[names[0]]), axis)
        else:
            line = points.assign(x=points[names[0]].astype(float), label=arm["arm"])
            curves.setdefault(names[0], []).append(line)
    for name, lines in curves.items():
        points = pd.concat(lines)
        wide = points["x"].min() > 0 and points["x"].max() >= 50 * points["x"].min()
        scales = ("log" if wide else "linear", "linear")
        yield Curves("", points, (name, axis), limits=None, scales=scales)


def _means(rows: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    units = [*by, "seed", "draw", "item", "cluster"]
    return estimate_by(rows.groupby(units, dropna=False)["value"].mean().reset_index(), by)


def _drawn_order(values: Sequence[Any]) -> Sequence[Any]:
    return values if isinstance(values[0], str) else sorted(values)


def _range(rows: pd.DataFrame) -> tuple[float, float] | None:
    """Rates share one colour scale, so that an arm's panel can be set beside its null's."""
    return (0, 1) if rows["value"].dropna().between(0, 1).all() else None


def _gain_and_harm(config: Mapping[str, Any], levels: pd.DataFrame) -> Iterator[Pareto]:
    levels = levels.dropna(subset="estimate")
    claimed = levels[~levels["stratum"].isin(config["keep"])]
    margins = config["margin"], config["retain_margin"]
    for name in config["keep"]:
        for stratum, target in claimed.groupby("stratum", sort=False):
            kept = matching(levels, {"stratum": name})
            both = target.merge(kept, on=["arm", "role"], suffixes=("_target", "_control"))
            strata = (f"{name}:", "" if claimed["stratum"].nunique() == 1 else f"{stratum}:")
            if not both.empty:
                yield Pareto("", both.assign(named=True), config["metric"], margins, None, strata)


def _method(manifest: Manifest, judgement: Judgement) -> str:
    config, details = manifest.config, manifest.details
    sizes = {(each["stratum"], each["split"]): each["items"] for each in details["splits"]}
    fit, select, test = (each["items"] for each in details["splits"][:3])
    models = f" in {listed(config['model'])}" if config["model"] else ""
    controls = [
        named
        for role, kind in (
            (Role.BASELINE, "baseline"),
            (Role.NULL, "null"),
            (Role.POSITIVE, "positive control"),
        )
        if (named := _named(config, role, kind))
    ]
    sentences = [
        f"We compared {_named(config, Role.TREATMENT, 'treatment')} with "
        f"{', and with '.join(controls)}, on the mean of {config['metric']}{models}.",
        f"The items formed three disjoint splits: {fit:,} to fit on, {select:,} to select "
        f"settings on, and {test:,} to test on, once.",
        *_searches(config, details["halved"]),
        f"A treatment had to beat every baseline and null by a margin of {config['margin']:g}.",
    ]
    if config["keep"]:
        kept = listed(
            f"'{name}' ({counted(sizes[name, 'test'], 'test item')})" for name in config["keep"]
        )
        sentences.append(
            f"It was to lose less than {config['retain_margin']:g} on {kept}. Every search took "
            "its best setting among those that did so on select, or else the least harmful."
        )
    sentences += dict.fromkeys(claim.caveat for claim in judgement.claims if claim.caveat)
    sentences.append(
        f"The whole procedure ran in {config['replicates']} replicates that share their items."
        if config["replicates"] > 1
        else "There was one replicate, so the findings hold for this model and this fit only."
    )
    return " ".join(sentences)


def _named(config: Mapping[str, Any], role: Role, kind: str) -> str:
    names = [
        f"'{arm['arm']}'" + (f" ({counted(arm['draws'], 'draw')})" if arm["draws"] else "")
        for arm in config["arms"]
        if arm["role"] == role
    ]
    return f"the {kind}{'s' if names[1:] else ''} {listed(names)}" if names else ""


def _searches(config: Mapping[str, Any], halved: Sequence[str]) -> Iterator[str]:
    alike: dict[str, list[str]] = {}
    for arm in config["arms"]:
        if any(len(values) > 1 for values in arm["search"].values()):
            grid = listed(f"{name} ({_values(values)})" for name, values in arm["search"].items())
            way = "by successive halving" if arm["arm"] in halved else "on the whole grid"
            alike.setdefault(f"{grid}, {way}", []).append(f"'{arm['arm']}'")
    for search, names in alike.items():
        yield f"For {listed(names)}, each draw had its own search over {search}."


def _values(values: Sequence[Any]) -> str:
    shown = [f"{each:g}" if isinstance(each, float) else str(each) for each in values]
    many = f"{len(shown)} values from {shown[0]} to {shown[-1]}"
    return many if len(shown) > _MOST_VALUES_NAMED else ", ".join(shown)
