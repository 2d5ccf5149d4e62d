"""Tables as CSV, LaTeX and cells for HTML. In each, users' text stays text."""

import re

import pandas as pd

from nnassay.report._page import Table
from nnassay.verdicts import Judgement, with_interval

_LATEX = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # After a line break, a bracket or a star would be read as its argument.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
    }
)


def findings_table(judgement: Judgement) -> Table:
    records = [
        {"claim": each.claim, **each.where, "verdict": each.verdict}
        | {name: getattr(each, name) for name in ("estimate", "low", "high", "n", "method")}
        for each in judgement.findings
    ]
    return Table("findings", "Findings, with 95% intervals.", pd.DataFrame(records))


def cells(table: Table) -> pd.DataFrame:
    """Each cell as a reader should see it, with line breaks and the like written out."""
    rows = table.rows.copy()
    if {"estimate", "low", "high"} <= set(rows.columns):
        parts = rows[["estimate", "low", "high"]].astype(float).itertuples(index=False)
        rows["estimate"] = [with_interval(*each) for each in parts]
        rows = rows.drop(columns=["low", "high"])
    return rows.astype(object).map(_shown).rename(columns=_shown)


def folded(table: Table) -> tuple[pd.DataFrame, dict[str, str]]:
    """The cells without the columns that say the same in every row, and what each of those says.

    On a narrow screen they would push the estimates out of sight.
    """
    shown = cells(table)
    alike = (shown.nunique() == 1) & (len(shown) > 1) & (shown.columns != "estimate")
    if alike.all():
        return shown, {}
    same = {name: own.iloc[0] for name, own in shown.loc[:, alike].items() if own.iloc[0]}
    return shown.loc[:, ~alike], same


def csv(table: Table) -> str:
    """Numbers in full. A quote goes before text that a spreadsheet would run as a formula."""

    def inert(cell: object) -> object:
        risky = isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell)
        return f"'{cell}" if risky else cell

    rows = table.rows.astype(object).map(inert).rename(columns=inert)
    return rows.to_csv(index=False, lineterminator="\n")


def latex(table: Table) -> str:
    """A booktabs tabular."""
    shown = cells(table)
    head, *body = (
        " & ".join(cell.translate(_LATEX) for cell in row) + r" \\"
        for row in [shown.columns, *shown.itertuples(index=False)]
    )
    opening = r"\begin{tabular}{" + "l" * shown.shape[1] + "}"
    lines = [opening, r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def _shown(cell: object) -> str:
    if pd.isna(cell):
        return ""
    if isinstance(cell, float):
        return f"{cell:.4g}"
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(cell))
