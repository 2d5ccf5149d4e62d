"""Finds a task's records in a grid, whose header may be missing, or may be a pair of words."""

from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from nnassay._errors import InputError
from nnassay.data._fields import KNOWN_NAMES, SHARED_ROLES, Fields
from nnassay.data._grids import (
    Grid,
    Header,
    Row,
    column_key,
    filled,
    find_header,
    lines_of,
    several_tables,
    widest_header,
)
from nnassay.data._json import Entry, listed
from nnassay.data._kinds import Item, Text

PAIR = ("input", "output")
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


def in_grids(grids: Sequence[Grid], source: str, roles: Fields, is_txt: bool) -> Found:
    def is_header(row: Header, of_texts: bool) -> bool:
        layout = roles.layout(row.names)
        if layout is None or (layout.kind is Text) != of_texts:
            return False
        return names_fields(row.names, roles) and _starts_the_table(row, roles)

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


def names_fields(names: Sequence[Any], roles: Fields) -> bool:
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
    check_distinct(names, grid.source, roles)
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
        notes.append(header_note(grid.source, [name for _, name in named]))
    return Found(grid.source, grid.unit, entries, [*header.notes, *notes[:5]])


def check_distinct(names: Collection[Any], source: str, roles: Fields) -> None:
    layout, counts = roles.layout(names), Counter(map(column_key, names))
    for key in sorted(layout.used) if layout else ():
        if counts[key] > 1:
            raise InputError(f"{source} has two columns named '{key}'. Rename or remove one.")


def header_note(source: str, names: Sequence[Any], taken_as: str = "the header") -> str:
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
    names = pair_names(pairs[0][1]) if headed else PAIR
    note = header_note(source, pairs[0][1], "the header" if headed else "a pair")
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


def pair_names(header: Sequence[Any]) -> list[str]:
    swapped = column_key(header[0]) == "output" or column_key(header[1]) == "input"
    return [*reversed(PAIR)] if swapped else [*PAIR]


def _is_header(cells: Sequence[Any]) -> bool:
    names = [cell for cell in cells if cell != ""]
    keys = set(map(column_key, names))
    # Together, below other rows, these two are antonyms; as a header they were found by name.
    named = len(keys & {*PAIR, "text"}) == 1
    return keys != {*PAIR} and (named or all(map(is_heading, names)))


def is_heading(cell: Any) -> bool:
    words = column_key(cell).replace("_", " ").split()
    return bool(words) and _HEADINGS.issuperset(words)
