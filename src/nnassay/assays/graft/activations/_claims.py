"""What a graft of activations claims."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations._arms import Design
from nnassay.assays.graft.activations._config import ActivationsConfig
from nnassay.evidence import Arm
from nnassay.verdicts import Claim

CLAIMS = ("transfers", "retains", "site-specific", "generalizes", "ablation-hurts", "rescues")
CROSSED = ("donor", "recipient", "item")
MATCHED = ("donor", "item")
"""Where each donor has one recipient or none, the donor stands for both."""


@dataclass(frozen=True)
class Claims:
    """The claims that a design can test.

    Attributes:
        kinds: Each kind of pair, which is judged apart, and its units of replication.
        seen_split: Whether the run has a seen/unseen split.
    """

    design: Design
    config: ActivationsConfig
    metric: str
    kinds: Mapping[str, tuple[str, ...]]
    seen_split: bool

    def __iter__(self) -> Iterator[Claim]:
        for treatment in self.design.among(*arms.TREATMENTS):
            for kind in self.kinds:
                yield from self._of_treatment(treatment, kind)
        for kind in self.kinds if self.design.layers else ():
            yield self._site_specific(kind)
        for treatment in self.design.among(*arms.REFITTED) if self.seen_split else ():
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
            nulls=_names(self.design.among(*arms.nulls_of(treatment))),
            positives=(arms.DONOR.name,),
            margin=self.config.margin,
            **self._contrast(treatment, kind, step, stratum),
        )

    def _site_specific(self, kind: str) -> Claim:
        """A residual stream keeps a skill from layer to layer, so this is a claim of its own."""
        return Claim(
            name="site-specific",
            nulls=_names(map(arms.from_layer, self.design.layers)),
            positives=(arms.DONOR.name,),
            margin=self.config.margin,
            **self._contrast(arms.PRIMARY, kind, "graft", "target"),
        )

    def _contrast(self, treatment: Arm, kind: str, step: str, stratum: str) -> dict[str, Any]:
        which = {"pairs": kind} if len(self.kinds) > 1 else {}
        return {
            "kind": "contrast",
            "arm": treatment.name,
            "metric": self.metric,
            "where": {"treatment": treatment.name} | which,
            "scope": {"step": step, "pairs": kind, "stratum": stratum},
            "baselines": (arms.BASELINE.name,),
            "units": self.kinds[kind],
            "primary": treatment == arms.PRIMARY,
        }

    def _of_rescue(self) -> Iterator[Claim]:
        shared: dict[str, Any] = {
            "kind": "contrast",
            "metric": self.metric,
            "where": {"ablated": self.config.ablate},
            "scope": {"step": "rescue", "stratum": "target"},
            "baselines": (arms.ABLATED.name,),
            "margin": self.config.margin,
            "units": MATCHED,
        }
        yield Claim(name="ablation-hurts", arm=arms.DONOR.name, **shared)
        yield Claim(
            name="rescues",
            arm=arms.RESCUED.name,
            nulls=(arms.SHAM_RESCUE.name,),
            positives=(arms.DONOR.name,),
            **shared,
        )


def _names(several: Iterable[Arm]) -> tuple[str, ...]:
    return tuple(arm.name for arm in several)
