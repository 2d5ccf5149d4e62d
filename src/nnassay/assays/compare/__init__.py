"""Judges a table of results that any other tool made. It has no measuring step."""

import os
from typing import Literal

import pandas as pd

from nnassay._settings import Settings
from nnassay.assays.compare._claims import CLAIM, claims_for
from nnassay.assays.compare._page import layout
from nnassay.assays.compare._rows import evidence_from
from nnassay.data import table_digest
from nnassay.runs import Manifest, Result, Runner

__all__ = ["CLAIM", "compare"]


class _CompareSettings(Settings):
    margin: float = 0.0
    lower_is_better: bool = False
    decimal: Literal["point", "comma"] | None = None


def compare(
    rows: pd.DataFrame | str | os.PathLike[str],
    margin: float = 0.0,
    *,
    lower_is_better: bool = False,
    decimal: Literal["point", "comma"] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Result:
    """Tests whether each treatment beats every baseline and null, in each stratum.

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
        rows: A DataFrame or a file, with the columns `arm`, `role` and `value`, and any of
            `seed`, `item`, `draw`, `stratum`, `metric` and `split`.
        margin: The smallest improvement worth the claim, in the units of `value`.
        lower_is_better: For losses and error rates.
        decimal: The decimal mark, for a file whose numbers could be read either way.
        out: A folder to write the run to.

    Raises:
        InputError: The table cannot be judged as it is. The message names the row or column.
    """
    settings = _CompareSettings.of(
        {"margin": margin, "lower_is_better": lower_is_better, "decimal": decimal}
    )
    evidence, notes = evidence_from(rows, settings.decimal)
    manifest = Manifest(
        assay="compare",
        config=settings.model_dump(exclude={"decimal"}),
        hashes={"data in the table": table_digest(evidence)},
        notes=notes,
    )
    claims = claims_for(evidence, settings.margin, lower_is_better=settings.lower_is_better)
    return Runner(out).saved(Result(manifest, claims, evidence, layout))
