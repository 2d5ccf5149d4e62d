"""Ways of writing arms and items that a plain loop allows, and that a shortcut could get wrong."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune

import nnassay
from nnassay import Arm, InputError

X = torch.randn(60, 4, generator=torch.Generator().manual_seed(0))


def first(model, batch):
    return model(batch["x"] if isinstance(batch, dict) else batch)[:, 0]


def run(*arms, model=None, data=X, **options):
    model = model or nn.Sequential(nn.Identity(), nn.Identity())
    return nnassay.experiment(model, data, arms, **{"metric": first, "progress": False} | options)


def gains(result, split="select", by="k"):
    rows = result.evidence.query("arm == 'ours' and split == @split and metric == 'first'")
    index = rows["item"].str.split().str[-1].astype(int).tolist()
    return (rows["value"] - X[index, 0].numpy()).groupby(rows[by]).mean().round(4).to_dict()


def shift(by):
    return Arm("ours", "treatment", apply=lambda _: {"0": lambda h: h + by})


def test_edits_that_share_state_are_scored_each_at_its_own_setting():
    state = {}

    def apply(trial):
        state.update(trial.setting)
        return {"1": lambda h: h + state["k"]}

    result = run(Arm("ours", "treatment", apply=apply), search={"k": [1, 5, 2]})
    assert (gains(result), gains(result, "test")) == ({1: 1, 5: 5, 2: 2}, {5: 5})


def test_a_hook_that_comes_with_edits_acts_once_on_every_split():
    def apply(trial):
        trial.model[0].register_forward_hook(lambda _, __, h: h + 10)
        return {"1": lambda h: h + trial.setting["k"]}

    result = run(Arm("ours", "treatment", apply=apply), search={"k": [1, 2, 3]})
    assert (gains(result), gains(result, "test")) == ({1: 11, 2: 12, 3: 13}, {3: 13})


def test_pruning_after_a_setting_without_edits_does_not_pile_up():
    def apply(trial):
        if amount := trial.setting["k"]:
            return prune.l1_unstructured(trial.model, "weight", amount)
        return {}

    def sparsity(model, batch):
        return (model(torch.eye(4)) == 0).float().mean().expand(len(batch))

    arm, model = Arm("ours", "treatment", apply=apply), nn.Linear(4, 4, bias=False)
    result = run(arm, model=model, metric=sparsity, search={"k": [0, 0.25, 0.5]})
    rows = result.evidence.query("split == 'select'")
    assert (rows["value"] == rows["k"]).all() and not prune.is_pruned(model)


def test_a_parametrization_is_undone_and_a_mode_that_an_arm_sets_holds():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(1.0))

    @contextmanager
    def apply(trial):
        trial.model[1].train()
        yield parametrize.register_parametrization(trial.model[0], "weight", nn.Tanh())

    result = run(Arm("ours", "treatment", apply=apply), model=model.eval(), search={"k": [1, 2]})
    assert set(result.evidence.query("arm == 'ours' and metric == 'first'")["value"]) == {0}
    assert type(model[0]) is nn.Linear and not model[1].training


def test_repeated_items_count_once():
    arm = Arm("ours", "treatment", apply=lambda _: {"0": lambda h: 2 * h.abs()})
    once, repeated = (run(arm, data={"test": X[:10].repeat(n, 1)}).findings[0] for n in (1, 20))
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))


def test_a_datasets_clusters_stay_in_one_split():
    seen = set()

    def fit(trial):
        seen.update(trial.fit["cluster"].tolist())
        return {}

    records = [{"x": x, "cluster": i // 6} for i, x in enumerate(X)]
    arm = Arm("ours", "treatment", fit=fit, apply=shift(1).apply)
    result = run(arm, data=torch.utils.data.Subset(records, range(60)))
    tested = set(result.evidence["cluster"].dropna().astype(int))
    assert len(tested) == 4 and seen and not seen & tested


def test_padding_and_numbering_do_not_hide_an_overlap():
    def split(padding, start):
        ids = nn.functional.pad(torch.arange(1, 31).view(10, 3), (0, padding))
        return {"x": ids, "attention_mask": (ids > 0).long(), "idx": torch.arange(10) + start}

    with pytest.raises(InputError, match="share their inputs"):
        run(shift(1), data={"fit": split(1, 0), "test": split(2, 10)})


def test_a_float_mask_is_permuted_and_permuted_indices_are_no_null():
    masks = []

    def apply(trial):
        masks.append(trial.fitted["at"])
        return {"0": lambda h: h + (trial.fitted["at"] == 0).any()}

    for at in (torch.tensor([1.0, 0, 0, 1]), torch.tensor([0, 2, 3])):
        ours = Arm("ours", "treatment", fit=lambda _, at=at: {"at": at}, apply=apply)
        masks.clear()
        (finding,) = run(ours, ours.randomized()).findings
        assert all(each.sort().values.equal(at.sort().values) for each in masks)
        assert finding.verdict == "invalid" and "does the same" in finding.reason


def test_harm_is_measured_from_the_untouched_model_and_not_from_a_rival():
    rival = Arm("rival", "baseline", apply=shift(-2).apply)
    result = run(shift(-1), rival, keep={"others": X + 9})
    assert [(each.verdict, round(each.estimate, 3)) for each in result.findings] == [
        ("supported", 1),
        ("refuted", -1),
    ]


def test_seeds_have_noise_of_their_own_and_one_model_is_named():
    noisy = Arm("ours", "treatment", apply=lambda _: {"0": lambda h: h + 1 + torch.randn_like(h)})
    result = run(noisy, seeds=3)
    assert len(set(gains(result, "test", "seed").values())) == 3
    assert "checkpoint only" in result.findings[0].reason


@pytest.mark.parametrize("changed", ["value", "table"])
def test_a_resume_notices_a_change_to_any_one_setting(changed, tmp_path):
    table, values = [1, 2, 3, 4], [lambda h, i=i: h + table[i] for i in range(4)]
    arm = Arm("ours", "treatment", apply=lambda trial: {"0": trial.setting["k"]})
    run(arm, search={"k": values}, out=tmp_path)
    if changed == "value":
        values[1] = lambda h: h + 50
    else:
        table[1] = 50
    with pytest.raises(InputError, match="the arm 'ours'"):
        run(arm, search={"k": values}, out=tmp_path)
