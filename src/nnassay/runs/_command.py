"""The command line that makes a run, for its manifest to keep."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict


class Command(BaseModel):
    """All of a command that can change a row, and so neither its folder nor its workers.

    Attributes:
        words: Those after `nnassay`.
        settings: Those that came from the file of `--config`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    words: list[str]
    settings: dict[str, Any] = {}


_recorded: ContextVar[tuple[Path, Command] | None] = ContextVar("command", default=None)


@contextmanager
def recording(command: Command, out: str | os.PathLike[str]) -> Iterator[None]:
    """A run that starts in `out` meanwhile records the command. One that resumes keeps its own."""
    token = _recorded.set((Path(out), command))
    try:
        yield
    finally:
        _recorded.reset(token)


def command_for(folder: Path) -> Command | None:
    """None for any other folder: a study, or the user's own file, may make runs of its own."""
    out, command = _recorded.get() or (None, None)
    return command if out == folder else None
