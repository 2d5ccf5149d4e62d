"""Brings each form of input to one long table: logs, a file or a column for each arm, or rows."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from nnassay._errors import InputError
from nnassay.assays.compare._claims import LARGEST, CompareConfig, some
from nnassay.data import Table, column_key, load_table, path_of, to_numbers
from nnassay.data.logs import Log, files_under, read_logs
from nnassay.report import counted, listed

Source: TypeAlias = pd.DataFrame | str | os.PathLike[str]
Rows: TypeAlias = Source | Sequence[Source] | Mapping[str, Source]

LABELS = ("arm", "role", "seed", "item", "draw", "stratum", "metric", "split", "cluster", "repeat")
SUMMARY = re.compile(r"\s*((grand )?total|sum|mean|average|avg|median|std|sd)\W*", re.I)
STEPS = re.compile(r"(.*[_/])?(epoch|(time)?step|iteration|iter|checkpoint)s?(_num|_idx)?")
_FLAGGED = ("arm", "value", "item", "seed", "cluster", "repeat", "stratum")
_TABLE_FILE = re.compile(r"\.(csv|tsv|jsonl?|ndjson|parquet|xlsx)(\.(gz|bz2|xz))?$", re.I)
_DATED = re.compile(r"\d{4}-\d\d-\d\dT")
_HOW_TO_NAME = (
    "Or say which they are: --arm COL --value COL --baseline NAME, or for a column for each arm, "
    "--baseline COL --treatment COL."
)


class _NoSuchColumnError(InputError):
    """The table may have another shape than the one that was tried."""


@dataclass(frozen=True)
class LongTable:
    """A row for each value, with labels as the user wrote them.

    Attributes:
        cells: `value`, and those of `LABELS` that the input has.
        others: The columns that were given no meaning.
        tables: Where the rows came from, in their order.
        first: The arms of the first of several inputs, which are the baseline by default.
        lower_is_better: The metrics that a log marks so.
        wide: The columns of scores, where there is one for each arm.
        scores: Likewise, those of arms that were not chosen.
    """

    cells: pd.DataFrame
    others: pd.DataFrame
    tables: Sequence[Table]
    notes: Sequence[str] = ()
    first: Sequence[object] = ()
    lower_is_better: frozenset[str] = frozenset()
    wide: Sequence[str] = ()
    scores: Sequence[str] = ()

    def place(self, row: int) -> str:
        """Where a row is, in the user's terms."""
        for table in self.tables:
            if row < len(table.cells):
                return table.place(row)
            row -= len(table.cells)
        return "The logs"


def long_table(rows: Rows, config: CompareConfig) -> LongTable:
    """The rows of any form of input, with their labels not yet checked."""
    long = _of_any_form(rows, config)
    found = [*dict.fromkeys(name for table in long.tables for name in table.cells)]
    used = [*(getattr(config, name) for name in _FLAGGED), *long.wide]
    used += [name for name in ("arm", "value") if not (getattr(config, name) or long.wide)]
    for name in config.ignore:
        if column_key(name) not in found:
            raise InputError(f"There is no column '{name}' to ignore. Use one of {some(found)}.")
        if column_key(name) in map(column_key, filter(None, used)):
            raise InputError(f"The column '{name}' is in use, and cannot be ignored as well.")
    if (huge := long.cells["value"].abs().between(LARGEST, np.inf, "neither")).any():
        raise InputError(
            f"{long.place(int(huge.argmax()))}: the value {long.cells['value'][huge].iloc[0]:g} is "
            "too large to average. If that run diverged, blank it and add --missing worst."
        )
    return long


def _of_any_form(rows: Rows, config: CompareConfig) -> LongTable:
    sources, given = _sources(rows)
    fields = {name: getattr(config, name) for name in ("item", "cluster", "stratum")}
    fields = {column: name for column, name in fields.items() if name}
    logs = [read_logs(each, fields) if isinstance(each, Path) else [] for each in sources]
    if all(logs):
        return _of_logs(sources, given, logs, config)
    if any(logs):
        other = next(each for each, own in zip(sources, logs, strict=True) if not own)
        raise InputError(
            f"{other if isinstance(other, Path) else 'A table'} holds no log of "
            "lm-evaluation-harness or Inspect, and another input does. Check the path, and give "
            "every arm in the same form."
        )
    if len(sources) > 1:
        return _of_arms(sources, given or _names(sources, [None] * len(sources)), config)
    value = config.value or "value"
    try:
        tables = _tables(sources[0], [config.arm or "arm", value], config, _HOW_TO_NAME)
    except _NoSuchColumnError:
        if config.arm or config.value or not (config.baseline + config.null and config.treatment):
            raise
        arms = [*dict.fromkeys((*config.baseline, *config.null, *config.treatment))]
        tables = _tables(sources[0], arms, config, _HOW_TO_NAME)
        parts = [part for table in tables for part in _melted(table, arms, config)]
        return replace(_joined(parts), wide=arms)
    return _joined([_part(table, config, value) for table in tables])


def _sources(rows: Rows) -> tuple[list[Any], list[str] | None]:
    """Each input, and the names that the user gave them. Records or columns are one input."""
    several: Any = list(rows.values()) if isinstance(rows, Mapping) else rows
    kinds = (pd.DataFrame, str, os.PathLike)
    is_list = isinstance(several, list | tuple) and several
    if not is_list or not all(isinstance(each, kinds) for each in several):
        return [path_of(rows) if isinstance(rows, str | os.PathLike) else rows], None
    sources = [each if isinstance(each, pd.DataFrame) else path_of(each) for each in several]
    paths = Counter(each.resolve() for each in sources if isinstance(each, Path))
    if twice := [path for path, count in paths.items() if count > 1]:
        raise InputError(f"{twice[0]} is given twice. Give each arm its own file or folder.")
    return sources, [*map(str, rows)] if isinstance(rows, Mapping) else None


def _names(sources: Sequence[Any], models: Sequence[str | None]) -> list[str]:
    """The shortest names that tell the inputs apart. A dated file is better known by its model."""
    if not all(isinstance(each, Path) for each in sources):
        return [f"table {place + 1}" for place in range(len(sources))]
    whole = [each.absolute() for each in sources]
    stems = [re.sub(r"\.eval$", "", _TABLE_FILE.sub("", each.name)) for each in whole]
    undated = [None if _DATED.search(stem) else stem for stem in stems]
    for names in (undated, models, [each.parent.name for each in whole], stems):
        if all(names) and len(set(names)) == len(names):
            return [*map(str, names)]
    return [*map(str, sources)]


def _tables(source: Any, required: list[str], config: CompareConfig, hint: str) -> list[Table]:
    """A folder's tables get the column `file`, for the user to say what a file is."""
    named = [getattr(config, name) for name in _FLAGGED]
    if isinstance(source, Path) and source.is_dir():
        files = [each for each in files_under(source) if _TABLE_FILE.search(each.name)]
        if not files:
            raise InputError(f"{source} holds no table and no log. Check the path.")
        unnamed = {name: None for name in _FLAGGED if getattr(config, name) == "file"}
        tables, required = [], [name for name in required if name != "file"]
        for file in files:
            (table,) = _tables(file, required, config.model_copy(update=unnamed), hint)
            name = _TABLE_FILE.sub("", file.relative_to(source).as_posix())
            tables.append(replace(table, cells=table.cells.assign(file=name)))
        return tables
    try:
        table = load_table(
            source, [*dict.fromkeys([*required, *filter(None, named)])], [*LABELS, "*"]
        )
    except InputError as error:
        if " has no column " in str(error):
            raise _NoSuchColumnError(f"{error} {hint}") from None
        raise
    if table.cells.empty:
        raise InputError("The table has no rows. Give a row for each arm and seed or item.")
    return [table]


def _part(table: Table, config: CompareConfig, value: str, arms: Sequence[str] = ()) -> LongTable:
    """One table's rows with the values in this column. `arms` are columns of values too."""
    flagged = {name: column_key(own) for name in _FLAGGED if (own := getattr(config, name))}
    if len(set(flagged.values())) < len(flagged):
        column = Counter(flagged.values()).most_common(1)[0][0]
        raise InputError(f"The column '{column}' is named by two flags. Give it one meaning.")
    taken = {*flagged.values(), *map(column_key, (value, *arms, *config.ignore))}
    columns = {name: name for name in LABELS if name in table.cells and name not in taken} | flagged
    if "repeat" not in flagged and not {"seed", "item"} & columns.keys():
        columns.pop("repeat", None)  # Alone, the word may as well mean a seed.
    cells = pd.DataFrame({name: table.cells[key].array for name, key in columns.items()})
    try:
        blanks = config.missing is not None
        cells["value"] = to_numbers(table, column_key(value), config.decimal, blanks=blanks)
    except InputError as error:
        lost = re.search(r"is (empty|'-?(nan|inf|na|n/a|none|null)')", str(error), re.I)
        advice = " If it is lost, --missing worst fills it in against the claim." if lost else ""
        raise InputError(f"{error}{advice}") from None
    _check_last_rows(table, cells["value"])
    if config.value and "metric" not in cells:
        cells["metric"] = config.value
    unused = [name for name in table.cells if name not in {*taken, *columns.values()}]
    return LongTable(cells, table.cells[unused].reset_index(drop=True), [table], table.notes)


def _check_last_rows(table: Table, values: pd.Series) -> None:
    """Refuses a spreadsheet's total or mean: a row that is called so, and is so."""
    for row in range(max(len(values) - 4, 2), len(values)):
        if any(SUMMARY.fullmatch(str(cell)) for cell in table.cells.iloc[row]):
            summaries = values[:row].agg(["sum", "mean"])
            if values[:row].nunique() > 1 and np.isclose(summaries, values[row], rtol=0.01).any():
                raise InputError(
                    f"{table.place(row)} holds the total or mean of the rows above. Remove it."
                )


def _joined(parts: Sequence[LongTable]) -> LongTable:
    return LongTable(
        pd.concat([part.cells for part in parts], ignore_index=True),
        pd.concat([part.others for part in parts], ignore_index=True),
        [table for part in parts for table in part.tables],
        [*dict.fromkeys(note for part in parts for note in part.notes)],
        scores=[*dict.fromkeys(name for part in parts for name in part.scores)],
    )


def _melted(table: Table, arms: Sequence[str], config: CompareConfig) -> list[LongTable]:
    """A column for each arm. Its rows are items, unless a column says what they are."""
    parts = [_part(table, config, name, arms) for name in arms]
    # The scores of arms that were not chosen say nothing of the design.
    like = parts[0].cells["value"].dropna()
    scores = [each for each in parts[0].others if _holds_scores(table, each, like)]
    for place, (name, part) in enumerate(zip(arms, parts, strict=True)):
        cells = part.cells.assign(arm=name)
        if not {"seed", "item", "repeat"}.intersection(cells):
            cells["row"] = cells["item"] = np.arange(1, len(cells) + 1)
        others = part.others.drop(columns=scores)
        parts[place] = replace(part, cells=cells, others=others, scores=scores)
    return parts


def _holds_scores(table: Table, column: str, like: pd.Series) -> bool:
    """Whether a column is like an arm's, and not like a step, a temperature or a learning rate."""
    if STEPS.fullmatch(column):
        return False
    try:
        numbers = pd.Series(to_numbers(table, column, blanks=True)).dropna()
    except InputError:
        return False
    if not (numbers % 1).any():
        return bool(numbers.isin((0, 1)).all() and like.isin((0, 1)).all())
    # A setting has its values in blocks, or equally often, or far fewer of them than a score.
    counts = numbers.value_counts()
    is_regular = counts.nunique() == 1 or (numbers.diff() != 0).sum() == len(counts)
    return not (counts.min() > 1 and (is_regular or 4 * len(counts) <= like.nunique()))


def _of_arms(sources: Sequence[Any], names: Sequence[str], config: CompareConfig) -> LongTable:
    """A file or folder for each arm. Files that name their own arms are only joined."""
    value, hint = config.value or "value", "Or name the column of scores with --value."
    parts = []
    for source, name in zip(sources, names, strict=True):
        tables = _tables(source, [value], config, hint)
        if not isinstance(source, Path):
            tables = [replace(table, source=f"The DataFrame of '{name}'") for table in tables]
        own = _joined([_part(table, config, value) for table in tables])
        parts.append(own if "arm" in own.cells else replace(own, cells=own.cells.assign(arm=name)))
    for name in LABELS:
        has = [name in part.cells for part in parts]
        if name in ("item", "stratum", "metric", "split") and any(has) and not all(has):
            raise InputError(
                f"{parts[has.index(False)].tables[0].source} has no column '{name}', and "
                f"{parts[has.index(True)].tables[0].source} has. Give every file the same columns."
            )
    first = parts[0].cells["arm"].unique().tolist()
    return replace(_joined(parts), first=first if len(first) == 1 else [])


def _of_logs(
    paths: Sequence[Path], given: list[str] | None, logs: list[list[Log]], config: CompareConfig
) -> LongTable:
    if unused := [
        name for name in ("arm", "value", "seed", "repeat", "ignore") if getattr(config, name)
    ]:
        raise InputError(
            f"--{unused[0]} names a column, and logs have none. --metric picks a score."
        )
    arms: dict[str, list[Log]] = {}
    if len(paths) > 1:
        names = given or _names(paths, [own[0].model for own in logs])
        arms = dict(zip(names, logs, strict=True))
    for log in logs[0] if len(paths) == 1 else ():
        arms.setdefault(log.model, []).append(log)
    if len(arms) == 1:
        raise InputError(f"{paths[0]} holds one model's logs. Give a path for each arm.")
    every = [log for own in arms.values() for log in own]
    for own in arms.values():
        _check_logs(own, config)
    notes = [f"{log.path} is cut off: {log.cut_off}." for log in every if log.cut_off]
    # Two prompts or solvers for one data set are two tasks to these tools.
    tasks = [*dict.fromkeys(log.task for log in every)]
    one_task = "/".join(tasks) if len(every) == len(arms) else None
    if one_task and len(tasks) > 1:
        notes.append(f"The tasks {listed(tasks)} were taken as one, since their items pair up.")
    records = [row for log in every for row in log.rows]
    columns = dict.fromkeys(
        ["item", "metric", "value", *(n for log in every for row in log.rows[:1] for n in row)]
    )
    owners = [(arm, one_task or log.task) for arm, own in arms.items() for log in own]
    arm, task = np.array(owners, dtype=object).repeat([len(log.rows) for log in every], axis=0).T
    cells = pd.DataFrame({name: [row.get(name) for row in records] for name in columns})
    cells = cells.astype({"value": float}).assign(arm=arm, task=task)
    notes += [note for log in every for note in log.notes]
    if left_out := sorted({name for log in every for name in log.left_out}):
        notes.append(f"Left out, as they are no mean of a value for each item: {listed(left_out)}.")
    cells = _paired(_common_metrics(cells, config, notes, left_out), every[0].tool, config, notes)
    if "stratum" not in cells:
        cells["stratum"] = cells["task"]
    elif cells["task"].nunique() > 1:
        cells["stratum"] = cells["task"] + "/" + cells["stratum"]
    if cells["repeat"].nunique() < 2:
        del cells["repeat"]
    lower = frozenset(name for log in every for name in log.lower_is_better)
    first = list(arms)[:1] if len(paths) > 1 else []
    return LongTable(cells.drop(columns=["task", "question"]), cells[[]], [], notes, first, lower)


def _check_logs(logs: Sequence[Log], config: CompareConfig) -> None:
    """One arm is one whole run of one model on each task."""
    seen: dict[str, Log] = {}
    for log in logs:
        if log.cut_off and not config.missing:
            raise InputError(
                f"{log.path} is cut off: {log.cut_off}. Run it again, or say what to do about the "
                "missing items with --missing worst or --missing drop."
            )
        rival = logs[0] if log.model != logs[0].model else seen.get(log.task)
        if rival:
            what = "two models" if log.model != rival.model else f"two runs of '{log.task}'"
            raise InputError(
                f"One arm has {what}: {rival.path} and {log.path}. Give the folder, the results "
                "file or the log of one run."
            )
        seen[log.task] = log


def _common_metrics(
    cells: pd.DataFrame, config: CompareConfig, notes: list[str], left_out: Sequence[str]
) -> pd.DataFrame:
    """The rows of the metrics that every arm which ran a task has for it."""
    for name in config.metric:
        if name.removesuffix(",none") in left_out and not (cells["metric"] == name).any():
            raise InputError(f"'{name}' has no value for each item. Pick another --metric.")
    arms = cells.groupby(["task", "metric"])["arm"].transform("nunique")
    common = arms == cells.groupby("task")["arm"].transform("nunique")
    if not common.any():
        found = listed(repr(name) for name in (*cells["metric"].unique(), *left_out))
        raise InputError(
            f"The logs share no metric with a value for each item; they have {found}. Score them "
            "alike, with a metric such as accuracy."
        )
    if not common.all():
        notes.append(
            f"Left out, as some arm lacks them: {listed(cells['metric'][~common].unique())}."
        )
    return cells[common]


def _paired(
    cells: pd.DataFrame, tool: str, config: CompareConfig, notes: list[str]
) -> pd.DataFrame:
    """Every arm gets a row for every item, with NaN where it has no score."""
    keys, arms = ["task", "metric", "item"], pd.DataFrame({"arm": cells["arm"].unique()})
    items = cells.drop_duplicates(keys).drop(columns=["arm", "value"])
    if reworded := int((cells.groupby(["task", "item"])["question"].nunique() > 1).sum()):
        if tool == "Inspect" and not config.item:
            raise InputError(
                f"The logs' items differ: {counted(reworded, 'sample')} of "
                f"{len(items.drop_duplicates(['task', 'item'])):,} have the same id and another "
                "input. Run one version of the task, or pair them all the same with --item id."
            )
        notes.append(f"The arms were given different prompts for {counted(reworded, 'item')}.")
    held = pd.MultiIndex.from_frame(cells[[*keys, "arm"]])
    wanted = items.merge(arms, how="cross")
    lost = wanted[~pd.MultiIndex.from_frame(wanted[[*keys, "arm"]]).isin(held)]
    for task, rows in cells[cells["task"].isin(lost["task"])].groupby("task"):
        own = rows[rows["metric"] == lost["metric"][lost["task"] == task].iloc[0]]
        counts = own.groupby("arm")["item"].nunique().reindex(arms["arm"], fill_value=0)
        shared = int((own.groupby("item")["arm"].nunique() == len(arms)).sum())
        if config.missing == "drop" and not counts.all():
            notes.append(f"The task '{task}' was dropped, as '{counts.idxmin()}' did not run it.")
            cells, lost = cells[cells["task"] != task], lost[lost["task"] != task]
        elif not config.missing or (counts.all() and not shared):
            sizes = listed(f"'{arm}' has {count:,}" for arm, count in counts.items())
            fix = "say what to do with --missing worst or --missing drop"
            if counts.all() and not shared:
                position = "id" if tool == "Inspect" else "doc_id"
                fix = f"if they were only reworded, pair them with --item {position}"
            raise InputError(
                f"The logs' items differ in the task '{task}': {sizes}, and {shared:,} are in all. "
                f"Run one version of the task with the same limit, or {fix}."
            )
    if cells.empty:
        raise InputError("The logs have no task in common. Run the same tasks for every arm.")
    failed = cells[~np.isfinite(cells["value"])].drop_duplicates(["arm", "task", "item", "repeat"])
    if len(failed) and not config.missing:
        arm, task = failed.iloc[0][["arm", "task"]]
        raise InputError(
            f"{counted(len(failed), 'sample')} ended in an error or without a score, the first of "
            f"them for '{arm}' in the task '{task}'. Run them again, or say what to do with "
            "--missing worst or --missing drop."
        )
    return pd.concat([cells, lost], ignore_index=True)
