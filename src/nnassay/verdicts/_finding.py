"""The answer to one claim."""

from dataclasses import dataclass
from enum import StrEnum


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
        n: How many there are of the unit (seeds or items) that adds the most noise.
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
