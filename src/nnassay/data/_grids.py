"""Rows of cells as people save them, under a title or among blank rows: CSV, Markdown, sheets."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice, takewhile
from operator import itemgetter
from typing import Any, NamedTuple

from nnassay._errors import InputError

HEAD_ROWS = 100
"""A header stands among a table's first rows."""

Row = tuple[int, list[Any]]
"""A row's number, as an editor shows it, and its cells. An empty cell is ''."""

_SEPARATORS = ("\t", ",", ";", "|")
_LINE = re.compile(r".*\n|.+")
_FILLED_LINE = re.compile(r"\S.*")
_RULE = re.compile(r"(?=.*\|) *+\|?(?: *+:?-++:? *+(?:\||$))++\s*")
_PIPE = re.compile(r"(?<!\\)\|")
_QUOTED = r' *+"((?:[^"{banned}]++|"")*+)" *+'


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


class _Delimited(Grid):
    """A text as it reads when split at one separator."""

    def __init__(self, text: str, source: str, separator: str, *, of_words: bool) -> None:
        super().__init__(source, "line", separator=separator)
        self._text, self._mark, self._of_words = text, separator, of_words

    def __iter__(self) -> Iterator[Row]:
        # A passage may be longer than the module's default limit, and a file has its own.
        csv.field_size_limit(max(csv.field_size_limit(), len(self._text)))
        reader = csv.reader(
            map(itemgetter(0), _LINE.finditer(self._text)),  # a StringIO would copy the text
            delimiter=self._mark,
            skipinitialspace=True,
            quoting=csv.QUOTE_NONE if self._quotes_are_text else csv.QUOTE_MINIMAL,
        )
        line, piped = 1, self._mark == "|"
        for row in reader:
            cells = [*map(str.strip, row)]
            is_markup = cells == ["```"] or (piped and _RULE.fullmatch("|".join(cells)))
            if any(cells) and not is_markup:
                yield line, cells
            line = reader.line_num + 1

    def rows_from(self, position: int) -> Iterator[Row]:
        if not self._quotes_are_text and self.head[position:]:
            start = self._line(self.head[position][0]).start()
            if fault := self._quoting_fault(start):
                line = self._text.count("\n", 0, fault[0]) + 1
                raise InputError(f"{self.place(line)}: {fault[1]}")
        return super().rows_from(position)

    def is_spaced(self, number: int) -> bool:
        return f"{self._mark} " in self._line(number)[0]

    def _line(self, number: int) -> re.Match[str]:
        return next(islice(_LINE.finditer(self._text), number - 1, None))

    @cached_property
    def _quotes_are_text(self) -> bool:
        """Tab-separated files come in two kinds: with CSV's quoting, and with none."""
        text, quoted = self._text, _QUOTED.format(banned="")
        if self._mark != "\t" or '"' not in text:
            return False
        # A writer that quotes every text, as R does, quotes the header. There a fault is a fault.
        lines = (line[0].rstrip("\t\n") for line in islice(_LINE.finditer(text), HEAD_ROWS))
        if any(re.fullmatch(rf"{quoted}(\t{quoted})+", line) for line in lines):
            return False
        if not self._of_words:
            return self._quoting_fault(0) is not None
        cells = re.findall(rf"(?:^|\t){quoted}", text, re.MULTILINE) if "\t" in text else []
        if self._quoting_fault(0) or not all(re.search(r'[",\t\n]', cell) for cell in cells):
            self.notes = [f"{self.source}: its quotation marks were read as part of the text."]
            return True
        if cells and not any(re.search(r'["\t\n]', cell) for cell in cells):
            self.notes.append(f"{self.source}: quotation marks around a cell were taken off.")
        return False

    def _quoting_fault(self, at: int) -> tuple[int, str] | None:
        """Where a stray quote would make the csv module join rows or drop marks in silence."""
        text, mark = self._text, re.escape(self._mark)
        if text.find('"', at) < 0:
            return None
        end, within_a_line = rf"(?:[{mark}\n]|\Z)", _QUOTED.format(banned=r"\n")
        sound = re.compile(rf'(?:(?:{within_a_line}|(?! *")[^{mark}\n]*+){end})*+')
        over_lines = re.compile(_QUOTED.format(banned="") + f"(?={end})")
        doubtful: list[re.Match[str]] = []
        is_meant = False
        while (run := sound.match(text, at)) and (at := run.end()) < len(text):
            if not (cell := over_lines.match(text, at)):
                return at, (
                    "a quote is never closed, or text follows it. Put quotes around the whole "
                    'cell, and write a quote inside it as "".'
                )
            if is_meant or not self._covers_rows(cell):
                is_meant, doubtful = True, []
            else:
                doubtful.append(cell)
            at = cell.end()
        for cell in doubtful:
            if self._mark == "\t" or cell[1].count("\n") > 1 or cell[1].startswith("\n"):
                return cell.start(), (
                    "a quoted cell runs over lines that each look like a row, so a quote may be "
                    "never closed. Close it, or save the file as JSON Lines if this is one cell."
                )
        if doubtful:
            line = text.count("\n", 0, doubtful[0].start()) + 1
            self.notes.append(f"{self.place(line)}: a quoted cell goes on in the next line.")
        return None

    def _covers_rows(self, cell: re.Match[str]) -> bool:
        """Whether each line that the cell touches has as many separators as the others."""
        start, end = self._text.rfind("\n", 0, cell.start()) + 1, self._text.find("\n", cell.end())
        lines = self._text[start : end if end > 0 else None].split("\n")
        counts = {line.count(self._mark) for line in lines}
        return len(counts) == 1 and 0 not in counts


def text_grids(text: str, source: str, suffix: str, *, of_words: bool) -> list[Grid]:
    """Each table of a Markdown file, or each way in which any other text may be split."""
    second = next(islice(_FILLED_LINE.finditer(text), 1, None), None)
    is_markdown = suffix in (".md", ".markdown") or (second and _RULE.fullmatch(second[0]))
    if is_markdown and (tables := _markdown_tables(text, source)):
        return tables
    return [_Delimited(text, source, mark, of_words=of_words) for mark in _SEPARATORS]


def lines_of(grids: Sequence[Grid]) -> Iterator[tuple[int, str]]:
    """The filled lines of the text that these grids split, each with its number."""
    text = grids[0]._text if isinstance(grids[0], _Delimited) else ""
    for number, line in enumerate(_LINE.finditer(text), 1):
        if content := line[0].strip():
            yield number, content


def _markdown_tables(text: str, source: str) -> list[Grid]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    rules = [i for i, (_, line) in enumerate(lines) if i and _RULE.fullmatch(line)]
    tables = []
    for rule, following in zip(rules, [*rules[1:], len(lines) + 1], strict=False):
        body = takewhile(lambda line: "|" in line[1], lines[rule + 1 : following - 1])
        number, header = lines[rule - 1]
        rows = [(number, [cell.strip("*` ") for cell in _markdown_cells(header)])]
        rows += [(n, cells) for n, line in body if any(cells := _markdown_cells(line))]
        name = f"{source}, the table at line {number}" if rules[1:] else source
        tables.append(Grid(name, "line", rows, separator="|", has_header=True))
    return tables


def _markdown_cells(line: str) -> list[str]:
    cells = _PIPE.split(line.strip().removeprefix("|"))
    return [cell.strip().replace(r"\|", "|") for cell in (cells if cells[-1] else cells[:-1])]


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
