"""From stored claims and evidence rows to findings, as a pure function."""

from nnassay.verdicts._claim import Claim
from nnassay.verdicts._contrast import MIN_DRAWS
from nnassay.verdicts._finding import Finding, Verdict, with_interval
from nnassay.verdicts._judge import Judgement, judge
from nnassay.verdicts._rows import estimate_by, matching

__all__ = [
    "MIN_DRAWS",
    "Claim",
    "Finding",
    "Judgement",
    "Verdict",
    "estimate_by",
    "judge",
    "matching",
    "with_interval",
]
