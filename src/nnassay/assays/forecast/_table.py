"""Checks a table of forecasts beside measured gaps, and makes evidence of it."""

import os

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nnassay._errors import InputError
from nnassay.assays.forecast._claims import BASELINE, PREDICTORS, TRUTH, cell_name
from nnassay.assays.forecast._config import CalibrationConfig
from nnassay.data import Table, load_table, to_numbers
from nnassay.evidence import Role, schema

MAX_PREDICTORS = 40
MAX_VALUES = 10_000_000
MAX_RESAMPLED = 50_000_000
"""Of bootstrap samples times initializations."""

_KEYS = ["depth", "width", "init_seed"]
_REQUIRED = (*_KEYS, TRUTH.name)
_GAPS = ("*_gap",)
_LARGEST_GAP = 1e100
_COLUMNS = schema(depth=int, width=int).names


def evidence_from(
    rows: pd.DataFrame | str | os.PathLike[str], config: CalibrationConfig
) -> tuple[pd.DataFrame, list[str]]:
    """A row for each gap, with the arms in the order that reports show them; and notes."""
    table = load_table(rows, _REQUIRED, _GAPS)
    roles = _roles(table, config.baseline)
    columns = {key: _whole(table, key, config) for key in _KEYS}
    wide = pd.DataFrame(columns | {arm: _gaps(table, arm, config) for arm in roles})
    # Sorted, so that the order of the rows changes no digit and no resample.
    wide = wide.sort_values(list(wide.columns), ignore_index=True)
    clusters = len(wide.drop_duplicates(_KEYS))
    if config.interval == "bootstrap" and clusters * config.bootstrap_samples > MAX_RESAMPLED:
        raise InputError(
            f"{config.bootstrap_samples:,} resamples of {clusters:,} initializations are past the "
            f"limit of {MAX_RESAMPLED:,} draws. Use the default interval, or fewer resamples."
        )
    notes = list(table.notes)
    if repeats := int(wide.duplicated().sum()):
        notes.append(f"{repeats:,} row(s) repeat another in every column used, and were kept.")
    codes, cells = pd.MultiIndex.from_frame(wide[_KEYS[:2]]).factorize()
    keys = wide[_KEYS].rename(columns={"init_seed": "seed"})
    names = pd.array([cell_name(*cell) for cell in cells], dtype="string")
    keys = keys.assign(split="test", stratum=names.take(codes), draw=wide.index, metric="gap")
    arms = [keys.assign(arm=arm, role=role.value, value=wide[arm]) for arm, role in roles.items()]
    return pd.concat(arms, ignore_index=True).reindex(columns=_COLUMNS), notes


def _roles(table: Table, baseline: str | None) -> dict[str, Role]:
    names = [name for name in table.cells if name not in _REQUIRED]
    if not 1 <= len(names) <= MAX_PREDICTORS:
        raise InputError(
            f"{table.source} has {len(names)} predictors. Give 1 to {MAX_PREDICTORS} columns "
            f"whose names end in _gap, beside {TRUTH.name}."
        )
    if not 0 < len(table.cells) * (len(names) + 1) <= MAX_VALUES:
        raise InputError(
            f"{table.source} has {len(table.cells):,} rows of {len(names) + 1} gaps. Give at "
            f"least one row, and at most {MAX_VALUES:,} gaps."
        )
    if baseline is not None and baseline.casefold() not in names:
        raise InputError(f"There is no predictor '{baseline}'. Use {', '.join(names)}.")
    chosen = (baseline or BASELINE.name).casefold()
    known = [arm.name for arm in PREDICTORS if arm.name in names]
    ordered = sorted([*known, *sorted({*names} - {*known})], key=lambda name: name == chosen)
    roles = {name: Role.BASELINE if name == chosen else Role.TREATMENT for name in ordered}
    return roles | {TRUTH.name: Role(TRUTH.role)}


def _whole(table: Table, column: str, config: CalibrationConfig) -> NDArray[np.int64]:
    numbers = to_numbers(table, column, config.decimal)
    if column == "init_seed" and np.abs(numbers).max() >= 2**53:
        # A float cannot tell such seeds apart, and a seed is only a label.
        return table.cells[column].astype(str).factorize(sort=True)[0]
    if (odd := (numbers != numbers.round()) | (np.abs(numbers) >= 2**53)).any():
        row = int(odd.argmax())
        raise InputError(
            f"{table.place(row)}: the {column} is {numbers[row]:g}. Give a whole number."
        )
    return numbers.astype(np.int64)


def _gaps(table: Table, column: str, config: CalibrationConfig) -> NDArray[np.float64]:
    numbers = to_numbers(table, column, config.decimal)
    if (huge := np.abs(numbers) > _LARGEST_GAP).any():
        row = int(huge.argmax())
        raise InputError(
            f"{table.place(row)}: the {column} is {numbers[row]:g}, so that run or rollout "
            "diverged. Forecast fewer steps, or lower the rate."
        )
    return numbers
