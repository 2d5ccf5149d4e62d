"""Published experiments, run again with nnassay's controls.

Each study's package has `CLAIMS` and `run(size, out=, workers=, settings=)`.
"""

STUDIES = {"graft-lm": "nnassay.studies.graft_lm"}
SIZES = ("smoke", "default", "full")
