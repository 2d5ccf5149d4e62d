"""Published experiments, run again with nnassay's controls.

Each study's package has `CLAIMS` and `run(size, out=, workers=, settings=)`.
"""

from collections.abc import Mapping
from typing import Any

import nnassay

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


def keywords(settings: Mapping[str, Any], **fixed: Any) -> dict[str, Any]:
    """The keywords for a public function: a user's settings, and what the study itself fixes."""
    if clash := sorted(settings.keys() & {*fixed, "progress"}):
        raise nnassay.InputError(f"There is no setting '{clash[0]}' in this study. Remove it.")
    return {**settings, **fixed}
