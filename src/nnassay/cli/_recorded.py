"""Has each run record the command that makes it."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from typer.core import TyperCommand

from nnassay.cli._options import PLACEMENT, settings_from

# None of these changes a row. The settings of `config` are recorded in place of its name.
_UNRECORDED = {"out", "config", "require", "workers", *PLACEMENT}


class RecordedCommand(TyperCommand):
    """Words are rebuilt from the parsed flags, so their order and spelling leave no trace."""

    def invoke(self, ctx: Any) -> Any:
        if "out" not in ctx.params:
            return super().invoke(ctx)
        from nnassay.runs import Command, recording

        given = [
            each
            for each in self.params
            if each.name not in _UNRECORDED
            and ctx.get_parameter_source(each.name).name == "COMMANDLINE"
        ]
        words = [word for each in given for word in _words(each, ctx.params[each.name])]
        config = ctx.params.get("config")
        settings = settings_from(Path(config) if config else None)
        idle = _UNRECORDED | {each.name for each in given}
        command = Command(
            words=[ctx.info_name, *words],
            settings={name: value for name, value in settings.items() if name not in idle},
        )
        with recording(command, ctx.params["out"]):
            return super().invoke(ctx)


def _words(parameter: Any, value: Any) -> Iterator[str]:
    if isinstance(value, bool):
        yield (parameter.opts if value else parameter.secondary_opts)[0]
        return
    if parameter.name == "template":
        value = value.replace("\n", r"\n").replace("\t", r"\t")
    for each in value if parameter.multiple or parameter.nargs == -1 else [value]:
        # A file's name need not be valid UTF-8, and JSON must be.
        word = os.fsencode(str(each)).decode(errors="backslashreplace")
        if parameter.param_type_name == "option":
            yield from (parameter.opts[0], word)
        else:
            yield f"./{word}" if word.startswith("-") else word
