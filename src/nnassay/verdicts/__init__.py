"""From stored claims and evidence rows to findings, as a pure function."""

from nnassay.evidence import MIN_DRAWS
from nnassay.verdicts._claim import Agreement, Claim, Finding, Overall, Verdict, with_interval
from nnassay.verdicts._judge import Judgement, judge
from nnassay.verdicts._rows import estimate_by, matching, standard_errors_by

__all__ = [
    "MIN_DRAWS",
    "Agreement",
    "Claim",
    "Finding",
    "Judgement",
    "Overall",
    "Verdict",
    "estimate_by",
    "judge",
    "matching",
    "standard_errors_by",
    "with_interval",
]
