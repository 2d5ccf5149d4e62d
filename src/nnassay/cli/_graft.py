"""`nnassay graft`."""

from typing import Annotated

from typer import Option

from nnassay.cli import _options as shared
from nnassay.cli._verdicts import check_required, conclude


def graft(
    *,
    donor: Annotated[
        str, Option(metavar="MODEL", help="The model that gives the vector: a hub name or folder.")
    ],
    recipient: Annotated[str, Option(metavar="MODEL", help="The model that receives it.")],
    task: shared.Tasks,
    out: shared.Out,
    field: shared.Field = None,
    shots: Annotated[
        int | None, Option(metavar="N", help="Examples in a prompt. [default: 10]")
    ] = None,
    template: shared.Template = None,
    margin: shared.AccuracyMargin = None,
    maps: Annotated[
        list[str] | None,
        Option(
            "--map",
            metavar="NAME",
            help="Search only this map: ridge, procrustes, cca or identity. Repeatable.",
        ),
    ] = None,
    donor_layers: Annotated[
        list[int] | None,
        Option(
            "--donor-layer", metavar="N", help="Search only this donor layer, from 0. Repeatable."
        ),
    ] = None,
    recipient_layers: Annotated[
        list[int] | None,
        Option(
            "--recipient-layer",
            metavar="N",
            help="Search only this recipient layer, from 0. Repeatable.",
        ),
    ] = None,
    max_select: Annotated[
        int | None, Option(metavar="N", help="Most items to select on. [default: 50]")
    ] = None,
    max_test: Annotated[
        int | None, Option(metavar="N", help="Most items to test on. [default: 100]")
    ] = None,
    full_grid: Annotated[
        bool | None,
        Option("--full-grid", help="Also score every donor layer in every recipient layer."),
    ] = None,
    seed: shared.Seed = None,
    device: shared.LanguageDevice = None,
    dtype: shared.Dtype = None,
    workers: shared.Workers = None,
    config: shared.Config = None,
    require: shared.Require = None,
) -> None:
    """Does a skill carry over from this model to that one?

    \b
    Claims: transfers, own-vector-works

    \b
    Example:
      nnassay graft --donor openai-community/gpt2 \\
        --recipient HuggingFaceTB/SmolLM2-135M-Instruct --task morph --out runs/first
    """
    from nnassay.assays.graft import CLAIMS, GraftConfig
    from nnassay.assays.graft import graft as run
    from nnassay.data import parse_fields

    check_required(require, CLAIMS)
    settings = shared.settings_from(
        config,
        fields=parse_fields(field) if field else None,
        shots=shots,
        template=template,
        margin=margin,
        maps=maps,
        donor_layers=donor_layers,
        recipient_layers=recipient_layers,
        max_select=max_select,
        max_test=max_test,
        full_grid=full_grid,
        seed=seed,
        device=device,
        dtype=dtype,
        workers=workers,
    )
    processes = settings.pop("workers", 1)
    checked = GraftConfig.of(settings).model_dump()
    result = run(donor, recipient, task, out=out, workers=processes, **checked)
    conclude(result, out, require)
