"""Where and how a run is made: the arguments that every assay has, and that change no row."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

import pyarrow as pa

from nnassay.runs import (
    Layout,
    Manifest,
    Measure,
    Result,
    RunFolder,
    Stage,
    check_workers,
    run,
    runs_elsewhere,
)
from nnassay.verdicts import Claim


@dataclass(frozen=True)
class Runner:
    """Made before any model loads, so that a folder that cannot serve is refused at once."""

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
        return run(
            plan,
            measure,
            manifest=manifest,
            claims=claims,
            schema=schema,
            layout=layout,
            out=self.out,
            workers=self.workers,
            show_progress=self.progress,
        )

    def saved(self, result: Result) -> Result:
        """For a result that took no jobs to make."""
        if self.out is not None:
            result.save(self.out)
        return result
