"""`nnassay reliance`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nnassay.cli import _options as shared
from nnassay.cli._verdicts import check_required, conclude


def reliance(
    *,
    model: Annotated[str, Option(metavar="MODEL", help="The base model: a hub name or folder.")],
    adapter: Annotated[
        Path, Option(metavar="DIR", help="The folder with adapter_model.safetensors.")
    ],
    task: shared.Tasks,
    out: shared.Out,
    reference: Annotated[
        str | None,
        Option(metavar="MODEL", help="A model trained on the same data with no adapter."),
    ] = None,
    shots: Annotated[
        int | None, Option(metavar="N", help="Examples in a prompt. [default: 0]")
    ] = None,
    template: shared.Template = None,
    margin: shared.AccuracyMargin = None,
    max_test: Annotated[
        int | None, Option(metavar="N", help="Most items to score in a stratum. [default: 1000]")
    ] = None,
    any_base: Annotated[
        bool, Option("--any-base", help="Go on although the adapter names another base model.")
    ] = False,
    seed: shared.Seed = None,
    device: shared.LanguageDevice = None,
    dtype: shared.Dtype = None,
    workers: shared.Workers = None,
    config: shared.Config = None,
    require: shared.Require = None,
) -> None:
    """Does a model lean on its PEFT adapter, and does that hurt it?

    Each task is a stratum, scored with the adapter on and off.

    \b
    Claims: helps, overrides; with --reference, path-degraded

    \b
    Example:
      nnassay reliance --model openai-community/gpt2 --adapter my-lora \\
        --task morph --task my-pairs.csv --out runs/lora
    """
    from nnassay.assays.reliance import reliance_of_adapter, testable_claims

    check_required(require, testable_claims(reference=reference is not None))
    settings = shared.settings_from(
        config,
        shots=shots,
        template=template,
        margin=margin,
        max_test=max_test,
        any_base=any_base or None,
        seed=seed,
        device=device,
        dtype=dtype,
        workers=workers,
    )
    processes = settings.pop("workers", 1)
    result = reliance_of_adapter(
        model, adapter, task, settings, reference=reference, out=out, workers=processes
    )
    conclude(result, out, require)
