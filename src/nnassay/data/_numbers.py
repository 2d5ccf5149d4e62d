"""Turns a column into numbers, however its decimals and thousands are marked."""

import re
from typing import Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from nnassay._errors import InputError
from nnassay.data._table import Table

Decimal = Literal["point", "comma"]

_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}
_BLANKS = {"", "-", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "none", "null"} | {
    sign + word for sign in ("", "+", "-") for word in ("inf", "infinity")
}
_GROUPING_SPACE = re.compile(r"(?<=\d)[\s'’](?=\d{3}(?!\d))")
_PLAIN = r"-?[0-9]{1,30}([MARK][0-9]{1,30})?([eE][+-]?[0-9]{1,2})?"
_ROWS_SAMPLED = 1000
_LIKE_THOUSANDS = r"-?[1-9][0-9]{0,2}[.,][0-9]{3}([eE].*)?"


def _number(decimal: str, thousands: str) -> re.Pattern[str]:
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands}]\d{{3}})+)"
    return re.compile(rf"[+-]?({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d{{1,4}})?(\s*%)?")


_FORMS: dict[Decimal, re.Pattern[str]] = {"point": _number(".", ","), "comma": _number(",", ".")}


def to_numbers(
    table: Table, column: str, decimal: Decimal | None = None, *, blanks: bool = False
) -> NDArray[np.float64]:
    """The column as finite numbers. Yes/no and true/false are 1 and 0, and 85% is 0.85.

    Args:
        decimal: The decimal mark. By default it is read off the column as a whole.
        blanks: Whether a cell that is empty, NA, NaN, null or infinite gives NaN, and no error.
    """
    cells = table.cells[column]
    if cells.dtype.kind in "biuf":
        numbers = cells.to_numpy(dtype=float, na_value=np.nan)
    elif _holds_only_text(cells) and (plain := _plain_numbers(cells, decimal)) is not None:
        numbers = plain
    else:
        numbers = _any_numbers(table, column, decimal)
    faulty = np.flatnonzero(~np.isfinite(numbers))
    for row, cell in zip(faulty.tolist(), cells.iloc[faulty].tolist(), strict=True):
        said = "" if pd.isna(cell) else str(cell)
        if not (blanks and said.strip().casefold() in _BLANKS):
            fault = f"{said[:40]!r}, which is not a finite number" if said else "empty"
            fix = "Correct it, using one decimal mark throughout." if said else "Fill it in."
            raise InputError(f"{table.place(row)}: the {column} is {fault}. {fix}")
    return np.where(np.isfinite(numbers), numbers, np.nan) if len(faulty) else numbers


def _holds_only_text(cells: pd.Series) -> bool:
    return pd.api.types.infer_dtype(cells) == "string"


def _plain_numbers(cells: pd.Series, decimal: Decimal | None) -> NDArray[np.float64] | None:
    """Arrow reads a column as programs write it: one mark, which is in no doubt, and no frills."""
    texts = cells.astype("string[pyarrow]").fillna("")
    commas = texts.str.contains(",", regex=False).any()
    if decimal == ("point" if commas else "comma"):
        return None
    mark = "," if commas else "."
    if not texts.str.fullmatch(_PLAIN.replace("MARK", mark)).all():
        return None
    marked = texts[texts.str.contains(mark, regex=False)]
    if not decimal and len(marked) and marked.str.fullmatch(_LIKE_THOUSANDS).all():
        return None
    pointed = texts.str.replace(",", ".", regex=False) if commas else texts
    return np.array(pa.array(pointed).cast(pa.float64()))


def _any_numbers(table: Table, column: str, decimal: Decimal | None) -> NDArray[np.float64]:
    codes, distinct = table.cells[column].factorize(use_na_sentinel=False)
    # A sheet or a JSON file may have true numbers among its texts, and no mark bears on those.
    cells = distinct.tolist()
    texts = ["" if isinstance(cell, float) else _tidy(str(cell)) for cell in cells]
    mark = decimal or _decimal_mark(texts, table, column, codes)
    pairs = zip(cells, texts, strict=True)
    numbers = np.array([c if isinstance(c, float) else _parse(t, mark) for c, t in pairs])[codes]
    percent = np.array([text.endswith("%") for text in texts])[codes]
    if percent.any() and (bare := ~percent & (np.abs(numbers) > 1)).any():
        raise InputError(
            f"{table.place(int(bare.argmax()))}: this {column} has no % sign and others do, "
            "so its scale is ambiguous. Write them all one way."
        )
    return numbers


def _tidy(cell: str) -> str:
    text = _GROUPING_SPACE.sub("", cell.strip().casefold().replace("−", "-"))
    return _WORDS.get(text, text)


def _parse(text: str, mark: Decimal) -> float:
    if not _FORMS[mark].fullmatch(text):
        return np.nan
    plain = text.replace(",", "") if mark == "point" else text.replace(".", "").replace(",", ".")
    if plain.endswith("%"):
        # Through the exponent, so that 85.1% is the very float that 0.851 is.
        digits, _, exponent = plain[:-1].strip().partition("e")
        plain = f"{digits}e{int(exponent or 0) - 2}"
    return float(plain)


def _decimal_mark(texts: list[str], table: Table, column: str, codes: NDArray[np.intp]) -> Decimal:
    """The mark that the column shows; or else another column; or else the separator."""
    told, doubtful = _marks(texts)
    if doubtful and not told:
        others = (table.cells[name].head(_ROWS_SAMPLED) for name in table.cells if name != column)
        told, _ = _marks([text for cells in others for text in _written_numbers(cells)])
    if grouped := [mark for mark, has_thousands in told if has_thousands]:
        return grouped[0]  # thousands are grouped here, so no cell is in doubt
    mark: Decimal = told[0][0] if told else "comma" if table.separator == ";" else "point"
    for code in doubtful:
        if ("." if mark == "comma" else ",") in texts[code]:
            raise InputError(
                f"{table.place(int(np.argmax(codes == code)))}: {texts[code]!r} is ambiguous, "
                "since its mark could set off decimals or thousands. Use one decimal mark "
                "throughout, and name it with --decimal point or --decimal comma."
            )
    return mark


def _marks(texts: list[str]) -> tuple[list[tuple[Decimal, bool]], list[int]]:
    """Each telling text's decimal mark, with whether it groups thousands; and those in doubt."""
    told: list[tuple[Decimal, bool]] = []
    doubtful = []
    for position, text in enumerate(texts):
        if count := text.count(".") + text.count(","):
            fitting = [mark for mark, form in _FORMS.items() if form.fullmatch(text)]
            if len(fitting) == 2:
                doubtful.append(position)
            elif fitting:
                told.append((fitting[0], count > 1))
    return told, doubtful


def _written_numbers(cells: pd.Series) -> list[str]:
    """A column's texts if all are numbers under one mark, and none if it holds labels."""
    texts = [_tidy(cell) for cell in cells.tolist() if isinstance(cell, str)]
    texts = [text for text in texts if text not in _BLANKS]
    return texts if any(all(map(form.fullmatch, texts)) for form in _FORMS.values()) else []
