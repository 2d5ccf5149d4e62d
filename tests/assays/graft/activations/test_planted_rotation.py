"""The assay against a truth that was put there."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import planted_grafts as planted
import pytest
import torch
from planted_grafts import graft, levels, verdict
from safetensors.torch import load_file
from scipy import linalg
from sklearn.linear_model import Ridge

import nnassay
from nnassay.assays.graft.activations._design import TREATMENTS

ALL = [arm.name for arm in TREATMENTS]


def is_seen(inputs, labels):
    return labels < 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("planted")
    strata = {
        name: {"fit": fit, "select": (fit[0][:20] + 0.01, fit[1][:20]), "test": test}
        for channel, name in enumerate(("control", "target"))
        for inputs, labels in [planted.stratum(channel, 400)]
        for fit, test in [((inputs[:200], labels[:200]), (inputs[200:], labels[200:]))]
    }
    graft(
        **strata,
        unrelated=planted.donor(skilled=False),
        treatments=ALL,
        adapter_steps=40,
        seen=is_seen,
        ablate="0",
        skip="2",
        donor_layers="2",
        out=out,
    )
    return out


@pytest.fixture(scope="module")
def result(folder):
    return nnassay.load(folder)


@pytest.fixture(scope="module")
def maps(folder):
    return load_file(folder / "artifacts/maps.safetensors")


def fit_states(channel):
    inputs = planted.stratum(channel, 400)[0][:200]
    return [m[:2](inputs).detach().double().numpy() for m in (planted.donor(), planted.recipient())]


def test_procrustes_recovers_the_rotation_and_the_graft_is_supported(result, maps):
    error = maps["donor/procrustes-task-free/weight"] - planted.rotation(8, seed=0)
    assert error.abs().max() < 1e-5
    assert (verdict(result, "transfers"), verdict(result, "retains")) == ("supported",) * 2
    assert result.findings[0].where == {"treatment": "procrustes-task-free"}
    assert levels(result)["procrustes-task-free"] == 1


def test_what_cannot_carry_the_skill_is_not_supported(result):
    for treatment in ("identity", "steering", "adapter", "weights-block"):
        assert verdict(result, "transfers", treatment) != "supported"
    assert verdict(result, "retains", "identity") == "refuted"
    nulls = result.evidence.query("role == 'null' and step == 'graft' and stratum == 'target'")
    assert nulls.groupby("arm")["value"].mean().drop("shuffled-layer 2").max() < 0.5


def test_a_donor_without_the_skill_gives_no_support():
    result = graft(planted.donor(skilled=False), planted.recipient())
    assert verdict(result, "transfers") == "invalid"
    assert "positive control" in result.findings[0].reason


def test_an_unrelated_donor_that_does_as_well_refutes_the_claim():
    assert verdict(graft(unrelated=planted.donor()), "transfers") == "refuted"


def test_ridge_agrees_with_scikit_learn(maps):
    control = fit_states(0)
    both = [np.vstack(side) for side in zip(control, fit_states(1), strict=True)]
    for name, (x, y) in (("ridge-task-free", control), ("ridge-task", both)):
        expected = Ridge(alpha=0.1 * len(x) * x.var(0).mean()).fit(x, y)
        weight, source, target = (
            maps[f"donor/{name}/{part}"] for part in ("weight", "donor_mean", "recipient_mean")
        )
        np.testing.assert_allclose(weight, expected.coef_.T, atol=1e-6)
        np.testing.assert_allclose(target - source @ weight, expected.intercept_, atol=1e-6)


def test_cca_agrees_with_scipy(maps):
    x, y = (each - each.mean(0) for each in fit_states(0))
    xx, yy = (z.T @ z + 0.1 * (z**2).sum() / 8 * np.eye(8) for z in (x, y))
    squares, a = linalg.eigh(x.T @ y @ linalg.solve(yy, y.T @ x), xx)
    b = linalg.solve(yy, y.T @ x @ a[:, -4:]) / np.sqrt(squares[-4:])
    np.testing.assert_allclose(maps["donor/cca/weight"], a[:, -4:] @ b.T @ yy, atol=1e-5)


def test_each_null_belongs_to_the_treatments_that_it_imitates(folder):
    claims = json.loads((folder / "claims.json").read_text())["claims"]
    nulls = {c["arm"]: c["nulls"] for c in claims if c["name"] == "transfers"}
    assert nulls["cca"] == ["sham-map", "noise", "unrelated cca"]
    assert nulls["subspace"] == ["random-subspace", "unrelated subspace"]
    assert nulls["weights-block"] == ["unrelated weights-block"]
    assert {c["arm"] for c in claims if c["name"] == "transfers" and c["primary"]} == {ALL[0]}


def test_a_layer_that_holds_the_same_state_refutes_site_specific_alone(result):
    assert verdict(result, "site-specific") == "refuted"


def test_the_sweeps_end_where_they_must_and_stay_off_test(result):
    swept = result.evidence.query("step in ('dose', 'rank', 'layers')")
    assert set(swept["split"]) == {"select"}
    ranks = swept.query("step == 'rank'").groupby(["rank", "arm"])["value"].mean()
    assert (ranks[8] == 1).all() and (ranks[1] < 1).all()
    doses = swept.query("step == 'dose' and stratum == 'target' and arm == @ALL[0]")
    doses = doses.groupby("strength")["value"].mean()
    assert doses[0] < 0.6 and doses[1] == 1


def test_the_subspace_finds_the_directions_in_which_the_strata_differ():
    inputs, labels = planted.stratum(1)
    inputs[:, 8:12] *= 4
    result = graft(target=(inputs, labels), treatments="subspace", rank=4)
    assert verdict(result, "transfers", "subspace") == "supported"
    assert levels(result)["subspace"] > 0.9 > 0.8 > levels(result)["random-subspace"]


def test_steering_carries_a_skill_that_is_one_vector():
    inputs, labels = planted.stratum(1)
    inputs[:, 10] += 9
    result = graft(target=(inputs, labels * 0 + 2), treatments="steering")
    assert levels(result)["steering"] == 1 and levels(result)["recipient"] == 0
    assert verdict(result, "retains", "steering") == "refuted"


def test_copied_weights_carry_the_skill_between_networks_of_one_basis():
    result = graft(planted.donor(), planted.donor(skilled=False), treatments="weights-block")
    assert verdict(result, "transfers", "weights-block") == "supported"


def test_an_adapter_learns_the_seen_items_and_not_the_others():
    """Each item is a token. The recipient tells tokens apart, and has half of their classes."""
    torch.manual_seed(0)
    tokens, classes = torch.arange(64), torch.arange(64) % 4
    codes = torch.randn(64, 8) / 3 + 3 * torch.eye(8)[classes]
    lacking = torch.where(tokens[:, None] < 32, codes, torch.randn(64, 8))
    models = [planted.donor(), planted.donor()]
    for model, table in zip(models, (codes, lacking), strict=True):
        model[1] = torch.nn.Embedding.from_pretrained(table)
    strata = [(each.repeat(8), classes[each].repeat(8)) for each in tokens.split(32)]
    result = graft(
        *models,
        control=strata[0],
        target=strata[1],
        treatments="adapter",
        adapter_steps=300,
        adapter_width=256,
        seen=lambda inputs, labels: inputs < 48,
    )
    assert min(levels(result)[["adapter", "adapter-labels", "adapter-distilled"]]) > 0.95
    assert levels(result)["donor-probe"] > 0.95
    assert levels(result, "seen", "seen-split")["adapter"] > 0.95
    assert levels(result, "unseen", "seen-split")["adapter"] < 0.6
    assert verdict(result, "generalizes") == "supported"
    assert any("same inputs as an item that was fitted on" in note for note in result.notes)


def test_ablation_with_rescue(result):
    assert verdict(result, "ablation-hurts") == verdict(result, "rescues") == "supported"
    rescue = levels(result, step="rescue")
    assert rescue["rescued"] == 1 and max(rescue["ablated"], rescue["sham-rescue"]) < 0.4


def test_costs(folder):
    costs = pd.read_csv(folder / "tables/costs.csv", index_col="arm")
    adapter = load_file(folder / "artifacts/adapters.safetensors")
    size = sum(
        t.numel() for n, t in adapter.items() if n.startswith(("adapter/up", "adapter/down"))
    )
    assert costs.loc["adapter"].tolist() == [0, size, "no"]
    assert costs.loc["adapter-labels"].tolist() == [400, size, "no"]
    assert costs.loc["weights-block"].tolist() == [0, 16 * 8 + 8, "no"]
    assert costs.loc["cca"].tolist() == [0, 0, "yes"]


def test_the_run_loads_without_torch(folder):
    script = (
        f"import sys, nnassay; print(nnassay.load({str(folder)!r})); print('torch' in sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert shown.startswith("supported: transfers") and shown.endswith("False\n")
