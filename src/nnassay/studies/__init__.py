"""Published experiments, run again with nnassay's controls.

Each study's package has `CLAIMS` and `run(size, out=, workers=, settings=)`.
"""

STUDIES = {
    "graft-lm": "nnassay.studies.graft_lm",
    "graft-toy": "nnassay.studies.graft_toy",
    "audit": "nnassay.studies.audit",
    "forecast": "nnassay.studies.forecast",
    "floating-point": "nnassay.studies.floating_point",
    "store": "nnassay.studies.store",
    "verdicts": "nnassay.studies.verdicts",
}
SIZES = ("smoke", "default", "full")
