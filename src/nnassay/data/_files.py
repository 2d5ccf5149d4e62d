"""Opens a user's file, in whichever format it has, and refuses one past a limit before parsing it.

Every format comes out in one of three shapes: grids of cells, whose header has yet to be found;
JSON values; or a DataFrame.
"""

import bz2
import gzip
import io
import lzma
import os
import re
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import pyarrow as pa

from nnassay._errors import InputError, first_line
from nnassay.data._delimited import text_grids
from nnassay.data._grids import HEAD_ROWS, Grid
from nnassay.data._json import Json, has_longer_list

MAX_BYTES = 500 * 2**20
MAX_WORKBOOK_BYTES = 200 * 2**20
MAX_LINE_BYTES = 16 * 2**20

_UNPACKERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_UNREAD = {".7z", ".arrow", ".feather", ".ods", ".pickle", ".pkl", ".tar", ".xls", ".zip", ".zst"}
_STARTS_AS_JSON = re.compile(rb'(?:\xef\xbb\xbf)?\s*+(?:\[\s*+)?\{\s*+"')
_FILLED_ROW = re.compile(rb'(?:[^\s,;|"]|"[^"]*+")(?:[^"\r\n]++|"[^"]*+")*+')
_SHORT_LINES = re.compile(rb"(?:[^\r\n]{0,%d}+[\r\n])*+" % MAX_LINE_BYTES)


class Limit(NamedTuple):
    """How many rows a reader takes, and what it calls them."""

    most: int
    unit: str

    def error(self, source: object) -> InputError:
        return InputError(
            f"{source} has more than {self.most:,} {self.unit}, the limit. Use a part of it."
        )


def path_of(given: str | os.PathLike[str]) -> Path:
    """With `~` as the home folder. `Path.expanduser` would raise for a name like `~draft.csv`."""
    return Path(os.path.expanduser(given))  # noqa: PTH111


def unpacked_name(path: Path) -> Path:
    """The path without its `.gz`, `.bz2` or `.xz`."""
    return path.with_suffix("") if path.suffix.casefold() in _UNPACKERS else path


def read_text(path: Path) -> str:
    """The file as UTF-8, with or without a byte-order mark."""
    return _decoded(_read_bytes(path), path)


def open_rows(path: Path, limit: Limit, *, of_words: bool) -> list[Grid] | Json | pd.DataFrame:
    """What a file of rows holds.

    Args:
        of_words: Whether the cells are free text, as a task's are.
    """
    suffix = unpacked_name(path).suffix.casefold()
    if suffix in _UNREAD:
        raise InputError(
            f"{path}: {suffix} files are not read. Unpack it, or save it as CSV, JSON, Parquet "
            "or xlsx."
        )
    # Rows are counted in the bytes, since decoding may take four times their memory.
    held = _read_bytes(path)
    if suffix in (".parquet", ".pq") or (held.startswith(b"PAR1") and held.endswith(b"PAR1")):
        return _parquet(held, path, limit)
    if suffix in (".xlsx", ".xlsm"):
        return _sheets(held, path, limit)
    if held.startswith((b"PK\x03\x04", b"\x1f\x8b")):
        raise InputError(
            f"{path} is a workbook or is compressed, though its name does not say so. End the "
            "name in .xlsx or .gz, or unpack the file."
        )
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(held):
        if has_longer_list(held, limit.most):
            raise limit.error(path)
        return Json(_decoded(held, path), str(path), by_lines=suffix in (".jsonl", ".ndjson"))
    if has_more_rows(held, limit.most):
        raise limit.error(path)
    short = _SHORT_LINES.match(held) if len(held) > MAX_LINE_BYTES else None
    if short and len(held) - short.end() > MAX_LINE_BYTES:
        raise InputError(
            f"{path} has a line of over {MAX_LINE_BYTES // 2**20} MB, the limit. "
            "Put each row on a line of its own."
        )
    return text_grids(_decoded(held, path), str(path), suffix, of_words=of_words)


def has_more_rows(held: bytes, limit: int) -> bool:
    """Whether a table is past a limit wherever its header stands. This keeps no cell."""
    most = limit + HEAD_ROWS
    breaks = max(held.count(b"\n"), held.count(b"\r"))
    return breaks >= most and any(islice(_FILLED_ROW.finditer(held), most, None))


def _read_bytes(path: Path) -> bytes:
    unpack = _UNPACKERS.get(path.suffix.casefold())
    if os.path.isdir(path):  # noqa: PTH112  (Path.is_dir raises on an overlong name)
        raise InputError(f"{path} is a folder. Give a file in it.")
    try:
        with (unpack or open)(path, "rb") as file:
            if unpack:
                # No header states the unpacked size reliably, and seeking keeps nothing.
                size = file.seek(MAX_BYTES + 1)
                file.seek(0)
            else:
                size = path.stat().st_size if path.is_file() else MAX_BYTES
            held = file.read(size + 1) if size <= MAX_BYTES else b""
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if cause := getattr(error, "strerror", None):
            raise InputError(f"Cannot read {path}: {cause}. Check the path.") from None
        raise InputError(f"Cannot unpack {path}: {first_line(error)}. Save it again.") from None
    if max(size, len(held)) > MAX_BYTES:
        raise _too_large(path, MAX_BYTES)
    return held


def _too_large(path: Path, most: int) -> InputError:
    return InputError(
        f"{path} holds more than {most // 2**20} MB of data, the limit. Use a part of it."
    )


def _decoded(held: bytes, path: Path) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(held), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} is not UTF-8 text (line {line}). Save it as UTF-8; "
            "in Excel that is the type 'CSV UTF-8'."
        ) from None
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise InputError(
            f"{path}, line {line} has a NUL character. Remove it, or save the file as UTF-8 text."
        )
    return text.replace("\n\ufeff", "\n")  # where files with such a mark were joined


@contextmanager
def reading(path: Path, form: str) -> Iterator[None]:
    """The readers of binary formats answer a damaged file with errors of any type."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{path} cannot be read as {form}: {first_line(error)}. Save it again."
        ) from None


def _parquet(held: bytes, path: Path, limit: Limit) -> pd.DataFrame:
    import pyarrow.parquet

    with reading(path, "Parquet"):
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(held))
        if file.metadata.num_rows > limit.most:
            raise limit.error(path)
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        if (stated := sum(group.total_byte_size for group in groups)) > MAX_BYTES:
            raise _too_large(path, MAX_BYTES)
        # The footer counts a repeated value once, so the true size shows only in decoding.
        # One row may be as large as the footer's sum, so batches are as small as time allows.
        size, rows = 0, max(MAX_BYTES // 8 // (stated + 1), file.metadata.num_rows // 20_000, 1)
        for batch in file.iter_batches(batch_size=rows, use_threads=False):
            if (size := size + batch.get_total_buffer_size()) > MAX_BYTES:
                raise _too_large(path, MAX_BYTES)
        table = file.read(use_threads=False)
        table.validate(full=True)
        return table.to_pandas(integer_object_nulls=True, use_threads=False)


def _sheets(held: bytes, path: Path, limit: Limit) -> list[Grid]:
    """A grid for each visible sheet. A formula gives its stored value, and an error no value."""
    import openpyxl

    grids = []
    with reading(path, "an Excel workbook"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles that it leaves out
        _check_workbook_size(zipfile.ZipFile(io.BytesIO(held)), path, limit)
        book = openpyxl.load_workbook(io.BytesIO(held), read_only=True, data_only=True)
        with closing(book):
            sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
            for sheet in sheets:
                sheet.reset_dimensions()  # some writers state them wrongly
                rows = list(islice(_filled_rows(sheet), limit.most + HEAD_ROWS + 1))
                if len(rows) > limit.most + HEAD_ROWS:
                    raise limit.error(path)
                source = f"{path}, sheet {sheet.title!r}" if len(sheets) > 1 else str(path)
                grids.append(Grid(source, "row", rows))
    return grids


def _check_workbook_size(archive: zipfile.ZipFile, path: Path, limit: Limit) -> None:
    """openpyxl loads every text before the first row, so rows are first counted in the XML."""
    if sum(member.file_size for member in archive.infolist()) > MAX_WORKBOOK_BYTES:
        raise _too_large(path, MAX_WORKBOOK_BYTES)
    for name in archive.namelist():
        xml = archive.read(name) if name.startswith("xl/worksheets/") else b""
        if xml.count(b"</v></c></row>") + xml.count(b"</is></c></row>") > limit.most + HEAD_ROWS:
            raise limit.error(path)


def _filled_rows(sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    for number, row in enumerate(sheet.iter_rows(), 1):
        values = ("" if cell.value is None or cell.data_type == "e" else cell.value for cell in row)
        # Excel stores a carriage return as _x000D_, and openpyxl leaves that as it is.
        cells = [v.replace("_x000D_\n", "\n").strip() if isinstance(v, str) else v for v in values]
        while cells and cells[-1] == "":
            cells.pop()
        if cells:
            yield number, cells
