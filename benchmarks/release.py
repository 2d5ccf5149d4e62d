"""The source of the first release, which some benchmarks take as their baseline."""

import io
import os
import subprocess
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

RELEASE = "241e7bb"
_ROOT = Path(__file__).parents[1]


@contextmanager
def environments() -> Iterator[tuple[dict[str, str], dict[str, str]]]:
    """Those in which Python imports the release, and this tree. Both use all cores, cold."""
    usual = {name: each for name, each in os.environ.items() if not name.endswith("_NUM_THREADS")}
    usual["NNASSAY_CACHE_GB"] = "0"
    archive = subprocess.check_output(["git", "archive", RELEASE, "src"], cwd=_ROOT)
    with tempfile.TemporaryDirectory() as home, tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(home, filter="data")
        then, now = (usual | {"PYTHONPATH": str(Path(root, "src"))} for root in (home, _ROOT))
        yield then, now
