"""Takes a plan to a result, doing only the jobs that the folder lacks."""

import os
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

import pyarrow as pa

from nnassay.runs._execute import check_workers, executor, runs_elsewhere
from nnassay.runs._folder import RunFolder
from nnassay.runs._job import Job, Measure, Stage
from nnassay.runs._manifest import Manifest
from nnassay.runs._progress import progress
from nnassay.runs._result import Layout, Result, read_result
from nnassay.verdicts import Claim


@dataclass(frozen=True)
class Runner:
    """Where and how a run is made: the arguments that every assay has, and that change no row.

    It is made before any model loads, so that a folder that cannot serve is refused at once.
    """

    out: str | os.PathLike[str] | None
    workers: int = 1
    progress: bool = True

    def __post_init__(self) -> None:
        check_workers(self.workers)
        if self.out is not None:
            RunFolder(self.out).check_usable()

    @property
    def elsewhere(self) -> bool:
        """Whether jobs will run on copies of the measure, in other processes."""
        return runs_elsewhere(self.workers)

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
        out = self.out
        with ExitStack() as stack:
            path = stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out
            folder = RunFolder(path)
            stack.enter_context(folder.opened(manifest, claims))
            total = sum(len(stage.jobs) for stage in plan)
            due = _due(plan, folder)
            folder.mark(finished=not due)
            with (
                executor(measure, self.workers, _devices(manifest)) as execute,
                progress(total - len(due), total, shown=self.progress) as advance,
            ):
                for stage in plan:
                    work = [
                        (
                            job if out is None else replace(job, checkpoint=folder.checkpoint(job)),
                            {name: folder.artifact(need) for name, need in job.needs.items()},
                        )
                        for job in stage.jobs
                        if job in due
                    ]
                    for job, output in execute(work):
                        folder.store(job, output, schema)
                        advance(f"{stage.name}: {job.title}")
            folder.mark(finished=True)
            result = read_result(folder, layout)
            if out is not None:
                result._write_report(folder)
            return result

    def saved(self, result: Result) -> Result:
        """For a result that took no jobs to make."""
        if self.out is not None:
            result.save(self.out)
        return result


def _devices(manifest: Manifest) -> list[str]:
    named = manifest.config.get("device") or []
    return [named] if isinstance(named, str) else named


def _due(plan: Sequence[Stage], folder: RunFolder) -> set[Job]:
    """The unfinished jobs, and those whose artifacts they need and cannot find."""
    due: set[Job] = set()
    for stage in reversed(plan):
        for job in stage.jobs:
            if job in due or not folder.is_done(job):
                due.add(job)
                due.update(need for need in job.needs.values() if not folder.has_artifact(need))
    return due
