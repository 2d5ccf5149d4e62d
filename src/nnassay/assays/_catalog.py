"""Opens a run folder of any assay, without torch."""

import os

from nnassay._errors import InputError
from nnassay.assays.compare import _page as compare
from nnassay.assays.graft import _page as graft
from nnassay.runs import Layout, Result, RunFolder, read_result

_LAYOUTS: dict[str, Layout] = {"compare": compare.layout, "graft": graft.layout}


def load(dir: str | os.PathLike[str]) -> Result:
    """The result in a run folder, judged afresh from its claims and evidence. Writes nothing.

    Raises:
        InputError: The folder is not a finished run.
    """
    folder = RunFolder(dir)
    assay = folder.manifest().assay
    if assay not in _LAYOUTS:
        raise InputError(f"{dir} is a '{assay}' run, which is new to this nnassay. Upgrade it.")
    return read_result(folder, _LAYOUTS[assay])


def rebuild(dir: str | os.PathLike[str]) -> Result:
    """Writes a run's findings, tables, figures and report again."""
    folder = RunFolder(dir)
    folder.manifest()
    with folder.locked():
        result = load(dir)
        result._write_report(folder)
    return result
