"""Audits a trained model: checks what was given, and runs the diagnostics that it allows."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path

from nnassay._errors import InputError, blamed_on
from nnassay._seeds import derive_seed, digest
from nnassay.assays.audit._claims import SCHEMA, Row, Subject, claims_for
from nnassay.assays.audit._config import MIN_EXAMPLES, ModelConfig
from nnassay.assays.audit._diagnostics import accuracy_rows, credit_rows, shuffled, stability_rows
from nnassay.assays.audit._page import layout
from nnassay.data import check_labels, labels_of
from nnassay.data.examples import read_examples
from nnassay.data.items import Items, items_of
from nnassay.models import Holder, code_hash, evaluating
from nnassay.runs import Dispatcher, Job, Manifest, Needs, Output, Result, RunFolder, Runner, Stage
from nnassay.sites import tensors_hash
from nnassay.training import (
    Chain,
    Inputs,
    Rule,
    Trace,
    chain_of,
    checked_credits,
    checked_logits,
    fingerprint,
    frozen_baseline,
    logits_of,
)

Credit = Callable[[list[Tensor], Tensor], Sequence[Tensor | None]]
Frozen = nn.Module | float | Callable[[nn.Module], object]

_NAME = "model"
# A pass takes as many examples as hold this many input numbers: 6 images of 224×224.
_PASS_NUMBERS = 1 << 20
_MOST_AT_ONCE = 128


@dataclass(frozen=True)
class _Context:
    """What the jobs measure.

    Attributes:
        order: Of the items, shuffled.
        credits: At the states where the user's function gives any, on the examples of `traced`.
    """

    subject: Subject
    chain: Chain
    baseline: Frozen | None
    items: Items
    order: Tensor
    at_once: int
    traced: Trace | None
    credits: dict[int, Tensor]

    def fetch(self, chosen: Tensor) -> tuple[Inputs, Tensor]:
        return self.items[chosen.numpy()].read()


def audit_model(
    model: nn.Module,
    data: object,
    config: ModelConfig,
    runner: Runner,
    blocks: str | Sequence[str | nn.Module] | None,
    credit: Credit | None,
    frozen: Frozen | None,
    step: int | None,
    earlier: Result | None,
) -> Result:
    if isinstance(credit, Rule) or not (credit is None or callable(credit)):
        raise InputError("`credit` must be a function, credit(states, error), that returns a list.")
    history, step = _history(earlier, step)
    frozen = _checked_frozen(frozen)
    modules = [each for each in (model, frozen, credit) if isinstance(each, nn.Module)]
    with evaluating(*modules), torch.enable_grad():
        torch.manual_seed(derive_seed(config.seed, "examples"))
        items, notes = _examples(data, config.examples)
        holder = Holder.of(model, _NAME, config.device, config.dtype, copy=True)
        few, _ = items.spread(MIN_EXAMPLES).read()
        chain, classes = chain_of(holder.module, blocks, few)
        check_labels("The data", items.source[1].numpy(), classes)

        numbers = sum(column[0].numel() for column in tree_leaves(few))
        at_once = config.batch_size or min(max(_PASS_NUMBERS // numbers, 1), _MOST_AT_ONCE)
        order, probe = shuffled(len(items), config.seed), config.probe or max(at_once, 2)
        traced = None if credit is None else chain.trace(*items[order[:probe].numpy()].read())
        credits = _credits(credit, traced) if credit and traced else {}
        if isinstance(frozen, nn.Module):
            checked_logits(frozen, few)
        arm = frozen if isinstance(frozen, float | int | None) else "blocks frozen"
        subject = Subject(_NAME, _NAME, {"model": holder.name}, arm, tuple(credits))
        context = _Context(subject, chain, frozen, items, order, at_once, traced, credits)

        what = {"model": holder.name, "blocks": list(chain.blocks), "step": step}
        used = {"device": holder.device, "dtype": holder.dtype, "probe": probe}
        manifest = Manifest(
            assay="audit",
            config=what | config.model_dump(mode="json") | config.thresholds | used,
            hashes={
                **holder.hashes(),
                "data": _data_hash(*items.source),
                "credit": code_hash(credit),
                "frozen baseline": code_hash(frozen),
                "earlier audits": digest(history),
            },
            probes=_probes(context),
            details={"examples": len(items), "subjects": [asdict(subject)]},
            notes=list(_notes(context, notes, found=blocks is None)),
        )
        run = partial(
            Runner.run,
            plan=[Stage("test", _jobs(context, config, step, history))],
            measure=Dispatcher(context),
            manifest=manifest,
            claims=claims_for(subject, config.thresholds),
            schema=SCHEMA,
            layout=layout,
        )
        if runner.out is None or isinstance(frozen, nn.Module) or not callable(frozen):
            return run(runner)
        # No probe shows that a function still trains as it did, so the audit is made anew.
        RunFolder(runner.out).check_usable(manifest)
        return runner.saved(run(replace(runner, out=None)))


def _data_hash(inputs: Inputs, labels: Tensor) -> str:
    columns = {keystr(path): each for path, each in tree_leaves_with_path(inputs)}
    return tensors_hash(columns | {"labels": labels})


def _jobs(context: _Context, config: ModelConfig, step: int, history: list[Row]) -> list[Job]:
    def job(key: str, title: str, do: Any, **params: Any) -> Job:
        return Job(key, title, params, derive_seed(config.seed, params.get("layer", key)), do=do)

    jobs = [
        job("health", "growth, gradient and drift", _stability, step=step, history=history),
        job("accuracy", "accuracy", _accuracy, frozen=False),
    ]
    if callable(context.baseline):
        jobs.append(job("frozen", "the baseline with frozen blocks", _accuracy, frozen=True))
    return jobs + [
        job(f"layer-{at}", f"the credit at layer {at}", _credit, layer=at, draws=config.draws)
        for at in context.credits
    ]


def _stability(context: _Context, job: Job, needs: Needs) -> Output:
    torch.manual_seed(job.seed)
    rows = stability_rows(context.chain, context.fetch, context.order, context.at_once)
    followed = [row for row in rows if row["metric"] in ("growth", "gradient-norm")]
    now = context.subject.labelled(followed, split="history", step=job.params["step"])
    return Output([*context.subject.labelled(rows), *job.params["history"], *now])


def _accuracy(context: _Context, job: Job, needs: Needs) -> Output:
    torch.manual_seed(job.seed)
    model = context.baseline if job.params["frozen"] else context.chain.model
    if not isinstance(model, nn.Module):
        assert callable(model)
        model = frozen_baseline(context.chain, model)
    rows = accuracy_rows(model, context.fetch, context.order, context.at_once)
    return Output(context.subject.labelled(rows, frozen=job.params["frozen"]))


def _credit(context: _Context, job: Job, needs: Needs) -> Output:
    torch.manual_seed(job.seed)
    assert context.traced is not None
    at, draws, generator = job.params["layer"], job.params["draws"], torch.Generator()
    credit = context.credits[at]
    rows = credit_rows(
        context.chain, context.traced, at, credit, draws, generator.manual_seed(job.seed)
    )
    return Output(context.subject.labelled(rows))


def _examples(data: object, most: int) -> tuple[Items, list[str]]:
    if isinstance(data, str | os.PathLike):
        raise InputError(
            "A trained model is audited on held-out examples, prepared as it takes them. Give "
            "those as the data: (x, y), a Dataset or a DataLoader."
        )
    inputs, labels, notes = read_examples(data, most)
    if len(labels) < MIN_EXAMPLES:
        raise InputError(f"The data has {len(labels)} examples. Give {MIN_EXAMPLES} or more.")
    for column in tree_leaves(inputs):
        if not (finite := column.isfinite().reshape(len(column), -1).all(dim=1)).all():
            raise InputError(
                f"The data: example {int(finite.byte().argmin())} holds NaN or an infinity. "
                "Correct or remove it."
            )
    classes = torch.from_numpy(labels_of("The data", labels.numpy()))
    return items_of((inputs, classes), "given"), list(notes)


def _credits(credit: Credit, traced: Trace) -> dict[int, Tensor]:
    states = traced.states
    with blamed_on("The function `credit`", "It gets the list of states, and the error."):
        given = credit([state.clone() for state in states], traced.error.to(states[-1]))
    checked = checked_credits(given, states, "The function `credit`")
    return {at: each for at, each in enumerate(checked) if each.any()}


def _checked_frozen(given: Any) -> Frozen | None:
    """Read as accuracies, True and False would decide `depth-useful` by themselves."""
    if given is None or callable(given):
        return given
    value = given.item() if getattr(given, "shape", None) == () else given
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1:
        raise InputError(
            f"`frozen` cannot be {given!r}. Give a model that was trained with its blocks frozen, "
            "its accuracy from 0 to 1, or a function that trains the model that it is given."
        )
    return float(value)


def _probes(context: _Context) -> dict[str, list[float | None]]:
    """The credit was taken on shuffled examples, which are from across the set too."""
    torch.manual_seed(0)
    parts = [part.read() for part in context.items.spread(8).parts(context.at_once)]
    traces = [context.chain.trace(*part) for part in parts]
    seen = {"model": [each for t in traces for each in (t.logits, *t.states, *t.gradients)]}
    if context.credits:
        seen["credit"] = list(context.credits.values())
    if isinstance(context.baseline, nn.Module):
        seen["frozen baseline"] = [logits_of(context.baseline, inputs) for inputs, _ in parts]
    return {name: fingerprint(tensors) for name, tensors in seen.items()}


def _history(earlier: Result | None, step: int | None) -> tuple[list[Row], int]:
    """The earlier audits' rows, and this audit's step."""
    rows = []
    if earlier is not None:
        if not isinstance(earlier, Result) or set(earlier.evidence.get("network", ())) != {_NAME}:
            raise InputError(
                "`earlier` is not the audit of a model. Give the last result, or None."
            )
        kept = earlier.evidence[earlier.evidence["split"] == "history"]
        rows = kept.astype(object).where(kept.notna(), None).to_dict("records")
    last = max((row["step"] for row in rows), default=-1)
    step = last + 1 if step is None else step
    if not isinstance(step, Integral) or step <= last:
        raise InputError(f"The step cannot be {step!r}. Give a whole number above {last}.")
    return rows, int(step)


def _notes(context: _Context, of_data: list[str], *, found: bool) -> Iterator[str]:
    blocks, baseline = context.chain.blocks, context.baseline
    if found:
        yield (
            f"The {len(blocks)} blocks '{blocks[0]}' to '{blocks[-1]}' were found in the model. "
            "`blocks=` names others."
        )
    if context.chain.branches:
        yield "The model adds each block's output to its input, so the states are those sums."
    yield from of_data
    if baseline is None:
        yield (
            "depth-useful was left out. `frozen=` adds it: a model that was trained with its "
            "blocks frozen, its accuracy, or a function that trains one."
        )
    elif not callable(baseline):
        yield f"depth-useful takes the frozen baseline's accuracy of {baseline:g} as exact."
    if not context.credits:
        yield (
            "credit-aligned and each layer's measures were left out. `credit=` adds them: a "
            "function from the states and the error to each state's credit, not all of it zero."
        )
