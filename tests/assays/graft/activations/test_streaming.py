"""Streamed moments, and the fast path, each against its plain twin."""

import gc
from collections import Counter

import numpy as np
import planted_grafts as planted
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import nnassay
from nnassay.assays.graft.activations._grafts import shuffled
from nnassay.maps import Paired, States, Streamed, fit_map
from nnassay.models import TappedModel, TappedPass


@given(st.lists(st.integers(1, 59), unique=True, max_size=6), st.sampled_from([0, 1e6]))
def test_any_batching_gives_the_maps_of_the_held_rows(cuts, offset):
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.normal(size=(60, 5)))
    y = x @ torch.tensor(rng.normal(size=(5, 3))) + torch.tensor(rng.normal(size=(60, 3)))
    halves = [Streamed(5, 3), Streamed(5, 3)]
    for i, rows in enumerate(torch.arange(60).tensor_split(sorted(cuts))):
        halves[i % 2].add(x[rows] + offset, y[rows])
    halves[0].merge(halves[1])
    for kind in ("ridge", "procrustes", "cca"):
        expected = fit_map(kind, Paired(States(x), States(y)))(x)
        np.testing.assert_allclose(fit_map(kind, halves[0])(x + offset), expected, atol=1e-7)


def live_bytes():
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


class Watched(torch.utils.data.Dataset):
    """Notes the size of all live tensors as the last batch of a pass over it is read."""

    def __init__(self, count):
        self.count, self.read, self.sizes = count, 0, []

    def __len__(self):
        return self.count

    def __getitem__(self, i):
        self.read += 1
        if self.read == 2 * self.count:
            self.sizes.append(live_bytes())
        return torch.tensor(np.random.default_rng(i).normal(size=16))


def test_fitting_on_ten_times_the_rows_holds_no_more_tensors():
    few, many = Watched(200), Watched(2000)
    planted.graft(task_free=few, batch_size=20)
    planted.graft(task_free=many, batch_size=20)
    # The first pass hashes the data, and the second is the fit.
    assert many.sizes[0] <= few.sizes[0] + 20 * 16 * 8


def test_the_donor_sees_each_test_item_once_however_many_arms_there_are():
    donor, counts = planted.donor(), Counter()
    donor.register_forward_pre_hook(lambda _, args: counts.update(args[0].sum(1).tolist()))
    inputs, labels = planted.stratum(1)
    target = {"fit": (inputs[:100], labels[:100]), "test": (inputs[100:], labels[100:])}
    treatments = ["cca", "ridge-task", "subspace", "steering", "identity"]
    planted.graft(donor, planted.recipient(), target=target, treatments=treatments)
    # The survey tries 8 of them beforehand.
    assert [counts[each] for each in inputs[100:].sum(1).tolist()].count(1) == 92


class Residual(nn.Module):
    """A shared in-place ReLU, an in-place sum, and a skip connection around the site."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Conv2d(3, 3, 3, padding=1) for _ in range(3))
        self.relu, self.norm = nn.ReLU(inplace=True), nn.BatchNorm2d(3)

    def forward(self, x):
        for layer in self.layers:
            h = layer(x)
            h += x
            x = self.relu(h)
        return self.norm(x).view(len(x), -1)


@pytest.mark.parametrize(
    "site",
    [
        nnassay.Site("layers.1"),
        nnassay.Site("layers.2", side="input"),
        nnassay.Site("relu", call=1),
        nnassay.Site("norm"),
    ],
)
def test_a_replay_equals_a_plain_edit_and_skips_what_is_below(site):
    torch.manual_seed(0)
    model, x = Residual().eval(), torch.randn(5, 3, 4, 6)
    network = TappedModel(
        "model", model, site, layers=(), sample=lambda n: x[:n], feature_axis=None
    )
    calls, forward = [], model.layers[0].forward
    model.layers[0].forward = counted = lambda h: calls.append(1) or forward(h)
    replay = TappedPass(network, network.tap, x, fast=True)
    states = torch.randn(2, 5, 4, 6, 3)
    outputs = [replay.under(state) for state in states]
    assert len(calls) == 1 and model.layers[0].forward is counted
    for state, output in zip(states, outputs, strict=True):
        with nnassay.edit(model, {site: lambda _, new=state: new.permute(0, 3, 1, 2).contiguous()}):
            assert output.equal(model(x))


def test_the_fast_path_changes_no_row():
    fast, whole = (planted.graft(treatments="adapter", adapter_steps=5, fast=f) for f in (1, 0))
    assert fast.evidence.equals(whole.evidence)


def test_a_model_that_cannot_be_replayed_runs_whole_and_says_so():
    class Halves(nn.Module):
        def forward(self, x):
            x /= 2

    class InPlace(nn.Sequential):
        def forward(self, x):
            h = self[1](x)
            self[0](h)
            return self[3](self[2](h * 2) + h)

    recipient = InPlace(Halves(), *planted.recipient()[1:])
    result = planted.graft(planted.donor(), recipient, site="2")
    assert any("ran whole" in note for note in result.notes)


@given(st.lists(st.lists(st.booleans(), min_size=6, max_size=6), min_size=1, max_size=3))
def test_shuffling_permutes_the_real_tokens_of_each_item(mask):
    real = torch.tensor(mask)
    state = torch.arange(real.numel()).view(*real.shape, 1)
    mixed = shuffled(state, real, seed=1)
    assert mixed[~real].equal(state[~real]) and mixed.sort(dim=1).values.equal(state)
