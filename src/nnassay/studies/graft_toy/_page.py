"""The study's report: the assay's, under the study's own title."""

from dataclasses import replace

from nnassay.assays.graft.activations import _page as of_assay
from nnassay.report import Page, settings_in, shell_command
from nnassay.runs import Manifest
from nnassay.studies.graft_toy._design import ToyConfig
from nnassay.verdicts import Judgement


def layout(manifest: Manifest, judgement: Judgement) -> Page:
    page, config = of_assay.layout(manifest, judgement), manifest.config
    task = (
        f"We trained two-layer transformers of width {config['width']}, for {config['steps']:,} "
        f"steps, on programs of 1 to 3 operations over 11 values. Each of {config['seeds']} "
        "initializations gave a donor, which also learned a permutation Ω; a recipient, which "
        "never saw it; and an unrelated donor, which learned another permutation. Target programs "
        "use Ω and control programs do not. Select and test hold programs that no model trained "
        "on, and a program is right when every step is. The seen programs apply Ω to 6 of its 11 "
        "inputs. Every donor was grafted into every recipient, and pairs of the same "
        "initialization were judged apart from the others. "
    )
    caution = (
        f"Read the transfers beside donor-probe and graft-and-skip. Where those are high, the "
        f"donor's state at '{config['donor_site']['path']}' already holds the answer, and carrying "
        "an answer is less than carrying a skill."
    )
    return replace(
        page,
        title="Does an operation carry over between small transformers?",
        method=task + page.method,
        claims={**page.claims, "trained": "The models learned the programs that they trained on."},
        rerun=shell_command(["study", manifest.assay], settings_in(config, ToyConfig)),
        notes=[caution, *page.notes],
    )
