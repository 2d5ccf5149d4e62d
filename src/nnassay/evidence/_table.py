"""One Arrow schema a run, so that every job's file has every column."""

from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow as pa

_SHARED = {
    "arm": str,
    "role": str,
    "split": str,
    "stratum": str,
    "seed": int,
    "draw": int,
    "item": str,
    "metric": str,
    "value": float,
}
_ARROW = {str: pa.string(), int: pa.int64(), float: pa.float64()}


def schema(**own: type) -> pa.Schema:
    """The shared columns followed by an assay's own, each given as `str`, `int` or `float`."""
    return pa.schema({name: _ARROW[kind] for name, kind in (_SHARED | own).items()})


def to_table(rows: Sequence[Mapping[str, Any]], columns: pa.Schema) -> pa.Table:
    """Rows as a table, with nulls in the columns that a row leaves out."""
    unknown = set().union(*rows) - set(columns.names)
    if unknown:
        raise KeyError(f"The run's schema has no column {sorted(unknown)}.")
    return pa.Table.from_pylist(list(rows), schema=columns)
