"""`nnassay compare`, and the flags that it shares with `nnassay plan`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnassay.cli import _options as shared
from nnassay.cli._verdicts import check_required, conclude, printable

Rows = Annotated[
    list[Path],
    Argument(
        metavar="ROWS...",
        help="A table of results; or for each arm, the baseline first, a table, a folder of "
        "lm_eval --log_samples, or an Inspect log.",
    ),
]
Claim = Annotated[str, Option(metavar="NAME", help="better, no-worse or equivalent.")]
Margin = Annotated[float, Option(metavar="X", help="The smallest difference that matters.")]
LowerIsBetter = Annotated[bool, Option("--lower-is-better", help="For losses and error rates.")]
Lower = Annotated[
    list[str] | None, Option(metavar="NAME", help="Likewise, for one metric. Repeatable.")
]
Higher = Annotated[
    list[str] | None, Option(metavar="NAME", help="A metric for which higher is better.")
]
Baseline = Annotated[
    list[str] | None, Option(metavar="NAME", help="The baseline's arm or column. Repeatable.")
]
Treatment = Annotated[
    list[str] | None, Option(metavar="NAME", help="Likewise. [default: all other arms]")
]
Null = Annotated[list[str] | None, Option(metavar="NAME", help="Likewise, for a null.")]
Arm = Annotated[str | None, Option(metavar="COL", help="The column that names the arms.")]
Value = Annotated[str | None, Option(metavar="COL", help="The column of scores.")]
Item = Annotated[str | None, Option(metavar="COL", help="The column of test items.")]
Seed = Annotated[str | None, Option(metavar="COL", help="The column of training runs.")]
Cluster = Annotated[
    str | None,
    Option(metavar="COL", help="What items share, such as a passage. In a log, a field."),
]
Repeat = Annotated[
    str | None,
    Option(metavar="COL", help="An item's answers or a run's steps, which are averaged."),
]
Stratum = Annotated[
    str | None, Option(metavar="COL", help="What is judged apart, such as the task.")
]
Ignore = Annotated[
    list[str] | None,
    Option(metavar="COL", help="A column with no bearing on the design. Repeatable."),
]
Metric = Annotated[
    list[str] | None, Option(metavar="NAME", help="The metric to judge. [default: each apart]")
]
Missing = Annotated[
    str | None,
    Option(metavar="worst|drop", help="Fill in missing values against the claim, or drop them."),
]
Uneven = Annotated[
    bool, Option("--uneven", help="The numbers of seeds, repeats or steps differ by design.")
]
Nested = Annotated[
    bool, Option("--nested", help="Items are numbered afresh in each cluster and stratum.")
]
Overall = Annotated[bool, Option("--overall", help="Add a finding for the mean over strata.")]
Weights = Annotated[str, Option(metavar="equal|size", help="The strata's weights in that mean.")]
Generalize = Annotated[
    bool, Option("--generalize", help="Make it hold for strata like these, not only for these.")
]


def compare(
    rows: Rows,
    *,
    out: shared.Out,
    claim: Claim = "better",
    margin: Margin = 0.0,
    lower_is_better: LowerIsBetter = False,
    lower: Lower = None,
    higher: Higher = None,
    baseline: Baseline = None,
    treatment: Treatment = None,
    null: Null = None,
    arm: Arm = None,
    value: Value = None,
    item: Item = None,
    seed: Seed = None,
    cluster: Cluster = None,
    repeat: Repeat = None,
    stratum: Stratum = None,
    ignore: Ignore = None,
    metric: Metric = None,
    missing: Missing = None,
    uneven: Uneven = False,
    nested: Nested = False,
    overall: Overall = False,
    weights: Weights = "equal",
    generalize: Generalize = False,
    decimal: shared.Decimal = None,
    require: shared.Require = None,
) -> None:
    """Is the difference in my results real?

    A table needs no flags if its columns are arm, role and value, with any of seed, item, cluster,
    repeat, draw and stratum. A role is treatment, baseline, null, positive or diagnostic.

    \b
    Claims: beats-controls, no-worse, equivalent

    \b
    Example:
      nnassay compare base/ tuned/ --claim no-worse --margin 0.01 --out runs/kept
    """
    keywords = {name: given for name, given in locals().items() if name != "require"}
    from nnassay.assays import compare as assay

    if claim in assay.CLAIMS:
        lacking = {name: f"--claim {own}" for own, name in assay.CLAIMS.items() if own != claim}
        check_required(require, [assay.CLAIMS[claim]], lacking)
    result = assay.compare(**keywords)
    print(printable(assay.understood(result.evidence)))
    conclude(result, out, require)
