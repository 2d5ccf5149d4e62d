"""What a reliance run fixes before it measures: its settings, its arms and its claims."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pydantic import Field

from nnassay._errors import InputError
from nnassay._settings import ModelSettings
from nnassay.evidence import Arm, Role
from nnassay.verdicts import Claim

MAX_STRATA = 200
MAX_ITEMS = 1_000_000

ON = Arm("on", Role.TREATMENT, "the model as it is")
OFF = Arm("off", Role.BASELINE, "the add-on switched off")
ORACLE = Arm("oracle", Role.DIAGNOSTIC, "the add-on given the right content")
SHAM = Arm("sham", Role.NULL, "the add-on given another item's content")
REFERENCE = Arm("reference", Role.POSITIVE, "a model trained without the add-on")
NO_INJECTION = Arm(
    "no-injection", Role.POSITIVE, "a model trained with the add-on's losses, and not its output"
)
ARMS = (ON, OFF, ORACLE, SHAM, REFERENCE, NO_INJECTION)

COLUMNS: dict[str, type] = {"head": str, "expected": str, "said": str, "note": str}

IDLE = "idle"
"""The metric of the switch's check: 1 if it changed no logit, and otherwise 0."""

SHARES = ("accuracy", "contains", "f1")
"""The metrics that lie between 0 and 1."""

RETAINS, SHARE = "retains", "share-overridden"
# Each of these estimates is the mean of the metric of its own name.
HEAD_ACCURACY, SPOILS, MENDS, KL = "head-accuracy", "spoils", "mends", "kl-from-base"
_SUBJECTS = {
    SPOILS: "of the items that are right without their context, the share that it spoils",
    MENDS: "of the items that are wrong without their context, the share that it mends",
    KL: "a lower bound on the KL divergence from the base, in nats a token,",
}


class RelianceConfig(ModelSettings):
    """For a module with a metric. `nnassay.reliance` says what each setting does."""

    margin: float = Field(0.1, ge=0)
    retain_margin: float = Field(0.05, gt=0)
    batch_size: int = Field(64, ge=1)


class LanguageConfig(RelianceConfig):
    """For a language model with tasks."""

    batch_size: int = Field(256, ge=1)
    context: bool = False
    fields: dict[str, str] | None = None
    shots: int = Field(0, ge=0, le=1000)
    template: str | None = None
    chat: bool | None = None
    system: str | None = None
    per_length: bool = False
    max_new_tokens: int = Field(32, ge=1)
    max_test: int = Field(1000, ge=10, le=MAX_ITEMS)
    any_base: bool = False
    batch_mb: int = Field(512, ge=1)
    fast: bool = True


@dataclass(frozen=True)
class Given:
    """The user's models and functions, as `nnassay.reliance` describes them."""

    model: Any
    metric: Any
    switch: Any
    base: Any
    oracle: Any
    sham: Any
    heads: Any
    reference: Any
    no_injection: Any

    @property
    def models(self) -> dict[Arm, tuple[str, Any]]:
        """Each arm that has a model of its own, with what messages call that model."""
        others = {
            OFF: ("base", self.base),
            REFERENCE: (REFERENCE.name, self.reference),
            NO_INJECTION: (NO_INJECTION.name, self.no_injection),
        }
        given = {arm: each for arm, each in others.items() if each[1] is not None}
        return {ON: ("model", self.model), **given}


def check_strata(claimed: Collection[str], kept: Collection[str]) -> None:
    """Raises `InputError` for too few or too many, and for a name that two of them have."""
    names = [*claimed, *kept]
    if not claimed or len(names) > MAX_STRATA:
        raise InputError(f"There are {len(claimed) and len(names)} strata. Give 1 to {MAX_STRATA}.")
    if twice := [name for i, name in enumerate(names) if name in names[:i]]:
        raise InputError(f"Two strata or keep sets are named '{twice[0]}'. Drop one, or rename it.")


class Contrast(NamedTuple):
    """`above` beats `below` by the margin; and the sham too, if `past_sham` and there is one."""

    above: Arm
    below: Arm
    reading: str
    past_sham: bool = False


CONTRASTS = {
    "helps": Contrast(ON, OFF, "the model uses the add-on"),
    "overrides": Contrast(OFF, ON, "the model knows better, and the add-on overrules it"),
    "path-degraded": Contrast(REFERENCE, OFF, "the model's own path falls short of the reference"),
    "interface-fails": Contrast(
        ORACLE, ON, "the add-on would work if it were addressed correctly", past_sham=True
    ),
    "content-matters": Contrast(ON, SHAM, "what the add-on holds for the item matters"),
    "losses-interfere": Contrast(
        REFERENCE, NO_INJECTION, "the add-on's losses harm the model's own path"
    ),
    "add-on-took-over": Contrast(
        NO_INJECTION, OFF, "the add-on did the work in training, and the own path fell behind"
    ),
}
CAUSES = ("losses-interfere", "add-on-took-over")


def possible(names: Collection[str]) -> list[str]:
    """The contrasts that these arms can test."""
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
    for name in possible(names):
        above, below, _, past_sham = CONTRASTS[name]
        controls = [below, SHAM] if past_sham and SHAM.name in names else [below]
        claims.append(
            Claim(
                name=name,
                kind="contrast",
                arm=names[above.name],
                baselines=tuple(names[each.name] for each in controls if each != SHAM),
                nulls=tuple(names[each.name] for each in controls if each == SHAM),
                margin=margin,
                preflights=(_switch_works(names[OFF.name]), *preflights),
                **_about(where, metric),
            )
        )
    return claims


def diagnosis(stratum: str, arms: Collection[Arm], metric: str, margin: float) -> list[Claim]:
    """The contrasts in one stratum, and how the gap to a reference divides."""
    where = {"stratum": stratum}
    claims = contrasts({arm.name: arm.name for arm in arms}, where, metric, margin)
    if REFERENCE in arms:
        # (off - on) / (reference - on). The rest of the gap is the own path's.
        claims.append(
            Claim(
                name=SHARE,
                kind="estimate",
                arm=OFF.name,
                reference=REFERENCE.name,
                baselines=(ON.name,),
                preflights=(_switch_works(OFF.name),),
                **_about(where, metric),
            )
        )
    return claims


def retains(stratum: str, metric: str, margin: float) -> Claim:
    """On is no worse than off, by more than the margin. Off must have that much to lose."""
    about = _about({"stratum": stratum}, metric)
    able = Claim(
        name="off-can-do-it",
        kind="threshold",
        arm=OFF.name,
        margin=margin,
        failure=f"off was not shown to score above {margin:g} here, so there is nothing to retain",
        **about,
    )
    return Claim(
        name=RETAINS,
        kind="contrast",
        arm=ON.name,
        baselines=(OFF.name,),
        margin=-margin,
        preflights=(_switch_works(OFF.name), *([able] if metric in SHARES else [])),
        **about,
    )


def estimate(name: str, stratum: str, arm: Arm = ON, head: str | None = None) -> Claim:
    """The mean of the metric of this name, with no verdict."""
    where = {"stratum": stratum} | ({} if head is None else {"head": head})
    subject = _SUBJECTS[name] if head is None else f"the accuracy of the head '{head}'"
    return Claim(
        name=name,
        kind="estimate",
        arm=arm.name,
        subject=subject,
        continuous=name == KL,
        **_about(where, name),
    )


def _switch_works(off: str) -> Claim:
    return Claim(name="switch-works", kind="exact", arm=off, metric=IDLE)


def _about(where: dict[str, str], metric: str) -> dict[str, Any]:
    scope = {column: where[column] for column in ("stratum", "head") if column in where}
    return {"where": where, "scope": scope, "metric": metric}
