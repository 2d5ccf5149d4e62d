"""The run folder, the jobs that fill it, and the result that comes out of it."""

from nnassay.runs._command import Command, recording
from nnassay.runs._folder import RunFolder
from nnassay.runs._job import (
    Artifact,
    Checkpoint,
    Dispatcher,
    Job,
    Measure,
    Needs,
    Output,
    Stage,
    slug,
)
from nnassay.runs._manifest import Manifest
from nnassay.runs._progress import progress
from nnassay.runs._result import Layout, Result, read_result
from nnassay.runs._run import Runner
from nnassay.runs.workers import folder_here, on_ray

__all__ = [
    "Artifact",
    "Checkpoint",
    "Command",
    "Dispatcher",
    "Job",
    "Layout",
    "Manifest",
    "Measure",
    "Needs",
    "Output",
    "Result",
    "RunFolder",
    "Runner",
    "Stage",
    "folder_here",
    "on_ray",
    "progress",
    "read_result",
    "recording",
    "slug",
]
