"""Takes a plan to a result, doing only the jobs that the folder lacks."""

import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import pyarrow as pa
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from nnassay._errors import InputError
from nnassay._threads import sharing_cores
from nnassay.runs._folder import RunFolder
from nnassay.runs._job import Job, Measure, Needs, Output, Stage
from nnassay.runs._manifest import Manifest, determinism_flags
from nnassay.runs._result import Layout, Result, read_result
from nnassay.runs.workers import Pool, current_cluster, processes
from nnassay.verdicts import Claim

MAX_WORKERS = 256

_Executor = Callable[[Sequence[tuple[Job, Needs]]], Iterator[tuple[Job, Output]]]


@dataclass(frozen=True)
class Runner:
    """Where and how a run is made: the arguments that every assay has, and that change no row.

    It is made before any model loads, so that a folder that cannot serve is refused at once.
    """

    out: str | os.PathLike[str] | None
    workers: int = 1
    progress: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.workers, int) or not 1 <= self.workers <= MAX_WORKERS:
            raise InputError(f"There cannot be {self.workers!r} workers. Give 1 to {MAX_WORKERS}.")
        if self.out is not None:
            RunFolder(self.out).check_usable()

    @property
    def elsewhere(self) -> bool:
        """Whether jobs will run on copies of the measure, in other processes."""
        return self.workers > 1 or current_cluster.get() is not None

    def run(
        self,
        plan: Sequence[Stage],
        measure: Measure,
        *,
        manifest: Manifest,
        claims: Sequence[Claim],
        schema: pa.Schema,
        layout: Layout,
    ) -> Result:
        """Measures, judges and, given `out`, writes the report there."""
        out, jobs = self.out, [job for stage in plan for job in stage.jobs]
        if shared := [key for key, n in Counter(job.key for job in jobs).items() if n > 1]:
            raise InputError(f"Two jobs have the key '{shared[0]}', and so would share one file.")
        manifest = _with_flags(manifest)
        with sharing_cores(), ExitStack() as stack:
            path = stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out
            folder = RunFolder(path)
            stack.enter_context(folder.opened(manifest))
            if (doubt := folder.resume(manifest, claims, jobs, schema)) and self.progress:
                print(f"The run in {folder.path} starts afresh: {doubt}.", file=sys.stderr)
            if due := _due(jobs, folder):
                folder.mark_unfinished()
            with (
                self._executor(measure, _devices(manifest)) as execute,
                progress(len(jobs) - len(due), len(jobs), shown=self.progress) as advance,
            ):
                for stage in plan:
                    work = [
                        (
                            job if out is None else replace(job, checkpoint=folder.checkpoint(job)),
                            {name: folder.artifact(need) for name, need in job.needs.items()},
                        )
                        for job in stage.jobs
                        if job.key in due
                    ]
                    for job, output in execute(work):
                        folder.store(job, output, schema)
                        advance(f"{stage.name}: {job.title}")
            folder.finish(f"{job.key}.parquet" for job in jobs)
            result = read_result(folder, layout)
            if out is not None:
                result._write_report(folder)
            return result

    def saved(self, result: Result) -> Result:
        """For a result that took no jobs to make. It replaces an earlier one of the same run."""
        if self.out is not None:
            if "torch" in result._page.packages:
                result._manifest = _with_flags(result._manifest)
            result._save(self.out, probed=False)
        return result

    @contextmanager
    def _executor(self, measure: Measure, devices: list[str]) -> Iterator[_Executor]:
        """A function that runs jobs, here or in workers, and yields each output as it is ready.

        Args:
            devices: Where the models run, which decides whether a worker on Ray asks for a GPU.
        """
        if not self.elsewhere:
            yield lambda work: ((job, measure(job, needs)) for job, needs in work)
            return
        if cluster := current_cluster.get():
            prepare = cache(partial(cluster.actors, measure, cluster.gpus_for(devices)))
        else:
            prepare = cache(partial(processes, measure, self.workers))
        # Prepared for the first worker, so that a finished run starts nothing.
        with closing(Pool(lambda: prepare()(), self.workers)) as pool:
            yield pool.run


@contextmanager
def progress(done: int, total: int, *, shown: bool) -> Iterator[Callable[[str], None]]:
    """A function to call with each finished job's title.

    It draws a bar on stderr in a terminal, and elsewhere prints a line for each job.
    """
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
            if shown and not live:
                count, seconds = int(bar.tasks[0].completed), time.monotonic() - start
                console.print(f"[{count}/{total}] {seconds:4.0f} s  {title}", soft_wrap=True)

        yield advance


def _with_flags(manifest: Manifest) -> Manifest:
    return manifest.model_copy(update={"determinism": determinism_flags()})


def _devices(manifest: Manifest) -> list[str]:
    named = manifest.config.get("device") or []
    return [named] if isinstance(named, str) else named


def _due(jobs: Sequence[Job], folder: RunFolder) -> set[str]:
    """The keys of the unfinished jobs, and of those whose artifacts they need and cannot use."""
    due: set[str] = set()
    has_artifact = cache(folder.has_artifact)
    for job in reversed(jobs):
        if job.key in due or not folder.is_done(job):
            due.add(job.key)
            due.update(need.key for need in job.needs.values() if not has_artifact(need))
    return due
