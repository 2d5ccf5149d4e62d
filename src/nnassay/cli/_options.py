"""The flags that commands share, and the settings file that they override."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

import typer

from nnassay._errors import InputError

Out = Annotated[
    Path,
    typer.Option(metavar="DIR", help="The run folder. The same command on it again resumes."),
]
Require = Annotated[
    list[str] | None,
    typer.Option(metavar="CLAIM", help="Exit with 1 unless this claim is supported throughout."),
]
Seed = Annotated[int | None, typer.Option(help="Seeds the splits, prompts and nulls. [default: 0]")]
Device = Annotated[
    str | None,
    typer.Option(
        help="Such as cpu or cuda:0; or auto, which spreads a language model over the devices at "
        "hand. [default: cuda if there is one]"
    ),
]
Dtype = Annotated[
    str | None, typer.Option(help="float32, bfloat16, float16 or float64. [default: float32]")
]
Workers = Annotated[
    int | None, typer.Option(help="Processes that share the jobs, each with a model. [default: 1]")
]
Config = Annotated[
    Path | None, typer.Option(metavar="FILE.toml", help="A file of settings. Flags override it.")
]

PLACEMENT = ("executor", "ray_address", "ray_cpus", "ray_gpus")
"""The settings that say where jobs run. They change no row, and no assay sees them."""


def settings_from(config: Path | None, **flags: Any) -> dict[str, Any]:
    """The file's settings for an assay, overridden by each flag that was given."""
    return {name: value for name, value in _merged(config, flags).items() if name not in PLACEMENT}


def placement_from(config: Path | None, **flags: Any) -> dict[str, Any]:
    """Likewise, the settings that say where jobs run."""
    return {name: value for name, value in _merged(config, flags).items() if name in PLACEMENT}


def _merged(config: Path | None, flags: dict[str, Any]) -> dict[str, Any]:
    stored = {}
    if config is not None:
        from nnassay.data import read_text

        try:
            stored = tomllib.loads(read_text(config))
        except tomllib.TOMLDecodeError as error:
            raise InputError(f"{config} is not valid TOML: {error}. Correct that line.") from None
    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    return {name.replace("-", "_"): value for name, value in stored.items()} | given
