"""What surrounds every command: its record, the flags of its workers, and its exit status."""

import errno
import functools
import inspect
import os
import sys
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option
from typer.core import TyperCommand

from nnassay._errors import InputError, RunError, first_line, is_out_of_memory
from nnassay._threads import sharing_cores
from nnassay.cli._options import PLACEMENT, placement_from, settings_from

BAD_INPUT, STOPPED, FAILED, INTERRUPTED, PIPE_CLOSED = 2, 3, 4, 130, 141

_KEPT = "Finished jobs are kept, and the same command resumes."
# None of these changes a row. The settings of `config` are recorded in place of its name.
_UNRECORDED = {"out", "config", "require", "workers", *PLACEMENT}


class AssayCommand(TyperCommand):
    """A command that its run records, and that exits with 1 for an unsupported claim alone."""

    def invoke(self, ctx: Any) -> Any:
        with _exit_status(), sharing_cores(), self._recording(ctx):
            # A shell leaves the ~ of --out=~/run, and one in quotes, as it is.
            for each in self.params:
                if each.metavar == "TEXT":
                    _check_text(each.opts[0], ctx.params.get(each.name))
                elif each.name in ctx.params:
                    ctx.params[each.name] = _at_home(ctx.params[each.name])
            return super().invoke(ctx)

    def _recording(self, ctx: Any) -> AbstractContextManager[None]:
        """Words are rebuilt from the parsed flags, so their order and spelling leave no trace."""
        if ctx.params.get("out") is None:
            return nullcontext()
        from nnassay.runs import Command, recording

        given = [
            each
            for each in self.params
            if each.name not in _UNRECORDED
            and ctx.get_parameter_source(each.name).name == "COMMANDLINE"
        ]
        words = [word for each in given for word in _words(each, ctx.params[each.name])]
        config = ctx.params.get("config")
        settings = settings_from(Path(_at_home(config)) if config else None)
        idle = _UNRECORDED | {each.name for each in given}
        command = Command(
            words=[ctx.info_name, *words],
            settings={name: value for name, value in settings.items() if name not in idle},
        )
        return recording(command, ctx.params["out"])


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


def _check_text(flag: str, value: Any) -> None:
    try:
        for each in value if isinstance(value, tuple | list) else [value]:
            str(each).encode()
    except UnicodeEncodeError:
        raise InputError(f"The text of {flag} is not valid UTF-8. Type it again.") from None


def _at_home(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(map(_at_home, value))
    if isinstance(value, str | Path) and str(value).startswith("~"):
        return type(value)(os.path.expanduser(value))  # noqa: PTH111
    return value


@contextmanager
def _exit_status() -> Iterator[None]:
    """Turns any error into one message. Python, click and rich would each exit with 1."""
    try:
        yield
    except Exit:
        raise
    except KeyboardInterrupt:
        print(f"Stopped. {_KEPT}", file=sys.stderr)
        raise Exit(INTERRUPTED) from None
    except (Exception, SystemExit) as error:
        if isinstance(error, BrokenPipeError) or isinstance(error.__context__, BrokenPipeError):
            # Or Python would fail once more as it flushes the pipe on its way out.
            with suppress(OSError, ValueError):
                os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise Exit(PIPE_CLOSED) from None
        status, message = _explained(error)
        with suppress(OSError):
            print(f"Error: {message}", file=sys.stderr)
        raise Exit(status) from None


def _explained(error: BaseException) -> tuple[int, str]:
    if isinstance(error, RunError):
        return STOPPED, str(error)
    if is_out_of_memory(error):
        return (
            STOPPED,
            f"Out of memory. Free some, or use fewer workers or a smaller input. {_KEPT}",
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return STOPPED, f"The disk is full. Make room. {_KEPT}"
    if isinstance(error, InputError):
        return BAD_INPUT, str(error)
    if hasattr(error, "format_message"):
        return BAD_INPUT, error.format_message()
    what = " ".join(
        [f"{type(error).__name__}: {first_line(error)}.", *getattr(error, "__notes__", [])]
    )
    if frame := _in_users_code(error):
        return BAD_INPUT, f"{frame.filename}, line {frame.lineno}, raised {what}"
    if isinstance(error, OSError) and error.filename:
        return BAD_INPUT, f"Cannot use {error.filename}: {error.strerror}."
    with (
        suppress(OSError),
        tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="nnassay-", suffix=".txt", delete=False
        ) as log,
    ):
        traceback.print_exception(error, file=log)
        what += f" The details are in {log.name}."
    return FAILED, f"nnassay failed in a way that it does not expect, with {what}"


def _in_users_code(error: BaseException) -> traceback.FrameSummary | None:
    """The innermost line that belongs neither to nnassay nor to an installed library."""
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    theirs = (f"{Path(__file__).parents[1]}{os.sep}", "<", *libraries)
    frames = traceback.extract_tb(error.__traceback__)
    own = [f for f in frames if not f.filename.startswith(theirs) and "-packages" not in f.filename]
    return next((f for f in reversed(own) if Path(f.filename).is_file()), None)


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
