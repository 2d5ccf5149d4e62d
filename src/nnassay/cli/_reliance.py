"""`nnassay reliance`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from nnassay.cli import _options as shared
from nnassay.cli._verdicts import check_required, conclude


def reliance(
    *,
    model: Annotated[
        str, Option(metavar="NAME_OR_DIR", help="The base model: a hub name or folder.")
    ],
    adapter: Annotated[
        Path, Option(metavar="DIR", help="The folder with adapter_model.safetensors.")
    ],
    task: Annotated[
        list[str],
        Option(
            metavar="NAME_OR_FILE",
            help="One stratum: antonym, capital, morph, add-three, or a file of pairs. Repeatable.",
        ),
    ],
    out: shared.Out,
    reference: Annotated[
        str | None,
        Option(metavar="NAME_OR_DIR", help="A model trained on the same data with no adapter."),
    ] = None,
    shots: Annotated[int | None, Option(help="Examples in a prompt. [default: 0]")] = None,
    template: Annotated[
        str | None, Option(help=r"How a pair is written. [default: ' {input} -> {output}\n']")
    ] = None,
    margin: Annotated[
        float | None, Option(help="The smallest gain in accuracy worth a claim. [default: 0.1]")
    ] = None,
    max_test: Annotated[
        int | None, Option(help="Most items to score in a stratum. [default: 1000]")
    ] = None,
    any_base: Annotated[
        bool, Option("--any-base", help="Go on although the adapter names another base model.")
    ] = False,
    seed: shared.Seed = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    workers: shared.Workers = None,
    config: shared.Config = None,
    require: shared.Require = None,
) -> None:
    """Show where a PEFT adapter helps, and where it overrules what the base model knew.

    \b
    Example:
      nnassay reliance --model openai-community/gpt2 --adapter my-lora \\
        --task morph --task my-pairs.csv --out runs/lora
    """
    from nnassay.assays import reliance as assay
    from nnassay.assays.reliance._claims import possible
    from nnassay.assays.reliance._config import LanguageConfig

    check_required(require, possible(["on", "off", *["reference"] * bool(reference)]))
    settings = shared.settings_from(
        config,
        shots=shots,
        template=template and template.replace(r"\n", "\n").replace(r"\t", "\t"),
        margin=margin,
        max_test=max_test,
        any_base=any_base or None,
        seed=seed,
        device=device,
        dtype=dtype,
        workers=workers,
    )
    processes = settings.pop("workers", 1)
    # A key of the file must be a setting, and never another of the function's arguments.
    checked = LanguageConfig.of(settings).model_dump()
    result = assay.reliance(
        model, task, adapter=adapter, reference=reference, out=out, workers=processes, **checked
    )
    conclude(result, out, require)
