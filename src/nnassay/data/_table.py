"""Reads a table of results: the wanted columns, from any format and in any letter case."""

import hashlib
import json
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nnassay._errors import InputError, first_line
from nnassay.data._files import Limit, open_rows, path_of
from nnassay.data._grids import Grid, Header, column_key, column_name, find_header, widest_header
from nnassay.data._json import SURROGATE, Json, listed, records_in, under_header

MAX_ROWS = 5_000_000
_CELLS_A_BATCH = 200_000
_NESTED = (list, tuple, dict, np.ndarray)


@dataclass(frozen=True)
class Table:
    """A user's table, with each column under its `column_key`.

    Attributes:
        cells: The wanted columns. Those of a text file are text. The index numbers the rows.
        source: How a message names the table.
        separator: What a text file's columns were split at; None where cells have types.
        notes: What was passed over in reading it.
        unit: What the index counts, if not a text file's lines.
    """

    cells: pd.DataFrame
    source: str
    separator: str | None = None
    notes: tuple[str, ...] = ()
    unit: str = "row"

    def place(self, position: int) -> str:
        """Where a row is, in the user's terms."""
        unit = "line" if self.separator else self.unit
        return f"{self.source}, {unit} {self.cells.index[position]}"


def load_table(
    rows: pd.DataFrame | str | os.PathLike[str], required: Sequence[str], optional: Sequence[str]
) -> Table:
    """From a file, a DataFrame, or whatever pandas makes one of."""
    if isinstance(rows, str | os.PathLike):
        return read_table(path_of(rows), required, optional)
    try:
        frame = pd.DataFrame(rows)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The rows make no table: {first_line(error)}. Give a DataFrame, or a file's path."
        ) from None
    return _of_frame(frame, "The table", required, optional)


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """The wanted columns of the table whose header holds every required name.

    Args:
        required: Names. With none, the header is the first row that is as wide as the rest.
        optional: Names, or patterns such as `*_gap`. `*` takes every other column that has a
            name, and numbers a name that comes again: `name`, `name.1`.
    """
    limit = Limit(MAX_ROWS, "rows")
    held = open_rows(path, limit, of_words=False)
    if isinstance(held, list):
        table = _of_grids(held, str(path), required, optional)
    elif isinstance(held, Json):
        frame, unit = _json_frame(held, required)
        table = _of_frame(frame, str(path), required, optional, unit)
    else:
        frame = with_index_as_columns(held)
        table = _of_frame(frame.set_axis(range(1, len(frame) + 1)), str(path), required, optional)
    if not len(table.cells):
        raise InputError(f"{path} has a header and no rows. Add the rows below the header.")
    if len(table.cells) > MAX_ROWS:
        raise limit.error(path)
    return table


def table_digest(rows: pd.DataFrame) -> str:
    """The SHA-256 of a table's values."""
    return hashlib.sha256(pd.util.hash_pandas_object(rows, index=False).to_numpy().data).hexdigest()


def with_index_as_columns(frame: pd.DataFrame) -> pd.DataFrame:
    """A groupby leaves seeds and items in the index, and they are columns all the same."""
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    return frame.reset_index(levels) if levels else frame


def _of_frame(
    frame: pd.DataFrame,
    source: str,
    required: Sequence[str],
    optional: Sequence[str],
    unit: str = "row",
) -> Table:
    frame = with_index_as_columns(frame)
    names = list(frame.columns)
    if not _holds(names, required):
        raise _lacks(source, names, required)
    places = _places(names, required, optional, source)
    cells = frame.iloc[:, list(places.values())].set_axis(list(places), axis=1)
    for name in cells.columns[cells.dtypes == np.dtype(object)]:
        if any(issubclass(kind, _NESTED) for kind in set(map(type, cells[name]))):
            cells[name] = cells[name].map(_flat)
    return Table(cells, source, notes=_unused(names, places), unit=unit)


def _flat(cell: Any) -> Any:
    if isinstance(cell, np.ndarray):
        cell = cell.tolist()
    return json.dumps(cell, default=str, skipkeys=True) if isinstance(cell, _NESTED) else cell


def _json_frame(file: Json, required: Sequence[str]) -> tuple[pd.DataFrame, str]:
    """The records, numbered, and what that number counts."""
    values = file.values()
    numbers: Sequence[int] = [line for line, _ in values]
    records, unit = [value for _, value in values], "line"
    whole = records[0] if len(records) == 1 else None
    if isinstance(whole, Mapping):
        whole = _json_records(whole, file.source, required)
    if isinstance(whole, list):
        headed = whole and isinstance(whole[0], list)
        records = under_header(whole, file.source) if headed else whole
        numbers, unit = range(1, len(records) + 1), "entry"
    has_escapes = "\\ud" in file.text or "\\uD" in file.text
    for number, record in zip(numbers, records, strict=True):
        if has_escapes and SURROGATE.search(json.dumps(record, ensure_ascii=False)):
            raise InputError(
                f"{file.source}, {unit} {number} holds half of a character, a lone surrogate. "
                "Correct or remove it."
            )
        if not isinstance(record, Mapping):
            raise InputError(
                f"{file.source}, {unit} {number} is no record. Give each row as an object, "
                "with a key for each column."
            )
    try:
        return _with_types(pd.DataFrame(records, numbers, dtype=object)), unit
    except OverflowError as error:
        raise InputError(f"{file.source} has a bad value: {first_line(error)}.") from None


def _json_records(held: Mapping[str, Any], source: str, required: Sequence[str]) -> Any:
    if required and (found := records_in(held, source, lambda keys: _holds(keys, required))):
        return found
    # With no name to go by, the shape decides: a list of records, or else columns.
    if found := records_in(held, source, lambda _: False):
        return found
    return records_in(held, source, lambda _: True)


def _with_types(frame: pd.DataFrame) -> pd.DataFrame:
    """Columns with a gap stay as they are: as floats, long seeds would lose digits."""
    for name in frame.columns[frame.notna().all()]:
        frame[name] = frame[name].infer_objects()
    return frame


def _of_grids(
    grids: Sequence[Grid], source: str, required: Sequence[str], optional: Sequence[str]
) -> Table:
    header = (
        find_header(grids, lambda row: _holds(row.names, required))
        if required
        else widest_header(grids)
    )
    if header is None:
        raise _no_header(grids, source, required)
    grid = header.grid
    places = _places(header.names, required, optional, grid.source)
    body = _body(header, places)
    body = body.drop(_repeated_headers(body, header, places))
    notes = (*_unused(header.names, places), *header.notes)
    cells = body if grid.separator else _with_types(body)
    return Table(cells, grid.source, grid.separator, notes, grid.unit)


def _body(header: Header, places: dict[str, int]) -> pd.DataFrame:
    """Text is packed into Arrow a batch at a time, since a Python string costs 50 bytes more."""
    dtype = "string[pyarrow]" if header.grid.separator else object
    numbers: list[int] = []
    flat: list[Any] = []

    def batch() -> pd.DataFrame:
        width = len(flat) // len(numbers) if numbers else 1
        columns = {name: flat[place::width] for name, place in places.items()}
        return pd.DataFrame(columns, pd.Index(numbers, dtype=int), dtype=dtype)

    batches = []
    for number, cells in header.rows():
        numbers.append(number)
        flat += cells
        if len(flat) >= _CELLS_A_BATCH:
            batches.append(batch())
            numbers, flat = [], []
    return pd.concat([*batches, batch()])


def _repeated_headers(body: pd.DataFrame, header: Header, places: dict[str, int]) -> pd.Index:
    """The header comes again where files were joined."""
    for name, place in places.items():
        key = column_key(header.names[place])
        spellings = [cell for cell in body[name].unique().tolist() if column_key(cell) == key]
        body = body[body[name].isin(spellings)]
    return body.index


def _holds(names: Collection[Any], required: Sequence[str]) -> bool:
    return set(map(column_key, required)) <= set(map(column_key, names))


def _places(
    names: Sequence[Any], required: Sequence[str], optional: Sequence[str], source: str
) -> dict[str, int]:
    """The position of each wanted column, under its key."""
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        if key := column_key(name):
            positions.setdefault(key, []).append(position)
    patterns = [pattern for pattern in optional if pattern != "*"]
    wanted = [*map(column_key, required)]
    wanted += [key for pattern in patterns for key in positions if fnmatchcase(key, pattern)]
    if twice := next((key for key in wanted if len(positions[key]) > 1), None):
        raise InputError(f"{source} has two columns named '{twice}'. Rename or remove one.")
    return {
        f"{key}.{repeat}" if repeat else key: position
        for key in [*wanted, *(positions if "*" in optional else ())]
        for repeat, position in enumerate(positions[key])
    }


def _unused(names: Sequence[Any], places: dict[str, int]) -> tuple[str, ...]:
    used = set(places.values())
    others = [name for at, name in enumerate(map(column_name, names)) if name and at not in used]
    return (f"These columns were not used: {', '.join(others)}.",) if others else ()


def _no_header(grids: Sequence[Grid], source: str, required: Sequence[str]) -> InputError:
    """The error for a file without the required header, built on the row most like one."""
    rows = [cells for grid in grids for _, cells in grid.head]
    if not rows:
        needs = f"It needs the columns {', '.join(required)}." if required else "Add its rows."
        return InputError(f"{source} is empty. {needs}")
    if not required:
        return InputError(f"{source} has no header. Name its columns in the first row.")
    keys = set(map(column_key, required))
    names = max(rows, key=lambda row: (len(keys.intersection(map(column_key, row))), len(row)))
    hint = " Separate them with commas, semicolons or tabs." if len(names) == 1 else ""
    return InputError(f"{_lacks(source, names, required)}{hint}")


def _lacks(source: str, names: Sequence[Any], required: Sequence[str]) -> InputError:
    missing = [name for name in required if not _holds(names, [name])]
    return InputError(
        f"{source} has no column {' or '.join(map(repr, missing))}; its header seems to be "
        f"{listed([*map(column_name, names)]) or 'empty'}. Name the columns {', '.join(required)}."
    )
