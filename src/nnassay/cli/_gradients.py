"""`nnassay gradients`."""

from typing import Annotated

from typer import Argument, Option

from nnassay.cli import _options as shared
from nnassay.cli._factory import Factory
from nnassay.cli._verdicts import check_required, conclude


def gradients(
    factory: Annotated[
        str, Argument(metavar="FILE.py:FACTORY", help="A function that returns (fn, inputs).")
    ],
    *,
    out: shared.Out,
    dtype: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="float32, bfloat16, float16 or float64. [default: the factory's own]",
        ),
    ] = None,
    autocast: Annotated[
        str | None,
        Option(metavar="NAME", help="bfloat16 or float16, to run the function under autocast."),
    ] = None,
    seed: shared.Seed = None,
    device: Annotated[
        str | None,
        Option(metavar="NAME", help="Such as cpu or cuda:0. [default: the factory's own]"),
    ] = None,
    workers: shared.OneWorker = None,
    config: shared.Config = None,
    require: shared.Require = None,
) -> None:
    """Is this gradient the true one?

    It checks autograd's gradient at the precision in use, and names the operation at fault.

    \b
    Claims: gradient-correct

    \b
    Example:
      nnassay gradients my_loss.py:make --dtype bfloat16 --out runs/gradients
    """
    from nnassay.assays.gradients import CLAIM, check_factory

    check_required(require, [CLAIM])
    settings = shared.settings_from(
        config, dtype=dtype, autocast=autocast, seed=seed, device=device, workers=workers
    )
    processes = settings.pop("workers", 1)
    named = Factory.named(factory)
    with named.loaded() as make:
        result = check_factory(make, named.digest, settings, out=out, workers=processes)
    conclude(result, out, require)
