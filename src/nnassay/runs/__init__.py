"""The run folder, the jobs that fill it, and the result that comes out of it."""

from nnassay.runs._execute import Measure, Needs, check_workers
from nnassay.runs._folder import RunFolder
from nnassay.runs._job import Artifact, Checkpoint, Job, Output, Stage, slug
from nnassay.runs._manifest import Manifest
from nnassay.runs._progress import progress
from nnassay.runs._result import Layout, Result, read_result
from nnassay.runs._run import run

__all__ = [
    "Artifact",
    "Checkpoint",
    "Job",
    "Layout",
    "Manifest",
    "Measure",
    "Needs",
    "Output",
    "Result",
    "RunFolder",
    "Stage",
    "check_workers",
    "progress",
    "read_result",
    "run",
    "slug",
]
