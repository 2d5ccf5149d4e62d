"""The report of a comparison."""

from collections.abc import Iterable

from nnassay.assays.compare._claims import CLAIM
from nnassay.evidence import Role
from nnassay.report import Intervals, Page, Table, Yours, counted, listed, paged, python_call
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    margin, lower = manifest.config["margin"], manifest.config["lower_is_better"]
    order = {role.value: place for place, role in enumerate(Role)}
    arms = judgement.arms.drop(columns="split").sort_values("arm")
    arms = arms.sort_values("role", key=lambda roles: roles.map(order), kind="stable")
    arms = arms.sort_values(["metric", "stratum"], kind="stable")
    titled = arms["stratum"].nunique() > 1
    levels = [
        Intervals(stratum if titled else "", rows.assign(label=rows["arm"]), metric)
        for (metric, stratum), rows in arms.groupby(["metric", "stratum"])
    ]
    gaps = [
        Intervals(
            f"{arm}\n{stratum}" if titled else arm,
            rows.assign(label=rows["control"]),
            f"{metric}, minus the control's",
            (-margin if lower else margin, "margin"),
        )
        for (metric, stratum, arm), rows in judgement.contrasts.groupby(
            ["metric", "stratum", "arm"]
        )
    ]
    return Page(
        title="Does each treatment beat its controls?",
        method=_method(judgement, margin, lower=lower),
        claims={CLAIM: "The treatment beats every baseline and null by the margin."},
        rerun=python_call("compare", Yours("rows"), **manifest.config),
        packages=(),
        notes=manifest.notes,
        figures=[
            *paged("arms", "Each arm's mean, with its 95% interval.", levels),
            *paged("contrasts", "Each treatment minus each control, with 95% intervals.", gaps),
        ],
        tables=[
            Table("arms", "Each arm's mean, with its 95% interval.", arms),
            Table(
                "contrasts",
                "Each treatment minus each control.",
                judgement.contrasts.drop(columns=["claim", "split"]),
            ),
        ],
    )


def _method(judgement: Judgement, margin: float, *, lower: bool) -> str:
    claims = judgement.claims
    rows = judgement.evidence[judgement.evidence["split"] == "test"]

    def named(kind: str, arms: Iterable[str]) -> list[str]:
        own = [f"'{arm}'" for arm in dict.fromkeys(arms)]
        return [f"the {kind}{'s' * (len(own) > 1)} {listed(own)}"] if own else []

    (treatments,) = named("treatment", (claim.arm for claim in claims))
    controls = named("baseline", (arm for claim in claims for arm in claim.baselines))
    controls += named("null", (arm for claim in claims for arm in claim.nulls))
    positives = named("positive control", (arm for claim in claims for arm in claim.positives))
    units = [counted(n, unit) for unit in ("seed", "item", "draw") if (n := rows[unit].nunique())]
    strata = rows["stratum"].nunique()
    return (
        f"We compared {treatments} with {', and with '.join(controls)}, on the mean of "
        f"{listed(repr(claim.metric) for claim in claims)}"
        f"{f', separately in each of {strata} strata' * (strata > 1)}"
        f"{''.join(f', beside {each}' for each in positives)}. The results made "
        f"{counted(len(rows), 'row')}{f', over {listed(units)}' * bool(units)}. Differences were "
        "paired wherever two arms shared their seeds or items. Each treatment was claimed to be "
        f"{'lower' if lower else 'higher'} than each control by a margin of {margin:g}."
    )
