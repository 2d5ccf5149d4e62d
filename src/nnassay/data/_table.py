"""Reads a delimited table as people save it: any separator, letter case, title or blank rows."""

import csv
import hashlib
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import islice
from operator import itemgetter
from pathlib import Path

import pandas as pd

from nnassay._errors import InputError, first_line
from nnassay.data._text import path_of, read_text

SEPARATORS = ("\t", ",", ";", "|")
MAX_ROWS = 5_000_000
_ROWS_ABOVE_HEADER = 100
_ROWS_LIKE_DATA = 3
_CELLS_A_BATCH = 200_000
_LINE = re.compile(r".*\n|.+")
_FILLED_ROW = re.compile(r'(?:[^\s,;|"]|"[^"]*+")(?:[^"\n]++|"[^"]*+")*+')


@dataclass(frozen=True)
class Table:
    """A user's table, with lower-case column names.

    Attributes:
        cells: The wanted columns. A file's cells are text, and its index holds line numbers.
        source: How a message names the table.
        separator: What a file's columns were split at; None for a DataFrame.
        notes: What was passed over in reading it.
    """

    cells: pd.DataFrame
    source: str
    separator: str | None = None
    notes: tuple[str, ...] = ()

    def place(self, position: int) -> str:
        """Where a row is, in the user's terms."""
        return f"{self.source}, {'line' if self.separator else 'row'} {self.cells.index[position]}"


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
    return _of_frame(frame, required, optional)


def read_table(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> Table:
    """The wanted columns of the table whose header holds every required name.

    Args:
        optional: Names, or patterns such as `*_gap`.
    """
    text = read_text(path)
    if has_more_rows(text, MAX_ROWS):
        raise _too_long(str(path))
    table = find_table(text, str(path), required, optional)
    if table is None:
        raise missing_columns(text, str(path), required)
    return table


def has_more_rows(text: str, limit: int) -> bool:
    """Whether a table is past a limit wherever its header stands. This keeps no cell."""
    most = limit + _ROWS_ABOVE_HEADER
    return text.count("\n") >= most and any(islice(_FILLED_ROW.finditer(text), most, None))


def _of_frame(frame: pd.DataFrame, required: Sequence[str], optional: Sequence[str]) -> Table:
    """The wanted columns of a DataFrame, in whatever letter case it names them."""
    # A groupby leaves seeds and items in the index, and they are units all the same.
    levels = [name for name in frame.index.names if name is not None and name not in frame.columns]
    frame = frame.reset_index(levels) if levels else frame
    names = [column_name(column) for column in frame.columns]
    if missing := [name for name in required if name not in map(_key, names)]:
        raise _lacks("The table", missing, names, required)
    places = _places(names, [*required, *optional], "The table")
    cells = frame.iloc[:, list(places.values())].set_axis(list(places), axis=1)
    return Table(cells, "The table", notes=_unused(names, places))


def table_digest(rows: pd.DataFrame) -> str:
    """The SHA-256 of a table's values."""
    return hashlib.sha256(pd.util.hash_pandas_object(rows, index=False).to_numpy().data).hexdigest()


def find_table(
    text: str,
    source: str,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    of_words: bool = False,
) -> Table | None:
    """The table under the first row that holds every required name, if there is such a row.

    Args:
        of_words: Whether cells are free text, as a task's are, so that a row which reads like
            the header may be data. In a table of results it never is.
    """
    for separator in SEPARATORS:
        above: list[list[str]] = []
        for line, cells in islice(rows_of(text, separator), _ROWS_ABOVE_HEADER):
            names = [column_name(cell) for cell in cells]
            if not set(required) <= set(map(_key, names)):
                above.append(cells)
                continue
            alike = sum(sum(map(bool, row)) == sum(map(bool, cells)) for row in above)
            if of_words and alike > _ROWS_LIKE_DATA:
                break  # a pair that happens to be "input, output", in a list of antonyms
            places = _places(names, [*required, *optional], source)
            skipped = (f"The {len(above)} line(s) above the header on line {line} were not read.",)
            notes = _unused(names, places) + skipped * bool(alike)
            rows = islice(rows_of(text, separator, source), len(above) + 1, None)
            body = _body(rows, separator, names, places, source)
            body = body if of_words else body.drop(_repeated_headers(body))
            if body.empty:
                raise InputError(
                    f"{source} has a header and no rows. Add the rows below the header."
                )
            if len(body) > MAX_ROWS:
                raise _too_long(source)
            return Table(body, source, separator, notes)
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
    names = max(rows, key=lambda row: (len(set(required) & set(map(_key, row))), len(row)))
    return _lacks(
        source, [name for name in required if name not in map(_key, names)], names, required
    )


def rows_of(
    text: str, separator: str, source: str | None = None
) -> Iterator[tuple[int, list[str]]]:
    """Each row that holds anything, with the line that it starts on and its cells trimmed.

    Args:
        source: Names the file once the separator is settled. Broken quoting is then an error,
            where under a separator that is only being tried it is to be expected.
    """
    # A StringIO would copy the text, at four bytes a character.
    lines = map(itemgetter(0), _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line, fault = 1, None
    try:
        for row in reader:
            if source and reader.line_num > line and _swallows_rows(row, separator):
                fault = "a quoted cell runs over lines that look like rows"
                break
            cells = [*map(str.strip, row)]
            if any(cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        fault = str(error)
    if source and fault:
        raise InputError(
            f"{source}, line {line}: {fault}, so a quote may be never closed. Close it, or write "
            'it as "" inside a quoted cell.'
        )


def _swallows_rows(row: list[str], separator: str) -> bool:
    later = (line for cell in row for line in cell.split("\n")[1:])
    return any(line.count(separator) >= max(len(row) - 1, 1) for line in later)


def _unused(names: list[str], places: dict[str, int]) -> tuple[str, ...]:
    others = [name for name in names if name and _key(name) not in places]
    return (f"These columns were not used: {', '.join(others)}.",) * bool(others)


def column_name(cell: object) -> str:
    """A header cell as columns are compared."""
    return str(cell).strip().casefold()


def _key(name: str) -> str:
    """`init seed` and `init-seed` are `init_seed`."""
    return name.replace(" ", "_").replace("-", "_")


def _repeated_headers(body: pd.DataFrame) -> pd.Index:
    """The header comes again where files were joined."""
    for name in body.columns:
        spellings = [cell for cell in body[name].unique().tolist() if _key(cell.casefold()) == name]
        body = body[body[name].isin(spellings)]
    return body.index


def _body(
    rows: Iterable[tuple[int, list[str]]],
    separator: str,
    names: list[str],
    places: dict[str, int],
    source: str,
) -> pd.DataFrame:
    """Packed into Arrow a batch at a time, since a Python string costs 50 bytes more."""
    width = max(i for i, name in enumerate(names) if name) + 1
    batches, lines, flat = [], [], []
    for line, cells in rows:
        if len(cells) != width:
            if len(cells) > len(names) and any(cells[width:]):
                raise InputError(
                    f"{source}, line {line} has {len(cells)} cells, and the header {len(names)}. "
                    f"Put quotes around any cell that holds {separator!r}."
                )
            cells = (cells + [""] * width)[:width]
        lines.append(line)
        flat += cells
        if len(flat) >= _CELLS_A_BATCH:
            batches.append(_batch(lines, flat, width, places))
            lines, flat = [], []
    return pd.concat([*batches, _batch(lines, flat, width, places)])


def _batch(lines: list[int], flat: list[str], width: int, places: dict[str, int]) -> pd.DataFrame:
    columns = {name: flat[place::width] for name, place in places.items()}
    return pd.DataFrame(columns, pd.Index(lines, dtype=int), dtype="string[pyarrow]")


def _too_long(source: str) -> InputError:
    return InputError(f"{source} has more than {MAX_ROWS:,} rows, the limit. Split it.")


def _places(names: list[str], wanted: Sequence[str], source: str) -> dict[str, int]:
    names = [_key(name) for name in names]
    found = [name for pattern in wanted for name in names if fnmatchcase(name, pattern)]
    for name in found:
        if names.count(name) > 1:
            raise InputError(f"{source} has two columns named '{name}'. Rename or remove one.")
    return {name: names.index(name) for name in found}


def _lacks(
    source: str, missing: list[str], names: list[str], required: Sequence[str]
) -> InputError:
    found = ", ".join(repr(name[:40]) for name in names[:12])
    return InputError(
        f"{source} has no column {' or '.join(map(repr, missing))}; its header seems to be "
        f"{found}. Name the columns {', '.join(required)}, and separate them with commas, "
        "semicolons or tabs."
    )
