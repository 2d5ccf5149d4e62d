"""Judges results that any other tool made, and plans the size of a run from a pilot's."""

import os
from collections.abc import Sequence
from numbers import Real
from typing import Literal

import pandas as pd

from nnassay._errors import InputError
from nnassay._settings import checks_keywords
from nnassay.assays.compare._claims import CLAIMS, LARGEST, CompareConfig, claims_for
from nnassay.assays.compare._inputs import Rows, long_table
from nnassay.assays.compare._page import layout, understood
from nnassay.assays.compare._plan import Plan, plan_for
from nnassay.assays.compare._rows import evidence_from
from nnassay.data import table_digest
from nnassay.runs import Manifest, Result, Runner
from nnassay.verdicts import Claim, judge

__all__ = ["CLAIMS", "compare", "plan", "understood"]


@checks_keywords
def compare(
    rows: Rows,
    margin: float = 0.0,
    *,
    claim: Literal["better", "no-worse", "equivalent"] = "better",
    lower_is_better: bool = False,
    lower: str | Sequence[str] | None = None,
    higher: str | Sequence[str] | None = None,
    baseline: str | Sequence[str] | None = None,
    treatment: str | Sequence[str] | None = None,
    null: str | Sequence[str] | None = None,
    arm: str | None = None,
    value: str | None = None,
    item: str | None = None,
    seed: str | None = None,
    cluster: str | None = None,
    repeat: str | None = None,
    stratum: str | None = None,
    ignore: str | Sequence[str] | None = None,
    metric: str | Sequence[str] | None = None,
    missing: Literal["worst", "drop"] | None = None,
    uneven: bool = False,
    nested: bool = False,
    overall: bool = False,
    weights: Literal["equal", "size"] = "equal",
    generalize: bool = False,
    decimal: Literal["point", "comma"] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Result:
    """Tests whether each treatment is better than its controls, no worse, or equivalent.

    Examples:
        >>> import pandas as pd, nnassay
        >>> rows = pd.DataFrame({
        ...     "arm": ["ours"] * 4 + ["theirs"] * 4,
        ...     "role": ["treatment"] * 4 + ["baseline"] * 4,
        ...     "seed": [1, 2, 3, 4] * 2,
        ...     "value": [0.81, 0.84, 0.79, 0.83, 0.70, 0.75, 0.71, 0.72],
        ... })
        >>> finding = nnassay.compare(rows).findings[0]
        >>> finding.verdict, finding.figures
        ('supported', '0.10 [0.07, 0.12]')

    Args:
        rows: A DataFrame or a file, with the columns `arm`, `role` and `value`, and any of `seed`,
            `item`, `cluster`, `repeat`, `draw`, `stratum`, `metric` and `split`. Or a list with a
            DataFrame, a file or a folder for each arm, the baseline first; a dict names them.
            Those may be logs of lm-evaluation-harness or Inspect.
        margin: The smallest difference that matters, in the units of `value`.
        claim: `no-worse` and `equivalent` need a margin.
        lower_is_better: For losses and error rates.
        lower: The metrics for which lower is better, where others are not.
        higher: Those for which higher is better, whatever a log or `lower_is_better` says.
        baseline: The baseline's name, in place of a role column. In a table with a column for
            each arm, its column.
        treatment: Likewise. By default, all other arms.
        null: Likewise, for a null.
        arm: The column that names the arms.
        value: The column of scores.
        item: The column of test items.
        seed: The column of training runs.
        cluster: The column by which items belong together, such as their passage. For logs, this,
            `item` and `stratum` name a field of each item's `doc` or `metadata`.
        repeat: The column that numbers an item's answers or a run's steps, which are averaged.
        stratum: The column whose groups are judged apart, such as the task.
        ignore: Columns that have no bearing on the design.
        metric: The metrics to judge. By default, each apart.
        missing: `worst` fills in missing values against the claim. `drop` leaves them out with
            their partners, which is safe only if they went missing by chance.
        uneven: The numbers of seeds, items, repeats or steps differ by design. Otherwise that is
            taken as a sign of lost rows, for which a verdict must allow.
        nested: Items are numbered afresh in each cluster and stratum. Otherwise those of one name
            may be the same item, as a question is under several templates.
        overall: Adds a finding for the mean over the strata.
        weights: Whether the strata weigh the same in that mean, or by their size.
        generalize: Makes that finding hold for strata like these, and not only for these.
        decimal: The decimal mark, for a file whose numbers could be read either way.
        out: A folder to write the run to.

    Raises:
        InputError: The rows cannot be judged as they are. The message names the row or column.
    """
    if isinstance(margin, os.PathLike | pd.DataFrame) or (
        isinstance(margin, str) and os.path.exists(margin)  # noqa: PTH110
    ):
        raise InputError("Give the arms as one list, as in compare([baseline, treatment]).")
    config, runner = CompareConfig.from_arguments(locals()), Runner(out)
    evidence, claims, notes = _read(rows, config)
    # The first release stored these two and no others, and its folders are still the same runs.
    stored = config.model_dump(include={"margin", "lower_is_better"})
    manifest = Manifest(
        assay="compare",
        config=stored | config.model_dump(mode="json", exclude_defaults=True, exclude={"decimal"}),
        hashes={"data in the table": table_digest(evidence)},
        notes=notes,
    )
    return runner.saved(Result(manifest, claims, evidence, layout))


@checks_keywords
def plan(
    rows: Rows,
    effect: float,
    *,
    margin: float = 0.0,
    claim: Literal["better", "no-worse", "equivalent"] = "better",
    lower_is_better: bool = False,
    lower: str | Sequence[str] | None = None,
    higher: str | Sequence[str] | None = None,
    baseline: str | Sequence[str] | None = None,
    treatment: str | Sequence[str] | None = None,
    null: str | Sequence[str] | None = None,
    arm: str | None = None,
    value: str | None = None,
    item: str | None = None,
    seed: str | None = None,
    cluster: str | None = None,
    repeat: str | None = None,
    stratum: str | None = None,
    ignore: str | Sequence[str] | None = None,
    metric: str | Sequence[str] | None = None,
    missing: Literal["worst", "drop"] | None = None,
    uneven: bool = False,
    nested: bool = False,
    overall: bool = False,
    weights: Literal["equal", "size"] = "equal",
    generalize: bool = False,
    decimal: Literal["point", "comma"] | None = None,
) -> Plan:
    """From a pilot, how many items, clusters or seeds a fresh run needs for 80% power.

    The pilot's rows and all keywords are those of [`compare`][nnassay.compare].

    Examples:
        >>> import pandas as pd, nnassay
        >>> pilot = pd.DataFrame({"old": [1] * 60 + [0] * 40, "new": [0] * 8 + [1] * 64 + [0] * 28})
        >>> nnassay.plan(pilot, 0.02, baseline="old", treatment="new").sizes[0].needed
        {'item': 3923}

    Args:
        effect: The true gain to plan for, in the units of `value`. A gain is a fall where lower
            is better. For `no-worse` and `equivalent` it is often 0.

    Returns:
        A plan to print. Each of its `sizes` has `where`, `power` and `detectable`, and by unit
        `pilot` and `needed`.
    """
    if not isinstance(effect, Real) or not abs(effect) <= LARGEST:
        raise InputError(
            f"The effect cannot be {effect!r}. Give a finite number in the values' units."
        )
    evidence, claims, notes = _read(rows, CompareConfig.from_arguments(locals()))
    return plan_for(judge(claims, evidence), float(effect), understood(evidence), notes)


def _read(rows: Rows, config: CompareConfig) -> tuple[pd.DataFrame, list[Claim], list[str]]:
    config.check()
    evidence, design, notes = evidence_from(long_table(rows, config), config)
    return evidence, claims_for(evidence, config, design), notes
