"""Checks a user's table of results, and makes evidence of it."""

import os
import unicodedata
from typing import Literal

import numpy as np
import pandas as pd

from nnassay._errors import InputError
from nnassay.data import Table, load_table, to_numbers
from nnassay.evidence import Role, schema

_REQUIRED = ("arm", "role", "value")
_UNITS = ("seed", "item", "draw")
_OPTIONAL = (*_UNITS, "stratum", "metric", "split")
_DEFAULTS = {"stratum": "all", "metric": "value", "split": "test"}
# How R and pandas write a missing number. An item may well be called "NA".
_NO_NUMBER = {"na", "n/a", "nan", "none", "null", "<na>", "-"}


def evidence_from(
    rows: pd.DataFrame | str | os.PathLike[str], decimal: Literal["point", "comma"] | None
) -> tuple[pd.DataFrame, list[str]]:
    """The evidence, and notes on anything in the table that will not be judged."""
    table = load_table(rows, _REQUIRED, _OPTIONAL)
    if table.cells.empty:
        raise InputError("The table has no rows. Give a row for each arm and seed or item.")
    columns = {name: _labels(table, name) for name in (*_OPTIONAL, "arm", "role")}
    columns["value"] = pd.Series(to_numbers(table, "value", decimal))
    evidence = pd.DataFrame(columns)[schema().names]
    _check_roles(evidence, table)
    notes = list(table.notes)
    if evidence["split"].nunique() == 1:
        evidence["split"] = "test"
    judged = evidence[evidence["split"] == "test"]
    if judged.empty:
        raise InputError(f"{table.source} has several splits and none named test. Name one so.")
    if len(judged) < len(evidence):
        notes.append(f"Only the test split was judged: {len(judged)} of {len(evidence)} rows.")
    _check_units(judged, table)
    return evidence, notes


def _labels(table: Table, name: str) -> pd.Series:
    """A column of labels. Seeds and draws are integers if they all can be, and otherwise text."""
    counted = name in ("seed", "draw")
    if name not in table.cells:
        kind = "Int64" if counted else "string"
        return pd.Series(_DEFAULTS.get(name), index=range(len(table.cells)), dtype=kind)
    codes, distinct = table.cells[name].factorize()
    texts = [_text(each) for each in distinct.tolist()]
    if name in ("role", "split"):
        texts = [text.casefold() for text in texts]
    if counted:
        texts = ["" if text.casefold() in _NO_NUMBER else text for text in texts]
        whole = [text.partition(",")[0] if text.endswith(",0") else text for text in texts]
        whole = [text.removesuffix(".0") for text in whole]
        if all(not text or (text.isdecimal() and len(text) < 19) for text in whole):
            numbers = pd.array([int(text) if text else None for text in whole], dtype="Int64")
            return pd.Series(numbers.take(codes, allow_fill=True))
    labels = pd.array([text or None for text in texts], dtype="string")
    column = pd.Series(labels.take(codes, allow_fill=True))
    if name in _DEFAULTS and column.isna().all():
        return column.fillna(_DEFAULTS[name])
    if name not in _UNITS and column.isna().any():
        fix = "Fill it in on every row."
        if name == "role" and table.separator is None:
            fix = (
                "pandas reads the word 'null' as missing: pass the file's path, or read it with "
                "keep_default_na=False."
            )
        raise InputError(f"{table.place(int(column.isna().argmax()))}: the {name} is empty. {fix}")
    return column


def _text(label: object) -> str:
    whole = isinstance(label, float) and label.is_integer()
    return f"{label:.0f}" if whole else unicodedata.normalize("NFC", str(label).strip())


def _check_roles(evidence: pd.DataFrame, table: Table) -> None:
    firsts = evidence[["arm", "role"]].drop_duplicates()
    for row, arm, role in firsts.itertuples():
        if role not in set(Role):
            raise InputError(f"{table.place(row)}: '{role}' is no role. Use {', '.join(Role)}.")
        if row != firsts.index[firsts["arm"] == arm][0]:
            raise InputError(
                f"{table.place(row)}: the arm '{arm}' has a second role, {role}. Give each arm "
                "one role, or use two names."
            )


def _check_units(judged: pd.DataFrame, table: Table) -> None:
    arm = ["stratum", "metric", "arm"]
    labelled = judged[list(_UNITS)].notna()
    somewhere = labelled.groupby([judged[name] for name in arm], sort=False).transform("any")
    for unit in _UNITS:
        blank = somewhere[unit] & ~labelled[unit]
        if blank.any():
            row = blank.idxmax()
            raise InputError(
                f"{table.place(row)}: the {unit} is empty, though other rows of the arm "
                f"'{judged.at[row, 'arm']}' have one. Fill it in."
            )
    # With no unit at all, rows are independent replicates. With one, a repeat is unexplained.
    repeats = judged.duplicated([*arm, *_UNITS]) & np.asarray(labelled.any(axis=1))
    if repeats.any():
        row = repeats.idxmax()
        units = ", ".join(f"{u} {judged.at[row, u]}" for u in _UNITS if labelled.at[row, u])
        raise InputError(
            f"{table.place(row)}: a duplicate row for the arm '{judged.at[row, 'arm']}', {units}. "
            "Remove it, or tell the rows apart in a seed, item, draw or stratum column."
        )
