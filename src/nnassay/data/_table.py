"""Reads a delimited table as people save it: any separator, letter case, title or blank rows."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd

from nnassay._errors import InputError
from nnassay.data._text import read_text

SEPARATORS = ("\t", ",", ";", "|")
MAX_ROWS = 5_000_000
_ROWS_ABOVE_HEADER = 100


@dataclass(frozen=True)
class Table:
    """A user's table, with lower-case column names.

    Attributes:
        cells: The wanted columns. A file's cells are text, and its index holds line numbers.
        source: How a message names the table.
        separator: What a file's columns were split at; None for a DataFrame.
        ignored: The names of the other columns.
    """

    cells: pd.DataFrame
    source: str
    separator: str | None = None
    ignored: tuple[str, ...] = ()

    def place(self, position: int) -> str:
        """Where a row is, in the user's terms."""
        return f"{self.source}, {'line' if self.separator else 'row'} {self.cells.index[position]}"


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """The wanted columns of the table whose header holds every required name."""
    text = read_text(path)
    table = find_table(text, str(path), required, optional)
    if table is None:
        raise missing_columns(text, str(path), required)
    return table


def table_of(frame: pd.DataFrame, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """The wanted columns of a DataFrame, in whatever letter case it names them."""
    names = [column_name(column) for column in frame.columns]
    if missing := [name for name in required if name not in names]:
        raise _lacks("The table", missing, names, required)
    places = _places(names, [*required, *optional], "The table")
    cells = frame.iloc[:, list(places.values())].set_axis(list(places), axis=1)
    return Table(cells, "The table", ignored=tuple(each for each in names if each not in places))


def find_table(
    text: str, source: str, required: Sequence[str], optional: Sequence[str] = ()
) -> Table | None:
    """The table under the first row that holds every required name, if there is such a row."""
    for separator in SEPARATORS:
        for line, cells in islice(rows_of(text, separator), _ROWS_ABOVE_HEADER):
            names = [column_name(cell) for cell in cells]
            if set(required) <= set(names):
                places = _places(names, [*required, *optional], source)
                body = _body(text, separator, line, names, places, source)
                ignored = tuple(name for name in names if name and name not in places)
                return Table(body, source, separator, ignored)
    return None


def missing_columns(text: str, source: str, required: Sequence[str]) -> InputError:
    """The error for a file without the required header, built on the row most like one."""
    rows = [
        [column_name(cell) for cell in cells]
        for separator in SEPARATORS
        for _, cells in islice(rows_of(text, separator), _ROWS_ABOVE_HEADER)
    ]
    if not rows:
        return InputError(f"{source} is empty. It needs the columns {', '.join(required)}.")
    names = max(rows, key=lambda row: (len(set(required) & set(row)), len(row)))
    return _lacks(source, [name for name in required if name not in names], names, required)


def rows_of(text: str, separator: str) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds anything, with the line that it starts on and its cells trimmed."""
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        # Under the wrong separator a quote may never close. The caller sees one long cell.
        yield line, ["\n"]


def column_name(cell: object) -> str:
    """A header cell as columns are compared."""
    return str(cell).strip().casefold()


def _body(
    text: str, separator: str, header: int, names: list[str], places: dict[str, int], source: str
) -> pd.DataFrame:
    width = max(i for i, name in enumerate(names) if name) + 1
    probe, probe_place = next(iter(places.items()))
    columns: dict[int, list[str]] = {place: [] for place in places.values()}
    lines = []
    same: dict[str, str] = {}
    for line, cells in rows_of(text, separator):
        if line <= header:
            continue
        if len(cells) != width:
            if len(cells) > len(names) and any(cells[width:]):
                raise InputError(
                    f"{source}, line {line} has {len(cells)} cells, and the header {len(names)}. "
                    f"Put quotes around any cell that holds {separator!r}."
                )
            cells += [""] * (width - len(cells))
        if cells[probe_place].casefold() == probe and all(
            column_name(cells[place]) == name for name, place in places.items()
        ):
            continue  # the header again, where two files were joined
        for place, column in columns.items():
            column.append(same.setdefault(cells[place], cells[place]))
        lines.append(line)
        if len(lines) > MAX_ROWS:
            raise InputError(f"{source} has more than {MAX_ROWS:,} rows, the limit. Split it.")
    if not lines:
        raise InputError(f"{source} has a header and no rows. Add the rows below the header.")
    return pd.DataFrame({name: columns[place] for name, place in places.items()}, index=lines)


def _places(names: list[str], wanted: Sequence[str], source: str) -> dict[str, int]:
    for name in wanted:
        if names.count(name) > 1:
            raise InputError(f"{source} has two columns named '{name}'. Rename or remove one.")
    return {name: names.index(name) for name in wanted if name in names}


def _lacks(
    source: str, missing: list[str], names: list[str], required: Sequence[str]
) -> InputError:
    found = ", ".join(repr(name[:40]) for name in names[:12])
    return InputError(
        f"{source} has no column {' or '.join(map(repr, missing))}; its header seems to be "
        f"{found}. Name the columns {', '.join(required)}, and separate them with commas, "
        "semicolons or tabs."
    )
