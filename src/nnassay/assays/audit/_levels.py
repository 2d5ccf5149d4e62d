"""The estimates that an audit's figures and tables show, each with its interval."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd

from nnassay.assays.audit._claims import GROUPED
from nnassay.assays.audit._rows import Subject
from nnassay.verdicts import Claim, Finding, Judgement, estimate_by, matching

LAYER_METRICS = ("cosine", "nudge", "correlation")
_SCALES = {
    "growth": "log",
    "gradient-norm": "log-mean",
    "gradient-median": "log",
    "state-norm": "log",
}


@dataclass(frozen=True)
class Levels:
    judgement: Judgement
    subjects: Sequence[Subject]
    _made: dict[tuple[str, ...], pd.DataFrame] = field(default_factory=dict)

    def on(self, network: str) -> list[Subject]:
        return [subject for subject in self.subjects if subject.network == network]

    @property
    def networks(self) -> list[str]:
        return list(dict.fromkeys(subject.network for subject in self.subjects))

    def judged(self, name: str, subject: Subject) -> tuple[Claim, Finding] | None:
        pairs = zip(self.judgement.claims, self.judgement.findings, strict=True)
        return next(((c, f) for c, f in pairs if (c.name, c.where) == (name, subject.where)), None)

    def of(self, metric: str, *by: str, split: str = "test") -> pd.DataFrame:
        """A metric's estimate for each network, subject, arm and value of `by`."""
        if (split, metric, *by) not in self._made:
            rows = matching(self.judgement.evidence, {"split": split, "metric": metric})
            keys, scale = ["network", "subject", "arm", "role", *by], _SCALES.get(metric, "linear")
            self._made[split, metric, *by] = estimate_by(rows, keys, (*GROUPED, "item"), scale)
        return self._made[split, metric, *by]

    def null_of(self, metric: str, subjects: pd.DataFrame) -> pd.DataFrame:
        """At each layer, over all these subjects that did not diverge."""
        rows = matching(self.judgement.evidence, {"metric": metric, "role": "null"})
        return estimate_by(subjects.merge(rows).dropna(subset="value"), ["layer"])
