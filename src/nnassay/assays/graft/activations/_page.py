"""The report of a graft of activations."""

import pandas as pd

from nnassay.assays.graft.activations._figures import Figures, estimates
from nnassay.assays.graft.activations._wording import MEANINGS, method, rerun
from nnassay.report import Page, Table
from nnassay.runs import Manifest
from nnassay.verdicts import Judgement

_CAPTIONS = {
    "graft": ("arms", "Each arm on test."),
    "seen-split": ("rule-or-cache", "Each arm of the seen/unseen split, on test."),
    "rescue": ("mechanism", "Ablation and rescue, on test."),
    "portability": ("portability", "Each donor into each recipient, on the target's test split."),
    "layers": ("layers", "The task-free ridge graft from layer to layer, on select."),
    "dose": ("dose", "Each strength, on select."),
    "rank": ("subspace", "Each number of directions, on select."),
}


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    config, details = manifest.config, manifest.details
    found = estimates(judgement)
    contrasts = judgement.contrasts.drop(columns=["step", "metric"])
    tables = [
        Table("costs", "What each arm needs.", pd.DataFrame(details["costs"])),
        Table("glossary", "The arms.", pd.DataFrame(details["arms"])),
        *(Table(*_CAPTIONS[step], found[step]) for step in _CAPTIONS if not found[step].empty),
        Table("contrasts", "Each claim's arm minus each of its controls.", contrasts),
        Table("splits", "The items in each split.", pd.DataFrame(details["splits"])),
    ]
    return Page(
        title=f"Does a skill carry over in the activations, from {config['donor']} to "
        f"{config['recipient']}?",
        method=method(manifest, pairs=len(found["portability"]) > 0),
        claims=MEANINGS,
        rerun=rerun(config),
        notes=list(manifest.notes),
        figures=list(Figures(manifest, found)),
        tables=tables,
    )
