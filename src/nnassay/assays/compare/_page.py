"""The report of a comparison."""

from nnassay.evidence import Role
from nnassay.report import Intervals, Page, Table, paged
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
        method=(
            "Each treatment was compared with every baseline and null, paired wherever the arms "
            "share seeds or items. A claim is supported when every 95% interval of the "
            f"difference shows a {'decrease' if lower else 'gain'} of more than {margin:g}, after "
            "Holm's correction over the treatments of a stratum, and the treatment outranks 95% "
            "of each random null's draws. The tables name each interval."
        ),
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
