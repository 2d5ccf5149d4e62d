import pandas as pd
import pytest
import torch

import nnassay
from nnassay.studies.graft_toy import _programs as programs

FIGURES = ["layers-and-dose", "mechanism", "pareto", "portability", "rule-or-cache", "subspace"]


def test_a_program_writes_out_its_steps():
    tokens, results = programs.programs(programs.OMEGA, held_out=False)
    steps = [lambda x: x + 1, lambda x: x + 3, lambda x: x + 5]
    steps += [lambda x: 2 * x, lambda x: 3 * x, lambda x: -x]
    for token, step in enumerate(steps, start=11):
        at = tokens[:, 1:] == token
        assert results[:, 1:][at].equal(step(tokens[:, :-1][at]) % 11)
    at = tokens[:, 1:] == programs.OMEGA
    table = set(zip(tokens[:, :-1][at].tolist(), results[:, 1:][at].tolist(), strict=True))
    assert [sorted(side) for side in zip(*table, strict=True)] == [list(range(11))] * 2
    written = results[:, :-1] >= 0
    assert tokens[:, 1:][written].equal(results[:, :-1][written])


def test_no_model_trains_on_a_held_out_program_and_only_the_donor_meets_omega():
    held = {tuple(each) for each in programs.programs(programs.OMEGA, held_out=True)[0].tolist()}
    donor = programs.programs(programs.OMEGA, held_out=False)[0]
    recipient = programs.stratum(with_omega=False, held_out=False)[0]
    unrelated = programs.programs(programs.PSI, held_out=False)[0]
    assert len(held) == (11 * 7**2 + 11 * 7**3) // 4
    assert not held & set(map(tuple, torch.cat([donor, recipient, unrelated]).tolist()))
    assert programs.OMEGA not in torch.cat([recipient, unrelated])


@pytest.mark.usefixtures("figures")
@pytest.mark.slow
def test_the_smoke_size_runs_every_arm_and_draws_six_figures(command, tmp_path):
    assert command("study", "graft-toy", "--size", "smoke", "--out", tmp_path)[0] == 0
    assert sorted(path.stem for path in tmp_path.glob("figures/*.pdf")) == FIGURES
    result = nnassay.load(tmp_path)
    assert not [note for note in result.notes if "Not applicable" in note or "ran whole" in note]
    pairs = result.evidence.groupby(["donor", "recipient"])["pairs"].first()
    assert [kind.startswith("same") for kind in pairs] == [True, False, False, True]
    assert len(pd.read_csv(tmp_path / "tables/costs.csv")) == 13
    assert len(list(tmp_path.glob("artifacts/*donor-?.safetensors"))) == 4
