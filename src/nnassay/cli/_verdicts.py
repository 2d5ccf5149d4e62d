"""Shows a result in the terminal, and turns it into the exit status."""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from nnassay._errors import InputError

if TYPE_CHECKING:
    from nnassay.runs import Result

_COLOURS = {"supported": "green", "refuted": "red", "inconclusive": "yellow", "invalid": "magenta"}
_STYLES = {
    r"^(?!note|Report)[\w-]+:( [a-z][\w-]*)?": "bold",
    **{rf"^{word}(?=:)|(?<=[:,;] )\d+ {word}\b": colour for word, colour in _COLOURS.items()},
    r"^note: .*": "dim",
}


def check_required(
    required: list[str] | None, claims: Collection[str], lacking: Mapping[str, str] | None = None
) -> None:
    """Refuses, before the run, a required claim that is mistyped or would not be tested.

    Args:
        lacking: For each claim that the run would not test, the flag that it needs.
    """
    for name in required or ():
        if lacking and name in lacking:
            flag = lacking[name]
            raise InputError(f"The claim '{name}' is tested only with {flag}. Add that flag.")
        if name not in claims:
            from nnassay.report import listed

            raise InputError(f"There is no claim '{name}' to require. Use {listed(claims, 'or')}.")


def printable(text: str) -> str:
    """A terminal or a log need not be able to show every character of the user's labels."""
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def conclude(result: "Result", folder: Path, required: list[str] | None) -> None:
    from rich.console import Console
    from rich.padding import Padding
    from rich.text import Text

    console = Console(highlight=False)
    wraps = console.is_terminal
    for line in printable(f"{result}\nReport: {folder / 'report.html'}").split("\n"):
        text = Text(line.removeprefix("  ") if wraps else line)
        if line.startswith("  ") and wraps:
            console.print(Padding(text, (0, 2), expand=False))
            continue
        for pattern, style in _STYLES.items():
            text.highlight_regex(pattern, style)
        console.print(text, soft_wrap=True)
    for name in required or ():
        verdicts = {each.verdict for each in result.findings if each.claim == name}
        if not verdicts:
            console.print(Text(f"This run did not test the claim '{name}'."), soft_wrap=True)
        if verdicts != {"supported"}:
            raise typer.Exit(1)
