"""Shows a run's progress on stderr: a bar in a terminal, and a line for each job elsewhere."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


@contextmanager
def progress(done: int, total: int, *, shown: bool) -> Iterator[Callable[[str], None]]:
    """A function to call with each finished job's title."""
    console = Console(stderr=True, quiet=not shown, markup=False, highlight=False, emoji=False)
    if done:
        console.print(f"Resuming: {done} of {total} jobs are done.")
    columns = (BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    label = TextColumn("{task.description}", markup=False)
    live = shown and (console.is_terminal or console.is_jupyter)
    start = time.monotonic()
    with Progress(*columns, label, console=console, transient=True, disable=not live) as bar:
        task = bar.add_task("", total=total, completed=done)

        def advance(title: str) -> None:
            bar.update(task, advance=1, description=title)
            if not live:
                count, seconds = int(bar.tasks[0].completed), time.monotonic() - start
                console.print(f"[{count}/{total}] {seconds:4.0f} s  {title}", soft_wrap=True)

        yield advance
