"""Where in the user's code an operation was called."""

import linecache
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

import torch
from torch import nn

_TORCH = str(Path(torch.__file__).parent / "_")[:-1]
_OURS = str(Path(__file__).parent)
_ENTRY = str(Path(__file__).with_name("problem.py"))


@dataclass(frozen=True)
class Place:
    """A line of the user's.

    Attributes:
        module: The path of the innermost module that was running.
        function: The function of torch's that the line called, if it is written in Python.
    """

    file: str = ""
    line: int = 0
    module: str = ""
    function: str = ""

    def __str__(self) -> str:
        parts = [f"module {self.module}"] if self.module else []
        if self.file:
            code = linecache.getline(self.file, self.line).strip()
            parts.append(f"{Path(self.file).name}:{self.line}" + (f" `{code}`" if code else ""))
        return ", ".join(parts)


def here(paths: Mapping[nn.Module, str]) -> Place:
    """The innermost line that is neither torch's nor ours, within the function being checked."""
    file, line, module, function = "", 0, "", ""
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename != _ENTRY and not (file and module):
        code = frame.f_code
        if not module and code.co_name == "forward":
            owner = frame.f_locals.get("self")
            module = paths.get(owner, "") if isinstance(owner, nn.Module) else ""
        if not file and not code.co_filename.startswith((_TORCH, _OURS)):
            file, line = code.co_filename, frame.f_lineno
        elif not file and not function and code.co_filename.endswith("functional.py"):
            function = code.co_name
        frame = frame.f_back
    return Place(file, line, module, function)
