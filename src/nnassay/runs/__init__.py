"""The run folder, the jobs that fill it, and the result that comes out of it."""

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
from nnassay.runs._manifest import Command, Manifest, recording
from nnassay.runs._result import Layout, Result, general_layout, read_result
from nnassay.runs._runner import Runner, progress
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
    "general_layout",
    "on_ray",
    "progress",
    "read_result",
    "recording",
    "slug",
]
