"""Audits a trained model: checks what was given, and runs the diagnostics that it allows."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Integral, Real
from typing import Any

import torch
from torch import nn

from nnassay._errors import InputError
from nnassay._seeds import derive_seed, digest
from nnassay.assays.audit._blocks import block_paths
from nnassay.assays.audit._claims import claims_for
from nnassay.assays.audit._config import MIN_EXAMPLES, ModelConfig
from nnassay.assays.audit._links import chain_of, tried_logits
from nnassay.assays.audit._model_jobs import Credit, Frozen, ModelJobs, Specimen
from nnassay.assays.audit._page import layout
from nnassay.assays.audit._rows import SCHEMA, Row, Subject
from nnassay.assays.audit._twin import fresh_twin
from nnassay.assays.audit.diagnostics import shuffled
from nnassay.data import check_labels, labels_of
from nnassay.data.examples import Sample, read_examples
from nnassay.models import code_hash
from nnassay.runs import Manifest, Result, Runner
from nnassay.sites import (
    dtype_name,
    place_of,
    placed,
    preserved,
    tensors_hash,
    unwrap,
    weights_hash,
)
from nnassay.training import Rule

_NAME = "model"
# A pass takes as many examples as hold this many input numbers: 6 images of 224×224.
_PASS_NUMBERS = 1 << 20
_MOST_AT_ONCE = 128


@dataclass(frozen=True)
class Extras:
    """The arguments of `nnassay.audit` that only a model takes."""

    blocks: str | Sequence[str | nn.Module] | None = None
    credit: Credit | None = None
    frozen: Frozen | None = None
    step: int | None = None
    earlier: Result | None = None


def audit_model(
    model: nn.Module,
    data: object,
    extras: Extras,
    config: ModelConfig,
    runner: Runner,
) -> Result:
    history, step = _history(extras)
    extras = replace(extras, frozen=_frozen(extras.frozen))
    given = [each for each in (model, extras.frozen, extras.credit) if isinstance(each, nn.Module)]
    with preserved(*given), torch.inference_mode(False), torch.enable_grad():
        torch.manual_seed(derive_seed(config.seed, "examples"))
        specimen = _specimen(model, data, extras, config)
        twin = _twin_arm(extras.frozen, specimen)
        subject = Subject(_NAME, _NAME, {"model": _kind(model)}, twin, tuple(specimen.credits))
        jobs = ModelJobs(specimen, subject, extras.frozen, config.draws, step, history)
        return runner.run(
            jobs.plan(config.seed),
            jobs,
            manifest=_manifest(jobs, extras, config),
            claims=claims_for(subject, config.thresholds),
            schema=SCHEMA,
            layout=layout,
        )


def _kind(model: nn.Module) -> str:
    return type(unwrap(model)).__name__


def _specimen(model: nn.Module, data: object, extras: Extras, config: ModelConfig) -> Specimen:
    if isinstance(extras.credit, Rule) or not (extras.credit is None or callable(extras.credit)):
        raise InputError("`credit` must be a function, credit(states, error), that returns a list.")
    blocks = block_paths(model, extras.blocks)
    given = _checked(read_examples(data, config.examples))
    model = placed(model, config.device, config.dtype)
    few, _ = given.fetch(slice(MIN_EXAMPLES))
    chain, classes = chain_of(model.eval(), blocks, few, found=extras.blocks is None)
    check_labels("The data", given.labels.numpy(), classes)
    numbers = sum(column[0].numel() for column in given.columns.values())
    at_once = config.batch_size or min(max(_PASS_NUMBERS // numbers, 1), _MOST_AT_ONCE)
    order = shuffled(len(given.labels), config.seed)
    return Specimen(chain, given, order, at_once, config.probe or max(at_once, 2), extras.credit)


def _checked(given: Sample) -> Sample:
    if len(given.labels) < MIN_EXAMPLES:
        raise InputError(f"The data has {len(given.labels)} examples. Give {MIN_EXAMPLES} or more.")
    for column in given.columns.values():
        if not (finite := column.isfinite().reshape(len(column), -1).all(dim=1)).all():
            raise InputError(
                f"The data: example {int(finite.byte().argmin())} holds NaN or an infinity. "
                "Correct or remove it."
            )
    return replace(given, labels=torch.from_numpy(labels_of("The data", given.labels.numpy())))


def _frozen(given: Any) -> Frozen | None:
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


def _twin_arm(frozen: Frozen | None, specimen: Specimen) -> str | float | None:
    """What `Subject.twin` holds, once `frozen` is seen to serve."""
    if frozen is None or isinstance(frozen, float | int):
        return frozen
    if isinstance(frozen, nn.Module):
        tried_logits(frozen.eval(), specimen.given.fetch(slice(MIN_EXAMPLES))[0])
    else:
        fresh_twin(specimen.chain.model, specimen.chain.blocks)
    return "blocks frozen"


def _history(extras: Extras) -> tuple[list[Row], int]:
    """The earlier audits' rows, and this audit's step."""
    earlier, rows = extras.earlier, []
    if earlier is not None:
        if not isinstance(earlier, Result) or set(earlier.evidence.get("network", ())) != {_NAME}:
            raise InputError(
                "`earlier` is not the audit of a model. Give the last result, or None."
            )
        kept = earlier.evidence[earlier.evidence["split"] == "history"]
        rows = kept.astype(object).where(kept.notna(), None).to_dict("records")
    last = max((row["step"] for row in rows), default=-1)
    step = last + 1 if extras.step is None else extras.step
    if not isinstance(step, Integral) or step <= last:
        raise InputError(f"The step cannot be {step!r}. Give a whole number above {last}.")
    return rows, int(step)


def _manifest(jobs: ModelJobs, extras: Extras, config: ModelConfig) -> Manifest:
    own = jobs.specimen
    device, dtype = place_of(own.chain.model)
    what = {"model": _kind(own.chain.model), "blocks": list(own.chain.blocks), "step": jobs.step}
    used = {"device": str(device), "dtype": dtype_name(dtype), "probe": own.probe}
    return Manifest(
        assay="audit",
        config=what | config.model_dump(mode="json") | config.thresholds | used,
        hashes={
            "weights": weights_hash(own.chain.model),
            "data": tensors_hash(own.given.columns | {"labels": own.given.labels}),
            "credit": code_hash(extras.credit),
            "frozen baseline": code_hash(extras.frozen),
            "earlier audits": digest(jobs.history),
        },
        details={"examples": len(own.order), "subjects": [asdict(jobs.subject)]},
        notes=list(_notes(jobs, extras)),
    )


def _notes(jobs: ModelJobs, extras: Extras) -> Iterator[str]:
    own, blocks = jobs.specimen, jobs.specimen.chain.blocks
    if extras.blocks is None:
        yield (
            f"The {len(blocks)} blocks '{blocks[0]}' to '{blocks[-1]}' were found in the model. "
            "`blocks=` names others."
        )
    if own.chain.branches:
        yield "The model adds each block's output to its input, so the states are those sums."
    if own.given.cut:
        yield f"Only {len(own.order):,} of the examples were used. `examples=` sets how many."
    if own.given.from_start:
        yield "They are the first of the stream, so shuffle it if it is sorted by class."
    if extras.frozen is None:
        yield (
            "depth-useful was left out. `frozen=` adds it: a model that was trained with its "
            "blocks frozen, its accuracy, or a function that trains one."
        )
    elif not callable(extras.frozen):
        yield f"depth-useful takes the frozen baseline's accuracy of {extras.frozen:g} as exact."
    if not own.credits:
        yield (
            "credit-aligned and each layer's measures were left out. `credit=` adds them: a "
            "function from the states and the error to each state's credit, not all of it zero."
        )
