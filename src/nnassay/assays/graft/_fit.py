"""The fit stage: each model's states on the bank, its task vectors, and its preflight."""

import torch
from torch import Tensor

from nnassay._errors import InputError
from nnassay.assays.graft import _arms as arms
from nnassay.assays.graft._bench import Bench
from nnassay.assays.graft._encoded import Text
from nnassay.lm import LanguageModel, preflight, states_at
from nnassay.runs import Job, Needs, Output


def bank(bench: Bench, job: Job, needs: Needs) -> Output:
    m = job.params["model"]
    states = _finite_states(bench.model(m), bench.experiment.banks[m].texts)
    return Output(arrays={f"rows {layer}": rows.numpy() for layer, rows in enumerate(states)})


def vectors(bench: Bench, job: Job, needs: Needs) -> Output:
    """The mean last state of few-shot prompts, and its contrast with the zero-shot mean."""
    experiment, m, t = bench.experiment, job.params["model"], job.params["task"]
    model, encoded = bench.model(m), experiment.encoded[m][t]
    output = Output()
    for prefix in ("unrelated ", ""):
        few, zero = encoded.for_vector(unrelated=bool(prefix))
        arrows = _finite_states(model, few)
        last = arrows.split([len(ends) for _, ends in few], dim=1)
        queries = torch.stack([prompt[:, -1] for prompt in last], dim=1)
        state = queries.mean(dim=1)
        output.arrays[f"{prefix}state"] = state.numpy()
        output.arrays[f"{prefix}contrast"] = (state - states_at(model, zero).mean(dim=1)).numpy()
    output.arrays["queries"] = queries.numpy()
    output.arrays |= {f"rows {layer}": rows.numpy() for layer, rows in enumerate(arrows)}

    by_length = sorted(encoded.select, key=lambda question: len(question.prompt))
    # The longest few-shot prompt, cut to leave room for the draft, tries any sliding window.
    draft = (by_length[0].spellings[0] * 2)[:2]
    longest = max((question.prompt for question in encoded.few_shot_test), key=len)
    prompts = [
        each[: model.context - 2] for each in (by_length[0].prompt, by_length[-1].prompt, longest)
    ]
    checked = preflight(model, prompts, draft, try_fast=experiment.config.fast)
    output.facts = {"fast": checked.obstacle is None}
    row = {"metric": "logit-error", "value": checked.no_op_error, "note": checked.obstacle}
    for case in experiment.cases:
        for arm, part in ((arms.DONOR_NO_OP, case.donor), (arms.NO_OP, case.recipient)):
            if (part, case.task) == (m, t):
                output.rows.append(experiment.columns(case, "fit") | arm.columns | row)
    return output


def _finite_states(model: LanguageModel, texts: list[Text]) -> Tensor:
    states = states_at(model, texts)
    if not all(layer.isfinite().all() for layer in states):
        raise InputError(
            f"{model.name} gives states that are not finite in {model.dtype}. Use float32 or "
            "bfloat16, and check the weights for NaN."
        )
    return states
