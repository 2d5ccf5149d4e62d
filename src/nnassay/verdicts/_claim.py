"""What is to be tested, fixed before the test split runs."""

from typing import Literal

from pydantic import BaseModel, ConfigDict


class Claim(BaseModel):
    """A statement about one arm.

    Attributes:
        kind: A `contrast` holds when `arm` beats every baseline and null by `margin`. A
            `threshold` holds when the arm's mean is past `margin`. An `exact` check holds when
            no value is further than `margin` from zero; a row's `note`, if it has one, is the
            finding's reason, and a row with a note and no value could not be checked. An
            `estimate` has no verdict: it is the arm's mean or, given a `reference`, its share of
            the reference's gain over the first baseline.
        where: What tells this claim from others of its name, as the finding shows it.
        scope: The column values that pick the claim's rows.
        direction: The side on which the arm is claimed to lie.
        scale: `log` judges a threshold or an estimate on the geometric mean, as norms and
            their ratios need.
        units: The columns that count as replication, outermost first.
        primary: Whether the claim is in its family for Holm's correction, or is exploratory.
        preflights: Claims that must be supported for this one to be valid.
        failure: For a preflight, what it means when it fails.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    kind: Literal["contrast", "threshold", "exact", "estimate"]
    arm: str
    metric: str
    where: dict[str, str] = {}
    scope: dict[str, str] = {}
    baselines: tuple[str, ...] = ()
    nulls: tuple[str, ...] = ()
    positives: tuple[str, ...] = ()
    reference: str | None = None
    margin: float = 0.0
    direction: Literal["above", "below"] = "above"
    scale: Literal["linear", "log"] = "linear"
    units: tuple[str, ...] = ("seed", "item")
    primary: bool = True
    preflights: tuple["Claim", ...] = ()
    failure: str = ""

    @property
    def arms(self) -> tuple[str, ...]:
        """Every arm that the claim needs rows of."""
        reference = () if self.reference is None else (self.reference,)
        return (self.arm, *self.baselines, *self.nulls, *self.positives, *reference)

    @property
    def family(self) -> tuple[str, str | None, str]:
        """Primary claims of one name, stratum and metric are corrected together."""
        return self.name, self.scope.get("stratum"), self.metric
