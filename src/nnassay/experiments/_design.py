"""An experiment's settings, its arms with their grids, and the claims that they can test."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from numbers import Integral, Real
from typing import Any, Self

import pyarrow as pa
from pydantic import Field

from nnassay._errors import InputError
from nnassay._settings import ModelSettings
from nnassay.evidence import Arm, DerivedNull, Role, schema
from nnassay.report import listed
from nnassay.verdicts import Claim

MAX_ARMS = 100
MAX_SETTINGS = 10_000
MAX_KEEP_SETS = 50

BEATS_CONTROLS, RETAINS = "beats-controls", "retains"
IDLE = "idle"
"""The metric of each arm's check: 1 if it changed no output, and otherwise 0."""

UNTOUCHED = Arm("untouched", Role.BASELINE, "the model as it was given")

_COLUMNS: dict[str, type] = dict.fromkeys(("cluster", "step", "said", "expected", "note"), str)
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")


class ExperimentConfig(ModelSettings):
    """`nnassay.experiment` says what each one does."""

    margin: float = Field(0.1, ge=0)
    retain_margin: float = Field(0.05, ge=0)
    seeds: int = Field(1, ge=1, le=1000)
    question: str | None = None
    max_select: int = Field(500, ge=1, le=1_000_000)
    max_test: int = Field(10_000, ge=2, le=1_000_000)
    batch_size: int = Field(128, ge=1)
    batch_mb: int = Field(512, ge=1)
    halving: bool = True
    fast: bool = True
    fields: dict[str, str] | None = None
    chat: bool = True
    system: str | None = None
    template: str | None = None


@dataclass(frozen=True)
class Axis:
    """One name of a search.

    Attributes:
        column: Its column in the evidence.
        values: Each value, under the number or text that the evidence shows for it.
    """

    name: str
    column: str
    values: Mapping[Any, Any]


@dataclass(frozen=True)
class Design:
    """Arms that were checked against each other.

    Attributes:
        grids: Each arm's axes, by its name. An arm that applies nothing has none.
        one_model: Whether several replicates all use the same model.
    """

    arms: Sequence[Arm]
    grids: Mapping[str, Sequence[Axis]]
    types: Mapping[str, type]
    one_model: bool = False

    @classmethod
    def of(cls, given: Any, search: Any, *, has_model: bool = True, keeps: bool = False) -> Self:
        """Raises `InputError` unless there is a treatment, and something to compare it with."""
        arms = _checked([given] if isinstance(given, Arm) else given, has_model=has_model)
        if keeps and has_model and all(arm.apply for arm in arms):
            # Harm is measured from the model as given, and not from a rival method.
            arms = _checked([*arms, replace(UNTOUCHED, role=Role.DIAGNOSTIC)], has_model=True)
        shared = _listed_values(search, "The search")
        searches = {arm.name: _search_of(arm, shared) for arm in arms}
        names = dict.fromkeys(name for each in searches.values() for name in each)
        types = {n: _type_of(v for s in searches.values() for v in s.get(n, ())) for n in names}
        grids = {
            arm: [Axis(name, _column(name), _labelled(v, types[name])) for name, v in own.items()]
            for arm, own in searches.items()
        }
        return cls(arms, grids, {_column(name): kind for name, kind in types.items()})

    @property
    def reference(self) -> Arm:
        """What harm is measured from: the untouched model or, if there is none, a baseline."""
        return min(self.arms, key=lambda arm: (arm.apply is not None, arm.role != Role.BASELINE))

    def with_role(self, role: Role) -> list[Arm]:
        return [arm for arm in self.arms if arm.role == role]

    def settings(self, arm: Arm) -> list[dict[str, Any]]:
        """Each point of the arm's grid, as the evidence shows it."""
        axes = self.grids[arm.name]
        points = product(*(axis.values for axis in axes))
        return [{a.column: label for a, label in zip(axes, each, strict=True)} for each in points]

    def values(self, arm: Arm, setting: Mapping[str, Any]) -> dict[str, Any]:
        """The user's own names and values for such a point."""
        return {axis.name: axis.values[setting[axis.column]] for axis in self.grids[arm.name]}

    def size(self, arm: Arm) -> int:
        return math.prod(len(axis.values) for axis in self.grids[arm.name])

    def schema(self, **own: type) -> pa.Schema:
        return schema(**{**_COLUMNS, **self.types, **own})

    def described(self) -> list[dict[str, Any]]:
        """The arms, as a manifest holds them."""
        return [
            arm.columns
            | {"draws": arm.draws, "applied": arm.apply is not None}
            | {"search": {axis.column: list(axis.values) for axis in self.grids[arm.name]}}
            for arm in self.arms
        ]

    def nulls_of(self, treatment: Arm) -> list[Arm]:
        """Every null but those that were made from another of the treatments."""
        others = [arm for arm in self.with_role(Role.TREATMENT) if arm != treatment]
        nulls = self.with_role(Role.NULL)
        return [n for n in nulls if not (isinstance(n, DerivedNull) and n.parent in others)]

    def caveat(self, treatment: Arm) -> str:
        """What makes the comparison less than fair, if anything does."""
        nulls = self.nulls_of(treatment)
        smaller = [
            f"'{arm.name}' ({self.size(arm)})"
            for arm in (*self.with_role(Role.BASELINE), *nulls)
            if arm.apply is not None and self.size(arm) < self.size(treatment)
        ]
        unequal = (
            f"The search was unequal: '{treatment.name}' had {self.size(treatment)} settings, and "
            f"{listed(smaller)} had fewer."
        )
        alone = f"'{treatment.name}' had no null, so any change of its size might do as well."
        caveats = (unequal if smaller else "", "" if nulls else alone, self._scope)
        return " ".join(filter(None, caveats))

    @property
    def _scope(self) -> str:
        alone = "Every seed used one model, so this holds for that checkpoint only."
        return alone if self.one_model else ""

    def beats_controls(self, treatment: Arm, stratum: str, metric: str, margin: float) -> Claim:
        nulls, positives = self.nulls_of(treatment), self.with_role(Role.POSITIVE)
        return Claim(
            name=BEATS_CONTROLS,
            baselines=_names(self.with_role(Role.BASELINE)),
            nulls=_names(nulls),
            positives=_names(positives),
            margin=margin,
            preflights=_act(treatment, *nulls),
            caveat=self.caveat(treatment),
            **_contrast(treatment, stratum, metric),
        )

    def retains(self, treatment: Arm, stratum: str, metric: str, margin: float) -> Claim:
        return Claim(
            name=RETAINS,
            baselines=(self.reference.name,),
            margin=-margin,
            preflights=_act(treatment),
            caveat=self._scope,
            **_contrast(treatment, stratum, metric),
        )


def must_act(arm: Arm) -> bool:
    """Whether a run is invalid if the arm turns out to change no output."""
    return arm.role == Role.TREATMENT or (arm.role == Role.NULL and arm.apply is not None)


def _contrast(treatment: Arm, stratum: str, metric: str) -> dict[str, Any]:
    return {
        "kind": "contrast",
        "arm": treatment.name,
        "metric": metric,
        "where": {"arm": treatment.name, "stratum": stratum},
        "scope": {"split": "test", "stratum": stratum},
    }


def _act(*arms: Arm) -> tuple[Claim, ...]:
    """An arm may do nothing in some replicates, so the check fails only if it does so in all."""
    return tuple(
        Claim(name="arm-acts", kind="exact", arm=arm.name, metric=IDLE, quantile=0)
        for arm in arms
        if must_act(arm)
    )


def _names(arms: Iterable[Arm]) -> tuple[str, ...]:
    return tuple(arm.name for arm in arms)


def _checked(given: Any, *, has_model: bool) -> list[Arm]:
    arms = list(given) if isinstance(given, Iterable) else [given]
    if not all(isinstance(each, Arm) for each in arms):
        raise InputError("The arms must be a list of nnassay.Arm, as in [ours, ours.randomized()].")
    if len(arms) > MAX_ARMS:
        raise InputError(f"There are {len(arms)} arms, and the limit is {MAX_ARMS}. Give fewer.")
    roles = {arm.role for arm in arms}
    if Role.TREATMENT not in roles:
        raise InputError("No arm has the role treatment. Give that role to your method.")
    if Role.BASELINE not in roles:
        if not has_model:
            raise InputError(
                "There is no model to leave untouched, and no arm is a baseline. Give that role to "
                "the method that yours is compared with."
            )
        arms.insert(0, UNTOUCHED)
    if twice := [name for name, count in Counter(_names(arms)).items() if count > 1]:
        raise InputError(f"Two arms are named '{twice[0]}'. Give each a name of its own.")
    for arm in arms:
        if arm.apply is None and (arm.fit or arm.search or not has_model):
            lack = "it would be the untouched model" if has_model else "there is no model to score"
            raise InputError(f"The arm '{arm.name}' has no apply, so {lack}. Give it one.")
    return arms


def _search_of(arm: Arm, shared: dict[str, list[Any]]) -> dict[str, list[Any]]:
    if arm.apply is None:
        return {}
    whose = f"The search of the arm '{arm.name}'"
    return shared if arm.search is None else _listed_values(arm.search, whose)


def _listed_values(search: Any, whose: str) -> dict[str, list[Any]]:
    form = "Give names with lists of values, as in {'strength': [1, 2, 4]}."
    if not isinstance(search, Mapping | None) or not all(isinstance(n, str) for n in search or ()):
        raise InputError(f"{whose} cannot be {str(search)[:60]}. {form}")
    found = {}
    for name, given in (search or {}).items():
        if isinstance(given, str) or not hasattr(given, "__len__") or not len(given):
            raise InputError(f"{whose} has {given!r} for '{name}', and no list of values. {form}")
        found[name] = given
    if (size := math.prod(map(len, found.values()))) > MAX_SETTINGS:
        raise InputError(
            f"{whose} has {size:,} settings, and the limit is {MAX_SETTINGS:,}. Give fewer values."
        )
    return {name: _in_order(given) for name, given in found.items()}


def _in_order(values: Any) -> list[Any]:
    """A set has no order of its own, and the order breaks ties."""
    if hasattr(values, "tolist") and getattr(values, "ndim", 0) == 1:
        return values.tolist()
    return sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values)


def _type_of(values: Iterable[Any]) -> type:
    held = list(values)
    if any(isinstance(v, bool) or not isinstance(v, Real) or not _is_modest(v) for v in held):
        return str
    return int if all(isinstance(each, Integral) for each in held) else float


def _is_modest(number: Any) -> bool:
    """Whether it is finite, and fits a column of integers."""
    return abs(number) < 2**62


def _labelled(values: Sequence[Any], kind: type) -> dict[Any, Any]:
    if kind is not str:
        return {kind(each): each for each in values}
    return dict(zip(_distinct(map(_label, values)), values, strict=True))


def _label(value: Any) -> str:
    return _ADDRESS.sub("", str(getattr(value, "__name__", value)))[:200]


def _distinct(labels: Iterable[str]) -> Iterator[str]:
    uses: Counter[str] = Counter()
    for label in labels:
        uses[label] += 1
        yield label if uses[label] == 1 else f"{label} ({uses[label]})"


def _column(name: str) -> str:
    taken = {*schema().names, *_COLUMNS, "estimate", "low", "high", "n", "method", "draws"}
    return f"setting_{name}" if name in taken else name
