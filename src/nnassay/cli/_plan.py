"""`nnassay plan`."""

from typing import Annotated

from typer import Option

from nnassay.cli import _compare as flags
from nnassay.cli import _options as shared
from nnassay.cli._verdicts import printable


def plan(
    rows: flags.Rows,
    *,
    effect: Annotated[float, Option(metavar="X", help="The true gain to plan for.")],
    claim: flags.Claim = "better",
    margin: flags.Margin = 0.0,
    lower_is_better: flags.LowerIsBetter = False,
    lower: flags.Lower = None,
    higher: flags.Higher = None,
    baseline: flags.Baseline = None,
    treatment: flags.Treatment = None,
    null: flags.Null = None,
    arm: flags.Arm = None,
    value: flags.Value = None,
    item: flags.Item = None,
    seed: flags.Seed = None,
    cluster: flags.Cluster = None,
    repeat: flags.Repeat = None,
    stratum: flags.Stratum = None,
    ignore: flags.Ignore = None,
    metric: flags.Metric = None,
    missing: flags.Missing = None,
    uneven: flags.Uneven = False,
    nested: flags.Nested = False,
    overall: flags.Overall = False,
    weights: flags.Weights = "equal",
    generalize: flags.Generalize = False,
    decimal: shared.Decimal = None,
) -> None:
    """From a pilot's results, how much data does a fresh run need?

    It gives the items, clusters or seeds for 80% power, and the smallest gain that the pilot's
    design can detect. The results and the flags are those of compare.

    \b
    Example:
      nnassay plan pilot.csv --effect 0.02
    """
    keywords = dict(locals())
    from nnassay.assays import compare as assay

    print(printable(str(assay.plan(**keywords))))
