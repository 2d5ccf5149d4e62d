"""The flags that commands share, and the settings file that they override."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from nnassay._errors import InputError


def unescaped(typed: str) -> str:
    """A flag's text, with the line breaks and tabs that a shell leaves as two characters."""
    return typed.replace(r"\n", "\n").replace(r"\t", "\t")


Out = Annotated[
    Path,
    Option(metavar="DIR", help="The run folder. The same command on it again resumes."),
]
Require = Annotated[
    list[str] | None,
    Option(metavar="CLAIM", help="Exit with 1 unless this claim is supported throughout."),
]
Seed = Annotated[int | None, Option(metavar="N", help="Seeds every random choice. [default: 0]")]
Device = Annotated[
    str | None, Option(metavar="NAME", help="Such as cpu or cuda:0. [default: cuda if any]")
]
LanguageDevice = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Such as cpu or cuda:0; or auto, which spreads a model over the devices at hand. "
        "[default: cuda if any]",
    ),
]
Dtype = Annotated[
    str | None,
    Option(metavar="NAME", help="float32, bfloat16, float16 or float64. [default: float32]"),
]
Workers = Annotated[int | None, Option(metavar="N", help="Jobs to run at once. [default: 1]")]
OneWorker = Annotated[int | None, Option(metavar="N", help="A check is one job, so it uses one.")]
Config = Annotated[
    Path | None, Option(metavar="FILE.toml", help="A file of settings. Flags override it.")
]
Data = Annotated[
    str,
    Option(
        metavar="NAME_OR_DIR",
        help="digits, mnist1d, an .npz file, or a folder of class folders of images, of IDX files "
        "or of CIFAR-10's binary batches.",
    ),
]
Tasks = Annotated[
    list[str],
    Option(
        metavar="NAME_OR_FILE",
        help="antonym, capital, morph, add-three, or a file of pairs. Repeatable.",
    ),
]
Template = Annotated[
    str | None,
    Option(
        metavar="TEXT",
        parser=unescaped,
        help=r"How a pair is written. [default: ' {input} -> {output}\n']",
    ),
]
Field = Annotated[
    list[str] | None,
    Option(
        "--field",
        metavar="ROLE=NAME",
        parser=unescaped,
        help="Which field of the task file plays a role, such as input=question. NAME may be a "
        "format: input='{subject} is in'. Repeatable.",
    ),
]
System = Annotated[str | None, Option(metavar="TEXT", help="The system prompt.")]
Keep = Annotated[
    list[str] | None,
    Option(metavar="NAME_OR_FILE", help="Another task, which must not be harmed. Repeatable."),
]
RetainMargin = Annotated[
    float | None,
    Option(metavar="X", help="The largest loss on --keep that is no harm. [default: 0.05]"),
]
AnyBase = Annotated[
    bool, Option("--any-base", help="Go on although the adapter names another base model.")
]
AccuracyMargin = Annotated[
    float | None,
    Option(metavar="X", help="The smallest gain in accuracy worth a claim. [default: 0.1]"),
]
Decimal = Annotated[
    Any, Option(parser=str, metavar="point|comma", help="The decimal mark, if a file is ambiguous.")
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
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"{config} is not valid TOML: {error}. Correct that line.") from None
        for name in stored.keys() & {"out", "model", "task"}:
            raise InputError(f"{config} cannot set {name}. Give it as --{name}.")
    given = {name: value for name, value in flags.items() if value not in (None, [], ())}
    return {name.replace("-", "_"): value for name, value in stored.items()} | given
