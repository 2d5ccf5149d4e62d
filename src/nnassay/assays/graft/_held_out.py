"""The jobs on the test split. Each arm meets each test item once, with its choices made."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from nnassay.assays.graft import _arms as arms
from nnassay.assays.graft._bench import Bench, tensor, vectors_in
from nnassay.assays.graft._search import Vectors
from nnassay.assays.graft._select import settings_in
from nnassay.evidence import Arm
from nnassay.lm import Edit, Reply
from nnassay.runs import Job, Needs, Output


def prompted(bench: Bench, job: Job, needs: Needs) -> Output:
    """One model without examples and with them."""
    part = job.params["arm"]
    is_donor = part == "donor"
    zero = arms.DONOR_ZERO_SHOT if is_donor else arms.ZERO_SHOT
    few = arms.DONOR_FEW_SHOT if is_donor else arms.FEW_SHOT
    rows = [] if is_donor else _constant_answer(bench, job)
    for arm, questions in ((few, "few_shot_test"), (zero, "test")):
        replies = bench.scorer(job, questions, needs[part]).replies([None], whole_words=True)
        rows += _rows(bench, job, arm, replies[0], {})
    return Output(rows)


def test(bench: Bench, job: Job, needs: Needs) -> Output:
    """A searched arm, each draw with the setting that its own search chose."""
    arm, settings = arms.BY_NAME[job.params["arm"]], settings_in(needs["chosen"])
    edits = [
        Edit(setting.recipient_layer, vector, setting.strength is None)
        for setting, vector in zip(settings, tensor(needs["chosen"], "vectors"), strict=True)
    ]
    is_random = arm in arms.RANDOM
    replies = bench.scorer(job, "test", needs["recipient"]).replies(
        edits, whole_words=not is_random
    )
    rows = []
    for draw, (setting, own) in enumerate(zip(settings, replies, strict=True)):
        rows += _rows(bench, job, arm, own, setting.columns | {"draw": draw if is_random else None})
    return Output(rows)


def scrambled(bench: Bench, job: Job, needs: Needs) -> Output:
    """The graft's own setting and map, fed the wrong donor state, drawn anew for each item."""
    arm, chosen = arms.BY_NAME[job.params["arm"]], needs["chosen"]
    setting, donor = settings_in(chosen)[0], vectors_in(needs["donor"])
    layer, rng = setting.donor_layer, np.random.default_rng(job.seed)
    count = len(bench.experiment.tasks[job.params["task"]].split.test)
    if arm == arms.SHUFFLED_QUERY:
        queries = tensor(needs["donor"], "queries")[layer]
        states = queries[rng.integers(len(queries), size=count)]
        contrasts = states - (donor.state[layer] - donor.contrast[layer])
    else:
        others = [each for each in range(len(donor.state)) if each != layer]
        if not others:
            return Output()
        picks = torch.from_numpy(rng.choice(others, size=count))
        states, contrasts = donor.state[picks], donor.contrast[picks]
    weight, source_mean, target_mean = (
        tensor(chosen, f"map_{name}") for name in ("weight", "source_mean", "target_mean")
    )
    edit = Vectors((states - source_mean) @ weight + target_mean, contrasts @ weight).edit(setting)
    replies = bench.scorer(job, "test", needs["recipient"]).replies([edit], whole_words=True)
    return Output(_rows(bench, job, arm, replies[0], setting.columns))


def _constant_answer(bench: Bench, job: Job) -> list[dict[str, Any]]:
    """Where a task has few distinct answers, a vector that conveys only those scores this much."""
    split = bench.experiment.tasks[job.params["task"]].split
    counts = Counter(output for item in split.fit + split.select for output in item.outputs)
    answer = counts.most_common(1)[0][0]
    replies = [Reply(answer in item.outputs, np.nan, answer) for item in split.test]
    rows = _rows(bench, job, arms.CONSTANT, replies, {})
    return [row for row in rows if row["metric"] == "accuracy"]


def _rows(
    bench: Bench, job: Job, arm: Arm, replies: Sequence[Reply], extra: dict[str, Any]
) -> list[dict[str, Any]]:
    case = bench.case(job)
    shared = bench.experiment.columns(case, "test") | arm.columns | extra
    return [
        shared
        | {"item": item.input, "expected": " | ".join(item.outputs), "said": reply.said}
        | {"metric": metric, "value": value}
        for item, reply in zip(bench.experiment.tasks[case.task].split.test, replies, strict=True)
        for metric, value in (("accuracy", float(reply.right)), ("log-prob", reply.log_prob))
    ]
