"""An audit's arms and rows, and what it claims of each model or rule."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from nnassay.evidence import Arm, Role, schema
from nnassay.verdicts import Claim

CLAIMS = {
    "stays-finite": "The network's states and outputs stay finite.",
    "scale-stable": "No block blows up the size of the state.",
    "reference-valid": "Backprop's gradient is still large enough to compare a rule's credit with.",
    "no-drift": "The gradient depends on the examples, and does not point one way for all.",
    "depth-useful": "Training the blocks does better than leaving them frozen.",
    "credit-aligned": "A layer's credit is closer to the gradient than random feedback is.",
}


SCHEMA = schema(network=str, subject=str, group=int, layer=int, step=int, note=str)

RANDOM_FEEDBACK = Arm("random feedback", Role.NULL)
RANDOM_DIRECTION = Arm("random direction", Role.NULL)

Row = dict[str, Any]


GROUPED = ("seed", "group")
"""The units of what is measured on groups of examples."""


_SUBJECTS = {
    "growth": "the largest growth in a block",
    "gradient-norm": "the mean gradient norm at the last state",
    "drift": "the cosine between groups' gradients",
    "accuracy": "the accuracy",
}


@dataclass(frozen=True)
class Subject:
    """A model, or a rule on one network with one penalty. Its name is its arm's.

    Attributes:
        where: What its findings call it.
        frozen: The arm with frozen blocks, or else that arm's accuracy as the user gave it.
        layers: The states at which its credit is tested.
    """

    name: str
    network: str
    where: dict[str, str]
    frozen: str | float | None
    layers: tuple[int, ...]

    @classmethod
    def stored(cls, fields: Mapping[str, Any]) -> Self:
        """From a manifest, which may call the frozen baseline `twin`."""
        return cls(**{"frozen" if name == "twin" else name: each for name, each in fields.items()})

    def stratum(self, layer: int | None = None) -> str:
        """Layers are strata, and so are never pooled."""
        return self.network if layer is None else f"{self.network}, layer {layer}"

    def labelled(self, rows: list[Row], *, frozen: bool = False, **columns: Any) -> list[Row]:
        """The rows with the columns that say whose they are, where they do not say so yet."""
        arm = Arm(str(self.frozen), Role.BASELINE) if frozen else Arm(self.name, Role.TREATMENT)
        shared = {**arm.columns, "subject": arm.name, "network": self.network, "split": "test"}
        return [
            shared | columns | {"stratum": self.stratum(row.get("layer"))} | row for row in rows
        ]


def claims_for(subject: Subject, thresholds: Mapping[str, float]) -> list[Claim]:
    """The claims that the subject has the inputs for."""
    scope = {"stratum": subject.stratum(), "split": "test"}
    shared: dict[str, Any] = {"arm": subject.name, "where": subject.where, "scope": scope}
    finite = Claim(name="stays-finite", kind="exact", metric="non-finite", **shared)
    shared["preflights"] = (finite,)

    def threshold(name: str, metric: str, at: float, **own: Any) -> Claim:
        own = shared | {"units": GROUPED, "subject": _SUBJECTS[metric]} | own
        return Claim(name=name, kind="threshold", metric=metric, margin=at, **own)

    def contrast(name: str, metric: str, **own: Any) -> Claim:
        return Claim(name=name, kind="contrast", metric=metric, **shared | own)

    claims = [
        finite,
        threshold(
            "scale-stable", "growth", thresholds["max_growth"], direction="below", scale="log"
        ),
        threshold("reference-valid", "gradient-norm", thresholds["min_gradient"], scale="log-mean"),
        threshold("no-drift", "drift", thresholds["max_drift"], direction="below", primary=False),
    ]
    margin = thresholds["margin"]
    if isinstance(subject.frozen, str):
        claims.append(
            contrast("depth-useful", "accuracy", margin=margin, baselines=[subject.frozen])
        )
    elif subject.frozen is not None:
        claims.append(
            threshold("depth-useful", "accuracy", subject.frozen + margin, units=["item"])
        )
    return claims + [
        contrast(
            "credit-aligned",
            "cosine",
            nulls=[RANDOM_FEEDBACK.name],
            where=subject.where | {"layer": str(layer)},
            scope={"stratum": subject.stratum(layer), "subject": subject.name},
        )
        for layer in subject.layers
    ]
