"""The report of a gradient check."""

from collections.abc import Mapping
from typing import Any

from nnassay.assays.gradients._claims import CLAIM
from nnassay.report import (
    Figure,
    Margins,
    Page,
    Table,
    Yours,
    counted,
    listed,
    python_call,
)
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement

_MOST_DRAWN = 30


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    verdicts = {finding.where["tensor"]: str(finding.verdict) for finding in judgement.findings}
    rows = judgement.evidence.assign(verdict=lambda own: own["tensor"].map(verdicts))
    measured = rows.dropna(subset="value")
    drawn = measured.nlargest(_MOST_DRAWN, "value")
    caption = (
        "Each tensor's error, in units of its tolerance. An error of zero is at the left edge."
    )
    if len(drawn) < len(rows):
        caption += f" Of {len(rows)} tensors, the {len(drawn)} with the largest errors are drawn."
    tables = [
        Table(
            "errors",
            "Each tensor's relative error.",
            rows[["tensor", "verdict", "error", "tolerance"]],
        )
    ]
    if len(faults := rows.dropna(subset="cause")):
        columns = ["tensor", "entry", "autograd", "true", "operation", "source", "cause"]
        tables.insert(0, Table("faults", "Where each wrong gradient went wrong.", faults[columns]))
    panel = Margins(drawn.assign(label=drawn["tensor"]), "error over tolerance", "tolerance")
    config = manifest.config
    return Page(
        title=f"Is the gradient of {config['function']} the true one?",
        method=_method(config, len(rows)),
        claims={CLAIM: "Autograd's gradient is the true one, at the precision in use."},
        rerun=python_call(
            "check_gradients",
            Yours("fn", config["function"]),
            Yours("inputs"),
            autocast=config["autocast"],
            seed=config["seed"],
        ),
        notes=manifest.notes,
        figures=[Figure("errors", caption, [panel])] if len(drawn) else [],
        tables=tables,
    )


def _method(config: Mapping[str, Any], tensors: int) -> str:
    cast = f" under autocast to {config['autocast']}" if config["autocast"] else ""
    return (
        f"We checked autograd's gradient of {config['function']} in {listed(config['dtypes'])}"
        f"{cast}, for {counted(tensors, 'tensor')}: each floating-point input and trainable "
        "parameter. Outputs other than a loss were summed with fixed random weights. The gradient "
        "was compared with that of a float64 run in lock step, which shared its random draws and "
        "branches (where the run was itself in float64, the shadow's last bits were disturbed). "
        "That reference was compared with central differences in float64. A gradient was "
        "supported if its relative error was within the tolerance, which asks for half of the "
        "digits that ordinary rounding would leave. The check is not statistical, so it has no "
        "interval and no correction, and a finding holds at the given inputs and weights only."
    )
