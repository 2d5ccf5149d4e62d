"""The source of the first release, which some benchmarks take as their baseline."""

import compileall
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
        sources = [Path(root, "src") for root in (home, _ROOT)]
        for source in sources:
            compileall.compile_dir(source, quiet=1)
        then, now = (usual | {"PYTHONPATH": str(source)} for source in sources)
        yield then, now
