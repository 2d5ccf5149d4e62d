"""Opens a run folder of any assay or study, without torch."""

import os
from importlib import import_module

from nnassay.runs import Result, RunFolder, general_layout, read_result

# Each manifest's `assay`, and the module whose `layout` draws its report.
_PAGES = {
    "audit": "assays.audit._page",
    "calibration": "assays.forecast._calibration_page",
    "compare": "assays.compare._page",
    "experiment": "experiments._page",
    "floating-point": "studies.floating_point._page",
    "forecast": "assays.forecast._page",
    "gradients": "assays.gradients._page",
    "graft": "assays.graft._page",
    "graft-activations": "assays.graft.activations._page",
    "graft-toy": "studies.graft_toy._page",
    "match": "assays.match._page",
    "reliance": "assays.reliance._page",
    "steer": "assays.steer._page",
    "store": "studies.store._page",
    "verdicts": "studies.verdicts._page",
}


def load(dir: str | os.PathLike[str]) -> Result:
    """The result in a run folder, judged afresh from its claims and evidence. Writes nothing.

    Raises:
        InputError: The folder is not a finished run.
    """
    folder = RunFolder(dir)
    assay = folder.manifest().assay
    if assay not in _PAGES:
        return read_result(folder, general_layout)
    return read_result(folder, import_module(f"nnassay.{_PAGES[assay]}").layout)


def rebuild(dir: str | os.PathLike[str]) -> Result:
    """Writes a run's findings, tables, figures and report again."""
    folder = RunFolder(dir)
    folder.manifest()
    with folder.locked():
        result = load(dir)
        result._write_report(folder)
    return result
