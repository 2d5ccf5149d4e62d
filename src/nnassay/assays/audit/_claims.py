"""What an audit claims of each model or rule."""

from collections.abc import Mapping
from typing import Any

from nnassay.assays.audit._rows import RANDOM_FEEDBACK, Subject
from nnassay.verdicts import Claim

CLAIMS = (
    "stays-finite",
    "scale-stable",
    "reference-valid",
    "no-drift",
    "depth-useful",
    "credit-aligned",
)
GROUPED = ("seed", "group")
"""The units of what is measured on groups of examples."""


_SUBJECTS = {
    "growth": "the largest growth in a block",
    "gradient-norm": "the mean gradient norm at the last state",
    "drift": "the cosine between groups' gradients",
    "accuracy": "the accuracy",
}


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
    if isinstance(subject.twin, str):
        claims.append(contrast("depth-useful", "accuracy", margin=margin, baselines=[subject.twin]))
    elif subject.twin is not None:
        claims.append(threshold("depth-useful", "accuracy", subject.twin + margin, units=["item"]))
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
