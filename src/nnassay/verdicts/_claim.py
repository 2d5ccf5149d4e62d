"""A claim, which is fixed before the test split runs, and the finding that answers it."""

from dataclasses import dataclass
from enum import StrEnum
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


class Overall(BaseModel):
    """One contrast over several strata.

    Attributes:
        weights: Whether the strata weigh the same, or by their numbers of items.
        generalize: Whether the claim is about strata like these, and not only about these.
        may_share_items: Whether items of one name in two strata may be one item. The interval
            takes them for two, and the verdict must hold either way.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    strata: tuple[str, ...]
    weights: Literal["equal", "size"] = "equal"
    generalize: bool = False
    may_share_items: bool = False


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
        direction: The side on which the arm is claimed to lie. `within` claims that a contrast's
            differences lie within `margin` of zero.
        scale: `log` judges a threshold or an estimate on the geometric mean, as norms and
            their ratios need. `log-mean` takes each seed's arithmetic mean first, for sizes
            whose few large values matter.
        continuous: Whether the values are known to be no rate, as a divergence that is 0 on every
            item is none.
        quantile: Of the sizes that an exact check holds to the margin; at 1, the largest.
        agreement: A statistic that an estimate or a threshold takes in place of the mean.
        units: The columns that count as replication, outermost first.
        primary: Whether the claim is in its family for Holm's correction, or is exploratory.
        preflights: Claims that must be supported for this one to be valid.
        conditions: Claims that must hold as well. Unlike a preflight, one that fails speaks
            against the claim. All must hold, so none needs a correction.
        failure: For a preflight or a condition, what it means when it fails. By default, its own
            reason.
        refutation: What it means when it is refuted, if that says more than `failure`.
        leak_warning: False where a null is expected to beat the baseline.
        caveat: A sentence that is added to the finding's reason.
        missing: What a contrast does with a value that is not finite, or has no partner. `worst`
            fills it in against the claim, and `drop` leaves it out with its partners. By default
            the first makes the claim invalid, and the second is refused.
        may_lack_rows: Whether uneven counts of seeds, items or repeats are a sign of absent rows.
            Those are missing too. Unless `missing` says what to do, the interval is that of the
            rows that are there, and the verdict must allow for the others.
        steps: Whether the repeats are numbered steps of a run, so that all should span the same.
        overall: Makes a contrast the mean over these strata. `scope` then names no stratum.
        detailed: Whether a contrast's reason gives its p-value, the items won and lost, and
            whether its support survives correction across strata.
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
    direction: Literal["above", "below", "within"] = "above"
    scale: Literal["linear", "log", "log-mean"] = "linear"
    continuous: bool = False
    quantile: float = 1.0
    agreement: Agreement | None = None
    units: tuple[str, ...] = ("seed", "item")
    primary: bool = True
    preflights: tuple["Claim", ...] = ()
    conditions: tuple["Claim", ...] = ()
    failure: str = ""
    refutation: str = ""
    leak_warning: bool = True
    caveat: str = ""
    missing: Literal["worst", "drop"] | None = None
    may_lack_rows: bool = False
    steps: bool = False
    overall: Overall | None = None
    detailed: bool = False
    rules: Literal[1, 2] = 2

    @classmethod
    def stored(cls, held: dict[str, Any]) -> Self:
        """A claim of a run folder. One that names no edition of the rules is from the first."""
        return cls.model_validate({"rules": 1} | held)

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


class Verdict(StrEnum):
    """Each verdict equals its lower-case word."""

    SUPPORTED = "supported"
    REFUTED = "refuted"
    INCONCLUSIVE = "inconclusive"
    INVALID = "invalid"

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Finding:
    """The answer to one claim.

    Attributes:
        claim: The claim's name, such as `transfers`.
        where: What it is about, such as the donor, the recipient and the task.
        verdict: `supported`, `refuted`, `inconclusive` or `invalid`; None for a plain estimate.
        estimate: For a contrast, the treatment minus the closest control. None if undefined.
        low: The lower end of the uncorrected 95% interval, or None where there is none.
        high: Its upper end.
        n: How many there are of the unit (seeds, items or clusters) that adds the most noise.
        method: How the interval was made.
        reason: The finding in one plain sentence.
    """

    claim: str
    where: dict[str, str]
    verdict: Verdict | None
    estimate: float | None
    low: float | None
    high: float | None
    n: int
    method: str
    reason: str

    @property
    def subject(self) -> str:
        """`where` as a phrase."""
        return ", ".join(f"{key} {value}" for key, value in self.where.items())

    @property
    def figures(self) -> str:
        """The estimate with its interval."""
        return with_interval(self.estimate, self.low, self.high)

    def __str__(self) -> str:
        subject = f" ({self.subject})" if self.where else ""
        return f"{self.verdict or 'estimate'}: {self.claim}{subject}\n  {self.reason}"


def with_interval(estimate: float | None, low: float | None, high: float | None) -> str:
    """`0.61 [0.51, 0.70]`, with enough digits to tell the interval's ends apart."""
    if estimate is None or estimate != estimate:
        return "undefined"
    if low is None or high is None or low != low:
        return f"{estimate:z.3g}"
    digits = next((d for d in range(2, 7) if high - low >= 2 * 10**-d), None)
    if low > 0 and high > 1.5 * low and not 0.001 <= estimate < 1000:
        return f"{estimate:.3g} [{low:.3g}, {high:.3g}]"
    form = "z.6g" if digits is None or abs(estimate) >= 1e6 else f"z.{digits}f"
    return f"{estimate:{form}} [{low:{form}}, {high:{form}}]"
