"""What a reliance run claims of each stratum, and how to read each claim."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nnassay.assays.reliance import _arms as arms
from nnassay.evidence import Arm
from nnassay.verdicts import Claim


class Contrast(NamedTuple):
    """`above` beats `below` by the margin; and the sham too, if `past_sham` and there is one."""

    above: Arm
    below: Arm
    reading: str
    past_sham: bool = False


CONTRASTS = {
    "helps": Contrast(arms.ON, arms.OFF, "the model uses the add-on"),
    "overrides": Contrast(arms.OFF, arms.ON, "the model knows better, and the add-on overrules it"),
    "path-degraded": Contrast(
        arms.REFERENCE, arms.OFF, "the model's own path falls short of the reference"
    ),
    "interface-fails": Contrast(
        arms.ORACLE, arms.ON, "the add-on would work if it were addressed correctly", past_sham=True
    ),
    "content-matters": Contrast(arms.ON, arms.SHAM, "what the add-on holds for the item matters"),
    "losses-interfere": Contrast(
        arms.REFERENCE, arms.NO_INJECTION, "the add-on's losses harm the model's own path"
    ),
    "add-on-took-over": Contrast(
        arms.NO_INJECTION,
        arms.OFF,
        "the add-on did the work in training, and the own path fell behind",
    ),
}
CAUSES = ("losses-interfere", "add-on-took-over")
SHARE = "share-overridden"


def possible(names: Sequence[str]) -> list[str]:
    """The claims that these arms can test."""
    return [
        name for name, each in CONTRASTS.items() if {each.above.name, each.below.name} <= {*names}
    ]


def contrasts(
    names: Mapping[str, str],
    where: dict[str, str],
    metric: str,
    margin: float,
    preflights: Sequence[Claim] = (),
) -> list[Claim]:
    """Every contrast that the arms allow, in the stratum that `where` names.

    Args:
        names: Each arm that was run, and what the rows call it.
    """
    claims = []
    for name in possible(list(names)):
        above, below, _, past_sham = CONTRASTS[name]
        controls = [below, arms.SHAM] if past_sham and arms.SHAM.name in names else [below]
        claims.append(
            Claim(
                name=name,
                kind="contrast",
                arm=names[above.name],
                baselines=tuple(names[each.name] for each in controls if each != arms.SHAM),
                nulls=tuple(names[each.name] for each in controls if each == arms.SHAM),
                margin=margin,
                preflights=(_switch_works(names[arms.OFF.name]), *preflights),
                **_about(where, metric),
            )
        )
    return claims


def claims_for(
    stratum: str, names: Sequence[str], metric: str, margin: float, heads: Sequence[str]
) -> list[Claim]:
    """The findings about one stratum of one model: contrasts, then plain estimates."""
    where = {"stratum": stratum}
    claims = contrasts({name: name for name in names}, where, metric, margin)
    if arms.REFERENCE.name in names:
        # (off - on) / (reference - on). The rest of the gap is the own path's.
        claims.append(
            Claim(
                name=SHARE,
                kind="estimate",
                arm=arms.OFF.name,
                reference=arms.REFERENCE.name,
                baselines=(arms.ON.name,),
                preflights=(_switch_works(arms.OFF.name),),
                **_about(where, metric),
            )
        )
    return claims + [
        Claim(
            name=arms.HEAD_ACCURACY,
            kind="estimate",
            arm=heads_arm(names),
            subject=f"the accuracy of the head '{head}'",
            **_about(where | {"head": head}, arms.HEAD_ACCURACY),
        )
        for head in heads
    ]


def heads_arm(names: Sequence[str]) -> str:
    """Heads are measured with the right content, so that earlier mistakes do not compound."""
    return arms.ORACLE.name if arms.ORACLE.name in names else arms.ON.name


def _switch_works(off: str) -> Claim:
    return Claim(name="switch-works", kind="exact", arm=off, metric=arms.IDLE)


def _about(where: dict[str, str], metric: str) -> dict[str, Any]:
    scope = {column: where[column] for column in ("stratum", "head") if column in where}
    return {"where": where, "scope": scope, "metric": metric}
