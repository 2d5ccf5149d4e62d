"""`nnassay study`."""

from importlib import import_module
from typing import Annotated

from typer import Argument, Option

from nnassay._errors import InputError
from nnassay.cli import _options as shared
from nnassay.cli._verdicts import check_required, conclude
from nnassay.studies import SIZES, STUDIES


def study(
    name: Annotated[str, Argument(metavar="NAME", help="One of the studies above.")],
    *,
    out: shared.Out,
    size: Annotated[
        str, Option(metavar="|".join(SIZES), help="Takes seconds, minutes, or far longer.")
    ] = "default",
    seed: shared.Seed = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    workers: shared.Workers = None,
    config: shared.Config = None,
    require: shared.Require = None,
) -> None:
    """Run a published experiment again, with nnassay's controls.

    \b
    Studies:
      graft-lm        task vectors between GPT-2 and SmolLM2
      graft-toy       a skill between small transformers, with every control
      audit           learning rules beside their frozen-blocks baselines
      forecast        the gap of feedback alignment, foretold from its first steps
      floating-point  networks whose computed gradient is anything one likes
      store           why a model with a memory store fails on new objects
      verdicts        how often nnassay's own verdicts are wrong

    \b
    Never run, so its time and its results are unknown:
      --size full of graft-lm, graft-toy, audit, forecast, floating-point,
      store and verdicts

    \b
    Example:
      nnassay study graft-lm --size smoke --out runs/study
    """
    if name not in STUDIES:
        raise InputError(f"There is no study '{name}'. Use {', '.join(STUDIES)}.")
    if size not in SIZES:
        raise InputError(f"There is no size '{size}'. Use {', '.join(SIZES)}.")
    module = import_module(STUDIES[name])
    check_required(require, module.CLAIMS)
    settings = shared.settings_from(config, seed=seed, device=device, dtype=dtype, workers=workers)
    processes = settings.pop("workers", 1)
    conclude(module.run(size, out=out, workers=processes, settings=settings), out, require)
