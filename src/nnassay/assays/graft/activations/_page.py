"""The report of a graft of activations."""

import pandas as pd

from nnassay.assays.graft.activations._figures import Figures, estimates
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
        method=_method(manifest, pairs=len(found["portability"]) > 0),
        notes=list(manifest.notes),
        figures=list(Figures(manifest, found)),
        tables=tables,
    )


def _method(manifest: Manifest, *, pairs: bool) -> str:
    config = manifest.config
    units = (
        "Donors, recipients and items are crossed units of replication, and each adds its "
        "variance; where each donor has one recipient, the pair is one unit."
        if pairs
        else "Items are the unit of replication, so the findings hold for these checkpoints only."
    )
    return (
        f"Both networks ran on the same inputs. The donor's state at "
        f"'{config['donor_site']['path']}' was mapped into the recipient's at "
        f"'{config['recipient_site']['path']}', and blended as h + α(map(donor) − h) with "
        f"α = {config['strength']:g}. Maps and adapters come from the fit split; nothing was "
        f"searched for. A treatment transfers when the 95% interval of its paired gain in target "
        f"{config['metric']} lies above {config['margin']:g} against the recipient and each of its "
        f"own nulls, and it outranks 95% of each random null's {config['draws']} draws. It retains "
        f"when the interval of its loss on the control lies below {config['retain_margin']:g}. "
        f"Task-free Procrustes is primary, and the other treatments are exploratory. {units} "
        "Diagnostics are shown, and never count as controls."
    )
