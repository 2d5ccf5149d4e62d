"""`nnassay audit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nnassay.cli import _options as shared
from nnassay.cli._factory import Factory
from nnassay.cli._verdicts import check_required, conclude


def audit(
    *,
    data: shared.Data,
    rule: Annotated[
        list[str],
        Option(
            metavar="NAME",
            help="bp, fa, dfa, ep, ep-displacement, state-bridge, credit-bridge, or your own as "
            "FILE.py:CLASS. dfa-raw and the bridges with -raw do not normalize their credit. "
            "Repeatable.",
        ),
    ],
    out: shared.Out,
    architecture: Annotated[
        str | None, Option(metavar="mlp|vit|resnet", help="The network. [default: mlp]")
    ] = None,
    depth: Annotated[int | None, Option(metavar="N", help="Blocks. [default: 4]")] = None,
    width: Annotated[
        int | None, Option(metavar="N", help="Features in a state. [default: 64]")
    ] = None,
    epochs: Annotated[
        int | None,
        Option(metavar="N", help="Passes over the data. [default: enough for 1,000 steps]"),
    ] = None,
    rate: Annotated[
        float | None, Option(metavar="X", help="AdamW's first learning rate. [default: 0.01]")
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="Examples in a step. [default: 128]")
    ] = None,
    seeds: Annotated[
        int | None, Option(metavar="N", help="Trainings of each arm. [default: 3]")
    ] = None,
    penalties: Annotated[
        list[float] | None,
        Option(
            "--penalty",
            metavar="X",
            help="The weight of a penalty on each block's output. Repeatable.",
        ),
    ] = None,
    augment: Annotated[
        bool | None, Option("--augment", help="Crop and flip the training images at random.")
    ] = None,
    margin: Annotated[
        float | None,
        Option(metavar="X", help="The smallest gain in accuracy worth a claim. [default: 0.02]"),
    ] = None,
    seed: shared.Seed = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    workers: shared.Workers = None,
    config: shared.Config = None,
    require: shared.Require = None,
) -> None:
    """Does my learning rule train the deep layers?

    Each rule is trained beside backprop, and beside a baseline with frozen blocks.

    \b
    Claims: stays-finite, scale-stable, reference-valid, no-drift, depth-useful,
      credit-aligned

    \b
    Example:
      nnassay audit --data digits --rule bp --rule dfa --out runs/audit
    """
    from nnassay.assays import audit as assay
    from nnassay.assays.audit._config import RuleConfig

    check_required(require, list(assay.CLAIMS))
    settings = shared.settings_from(
        config,
        architecture=architecture,
        depth=depth,
        width=width,
        epochs=epochs,
        rate=rate,
        batch_size=batch_size,
        seeds=seeds,
        penalties=penalties,
        augment=augment,
        margin=margin,
        seed=seed,
        device=device,
        dtype=dtype,
        workers=workers,
    )
    processes = settings.pop("workers", 1)
    shown = settings.pop("progress", True)
    RuleConfig.of(settings)  # refuses a wrong setting before torch loads
    ran: dict[Path, dict[str, Any]] = {}
    rules = [_rule(each, ran) for each in rule]
    result = assay.audit(rules, data, out=out, workers=processes, progress=shown, **settings)
    conclude(result, out, require)


def _rule(words: str, ran: dict[Path, dict[str, Any]]) -> Any:
    """A built-in rule's name as it is, or the rule that a file defines."""
    if ":" not in words and not words.endswith(".py"):
        return words
    with Factory.named(words).loaded(ran) as make:
        return make()
