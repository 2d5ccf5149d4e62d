"""From a pilot's differences, the size of a run that would have 80% power."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from scipy import optimize

from nnassay import stats
from nnassay._errors import InputError
from nnassay.report import listed
from nnassay.verdicts import Claim, Judgement

_FEW_DISCORDANT = 10
_FEW_DF = 20


@dataclass(frozen=True)
class Size:
    """What one claim needs, against the control that is hardest to beat.

    Attributes:
        pilot: How many the pilot has of each unit that adds noise, such as `item`, `cluster` or
            `seed`. It is empty if the pilot has no interval.
        needed: How many of each unit give 80% power while the others stay as in the pilot. None
            where no number does. For a small pilot, all figures allow for the error in its spread.
        cautious: For a small pilot, the same as `needed`. Empty for others.
        together: The sizes that give it when all units grow by one factor.
        power: That of a run of the pilot's size.
        detectable: The smallest effect at which a run of the pilot's size has 80% power; for
            `equivalent`, the largest. None if there is none.
        reason: The plan in plain sentences.
    """

    claim: str
    where: dict[str, str]
    control: str
    pilot: dict[str, int]
    needed: dict[str, int | None]
    cautious: dict[str, int | None]
    together: dict[str, int]
    power: float
    detectable: float | None
    reason: str

    def __str__(self) -> str:
        subject = ", ".join(f"{key} {value}" for key, value in self.where.items())
        return f"{self.claim} ({subject})\n  {self.reason}"


@dataclass(frozen=True, repr=False)
class Plan:
    """The sizes that a fresh run needs, one for each claim. Print it to read them."""

    understood: str
    sizes: list[Size]
    notes: list[str]

    def __repr__(self) -> str:
        notes = (f"note: {note}" for note in self.notes)
        return "\n".join([self.understood, *map(str, self.sizes), *notes])


def plan_for(judgement: Judgement, effect: float, understood: str, notes: list[str]) -> Plan:
    """Plans each claim for a true gain of `effect`."""
    families = Counter(claim.family for claim in judgement.claims)
    pilots: dict[int, dict[str, stats.Estimate]] = {id(claim): {} for claim in judgement.claims}
    for each in judgement.comparisons:
        pilots[id(each.claim)][each.control] = each.difference
    sizes = []
    for claim, finding in zip(judgement.claims, judgement.findings, strict=True):
        own = pilots[id(claim)]
        if own and all(pilot.variance_at for pilot in own.values()):
            sizes.append(_size(claim, own, effect, families[claim.family]))
        else:
            reason = f"The pilot shows no spread to plan from. {finding.reason}"
            sizes.append(Size(claim.name, claim.where, "", {}, {}, {}, {}, math.nan, None, reason))
    if not any(size.pilot for size in sizes):
        raise InputError(sizes[0].reason)
    if (largest := max(families.values())) > 1:
        notes = [*notes, f"The sizes allow for Holm's correction over up to {largest} treatments."]
    return Plan(understood, sizes, notes)


def _size(claim: Claim, pilots: dict[str, stats.Estimate], effect: float, family: int) -> Size:
    sign = -1 if claim.direction == "below" else 1
    within = claim.direction == "within"
    bars = (-claim.margin, claim.margin) if within else (sign * claim.margin,)
    if (claim.margin - abs(effect) if within else effect - claim.margin) <= 0:
        side = f"within ±{claim.margin:g}" if within else f"above {claim.margin:g}"
        raise InputError(
            f"The claim is false at a true gain of {effect:g}, so no run can show it. Give an "
            f"--effect {side}."
        )
    if abs(effect) > 1 and any(pilot.limits for pilot in pilots.values()):
        raise InputError(f"A rate cannot move by {effect:g}. Give 2 points as --effect 0.02.")
    tail = stats.TAIL / family
    studies = {
        name: stats.PowerAnalysis(pilot, sign * effect, bars, tail, pilot.student.df < _FEW_DF)
        for name, pilot in pilots.items()
    }
    control = min(studies, key=lambda name: studies[name].power())
    study = studies[control]
    needed = {unit: study.size(unit) for unit in study.sizes}
    detectable = _detectable(study, sign, within=within)
    cautious = needed if study.cautious else {}
    figures = (study.sizes, needed, cautious, study.together(), study.power(), detectable)
    size = Size(claim.name, claim.where, control, *figures, "")
    reason = _reason(size, study.pilot, effect, within=within)
    return replace(size, reason=f"{reason} {claim.caveat}".rstrip())


def _detectable(study: stats.PowerAnalysis, sign: int, *, within: bool) -> float | None:
    def excess(effect: float) -> float:
        return replace(study, truth=sign * effect).power() - stats.POWER

    bar, pilot = sign * study.bars[-1], study.pilot
    far = 1 if pilot.limits else bar + 1e4 * math.sqrt(pilot.variance(pilot.value))
    end = 0 if within else far
    if excess(end) < 0 or excess(bar) > 0:
        return None
    return float(optimize.brentq(excess, bar, end, xtol=1e-9 * abs(end - bar)))


def _reason(size: Size, pilot: stats.Estimate, effect: float, *, within: bool) -> str:
    def counts(sizes: dict[str, int]) -> str:
        return listed(f"{n:,} {stats.plural(unit)}" for unit, n in sizes.items())

    def ways(sizes: dict[str, int | None]) -> str:
        return ", or ".join(counts(size.pilot | {unit: n}) for unit, n in sizes.items() if n)

    needs = ways(size.needed) or counts(size.together) or "more than any run can hold"
    reason = (
        f"For {stats.POWER:.0%} power against '{size.control}' at a true gain of {effect:g}, a "
        f"fresh run needs {needs}. With the pilot's {counts(size.pilot)} it has {size.power:.0%}"
    )
    if size.detectable is None:
        reason += f", and no gain gives it {stats.POWER:.0%}."
    elif within:
        reason += f", and {stats.POWER:.0%} for a true difference of up to {size.detectable:.2g}."
    else:
        reason += f", and the smallest gain that it can detect is {size.detectable:.2g}."
    if size.cautious:
        reason += " These figures allow for the error in so small a pilot's spread."
    elif pilot.discordant and sum(pilot.discordant) < _FEW_DISCORDANT:
        reason += " The arms differ on few of the pilot's items, so the size is rough."
    return reason
