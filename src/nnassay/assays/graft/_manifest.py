"""What a graft records about its inputs."""

from collections.abc import Iterator, Sequence
from typing import Any

from nnassay._seeds import digest
from nnassay.assays.graft._experiment import Case, Experiment
from nnassay.assays.graft._prompts import bank_texts
from nnassay.data import bank_tasks
from nnassay.runs import Manifest


def manifest_for(experiment: Experiment, model_hashes: Sequence[dict[str, str]]) -> Manifest:
    """`model_hashes` holds each model's hashes by their kind."""
    config, models = experiment.config, experiment.models
    pairs = list(dict.fromkeys((case.donor, case.recipient) for case in experiment.cases))
    hashes = {"bank of task-free texts": digest(bank_texts(config))}
    hashes |= {f"data of the task {each.task.name}": each.task.digest for each in experiment.tasks}
    for pair in pairs:
        for part, m in zip(("donor", "recipient"), pair, strict=True):
            for kind, value in model_hashes[m].items():
                hashes[f"{kind} of the {part} {models[m].name}"] = value
    return Manifest(
        assay="graft",
        config={
            "donor": [models[donor].name for donor, _ in pairs],
            "recipient": [models[recipient].name for _, recipient in pairs],
            "task": [each.task.name for each in experiment.tasks],
            **config.model_dump(mode="json"),
            "device": sorted({model.device for model in models}),
            "dtype": sorted({model.dtype for model in models}),
        },
        hashes=hashes,
        details={
            "cases": [_case_details(experiment, case) for case in experiment.cases],
            "prompts": list(_prompts(experiment)),
        },
        notes=list(dict.fromkeys(_notes(experiment))),
    )


def _bank_rows(experiment: Experiment, case: Case) -> int:
    donor, recipient = experiment.banks[case.donor], experiment.banks[case.recipient]
    return int(donor.rows_for(recipient, experiment.tasks[case.task]).sum())


def _case_details(experiment: Experiment, case: Case) -> dict[str, Any]:
    prompts = experiment.tasks[case.task]
    return experiment.where(case) | {
        "fit": len(prompts.split.fit),
        "select": len(prompts.split.select),
        "test": len(prompts.split.test),
        "unused": prompts.split.unused,
        "bank rows": _bank_rows(experiment, case),
        "bank tasks left out": ", ".join(t.name for t in bank_tasks() if t not in prompts.bank),
        "unrelated task": prompts.unrelated.name,
    }


def _prompts(experiment: Experiment) -> Iterator[dict[str, str]]:
    for model, tasks in zip(experiment.models, experiment.encoded, strict=True):
        for encoded in tasks:
            for kind, asked in (("zero-shot", encoded.test), ("few-shot", encoded.few_shot_test)):
                yield {
                    "model": model.name,
                    "task": encoded.prompts.task.name,
                    "prompt": kind,
                    "tokens": " ".join(model.codec.names(asked[0].prompt)),
                    "answer": " ".join(model.codec.names(asked[0].spellings[0])),
                }


def _notes(experiment: Experiment) -> Iterator[str]:
    for prompts in experiment.tasks:
        split = prompts.split
        yield from prompts.task.notes
        yield (
            f"{prompts.task.name}: {len(split.fit)} items went to fit, {len(split.select)} to "
            f"select and {len(split.test)} to test; {split.unused} went unused."
        )
    for model, bank, tasks in zip(
        experiment.models, experiment.banks, experiment.encoded, strict=True
    ):
        if not bank.fits.all():
            yield (
                f"{(~bank.fits).sum()} of the bank's {len(bank.fits)} rows lie past the context "
                f"of {model.name}, and were not used."
            )
        for encoded in tasks:
            unknown = model.tokenizer.unk_token_id
            lost = sum(all(unknown in each for each in q.spellings) for q in encoded.test)
            if lost:
                yield (
                    f"The tokenizer of {model.name} cannot spell {lost} of the test answers of "
                    f"{encoded.prompts.task.name}, which therefore count as wrong."
                )
    for case in experiment.cases:
        rows, donor = _bank_rows(experiment, case), experiment.models[case.donor]
        if rows < donor.width:
            yield (
                f"The maps are fitted on {rows} rows, fewer than the width of {donor.name} "
                f"({donor.width}), so a failure to transfer may be the map's."
            )
