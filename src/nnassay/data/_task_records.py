"""Finds a task's records in a file or a container, where a header may also be a pair of words."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import islice
from operator import length_hint
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from nnassay._errors import InputError
from nnassay.data._delimited import lines_of
from nnassay.data._fields import KNOWN_NAMES, SHARED_ROLES, Fields, names_role
from nnassay.data._files import Limit, open_rows, unpacked_name
from nnassay.data._grids import (
    Grid,
    Header,
    Row,
    column_key,
    filled,
    find_header,
    several_tables,
    widest_header,
)
from nnassay.data._json import (
    Entry,
    Json,
    Written,
    is_chat,
    is_record,
    listed,
    records_in,
    under_header,
)
from nnassay.data._kinds import Item, Text
from nnassay.data._table import with_index_as_columns

MAX_ITEMS = 1_000_000
PAIR = ("input", "output")

_MOST_FIELDS_OF_A_LONE_RECORD = 8
_MOST_TITLES_LIKE_DATA = 3
_NOT_AN_ANSWER = {"", "id", "idx", "index", "meta", "url", *SHARED_ROLES}
# A first row of two such words is taken for a header. The result says so either way.
_HEADINGS = frozenset(
    """a answer antonym b base capital city col1 col2 column1 column2 completion country english
    french from german in infinitive input inputs key label opposite out output outputs past
    plural present prompt q query question response result singular source spanish src synonym
    target tense text tgt to translation value verb word word1 word2 x y""".split()  # noqa: SIM905
)


class Found(NamedTuple):
    """A task's records, before their fields have roles."""

    source: str
    unit: str
    entries: Sequence[Entry]
    notes: Sequence[str] = ()


def check_count(count: int, source: str) -> None:
    if count > MAX_ITEMS:
        raise Limit(MAX_ITEMS, "items").error(source)


def in_file(path: Path, roles: Fields) -> Found:
    held, source = open_rows(path, Limit(MAX_ITEMS, "items"), of_words=True), str(path)
    if isinstance(held, list):
        return _in_grids(held, source, roles, unpacked_name(path).suffix.casefold() == ".txt")
    if not isinstance(held, Json):
        return _in_frame(held, source, roles, by_position=False)
    values = held.values(Written.of)
    whole = values[0][1]
    is_one_line = held.by_lines and (
        len(whole) <= _MOST_FIELDS_OF_A_LONE_RECORD or roles.fits(whole)
        if isinstance(whole, Mapping)
        else not isinstance(whole, list) or all(isinstance(cell, str) for cell in whole)
    )
    found = (
        Found(source, "line", values)
        if values[1:] or is_one_line
        else in_python(whole, source, roles)
    )
    first = found.entries[0][1] if found.entries else None
    if isinstance(first, list) and all(isinstance(c, str) for c in first) and roles.fits(first):
        # A list of pairs has no need of a header, so it is one only where both readings agree.
        if len(first) == 2 and not roles.given and not all(map(names_role, first, PAIR)):
            note = _header_note(source, first, "a pair")
            return found._replace(notes=[f"{note} If it is a header, name its fields in --field."])
        records = under_header([entry for _, entry in found.entries], source)
        entries = [(n, record) for (n, _), record in zip(found.entries[1:], records, strict=True)]
        return found._replace(entries=entries, notes=[_header_note(source, first)])
    return found


def in_python(held: Any, source: str, roles: Fields) -> Found:
    if isinstance(held, pa.Table):
        check_count(len(held), source)
        held = held.to_pandas(integer_object_nulls=True)
    elif isinstance(held, pd.Series) and held.index.inferred_type == "string":
        held = list(held.items())
    elif hasattr(held, "with_format"):  # a datasets.Dataset may be set to give tensors or frames
        held = held.with_format(None)
    if isinstance(held, pd.DataFrame):
        return _in_frame(held, source, roles, by_position=True)
    held = held.tolist() if isinstance(held, np.ndarray) else held
    if isinstance(held, Mapping):
        held = _in_mapping(held, source, roles)
    elif isinstance(held, str | bytes) or not isinstance(held, Iterable):
        raise InputError(f"{source} holds no items. Give a list of pairs or of records.")
    check_count(length_hint(held), source)
    entries = list(enumerate(islice(held, MAX_ITEMS + 1), 1))
    if len(entries) <= MAX_ITEMS and is_chat(turns := [entry for _, entry in entries]):
        return Found(source, "entry", [(1, turns)])
    return Found(source, "entry", entries)


def _in_mapping(held: Mapping[Any, Any], source: str, roles: Fields) -> Iterable[Any]:
    """A mapping is a table, one record, or the pairs themselves."""
    held = {k: v.tolist() if isinstance(v, np.ndarray | pd.Series) else v for k, v in held.items()}
    values = list(held.values())
    if values and all(hasattr(value, "column_names") for value in values):
        raise InputError(
            f"{source} has the splits {listed(held)}. Give one, as in data[{next(iter(held))!r}]."
        )
    # Facts about a list of records may have the names of fields themselves.
    lists = {
        key: rows
        for key, rows in held.items()
        if isinstance(rows, list) and rows and is_record(rows[0]) and roles.fits(rows[0])
        if column_key(key) not in KNOWN_NAMES
    }
    if lists and (records := records_in(lists, source, roles.fits)):
        return records
    few = len(held) <= _MOST_FIELDS_OF_A_LONE_RECORD
    if few and roles.fits(held) and all(isinstance(v, Mapping) and "response" in v for v in values):
        return [held]
    if few or not all(map(_is_answer, values)):
        if (records := records_in(held, source, roles.fits)) is not None:
            return records
        if roles.fits(held):
            return [held] if _is_one_record(held, source, roles) else held.items()
    lengths = {len(value) if isinstance(value, list | tuple) else 0 for value in values}
    words = [key for key in map(column_key, held) if len(key) > 1]
    headings = sum(_is_heading(key) or key in KNOWN_NAMES for key in words)
    like_columns = len(lengths) == 1 and min(lengths) > min(len(held), 2 if few else len(held))
    like_fields = few and len(held) > 1 and 2 * headings > len(held)
    if not all(map(_is_answer, values)) or like_fields or (like_columns and len(held) > 1):
        inner = next((v for v in values if isinstance(v, Mapping)), {}) if not few else held
        if inner:
            error = roles.unclear(inner, source)
            raise InputError(f"{error} If those are inputs, give a list of [input, output] pairs.")
    return held.items()


def _is_one_record(held: Mapping[Any, Any], source: str, roles: Fields) -> bool:
    """Words such as "text" and "answer" are inputs too, in a mapping from words to plurals."""
    if any(isinstance(value, str) and value in held for value in held.values()):
        return False  # the antonyms "input" and "output" name each other
    others = [key for key in held if column_key(key) not in KNOWN_NAMES | _NOT_AN_ANSWER]
    if roles.given or not others or not all(isinstance(value, str) for value in held.values()):
        return True
    if 2 * len(others) < len(held):
        raise InputError(
            f"{source} could be one record with the fields {listed(held)}, or {len(held)} pairs. "
            "Give a list: of the record, or of [input, output] pairs."
        )
    return False


def _is_answer(value: Any) -> bool:
    parts = value if isinstance(value, list | tuple) else [value]
    return not any(isinstance(part, Mapping | list | tuple) for part in parts)


def _in_frame(frame: pd.DataFrame, source: str, roles: Fields, *, by_position: bool) -> Found:
    """A record for each row.

    Args:
        by_position: Whether two columns of any names are the input and the output.
    """
    check_count(len(frame), source)
    notes = []
    whole = with_index_as_columns(frame)
    if _names_fields(list(whole.columns), roles) or frame.shape[1] != 2 or not by_position:
        frame = whole
    elif roles.fits(PAIR):
        names = _pair_names(list(frame.columns))
        notes = [f"The columns {listed(frame.columns)} were read as the {' and '.join(names)}."]
        frame = frame.set_axis(names, axis=1)
    _check_distinct(list(frame.columns), source, roles)
    rows = zip(*(frame.iloc[:, i].tolist() for i in range(frame.shape[1])), strict=True)
    names = list(frame.columns)
    numbers = frame.index if by_position else range(1, len(frame) + 1)
    records = [dict(zip(names, row, strict=True)) for row in rows]
    return Found(source, "row", list(zip(numbers, records, strict=False)), notes)


def _in_grids(grids: Sequence[Grid], source: str, roles: Fields, is_txt: bool) -> Found:
    def is_header(row: Header, of_texts: bool) -> bool:
        layout = roles.layout(row.names)
        if layout is None or (layout.kind is Text) != of_texts:
            return False
        return _names_fields(row.names, roles) and _starts_the_table(row, roles)

    by_lines = is_txt and roles.given.get("text") in ("text", "line")
    header = None if by_lines else find_header(grids, lambda row: is_header(row, False))
    if header is None and not by_lines:
        header = find_header(
            grids, lambda row: is_header(row, True) and row.position <= _MOST_TITLES_LIKE_DATA
        )
    if header is not None:
        return _under(header, roles)
    if not by_lines and roles.fits(PAIR) and (found := _two_columns(grids, source, is_txt)):
        return found
    if is_txt and (by_lines or roles.fits(["text"])):
        key = roles.given.get("text", "text") if by_lines else "text"
        return Found(source, "line", [(n, {key: line}) for n, line in lines_of(grids)])
    likeliest = widest_header(grids)
    if likeliest is None and not any(grid.head for grid in grids):
        return Found(source, "line", [])
    error = roles.unclear(likeliest.names if likeliest else [], source, "column")
    raise InputError(f"{error} If the table has no header, add one.")


def _names_fields(names: Sequence[Any], roles: Fields) -> bool:
    """Whether names make a kind of item. Two columns, `text` and some other, are pairs."""
    layout = roles.layout(names)
    if layout is None or layout.kind is not Text or roles.given or filled(names) != 2:
        return layout is not None
    return any(column_key(name) in _NOT_AN_ANSWER for name in names if name != "")


def _starts_the_table(row: Header, roles: Fields) -> bool:
    """A row of field names may be a pair in a list of antonyms, so the rows above it count."""
    keys = [column_key(name) for name in row.names if name]
    above = [each for each in row.rows_like_data_above if not _is_title(each, row)]
    if not above or len(keys) > 2 or roles.given:
        return True
    if keys == [*PAIR] and len(above) <= _MOST_TITLES_LIKE_DATA and not _is_header(above[0][1]):
        raise InputError(
            f"{row.grid.place(row.number)} could be the header 'input', 'output' under a title, or "
            "a pair. If it is the header, add --field input=input; if a pair, put that header "
            "at the top too."
        )
    return False


def _is_title(row: Row, below: Header) -> bool:
    """Whether a row that is as wide as the table is set apart from it all the same."""
    (number, cells), grid = row, below.grid
    numbers = [each for each, _ in grid.head[max(below.position - 1, 0) : below.position + 2]]
    set_off = len(numbers) == 3 and numbers[1] - numbers[0] > 1 and numbers[2] - numbers[1] == 1
    first = str(cells[0])
    return (
        (set_off and below.position <= _MOST_TITLES_LIKE_DATA)
        or (grid.is_spaced(number) and not grid.is_spaced(below.number))
        or first.startswith("#")
        or first.endswith(":")
    )


def _under(header: Header, roles: Fields) -> Found:
    grid, names = header.grid, header.names
    _check_distinct(names, grid.source, roles)
    layout = roles.checked_layout(names, grid.source, "column")
    named = [(position, name) for position, name in enumerate(names) if name]
    keys = [column_key(name) for _, name in named]
    entries, notes = [], []
    for number, cells in header.rows():
        record = {name: cells[position] for position, name in named}
        if (
            column_key(cells[named[0][0]]) == keys[0]
            and [*map(column_key, record.values())] == keys
        ):
            if len(keys) > 2 or layout.kind is not Item:
                continue  # files were joined here
            notes.append(f"{grid.place(number)} repeats the header, and was read as a pair.")
        entries.append((number, record))
    if len(keys) == 2 and keys != [*PAIR] and not roles.given:
        notes.append(_header_note(grid.source, [name for _, name in named]))
    return Found(grid.source, grid.unit, entries, [*header.notes, *notes[:5]])


def _check_distinct(names: Collection[Any], source: str, roles: Fields) -> None:
    layout, counts = roles.layout(names), Counter(map(column_key, names))
    for key in sorted(layout.used) if layout else ():
        if counts[key] > 1:
            raise InputError(f"{source} has two columns named '{key}'. Rename or remove one.")


def _header_note(source: str, names: Sequence[Any], taken_as: str = "the header") -> str:
    return f"{Path(source).name}: the row ({listed(names)}) was read as {taken_as}."


def _two_columns(grids: Sequence[Grid], source: str, is_txt: bool) -> Found | None:
    """The pairs of a table whose columns have no known names, if it has just two."""
    readings = [(grid, start) for grid in grids if (start := _first_pair(grid, is_txt)) is not None]
    if len(sources := {grid.source for grid, _ in readings}) > 1:
        raise several_tables(sorted(sources))
    if not readings:
        return None
    grid, start = readings[0]
    if readings[1:] and grid.separator != "\t":
        raise InputError(
            f"{source} is ambiguous: it has two columns when split at "
            f"{' and at '.join(repr(each.separator) for each, _ in readings)}. Add a header that "
            "names input and output."
        )
    # A title may have a comma in it, so the table may start on the second such row.
    if grid.head[start + 1 :] and not grid.has_header and not _is_header(grid.head[start][1]):
        second = Header(grid, start + 1)
        apart = second.number > grid.head[start][0] + 1 or _is_header(second.names)
        start += apart and _is_title(grid.head[start], second)
    headed = grid.has_header or _is_header(grid.head[start][1])
    if not headed and {column_key(cell) for cell in grid.head[start][1] if cell} <= KNOWN_NAMES:
        return None  # the fields of some other kind of item, with one of them missing
    rows = list(grid.rows_from(start))
    columns = _filled_at(rows[0][1])
    for number, cells in rows:
        if _filled_at(cells) != columns:
            raise InputError(
                f"{grid.place(number)} has {filled(cells)} filled cell(s), and a pair needs 2, in "
                "the same columns on every row. Correct it, with quotes around any cell that "
                "holds the separator."
            )
    pairs = [(number, [cells[at] for at in columns]) for number, cells in rows]
    names = _pair_names(pairs[0][1]) if headed else PAIR
    note = _header_note(source, pairs[0][1], "the header" if headed else "a pair")
    notes = [f"{note} Name the columns input and output to be sure.", *grid.notes]
    if start:
        notes.append(
            f"{Path(source).name}: {start} {grid.unit}(s) at the top were read as a title."
        )
    entries = [(number, dict(zip(names, cells, strict=True))) for number, cells in pairs]
    return Found(grid.source, grid.unit, entries[1:] if headed else entries, notes)


def _first_pair(grid: Grid, is_txt: bool) -> int | None:
    """Where the pairs start, if most of the head's rows are pairs."""
    pairs = [position for position, (_, cells) in enumerate(grid.head) if filled(cells) == 2]
    if 2 * len(pairs) <= len(grid.head) or (grid.has_header and pairs[0]):
        return None
    if is_txt and grid.separator != "\t":  # sentences have commas too
        body = [cells for _, cells in grid.head[pairs[0] :]]
        sentences = sum(cells[-1].endswith((".", "!", "?")) for cells in body)
        if len(pairs) < len(body) or 2 * sentences > len(body):
            return None
    return pairs[0]


def _filled_at(cells: Sequence[Any]) -> list[int]:
    return [position for position, cell in enumerate(cells) if cell != ""]


def _pair_names(header: Sequence[Any]) -> list[str]:
    """Two columns are the input and then the output, unless their names say the reverse."""

    def fit(roles: Sequence[str]) -> tuple[int, int]:
        named = list(zip(header, roles, strict=True))
        exact = sum(column_key(name) == role for name, role in named)
        return exact, sum(names_role(name, role) for name, role in named)

    return list(max(PAIR, PAIR[::-1], key=fit))


def _is_header(cells: Sequence[Any]) -> bool:
    names = [cell for cell in cells if cell != ""]
    keys = set(map(column_key, names))
    # Together, below other rows, these two are antonyms; as a header they were found by name.
    named = len(keys & {*PAIR, "text"}) == 1
    return keys != {*PAIR} and (named or all(map(_is_heading, names)))


def _is_heading(cell: Any) -> bool:
    words = column_key(cell).replace("_", " ").split()
    return bool(words) and _HEADINGS.issuperset(words)
