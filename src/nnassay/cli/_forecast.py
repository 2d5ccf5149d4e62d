"""`nnassay forecast`."""

from contextlib import nullcontext
from typing import Annotated

from typer import Option

from nnassay.cli import _options as shared
from nnassay.cli._factory import Factory
from nnassay.cli._verdicts import check_required, conclude


def forecast(
    *,
    data: shared.Data,
    out: shared.Out,
    model: Annotated[
        str | None,
        Option(metavar="FILE.py:FACTORY", help="Your own function or class that makes an MLP."),
    ] = None,
    rule: Annotated[str | None, Option(metavar="fa|dfa", help="The rule. [default: fa]")] = None,
    steps: Annotated[
        int | None, Option(metavar="N", help="The step to forecast. [default: 50]")
    ] = None,
    observed: Annotated[
        int | None, Option(metavar="N", help="Steps to train first. [default: 10]")
    ] = None,
    rate: Annotated[
        float | None,
        Option(metavar="X", help="The learning rate. [default: 0.5 n / largest eigenvalue]"),
    ] = None,
    measure: Annotated[
        bool | None, Option("--measure", help="Train to the end too, and judge the forecasts.")
    ] = None,
    depths: Annotated[
        list[int] | None,
        Option("--depth", metavar="N", help="Hidden layers. Repeatable. [default: 2]"),
    ] = None,
    widths: Annotated[
        list[int] | None,
        Option("--width", metavar="N", help="Their width. Repeatable. [default: 128]"),
    ] = None,
    activation: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="relu, leaky-relu, elu, gelu, silu, tanh, sigmoid or linear. [default: relu]",
        ),
    ] = None,
    bias: Annotated[
        bool | None,
        Option("--bias/--no-bias", help="Whether layers have biases. [default: no-bias]"),
    ] = None,
    inits: Annotated[
        int | None, Option(metavar="N", help="Initializations of each shape. [default: 5]")
    ] = None,
    draws: Annotated[
        int | None, Option(metavar="N", help="Feedback draws for each. [default: 4]")
    ] = None,
    examples: Annotated[
        int | None, Option(metavar="N", help="How many to train on. [default: at most 2000]")
    ] = None,
    seed: shared.Seed = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    workers: shared.Workers = None,
    config: shared.Config = None,
    require: shared.Require = None,
) -> None:
    """What will feedback alignment cost, against backprop?

    \b
    Claims: costs-loss; with --measure, beats-baseline

    \b
    Example:
      nnassay forecast --data digits --examples 100 --depth 3 --measure --out runs/forecast
    """
    from nnassay.assays import forecast as assay
    from nnassay.assays.forecast._config import ForecastConfig

    settings = shared.settings_from(
        config,
        rule=rule,
        steps=steps,
        observed=observed,
        rate=rate,
        measure=measure,
        depths=depths,
        widths=widths,
        activation=activation,
        bias=bias,
        inits=inits,
        draws=draws,
        examples=examples,
        seed=seed,
        device=device,
        dtype=dtype,
        workers=workers,
    )
    processes = settings.pop("workers", 1)
    lacking = {} if ForecastConfig.of(settings).measure else {assay.BEATS_BASELINE: "--measure"}
    check_required(require, [assay.COSTS_LOSS, assay.BEATS_BASELINE], lacking)
    with Factory.named(model).loaded() if model else nullcontext() as make:
        result = assay.forecast(data, make, out=out, workers=processes, **settings)
    conclude(result, out, require)
