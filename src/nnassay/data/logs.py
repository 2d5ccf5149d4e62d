"""Reads each item's scores from the logs of lm-evaluation-harness and of Inspect."""

import hashlib
import json
import math
import re
import shlex
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from pydantic_core import from_json

from nnassay._errors import InputError, first_line
from nnassay.data._files import read_text
from nnassay.data._table import MAX_ROWS

_DATE = r"\d{4}-\d\d-\d\dT[\d.-]+?"
_SAMPLES = re.compile(rf"samples_(?P<task>.+)_(?P<date>{_DATE})\.jsonl")
_RESULTS = re.compile(rf".*_(?P<date>{_DATE})\.json")
_STARTS = {
    "samples": re.compile(
        rb'\W*"doc_id".*"(doc|resps|doc_hash)"|(?=.*"doc_id").*"filtered_resps"', re.S
    ),
    "results": re.compile(rb'\W*"results":\s*\{.*?(_stderr,|"alias")', re.S),
    "inspect": re.compile(rb'\W*"version":\s*\d+,\s*"status"'),
}
_NO_METRICS = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter"}
# The harness logs a number for each item here too, but the metric is not their mean.
_NO_MEANS = {"perplexity"}

Record = dict[str, Any]


@dataclass(frozen=True)
class Log:
    """One model's scores on one task.

    Attributes:
        rows: `metric`, `item`, `repeat` and `value`, which is NaN or None if the item failed;
            `question`, a digest of what was asked; and each field that was asked for.
        lower_is_better: The metrics that the log marks so.
        left_out: The metrics that are no mean of a number for each item.
        cut_off: How the log is incomplete, if it is.
    """

    path: Path
    tool: str
    model: str
    task: str
    rows: list[Record]
    lower_is_better: frozenset[str] = frozenset()
    left_out: frozenset[str] = frozenset()
    cut_off: str | None = None
    notes: list[str] = field(default_factory=list)


def read_logs(path: Path, fields: Mapping[str, str]) -> list[Log]:
    """The logs in a file or anywhere in a folder; none if it holds something else.

    Args:
        fields: For a column such as `cluster`, the field of an item's `doc` or `metadata` that
            fills it. `item` replaces the tool's own way of telling items apart.
    """
    files = files_under(path) if path.is_dir() else [path]
    kinds = {each: _kind(each) for each in files}
    results = [each for each in files if kinds[each] == "results"]
    samples = [each for each in files if kinds[each] == "samples"]
    samples += [each for run in results for each in _samples_of(run)]
    read = cache(_results_beside)
    logs = [
        _harness_log(each, fields, read(each.parent, _date_of(each)))
        for each in dict.fromkeys(samples)
    ]
    return logs + [_inspect_log(each, fields) for each in files if kinds[each] == "inspect"]


def files_under(folder: Path) -> list[Path]:
    """At any depth, in order. Hidden files and folders, such as a notebook's copies, are left."""
    found = (each.relative_to(folder) for each in sorted(folder.rglob("*")) if each.is_file())
    return [folder / each for each in found if not any(p.startswith(".") for p in each.parts)]


def _kind(path: Path) -> str | None:
    if not path.is_file():
        return None
    suffix = path.suffix.lower()
    if suffix == ".eval" or _SAMPLES.fullmatch(path.name):
        return "inspect" if suffix == ".eval" else "samples"
    if suffix not in (".json", ".jsonl"):
        return None
    try:
        with path.open("rb") as file:
            head = file.read(2**16)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    return next((kind for kind, start in _STARTS.items() if start.match(head)), None)


def _samples_of(results: Path) -> list[Path]:
    """The samples that a run of the harness wrote beside its results, one file a task."""
    dated = _RESULTS.fullmatch(results.name)
    names = filter(None, (_SAMPLES.fullmatch(each.name) for each in results.parent.iterdir()))
    found = {
        m["task"]: results.parent / m[0] for m in names if dated and m["date"] == dated["date"]
    }
    if not found:
        raise InputError(
            f"{results} holds only means, and has no samples_*.jsonl of its date beside it. Run "
            "lm_eval with --log_samples, and keep the files' names."
        )
    if lost := sorted(_read_results(results).get("n-samples", {}).keys() - found.keys()):
        raise InputError(
            f"{results} lists the task '{lost[0]}', whose samples file is missing, so the run "
            "was cut off or copied in part. Restore it, or give one samples file for each arm."
        )
    return sorted(found.values())


def _date_of(samples: Path) -> str | None:
    return named["date"] if (named := _SAMPLES.fullmatch(samples.name)) else None


def _results_beside(folder: Path, date: str | None) -> dict[str, Any]:
    path = next(folder.glob(f"*_{date}.json"), None) if date else None
    return _read_results(path) if path else {}


def _read_results(path: Path) -> dict[str, Any]:
    try:
        held = json.loads(read_text(path))
    except json.JSONDecodeError:
        held = None
    if not isinstance(held, dict) or not isinstance(held.get("results"), dict):
        raise InputError(f"{path} is cut off or damaged. Copy it again, or run lm_eval again.")
    return held


def _harness_log(path: Path, fields: Mapping[str, str], results: Mapping[str, Any]) -> Log:
    named = _SAMPLES.fullmatch(path.name)
    task = named["task"] if named else "all"
    records, lines, cut_off = _harness_records(path, fields)
    reported = results.get("results", {}).get(task, {})
    filters = {name.partition(",")[2] for name in reported if "," in name}
    items = reported.get("sample_len") or results.get("n-samples", {}).get(task, {}).get(
        "effective"
    )
    if items and lines < items * len(filters):
        cut_off = f"it has {lines:,} whole lines of the {items * len(filters):,} that were written"
    entries = results.get("configs", {}).get(task, {}).get("metric_list") or []
    ways = {entry["metric"]: entry.get("aggregation") or "mean" for entry in entries}
    better = results.get("higher_is_better", {}).get(task, {})
    left_out, lower, notes = set(), set(), []
    for metric, values in _by_metric(records).items():
        name, _, own = metric.partition(",")
        theirs = reported.get(f"{name},{own or 'none'}")
        kinds = set(map(type, values))
        if str in kinds and kinds & {int, float}:
            text = next(each for each in values if isinstance(each, str))
            raise InputError(f"{path} has {text[:40]!r} among the numbers of '{name}'. Correct it.")
        if not _are_numbers(values) or name in _NO_MEANS:
            left_out.add(metric)
        elif not cut_off and (note := _disagreement(path, metric, values, theirs)):
            if ways.get(name, "mean") in ("mean", "nanmean"):
                notes.append(note)
            else:
                left_out.add(metric)
        if better.get(name) is False:
            lower.add(metric)
    if not results:
        notes.append(f"{path} has no results file beside it, by which to check that it is whole.")
    rows = [each for each in records if each["metric"] not in left_out]
    model = results.get("model_name") or path.parent.name
    tool = "lm-evaluation-harness"
    return Log(path, tool, model, task, rows, frozenset(lower), frozenset(left_out), cut_off, notes)


def _harness_records(path: Path, fields: Mapping[str, str]) -> tuple[list[Record], int, str | None]:
    """The rows, how many lines gave them, and whether the last line is cut off."""
    records, cut_off = [], None
    seen: set[tuple[str, object]] = set()
    copies: Counter[tuple[str, str]] = Counter()
    for number, sample in _json_lines(path):
        if cut_off:
            raise InputError(f"{path} is damaged: {cut_off}. Copy it again, or run lm_eval again.")
        if not isinstance(sample, dict) or not isinstance(sample.get("doc_id"), int):
            cut_off = f"line {number} is not a whole sample"
            continue
        own = str(sample.get("filter", "none"))
        if (own, sample["doc_id"]) in seen:
            raise InputError(
                f"{path}, line {number}: doc_id {sample['doc_id']} comes a second time. Give each "
                "run its own file."
            )
        seen.add((own, sample["doc_id"]))
        item = str(sample.get("doc_hash") or _digest(sample.get("doc")))
        # A task may hold one document twice, and the harness counts it twice.
        copies[own, item] += 1
        item += f" ({copies[own, item]})" if copies[own, item] > 1 else ""
        labels = {"item": item, "repeat": None, "question": sample.get("prompt_hash")}
        if fields:
            doc = sample["doc"] if isinstance(sample.get("doc"), dict) else {}
            labels |= _fields(fields, doc | {"doc_id": sample["doc_id"]}, path)
        others = (name for name in sample if name not in _NO_METRICS and "_hash" not in name)
        for name in sample.get("metrics") or others:
            metric = name if own == "none" else f"{name},{own}"
            records.append(labels | {"metric": metric, "value": sample.get(name)})
        if len(records) > MAX_ROWS:
            raise InputError(f"{path} has more than {MAX_ROWS:,} scores, the limit. Split it.")
    if not records:
        raise InputError(f"{path} is empty or cut off: it has no scores. Run lm_eval again.")
    return records, len(seen), cut_off


def _json_lines(path: Path) -> Iterator[tuple[int, object]]:
    """One at a time, since a log holds every prompt. A line that is no JSON gives None."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if not line.isspace():
                    yield number, _parsed(line)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"{path} is unreadable, cut off or not UTF-8: {first_line(error)}. Copy it again."
        ) from None


def _parsed(line: str) -> object:
    try:
        return from_json(line, cache_strings="keys")
    except ValueError:
        # Python's slower parser also takes half of a character, which a model may well write.
        with suppress(ValueError, RecursionError):
            return json.loads(line)
    return None


def _inspect_log(path: Path, fields: Mapping[str, str]) -> Log:
    try:
        from inspect_ai import log as reader
    except ImportError:
        command = shlex.join([sys.executable, "-m", "pip", "install", "inspect-ai"])
        raise InputError(
            f"Reading {path} needs the extra nnassay[inspect]. Install it with: {command}"
        ) from None
    try:
        head = reader.read_eval_log(path, header_only=True)
        samples = reader.read_eval_log_sample_summaries(path)
    except Exception as error:  # of zipfile, zstandard, json or pydantic
        raise InputError(
            f"{path} is cut off or damaged, since Inspect cannot read it: {first_line(error)}. "
            "Copy it again."
        ) from None
    scored = head.results.scores if head.results else []
    # stderr(cluster=...) is how a task tells Inspect of its clusters.
    metrics = (metric for score in scored for metric in score.metrics.values())
    clusters = [each.params["cluster"] for each in metrics if each.params.get("cluster")]
    if all("cluster" in sample.metadata for sample in samples):
        clusters.append("cluster")
    fields = dict(zip(["cluster"], clusters, strict=False)) | dict(fields)
    scores = [{} if sample.error else _inspect_scores(sample.scores or {}) for sample in samples]
    names = dict.fromkeys(name for own in scores for name in own)
    if not names:
        raise InputError(f"{path} has no scores (status: {head.status}). Run or score it again.")
    records = []
    for sample, own in zip(samples, scores, strict=True):
        asked = sample.input if isinstance(sample.input, str) else [m.text for m in sample.input]
        labels = {"item": str(sample.id), "repeat": sample.epoch, "question": _digest(asked)}
        labels |= _fields(fields, sample.metadata | {"id": sample.id}, path)
        records += [labels | {"metric": name, "value": own.get(name, math.nan)} for name in names]
    left_out = frozenset(m for m, own in _by_metric(records).items() if not _are_numbers(own))
    rows = [each for each in records if each["metric"] not in left_out]
    table = pd.DataFrame(rows, columns=["metric", "item", "value"]).astype({"value": float})
    notes = []
    for score in scored:
        metric = score.scorer if score.name == score.scorer else f"{score.scorer}/{score.name}"
        means = table[table["metric"] == metric].groupby("item")["value"].mean().dropna().tolist()
        theirs = score.metrics.get("accuracy") or score.metrics.get("mean")
        if theirs and means and (note := _disagreement(path, metric, means, theirs.value)):
            notes.append(note)
    cut_off = None if head.status == "success" else f"its status is '{head.status}'"
    model, task = head.eval.model, head.eval.task
    return Log(path, "Inspect", model, task, rows, frozenset(), left_out, cut_off, notes)


def _inspect_scores(scores: Mapping[str, Any]) -> dict[str, object]:
    """Each scorer's value, or each key of it, as Inspect's own metrics read it."""
    from inspect_ai.scorer import value_to_float

    values: dict[str, object] = {}
    for scorer, score in scores.items():
        several = isinstance(score.value, Mapping)
        values |= {f"{scorer}/{k}": v for k, v in score.value.items()} if several else {}
        values |= {} if several else {scorer: score.value}
    # Inspect reads any other text as 0, which would pass for a wrong answer.
    known = re.compile(r"[CIPN]|(?i:yes|no|true|false|[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?)")
    return {
        name: value_to_float()(value)
        if isinstance(value, str) and known.fullmatch(value)
        else value
        for name, value in values.items()
    }


def _fields(fields: Mapping[str, str], held: Mapping[str, Any], path: Path) -> dict[str, Any]:
    for column, name in fields.items():
        if name not in held:
            raise InputError(
                f"{path} has an item with no field '{name}' to give its {column}. Use one of "
                f"{', '.join(held)}."
            )
    return {column: None if held[n] is None else str(held[n]) for column, n in fields.items()}


def _by_metric(records: Sequence[Record]) -> dict[str, list[Any]]:
    values = defaultdict(list)
    for record in records:
        values[record["metric"]].append(record["value"])
    return values


def _are_numbers(values: Sequence[object]) -> bool:
    return all(issubclass(kind, int | float | None) for kind in set(map(type, values)))


def _disagreement(path: Path, metric: str, values: Sequence[Any], reported: object) -> str | None:
    numbers = np.array(values, dtype=float)
    if not isinstance(reported, int | float) or np.isnan(numbers).all():
        return None
    if math.isclose(mean := np.nanmean(numbers), reported, abs_tol=1e-6):
        return None
    return (
        f"{path} reports {reported:.6g} for '{metric}', and the mean of its items, which is what "
        f"was judged, is {mean:.6g}."
    )


def _digest(held: object) -> str:
    return hashlib.sha256(json.dumps(held, sort_keys=True).encode()).hexdigest()
