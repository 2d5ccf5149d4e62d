"""Splits a text into grids of cells: at each usual separator, or as Markdown's tables.

The csv module does the splitting, since pandas and Arrow give no line numbers and take no title
rows of another width. None of the three reports a stray quote, so that check is here.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import islice, takewhile
from operator import itemgetter

from nnassay._errors import InputError
from nnassay.data._grids import HEAD_ROWS, Grid, Row

_SEPARATORS = ("\t", ",", ";", "|")
_LINE = re.compile(r".*\n|.+")
_FILLED_LINE = re.compile(r"\S.*")
_RULE = re.compile(r"(?=.*\|) *+\|?(?: *+:?-++:? *+(?:\||$))++\s*")
_PIPE = re.compile(r"(?<!\\)\|")
_MARKED = re.compile(r"(\*\*|`)([^*`]+)\1")
_QUOTED = r' *+"((?:[^"{banned}]++|"")*+)" *+'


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
    texts = [cell.strip().replace(r"\|", "|") for cell in (cells if cells[-1] else cells[:-1])]
    return [marked[2].strip() if (marked := _MARKED.fullmatch(text)) else text for text in texts]
