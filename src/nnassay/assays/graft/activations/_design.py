"""The arms, settings and claims of a graft of activations."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, field_validator

from nnassay._settings import ModelSettings, Several
from nnassay.evidence import MIN_DRAWS, Arm, Role, schema
from nnassay.verdicts import Claim

BASELINE = Arm("recipient", Role.BASELINE, "the recipient, untouched")
DONOR = Arm("donor", Role.POSITIVE, "the donor itself")

PRIMARY = Arm("procrustes-task-free", Role.TREATMENT, "a rotation, fitted on task-free rows")
PROCRUSTES_TASK = Arm("procrustes-task", Role.TREATMENT, "a rotation, fitted on both strata")
RIDGE_FREE = Arm("ridge-task-free", Role.TREATMENT, "ridge regression, on task-free rows")
RIDGE_TASK = Arm("ridge-task", Role.TREATMENT, "ridge regression, on both strata")
CCA = Arm("cca", Role.TREATMENT, "the leading half of the canonical variates, on task-free rows")
IDENTITY = Arm("identity", Role.TREATMENT, "the donor's state as it is")
SUBSPACE = Arm("subspace", Role.TREATMENT, "the primary graft, in the top contrast directions")
STEERING = Arm("steering", Role.TREATMENT, "the mapped mean contrast, added everywhere")
ADAPTER = Arm("adapter", Role.TREATMENT, "a small module that imitates the primary graft")
WEIGHTS_MLP = Arm("weights-mlp", Role.TREATMENT, "the donor's MLP, copied")
WEIGHTS_BLOCK = Arm("weights-block", Role.TREATMENT, "the donor's whole block, copied")

SHAM_MAP = Arm("sham-map", Role.NULL, "the donor's state through a random orthogonal map")
NOISE = Arm("noise", Role.NULL, "a random step as long as the primary graft's")
SHUFFLED_TOKENS = Arm("shuffled-tokens", Role.NULL, "the donor's states, at shuffled positions")
RANDOM_SUBSPACE = Arm("random-subspace", Role.NULL, "the primary graft, in random directions")
RANDOM_VECTOR = Arm("random-vector", Role.NULL, "a random vector as long as the steering vector")

ADAPTER_LABELS = Arm("adapter-labels", Role.DIAGNOSTIC, "the same adapter, trained on labels")
ADAPTER_DISTILLED = Arm("adapter-distilled", Role.DIAGNOSTIC, "the same, on the donor's outputs")
PROBE = Arm("donor-probe", Role.DIAGNOSTIC, "a linear probe on the donor's state at the site")
SKIPPING = Arm("graft-and-skip", Role.DIAGNOSTIC, "the primary graft, with later modules skipped")

ABLATED = Arm("ablated", Role.BASELINE, "the donor, with one module's output set to zero")
RESCUED = Arm("rescued", Role.TREATMENT, "the ablated donor, given the intact donor's state")
SHAM_RESCUE = Arm("sham-rescue", Role.NULL, "likewise, through a random orthogonal map")

MAPS = {
    PRIMARY: ("procrustes", "task-free"),
    PROCRUSTES_TASK: ("procrustes", "task"),
    RIDGE_FREE: ("ridge", "task-free"),
    RIDGE_TASK: ("ridge", "task"),
    CCA: ("cca", "task-free"),
    IDENTITY: ("identity", "task-free"),
}
"""Each arm that grafts the whole state, with its kind of map and the rows that it is fitted on."""

WEIGHTS = (WEIGHTS_MLP, WEIGHTS_BLOCK)
TREATMENTS = (*MAPS, SUBSPACE, STEERING, ADAPTER, *WEIGHTS)
TRAINED = (ADAPTER, ADAPTER_LABELS, ADAPTER_DISTILLED, PROBE)
REFITTED = (PRIMARY, PROCRUSTES_TASK, RIDGE_TASK, ADAPTER)
"""The treatments of the seen/unseen split."""

RANDOM_NULLS: dict[Arm, tuple[Arm, ...]] = {
    **dict.fromkeys(MAPS, (SHAM_MAP, NOISE, SHUFFLED_TOKENS)),
    SUBSPACE: (RANDOM_SUBSPACE,),
    STEERING: (RANDOM_VECTOR,),
}

SCHEMA = schema(
    donor=str,
    recipient=str,
    pairs=str,
    step=str,
    donor_layer=str,
    recipient_layer=str,
    strength=float,
    rank=int,
)


def from_unrelated(treatment: Arm) -> Arm:
    return Arm(f"unrelated {treatment.name}", Role.NULL, "the same, from the unrelated donor")


def from_layer(path: str) -> Arm:
    return Arm(f"shuffled-layer {path}", Role.NULL, "another layer's state, in the primary graft")


def nulls_of(treatment: Arm) -> tuple[Arm, ...]:
    return (*RANDOM_NULLS.get(treatment, ()), from_unrelated(treatment))


@dataclass(frozen=True)
class Applicable:
    """The arms that these networks and items allow, as a first look at them settled.

    Attributes:
        arms: Those that run.
        left_out: The name of each arm that cannot run, with the reason.
        layers: The donor's other layers whose states are nulls.
        rank: The subspace's k.
        obstacle: Why the recipient runs whole for every arm, if it must.
    """

    arms: tuple[Arm, ...]
    left_out: dict[str, str]
    layers: tuple[str, ...]
    rank: int
    obstacle: str | None

    def among(self, *arms: Arm) -> list[Arm]:
        """Those of these arms that run."""
        return [arm for arm in arms if arm in self.arms]

    @property
    def refitted(self) -> list[Arm]:
        """The arms of the seen/unseen split."""
        treatments = self.among(*REFITTED)
        nulls = dict.fromkeys(null for each in treatments for null in nulls_of(each))
        return [BASELINE, DONOR, *treatments, *self.among(*nulls)]


_NAMES = tuple(arm.name for arm in TREATMENTS)
_Strength = Annotated[float, Field(ge=0)]


class ActivationsConfig(ModelSettings):
    """The manual's page on grafts of activations says what each one does."""

    treatments: Several[str] = _NAMES
    strength: float = Field(1.0, gt=0)
    margin: float = Field(0.1, ge=0)
    retain_margin: float = Field(0.05, ge=0)
    rank: int | None = Field(None, ge=1)
    draws: int = Field(MIN_DRAWS, ge=MIN_DRAWS, le=1000)
    feature_axis: int | None = None
    weights_block: str | None = None
    weights_mlp: str | None = None
    ablate: str | None = None
    skip: Several[str] = ()
    strengths: Several[_Strength] = Field((0, 0.25, 0.5, 0.75, 1, 1.5, 2), min_length=1)
    donor_layers: Several[str] = ()
    recipient_layers: Several[str] = ()
    adapter_width: int = Field(64, ge=1, le=65_536)
    adapter_steps: int = Field(400, ge=1)
    adapter_items: int = Field(1024, ge=1)
    max_select: int = Field(100, ge=1, le=10_000)
    max_test: int = Field(500, ge=2, le=10_000)
    batch_size: int = Field(64, ge=1)
    fast: bool = True

    @field_validator("treatments")
    @classmethod
    def _known_and_with_primary(cls, given: tuple[str, ...]) -> tuple[str, ...]:
        if not set(given) <= set(_NAMES):
            raise ValueError(f"Choose among {', '.join(_NAMES)}")
        return tuple(name for name in _NAMES if name in given or name == _NAMES[0])


CLAIMS = ("transfers", "retains", "site-specific", "generalizes", "ablation-hurts", "rescues")
CROSSED = ("donor", "recipient", "item")
MATCHED = ("donor", "item")
"""Where each donor has one recipient or none, the donor stands for both."""


@dataclass(frozen=True)
class Claims:
    """The claims that the arms which run can test.

    Attributes:
        kinds: Each kind of pair, which is judged apart, and its units of replication.
        seen_split: Whether the run has a seen/unseen split.
    """

    applicable: Applicable
    config: ActivationsConfig
    metric: str
    kinds: Mapping[str, tuple[str, ...]]
    seen_split: bool

    def __iter__(self) -> Iterator[Claim]:
        for treatment in self.applicable.among(*TREATMENTS):
            for kind in self.kinds:
                yield from self._of_treatment(treatment, kind)
        for kind in self.kinds if self.applicable.layers else ():
            yield self._site_specific(kind)
        for treatment in self.applicable.among(*REFITTED) if self.seen_split else ():
            for kind in self.kinds:
                yield self._gain("generalizes", treatment, kind, "seen-split", "unseen")
        if self.config.ablate is not None:
            yield from self._of_rescue()

    def _of_treatment(self, treatment: Arm, kind: str) -> Iterator[Claim]:
        yield self._gain("transfers", treatment, kind, "graft", "target")
        yield Claim(
            name="retains",
            margin=-self.config.retain_margin,
            **self._contrast(treatment, kind, "graft", "control"),
        )

    def _gain(self, name: str, treatment: Arm, kind: str, step: str, stratum: str) -> Claim:
        return Claim(
            name=name,
            nulls=_names(self.applicable.among(*nulls_of(treatment))),
            positives=(DONOR.name,),
            margin=self.config.margin,
            **self._contrast(treatment, kind, step, stratum),
        )

    def _site_specific(self, kind: str) -> Claim:
        """A residual stream keeps a skill from layer to layer, so this is a claim of its own."""
        return Claim(
            name="site-specific",
            nulls=_names(map(from_layer, self.applicable.layers)),
            positives=(DONOR.name,),
            margin=self.config.margin,
            **self._contrast(PRIMARY, kind, "graft", "target"),
        )

    def _contrast(self, treatment: Arm, kind: str, step: str, stratum: str) -> dict[str, Any]:
        which = {"pairs": kind} if len(self.kinds) > 1 else {}
        return {
            "kind": "contrast",
            "arm": treatment.name,
            "metric": self.metric,
            "where": {"treatment": treatment.name} | which,
            "scope": {"step": step, "pairs": kind, "stratum": stratum},
            "baselines": (BASELINE.name,),
            "units": self.kinds[kind],
            "primary": treatment == PRIMARY,
        }

    def _of_rescue(self) -> Iterator[Claim]:
        shared: dict[str, Any] = {
            "kind": "contrast",
            "metric": self.metric,
            "where": {"ablated": self.config.ablate},
            "scope": {"step": "rescue", "stratum": "target"},
            "baselines": (ABLATED.name,),
            "margin": self.config.margin,
            "units": MATCHED,
        }
        yield Claim(name="ablation-hurts", arm=DONOR.name, **shared)
        yield Claim(
            name="rescues",
            arm=RESCUED.name,
            nulls=(SHAM_RESCUE.name,),
            positives=(DONOR.name,),
            **shared,
        )


def _names(several: Iterable[Arm]) -> tuple[str, ...]:
    return tuple(arm.name for arm in several)
