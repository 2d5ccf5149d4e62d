"""The flags that say where a command's jobs run."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any

from typer import Option

from nnassay._errors import InputError
from nnassay.cli._options import PLACEMENT, placement_from


def with_executor(command: Callable[..., None]) -> Callable[..., None]:
    """The command, with the flags of `_placed` after its own."""

    @functools.wraps(command)
    def placed(**given: Any) -> None:
        flags = {name: given.pop(name) for name in PLACEMENT}
        with _placed(**placement_from(given["config"], **flags)):
            command(**given)

    own, added = (inspect.signature(each).parameters.values() for each in (command, _placed))
    placed.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    placed.__annotations__ = _placed.__annotations__ | command.__annotations__
    return placed


def _placed(
    *,
    executor: Annotated[
        str | None, Option(metavar="local|ray", help="Where the workers run. [default: local]")
    ] = None,
    ray_address: Annotated[
        str | None,
        Option(metavar="HOST:PORT", help="A Ray cluster to join. [default: start a local one]"),
    ] = None,
    ray_cpus: Annotated[
        int | None, Option(metavar="N", help="Cores for a worker on Ray. [default: 1]")
    ] = None,
    ray_gpus: Annotated[
        float | None,
        Option(metavar="X", help="GPUs for a worker on Ray. [default: 1 if the device is a GPU]"),
    ] = None,
) -> AbstractContextManager[None]:
    options: dict[str, Any] = {"address": ray_address, "cpus": ray_cpus, "gpus": ray_gpus}
    options = {name: value for name, value in options.items() if value is not None}
    if executor not in (None, "local", "ray"):
        raise InputError(f"There is no executor '{executor}'. Use local or ray.")
    if executor == "local" or not (executor or options):
        return nullcontext()
    from nnassay.runs import on_ray

    return on_ray(**options)
