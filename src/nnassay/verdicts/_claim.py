"""What is to be tested, fixed before the test split runs."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict


class Agreement(BaseModel):
    """How well an arm predicts another. Strata are fixed cells, and the first unit is the cluster.

    Attributes:
        statistic: `mae-ratio` is the arm's mean absolute error over the first baseline's. It alone
            is judged against a threshold, on the log scale.
        truth: The arm that is predicted.
        resamples: For an estimate's percentile bootstrap. None gives the jackknife's interval.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    statistic: Literal["mae", "relative-mae", "correlation", "within-correlation", "mae-ratio"]
    truth: str
    resamples: int | None = None
    seed: int = 0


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
        subject: What the reason of a threshold or a mean calls its figure; by default, the arm.
        scope: The column values that pick the claim's rows.
        direction: The side on which the arm is claimed to lie.
        scale: `log` judges a threshold or an estimate on the geometric mean, as norms and
            their ratios need. `log-mean` takes each seed's arithmetic mean first, for sizes
            whose few large values matter.
        quantile: Of the sizes that an exact check holds to the margin; at 1, the largest.
        agreement: A statistic that an estimate or a threshold takes in place of the mean.
        units: The columns that count as replication, outermost first.
        primary: Whether the claim is in its family for Holm's correction, or is exploratory.
        preflights: Claims that must be supported for this one to be valid.
        failure: For a preflight, what it means when it fails. By default, its own reason.
        caveat: A sentence that is added to the finding's reason.
        rules: The edition of the rules that judge it. A stored claim keeps its own.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    kind: Literal["contrast", "threshold", "exact", "estimate"]
    arm: str
    metric: str
    where: dict[str, str] = {}
    subject: str = ""
    scope: dict[str, str] = {}
    baselines: tuple[str, ...] = ()
    nulls: tuple[str, ...] = ()
    positives: tuple[str, ...] = ()
    reference: str | None = None
    margin: float = 0.0
    direction: Literal["above", "below"] = "above"
    scale: Literal["linear", "log", "log-mean"] = "linear"
    quantile: float = 1.0
    agreement: Agreement | None = None
    units: tuple[str, ...] = ("seed", "item")
    primary: bool = True
    preflights: tuple["Claim", ...] = ()
    failure: str = ""
    caveat: str = ""
    rules: Literal[1, 2] = 2

    @classmethod
    def stored(cls, held: dict[str, Any]) -> Self:
        """A claim of a run folder. One that names no edition of the rules is from the first."""
        return cls(**{"rules": 1} | held)

    @property
    def arms(self) -> tuple[str, ...]:
        """Every arm that the claim needs rows of."""
        reference = () if self.reference is None else (self.reference,)
        truth = () if self.agreement is None else (self.agreement.truth,)
        return (self.arm, *self.baselines, *self.nulls, *self.positives, *reference, *truth)

    @property
    def family(self) -> tuple[str, str | None, str]:
        """Primary claims of one name, stratum and metric are corrected together."""
        return self.name, self.scope.get("stratum"), self.metric
