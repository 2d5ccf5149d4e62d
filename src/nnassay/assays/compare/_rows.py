"""Checks that a long table's labels describe its design, and makes evidence of it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal
from functools import reduce

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nnassay._errors import InputError
from nnassay.assays.compare._claims import CompareConfig, Design, picked, some, typed
from nnassay.assays.compare._inputs import LABELS, STEPS, SUMMARY, LongTable
from nnassay.assays.compare._warnings import STATES, unfinished, warnings_for
from nnassay.data import column_key
from nnassay.evidence import Role, schema
from nnassay.report import listed

Codes = NDArray[np.intp]

_UNITS = ("seed", "item", "draw", "repeat")
_ARM = ["stratum", "metric", "arm"]
_DEFAULTS = {"stratum": "all", "metric": "value", "split": "test"}
# How R and pandas write a missing number. An item may well be called "NA".
_NO_NUMBER = {"na", "n/a", "nan", "none", "null", "<na>", "-"}
_NUMBER = re.compile(r"[+-]?(\d{1,40}([.,]\d{0,40})?|[.,]\d{1,40})(e[+-]?\d{1,2})?", re.I | re.A)
_RUNS = re.compile(r"(.*[_/])?(run|checkpoint|ckpt|model|fold|trial|replicate)s?(_(id|name))?")
# A column groups rows once a row's group has this mean size, which chance ties stay below.
_CROWDED = {"row": 1.5, "item": 1.5, "seed": 2, "cluster": 2}


def evidence_from(long: LongTable, config: CompareConfig) -> tuple[pd.DataFrame, Design, list[str]]:
    """The evidence, its design, and notes on how the table was read."""
    optional = [name for name in ("cluster", "repeat") if name in long.cells]
    evidence = pd.DataFrame({"arm": _labels(long, "arm"), "value": long.cells["value"]})
    for name in [*(each for each in schema().names if each in LABELS), *optional]:
        if name not in ("arm", "role"):
            evidence[name] = _labels(long, name)
    for name in ("item", "seed", *optional):
        if (column := getattr(config, name)) and evidence[name].isna().all():
            raise InputError(f"'{column}' is empty throughout. Fill it in, or leave out --{name}.")
    _check_summaries(evidence, long, overall=config.overall)
    evidence["role"] = _roles(evidence["arm"], long, config)
    evidence = evidence[[*schema().names, *optional]]
    if config.metric:
        wanted = picked(evidence["metric"].unique().tolist(), config.metric)
        evidence = evidence[evidence["metric"].isin(wanted)].copy()
    notes = list(long.notes)
    unused = [*long.others.columns, *long.scores]
    if "role" in long.cells and config.baseline + config.null + config.treatment:
        notes.append("The roles come from the flags, and the column 'role' was not used.")
    if unused:
        notes.append(f"These columns were not used: {', '.join(unused)}.")
    if len(splits := evidence["split"].unique()) == 1:
        notes += (
            [f"The only split is '{splits[0]}', so it was judged."] if splits[0] != "test" else []
        )
        evidence["split"] = "test"
    if config.nested and _recur_in_clusters(evidence):
        _check_filled(evidence, "cluster", long)
        evidence["item"] = (evidence["cluster"] + "/").fillna("") + evidence["item"]
    judged = evidence[evidence["split"] == "test"]
    if judged.empty:
        raise InputError(f"The splits are {listed(splits)}, and none is named test. Name one so.")
    if len(judged) < len(evidence):
        notes.append(f"Only the test split was judged: {len(judged)} of {len(evidence)} rows.")
    design = _design(judged, long, config)
    if design.crossed:
        notes.append(
            "Items of one name in several clusters were taken as one item, as a question is under "
            "several templates. If the items are only numbered afresh in each cluster, add "
            "--nested, which gives a narrower interval."
        )
    if design.may_share_items and "cluster" not in judged and judged["item"].notna().any():
        notes.append(
            "The overall interval takes items of one name in two strata for different items. If "
            "they are the same, as under several prompts, name their column with --cluster."
        )
    _check_units(judged, long, crossed=design.crossed)
    _check_unused_columns(judged, long, overall=config.overall)
    return evidence.reset_index(drop=True), design, [*notes, *warnings_for(judged, long)]


def _design(judged: pd.DataFrame, long: LongTable, config: CompareConfig) -> Design:
    steps = False
    if "repeat" in judged and long.tables:
        # Under any other name, a run's repeats are steps if the arm's other runs have them too.
        of_runs = judged["item"].isna().all() and "cluster" not in judged
        recur = not _determines(
            _joint(*_codes(judged, [*_ARM, "repeat"])), *_codes(judged, ["seed"])
        )
        steps = bool(STEPS.fullmatch(column_key(config.repeat or "")) or (of_runs and recur))
    may_share = config.overall and not config.nested and _may_share_items(judged)
    return Design(_recur_in_clusters(judged), steps, may_share, long.lower_is_better, long.wide)


def _labels(long: LongTable, name: str) -> pd.Series:
    """A column of labels. Seeds and draws are integers if they all can be, and otherwise text."""
    counted = name in ("seed", "draw")
    if name not in long.cells:
        kind = "Int64" if counted else "string"
        return pd.Series(_DEFAULTS.get(name), index=long.cells.index, dtype=kind)
    codes, distinct = long.cells[name].factorize()
    texts = [_text(each) for each in distinct.tolist()]
    if name in ("role", "split"):
        texts = [text.casefold() for text in texts]
    if counted or name in ("cluster", "repeat"):
        texts = ["" if text.casefold() in _NO_NUMBER else text for text in texts]
    if name != "arm":
        texts = _equal_numbers_joined(texts, codes, long.cells["arm"])
    if counted:
        whole = [text.removesuffix(",0").removesuffix(".0") for text in texts]
        if all(not text or (text.isdecimal() and len(text) < 19) for text in whole):
            numbers = pd.array([int(text) if text else None for text in whole], dtype="Int64")
            return pd.Series(numbers.take(codes, allow_fill=True))
    labels = pd.array([text or None for text in texts], dtype="string")
    column = pd.Series(labels.take(codes, allow_fill=True))
    if name in _DEFAULTS and column.isna().all():
        return column.fillna(_DEFAULTS[name])
    if name not in (*_UNITS, "cluster") and column.isna().any():
        fix = "Fill it in on every row."
        if name == "role" and long.tables[0].separator is None:
            fix = (
                "pandas reads the word 'null' as missing: pass the file's path, or read it with "
                "keep_default_na=False."
            )
        raise InputError(f"{long.place(int(column.isna().argmax()))}: the {name} is empty. {fix}")
    return column


def _text(label: object) -> str:
    whole = isinstance(label, float) and label.is_integer()
    text = f"{label:.0f}" if whole else str(label).replace("\N{NO-BREAK SPACE}", " ")
    return unicodedata.normalize("NFC", text.strip())


def _same(text: str) -> object:
    """Equal for the spellings of one number."""
    return Decimal(text.replace(",", ".")) if _NUMBER.fullmatch(text) else text


def _equal_numbers_joined(texts: list[str], codes: Codes, arms: pd.Series) -> list[str]:
    """`1.0` in one arm is `1` in another. But an arm with both `1.1` and `1.10` has two labels."""
    spellings = defaultdict(set)
    for text in texts:
        spellings[_same(text)].add(text)
    if all(len(own) == 1 for own in spellings.values()):
        return texts
    joined = [min(spellings[_same(text)], key=lambda each: (len(each), each)) for text in texts]
    own, same = (pd.factorize(np.array([*each, ""], object))[0][codes] for each in (texts, joined))
    arm = arms.factorize()[0]
    return joined if _determines(_joint(arm, same), own) else texts


def _roles(arms: pd.Series, long: LongTable, config: CompareConfig) -> pd.Series:
    """From the flags if any names an arm, else from the role column, else the first input."""
    found = arms.unique().tolist()
    named = {Role.BASELINE: config.baseline, Role.NULL: config.null}
    if "role" in long.cells and not any((*named.values(), config.treatment)):
        roles = _labels(long, "role")
        _check_roles(arms, roles, long)
        return roles
    if not any(named.values()) and not long.first:
        raise InputError(
            f"There is no column 'role', and no baseline is named. Name one of "
            f"{some(found)} with --baseline."
        )
    named[Role.BASELINE] = config.baseline or tuple(map(_text, long.first))
    given: dict[str, str] = {}
    for role, names in (named | {Role.TREATMENT: config.treatment}).items():
        for name in map(_text, names):
            alike = [arm for arm in found if _same(arm.casefold()) == _same(name.casefold())]
            if name not in found and len(alike) != 1:
                raise InputError(f"There is no arm '{name}'. Use one of {some(found)}.")
            if given.setdefault(name if name in found else alike[0], role.value) != role:
                raise InputError(f"The arm '{name}' is given two roles. Give each arm one.")
    rest = Role.DIAGNOSTIC if config.treatment else Role.TREATMENT
    return arms.map({arm: given.get(arm, rest.value) for arm in found}).astype("string")


def _check_roles(arms: pd.Series, roles: pd.Series, long: LongTable) -> None:
    firsts = pd.DataFrame({"arm": arms, "role": roles}).drop_duplicates()
    for row, arm, role, again in firsts.assign(again=firsts["arm"].duplicated()).itertuples():
        if role not in set(Role):
            raise InputError(f"{long.place(row)}: '{role}' is no role. Use {', '.join(Role)}.")
        if again:
            raise InputError(
                f"{long.place(row)}: the arm '{arm}' has a second role, {role}. Give each arm "
                "one role, or use two names."
            )


def _recur_in_clusters(rows: pd.DataFrame) -> bool:
    """Whether an arm has an item of one name in several clusters."""
    if "cluster" not in rows or (rows := rows.dropna(subset="item")).empty:
        return False
    return not _determines(
        _joint(*_codes(rows, ["split", *_ARM, "item"])), *_codes(rows, ["cluster"])
    )


def _check_summaries(evidence: pd.DataFrame, long: LongTable, *, overall: bool) -> None:
    """A seed called "mean" is none. An item may well be called so."""
    for name in ("seed", "repeat", *(["stratum"] if overall and long.tables else [])):
        labels = evidence[name].dropna().drop_duplicates() if name in evidence else {}
        for row, label in labels.items():
            if SUMMARY.fullmatch(str(label)):
                raise InputError(
                    f"{long.place(row)}: the {name} '{label}' seems to sum up other rows, which "
                    "would count twice. Remove its rows."
                )


def _may_share_items(judged: pd.DataFrame) -> bool:
    if judged[[unit for unit in (*_UNITS, "cluster") if unit in judged]].isna().all(axis=1).any():
        return True
    rows = judged.dropna(subset="item")
    return not rows.empty and not _determines(*_codes(rows, ["item", "stratum"]))


def _check_filled(rows: pd.DataFrame, unit: str, long: LongTable) -> None:
    arm, labelled = _joint(*_codes(rows, ["split", *_ARM])), rows[unit].notna()
    if (blank := (np.bincount(arm, labelled) > 0)[arm] & ~labelled).any():
        row = blank.idxmax()
        raise InputError(
            f"{long.place(row)}: the {unit} is empty, though other rows of the arm "
            f"'{rows.at[row, 'arm']}' have one. Fill it in."
        )


def _check_units(judged: pd.DataFrame, long: LongTable, *, crossed: bool) -> None:
    units = [unit for unit in (*_UNITS, *(["cluster"] if crossed else [])) if unit in judged]
    arm, labelled = _joint(*_codes(judged, _ARM)), judged[units].notna()
    for unit in units:
        if labelled[unit].nunique() > 1:
            _check_filled(judged, unit, long)
    # With no unit at all, rows are independent replicates. With one, a repeat is unexplained.
    cell = _joint(arm, *_codes(judged, units))
    repeats = pd.Series(cell, judged.index).duplicated() & labelled.any(axis=1)
    if "cluster" in judged:
        repeats &= labelled["item"] | judged["cluster"].isna()
    if repeats.any():
        row = repeats.idxmax()
        labels = ", ".join(f"{u} {judged.at[row, u]}" for u in units if labelled.at[row, u])
        fix = "Remove it, or tell the rows apart in a seed, item, repeat, draw or stratum column."
        others = long.others.loc[judged.index]
        telling = [c for c in others if not _determines(cell, others[c].factorize()[0])]
        if telling := sorted(telling, key=lambda name: others[name].nunique()):
            fix = f"The column '{telling[0]}' tells such rows apart. {_what_is(telling[0])}."
        raise InputError(
            f"{long.place(row)}: a duplicate row for the arm '{judged.at[row, 'arm']}', {labels}. "
            f"{fix}"
        )


def _check_unused_columns(judged: pd.DataFrame, long: LongTable, *, overall: bool) -> None:
    """Refuses a column by which rows that would count as independent may not be so."""
    if long.others.empty:
        return
    scope = _joint(*_codes(judged, _ARM[:2]))
    arm, alike = _joint(scope, *_codes(judged, ["arm"])), _joint(*_codes(judged, _ARM[1:]))
    units = [unit for unit in (*_UNITS, "cluster") if unit in judged]
    bare = judged[units].isna().all(axis=1).to_numpy()
    named = [unit for unit in ("seed", "item") if judged[unit].notna().any()]
    if "cluster" in judged and judged["cluster"].notna().any():
        named = [*(unit for unit in named if unit != "item"), "cluster"]
    for name in long.others:
        cells = long.others[name].loc[judged.index]
        # A state that only tells which values are lost says nothing of the others.
        lost = judged["value"].isna() & (name in STATES)
        column = cells.mask(cells.isin([""]) | lost).factorize()[0]
        firsts = np.unique(_joint(arm, column), return_index=True)[1]
        varies = (np.bincount(arm[firsts], column[firsts] >= 0) > 1)[arm] & (column >= 0)
        own, fault = varies & bare, None
        if STEPS.fullmatch(name) and (own.any() or ("row" in long.cells and varies.any())):
            fault = "seems to number the steps of a run"
        elif own.any() and _crowding(_joint(arm[own], column[own])) >= _CROWDED["row"]:
            fault = "groups an arm's rows"
        elif own.any() and _recurrence(scope[own], arm[own], column[own]) >= 0.5:
            fault = "has labels that recur across arms"
        elif overall and own.any() and _recurrence(alike[own], arm[own], column[own]) >= 0.5:
            fault = "has labels that recur across strata"
        elif "cluster" in named and _names_items(judged[varies], arm[varies], column[varies]):
            fault = "seems to name the same items in several clusters"
        # Runs may hide behind clusters too, which do not nest in them.
        for unit in dict.fromkeys([*named, *(["item"] if _RUNS.fullmatch(name) else [])]):
            labels = judged[unit].factorize()[0]
            own = (labels >= 0) & (column >= 0)
            codes = [each[own] for each in (scope, arm, labels, column)]
            if varies[own].any() and _groups_unit(codes, varies[own], unit, name):
                fault = f"groups an arm's {unit}s"
        if fault and (said := unfinished(cells[~lost])):
            raise InputError(f"{said} Otherwise add --ignore {typed(name)}.")
        if fault:
            raise InputError(
                f"The column '{name}' {fault}, so the rows may not be independent. "
                f"{_what_is(name)}; or, if it has no bearing, --ignore {typed(name)}."
            )


def _names_items(rows: pd.DataFrame, arm: Codes, column: Codes) -> bool:
    """Whether each of many clusters has each label once, for an item that is named otherwise."""
    if rows.empty:
        return False
    cluster, item = _codes(rows, ["cluster", "item"])
    held = _joint(arm, item) if item.min() >= 0 else np.arange(len(rows))
    firsts = np.unique(held, return_index=True)[1]
    return (
        _determines(held, column)
        and _determines(_joint(arm, cluster, column), held)
        and _crowding(_joint(arm[firsts], cluster[firsts])) >= _CROWDED["cluster"]
        and _crowding(_joint(arm[firsts], column[firsts])) >= _CROWDED["cluster"]
    )


def _groups_unit(codes: Sequence[Codes], varies: NDArray[np.bool_], unit: str, name: str) -> bool:
    """A passage or a run does. A model's answer does not, since arms differ in it item by item.

    Args:
        codes: Each row's scope, arm, label of the unit, and label in the column.
        varies: The rows of the arms in which the column has several labels.
    """
    scope, arm, labels, column = codes
    held = _joint(arm, labels)
    # Seeds are few, and a column such as a run's duration groups them by chance.
    arms_own = _RUNS.fullmatch(name) or (unit != "seed" and not _recurrence(scope, arm, column))
    is_design = _determines(_joint(scope, labels), column) or (
        bool(arms_own) and _determines(held, column)
    )
    firsts = np.unique(held, return_index=True)[1]
    firsts = firsts[varies[firsts]]
    return is_design and _crowding(_joint(arm[firsts], column[firsts])) >= _CROWDED[unit]


def _what_is(column: str) -> str:
    name = typed(column)
    return (
        f"Say what it is: --seed {name} for training runs, --item {name} for test items, "
        f"--cluster {name} for items that belong together, --repeat {name} for the steps of a run "
        f"or several answers to an item, --stratum {name} to judge each apart"
    )


def _codes(rows: pd.DataFrame, names: Sequence[str]) -> list[Codes]:
    return [rows[name].factorize()[0] for name in names]


def _joint(*codes: Codes) -> Codes:
    """A code from 0 for each combination that occurs. A blank, which is -1, is a label too."""
    return reduce(lambda so_far, own: pd.factorize(so_far * (own.max() + 2) + own + 1)[0], codes)


def _determines(joint: Codes, column: Codes) -> bool:
    """Whether rows with one code always have one label."""
    return bool(_joint(joint, column).max() == joint.max())


def _crowding(joint: Codes) -> float:
    """The mean size of a row's group."""
    return float(np.bincount(joint)[joint].mean())


def _recurrence(scope: Codes, arm: Codes, column: Codes) -> float:
    """The share of rows whose label another arm has too."""
    label, own = _joint(scope, column), _joint(arm, column)
    return float((np.bincount(label)[label] > np.bincount(own)[own]).mean())
