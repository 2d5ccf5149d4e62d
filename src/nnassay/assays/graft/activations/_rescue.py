"""Ablation with rescue: zero one of the donor's modules, then give back its state at the site."""

from contextlib import AbstractContextManager

import torch

from nnassay._seeds import derive_seed
from nnassay.assays.graft.activations import _arms as arms
from nnassay.assays.graft.activations._arms import Design
from nnassay.assays.graft.activations._pair import DONOR, Pair
from nnassay.maps import random_rotation
from nnassay.runs import Job, Needs, Output
from nnassay.sites import edit


def ablated(pair: Pair) -> AbstractContextManager[None]:
    return edit(pair.donor.model, {pair.config.ablate: torch.zeros_like})


def rescue(pair: Pair, design: Design, job: Job, needs: Needs) -> Output:
    donor, width = pair.donor, pair.donor.tap.width
    mean = torch.tensor(needs["fit"][f"{DONOR}/{arms.PRIMARY.name}/donor_mean"])
    draws = range(pair.config.draws)
    rotations = [random_rotation(derive_seed(job.seed, draw), width, width) for draw in draws]
    rows = []
    for stratum, items in pair.strata.split("test").items():
        shared = job.params["columns"] | {"split": "test", "stratum": stratum}
        for batch in items.batches(pair.config.batch_size):
            output, (intact,) = donor.read(batch.inputs, [donor.tap])
            rows += pair.rows(arms.DONOR, output, batch, **shared)
            with ablated(pair):
                rows += pair.rows(arms.ABLATED, donor.output(batch.inputs), batch, **shared)
            for draw in (None, *draws):
                arm, state, centre = arms.RESCUED, intact, mean.to(intact)
                if draw is not None:
                    arm = arms.SHAM_RESCUE
                    state = centre + (intact - centre) @ rotations[draw].to(intact)
                with ablated(pair), donor.holding(donor.tap, state):
                    rows += pair.rows(arm, donor.output(batch.inputs), batch, draw=draw, **shared)
    return Output(rows)
