"""`nnassay match`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from nnassay._errors import InputError
from nnassay.cli import _options as shared
from nnassay.cli._factory import Factory
from nnassay.cli._verdicts import check_required, conclude


def match(
    factory: Annotated[
        str | None,
        Argument(
            metavar="[FILE.py:FACTORY]",
            help="A function that returns (reference, candidate, inputs).",
        ),
    ] = None,
    *,
    out: shared.Out,
    model: Annotated[
        str | None,
        Option("--model", metavar="MODEL", help="A causal language model: a hub name or folder."),
    ] = None,
    adapter: Annotated[
        Path | None, Option(metavar="DIR", help="A PEFT adapter, to check merged and unmerged.")
    ] = None,
    tokens: Annotated[
        int | None, Option(metavar="N", help="The length of the model's texts. [default: 16]")
    ] = None,
    any_base: shared.AnyBase = False,
    dtype: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="float32, bfloat16, float16 or float64. [default: the factory's own, or float32]",
        ),
    ] = None,
    seed: shared.Seed = None,
    device: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Such as cpu or cuda:0. [default: the factory's own, or cuda if any]",
        ),
    ] = None,
    workers: shared.OneWorker = None,
    config: shared.Config = None,
    require: shared.Require = None,
) -> None:
    """Is this mismatch a bug, or rounding?

    It compares two computations with no tolerance to set, and names the operation at fault. With
    --model, it checks a language model's batching, padding, cache, causality and attention.

    \b
    Claims: same-maths, as-accurate

    \b
    Example:
      nnassay match --model openai-community/gpt2 --dtype bfloat16 --out runs/gpt2
    """
    from nnassay.assays.match import CLAIMS, ModelConfig, check_factory, check_model
    from nnassay.runs import Runner

    check_required(require, CLAIMS)
    if (factory is None) == (model is None):
        raise InputError("Give one thing to check: either FILE.py:FACTORY, or --model.")
    if factory and (adapter or tokens or any_base):
        raise InputError("--adapter, --tokens and --any-base go with --model, and not a factory.")
    settings = shared.settings_from(
        config,
        tokens=tokens,
        any_base=any_base or None,
        dtype=dtype,
        seed=seed,
        device=device,
        workers=workers,
    )
    Runner(out, settings.pop("workers", 1))  # It refuses a bad folder or count at once.
    if model is not None:
        result = check_model(model, adapter=adapter, out=out, **dict(ModelConfig.of(settings)))
    else:
        with Factory.named(factory or "").loaded() as make:
            result = check_factory(make, settings, out=out)
    conclude(result, out, require)
