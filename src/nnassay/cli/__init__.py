"""The `nnassay` command. Each command imports its work only when it runs, so help is quick."""

import gc
from importlib import import_module

import typer

from nnassay.cli._command import AssayCommand, with_executor
from nnassay.cli._options import Workers

# In the order of the help. Each is the function of its name in the file of its name.
_COMMANDS = (
    *("steer", "graft", "reliance", "audit", "forecast", "gradients", "match"),
    *("compare", "plan", "calibration", "study", "report", "cache"),
)

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for _name in _COMMANDS:
    _command = getattr(import_module(f"{__name__}._{_name}"), _name)
    _has_workers = _command.__annotations__.get("workers") is Workers
    app.command(cls=AssayCommand)(with_executor(_command) if _has_workers else _command)


def _show_version(asked: bool) -> None:
    if asked:
        import nnassay

        print(nnassay.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(
        False, "--version", callback=_show_version, is_eager=True, help="Show the version."
    ),
) -> None:
    """Test claims about neural networks, with the controls that a strict reviewer would ask for.

    Each command's --help has an example. To test an intervention of your own, call
    nnassay.experiment in Python.

    Exit status: 0 when the run finished, 1 when a claim named by --require is not supported,
    2 for bad input, 3 when a run stopped and can be resumed, 4 for a fault in nnassay, and 130
    after Ctrl-C.
    """


def main() -> None:
    # Imports and rows make millions of lasting objects, so frequent collections find little.
    gc.set_threshold(50_000)
    app(prog_name="nnassay")
