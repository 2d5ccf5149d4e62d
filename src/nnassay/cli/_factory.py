"""Runs the user's own code that a command names as `FILE.py:FACTORY`."""

import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from nnassay._errors import InputError, first_line
from nnassay._seeds import digest


@dataclass(frozen=True)
class Factory:
    file: Path
    name: str

    @classmethod
    def named(cls, words: str) -> Self:
        file, _, name = words.rpartition(":")
        if not file or not name.isidentifier():
            raise InputError(f"'{words}' does not name a factory. Write it as my_model.py:make.")
        if not Path(file).is_file():
            raise InputError(f"There is no file {file}. Check the path.")
        return cls(Path(file), name)

    @property
    def digest(self) -> str:
        return digest(self.file.read_bytes().hex(), self.name)

    @contextmanager
    def loaded(self, ran: dict[Path, dict[str, Any]] | None = None) -> Iterator[Callable[..., Any]]:
        """The function. Meanwhile, as when Python runs a script, its neighbours can be imported.

        Args:
            ran: What each file has defined, so that none runs twice. Registering a custom operator
                again would leave its first handle dangling.
        """
        path, ran = self.file.resolve(), {} if ran is None else ran
        folder = str(path.parent)
        sys.path.insert(0, folder)
        try:
            if path not in ran:
                with _failing_as(f"Running {self.file}"):
                    ran[path] = runpy.run_path(str(self.file), run_name=self.file.stem)
            yield _failing_as(f"{self.name}() in {self.file}")(self._among(ran[path]))
        finally:
            sys.path.remove(folder)

    def _among(self, defined: dict[str, Any]) -> Callable[..., Any]:
        if callable(defined.get(self.name)):
            return defined[self.name]
        own = [
            k for k, each in defined.items() if getattr(each, "__module__", "") == self.file.stem
        ]
        advice = f"It defines {', '.join(own)}" if own else "Define it there"
        raise InputError(f"{self.file} has no function '{self.name}'. {advice}.")


@contextmanager
def _failing_as(what: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        raise InputError(
            f"{what} raised {type(error).__name__}: {first_line(error)}. Run it in Python to see "
            "where."
        ) from error
