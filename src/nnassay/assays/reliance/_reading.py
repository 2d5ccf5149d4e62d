"""What the findings mean, in plain words. It compares stored verdicts and intervals only."""

from collections.abc import Iterator, Sequence

import pandas as pd

from nnassay.assays.reliance._claims import CAUSES, CONTRASTS
from nnassay.verdicts import Finding, Verdict

# Intervals further apart than this leave no accuracy that describes both strata.
_DISAGREEMENT = 0.1


def readings(findings: Sequence[Finding]) -> Iterator[str]:
    """For each subject, what its supported claims say. A cause is named only if it was tested."""
    verdicts: dict[str, dict[str, Verdict | None]] = {}
    for each in findings:
        if each.claim in CONTRASTS:
            verdicts.setdefault(", ".join(each.where.values()), {})[each.claim] = each.verdict
    for subject, own in verdicts.items():
        held = [name for name, verdict in own.items() if verdict == Verdict.SUPPORTED]
        degraded = "path-degraded" in held
        parts = [CONTRASTS[name].reading for name in held if degraded or name not in CAUSES]
        if degraded and not own.keys() & CAUSES:
            parts.append("why the path falls short cannot be told without a no-injection model")
        elif degraded and not {*held} & {*CAUSES}:
            parts.append("neither cause of that is established")
        if parts:
            yield f"{subject}: {'; '.join(parts)}."


def disagreements(levels: pd.DataFrame) -> Iterator[str]:
    """Warns of each head whose strata must not be pooled. Rows have a `head` and a `stratum`."""
    for head, rows in levels.dropna(subset=["low", "high"]).groupby("head", sort=False):
        best, worst = rows.loc[rows["low"].idxmax()], rows.loc[rows["high"].idxmin()]
        if best["low"] - worst["high"] > _DISAGREEMENT:
            yield (
                f"The strata disagree on the head '{head}': {best['estimate']:.2f} on "
                f"{best['stratum']}, and {worst['estimate']:.2f} on {worst['stratum']}. A pooled "
                "accuracy would describe neither."
            )


def commonest(rows: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Each group's five commonest outputs, with their counts."""

    def listed(said: pd.Series) -> str:
        counts = said.value_counts(sort=False).sort_values(ascending=False, kind="stable")
        return ", ".join(f"{output} ({count})" for output, count in counts.head(5).items())

    return rows.groupby(list(by), sort=False)["said"].agg(listed).reset_index(name="commonest")
