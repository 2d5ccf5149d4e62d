"""A grid of cells, and the search for its header under a title or among blank rows."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple

from nnassay._errors import InputError

HEAD_ROWS = 100
"""A header stands among a table's first rows."""

Row = tuple[int, list[Any]]
"""A row's number, as an editor shows it, and its cells. An empty cell is ''."""


class Grid:
    """The rows that hold anything, with their cells trimmed.

    Attributes:
        source: How a message names the table.
        unit: What its rows are called: "line" in a text file.
        separator: What text was split at. None where cells have types of their own.
        has_header: Whether the format itself says that the first row is a header.
    """

    def __init__(
        self,
        source: str,
        unit: str,
        rows: Sequence[Row] = (),
        *,
        separator: str | None = None,
        has_header: bool = False,
    ) -> None:
        self.source, self.unit, self._rows = source, unit, rows
        self.separator, self.has_header = separator, has_header
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[Row]:
        return iter(self._rows)

    @cached_property
    def head(self) -> list[Row]:
        return list(islice(self, HEAD_ROWS))

    def rows_from(self, position: int) -> Iterator[Row]:
        """The rows from this one of the head, once this grid is the chosen way to read the file."""
        return islice(self, position, None)

    def is_spaced(self, number: int) -> bool:
        """Whether a space follows the separator on this line, as it does in prose."""
        return False

    def place(self, number: int) -> str:
        return f"{self.source}, {self.unit} {number}"


def column_name(cell: object) -> str:
    """A header cell as messages show it."""
    return str(cell).strip().casefold()


def column_key(cell: object) -> str:
    """A header cell as columns are compared: `Init seed` and `init-seed` are `init_seed`."""
    return column_name(cell).replace(" ", "_").replace("-", "_")


def filled(cells: Iterable[Any]) -> int:
    return sum(cell != "" for cell in cells)


class Header(NamedTuple):
    """The row of a grid's head that names its columns."""

    grid: Grid
    position: int

    @property
    def number(self) -> int:
        return self.grid.head[self.position][0]

    @property
    def names(self) -> list[str]:
        return [str(cell) for cell in self.grid.head[self.position][1]]

    @property
    def rows_like_data_above(self) -> list[Row]:
        above = self.grid.head[: self.position]
        return [row for row in above if filled(row[1]) == filled(self.names)]

    @property
    def notes(self) -> list[str]:
        """What was passed over or decided. It is complete once the rows have been read."""
        unit = self.grid.unit
        skipped = f"The {self.position} {unit}(s) above the header on {unit} {self.number}"
        above = [f"{skipped} were not read."] if self.rows_like_data_above else []
        return [*above, *self.grid.notes]

    def rows(self) -> Iterator[Row]:
        """The rows below, each as wide as the named columns."""
        names = self.names
        width = max((i + 1 for i, name in enumerate(names) if name), default=0)
        for number, cells in islice(self.grid.rows_from(self.position), 1, None):
            if len(cells) != width:
                if filled(cells[width:]):
                    self._pass_over(number, len(cells), len(names))
                cells = (cells + [""] * width)[:width]
            yield number, cells

    def _pass_over(self, number: int, cells: int, names: int) -> None:
        """Cells beyond the last name are remarks, unless a stray separator may have made them."""
        grid, note = self.grid, "Cells to the right of the named columns were not read."
        if cells > names and grid.separator:
            fix = f"Put quotes around any cell that holds {grid.separator!r}."
            if cells == names + 1 and grid.head[self.position + 1 :][0][0] == number:
                fix += " If R wrote its row names first, save it with row.names = FALSE."
            fix = r"Write a | inside a cell as \|." if grid.has_header else fix
            raise InputError(
                f"{grid.place(number)} has {cells} cells, and the header {names}. {fix}"
            )
        if note not in grid.notes:
            grid.notes.append(note)


def find_header(grids: Sequence[Grid], fits: Callable[[Header], bool]) -> Header | None:
    """The first row that fits as a header. Two sheets or tables that have one are an error."""
    found: dict[str, Header] = {}
    for grid in grids:
        if grid.source not in found:
            rows = range(1 if grid.has_header else len(grid.head))
            if header := next(filter(fits, (Header(grid, row) for row in rows)), None):
                found[grid.source] = header
    if len(found) > 1:
        raise several_tables(found)
    return next(iter(found.values()), None)


def several_tables(sources: Iterable[str]) -> InputError:
    return InputError(
        f"There is a table in {' and in '.join(sources)}. Save the one that is meant in a file "
        "of its own."
    )


def widest_header(grids: Sequence[Grid]) -> Header | None:
    """Where no name is known: the first row of words that is as wide as most rows are."""
    best: dict[str, tuple[tuple[bool, int, int], Header]] = {}
    for grid in grids:
        widths = Counter(len(cells) for _, cells in grid.head)
        width = max(widths, key=lambda each: (widths[each] * each, each), default=0)
        most = max((filled(cells) for _, cells in grid.head if len(cells) == width), default=0)
        for position, (_, cells) in enumerate(grid.head):
            # pandas leaves the column of its index without a name.
            named = filled(cells) + (cells[0] == "" and len(cells) == width)
            if grid.has_header or (named >= most and any(map(str.isalpha, str(cells)))):
                score = (most > 1 and 2 * widths[width] > len(grid.head), widths[width], most)
                if grid.source not in best or score > best[grid.source][0]:
                    best[grid.source] = score, Header(grid, position)
                break
    return max(best.values(), key=itemgetter(0))[1] if best else None
