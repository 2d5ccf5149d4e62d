"""Experiments on small models, where the truth is planted."""

import copy
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import nnassay
from nnassay import Arm, InputError
from nnassay.experiments._nulls import randomized
from nnassay.experiments._search import halving

WIDTH = 48
LAYERS = ["0", "1"]


def reader():
    """Says 1 where the first feature is positive. Every layer passes its input on."""
    head = nn.Linear(WIDTH, 2, bias=False)
    head.weight.data = torch.zeros(2, WIDTH)
    head.weight.data[1, 0] = 1
    return nn.Sequential(nn.Identity(), nn.Identity(), head)


def items(count=300, seed=0):
    x = torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))
    return x, (x[:, 0] > 0).long()


X, Y = items()


def says_one(model, batch):
    return model(batch[0]).argmax(1) == 1


def mean_difference(trial):
    x, y = trial.fit
    with nnassay.capture(trial.model, LAYERS) as seen:
        trial.model(x)
    return {name: h[y == 1].mean(0) - h[y == 0].mean(0) for name, h in seen.items()}


def add(trial):
    layer, strength = trial.setting["layer"], trial.setting["strength"]
    return {layer: lambda h: h + strength * trial.fitted[layer]}


OURS = Arm("ours", "treatment", fit=mean_difference, apply=add)
SEARCH = {"layer": LAYERS, "strength": [0.5, 1]}


def run(arms=None, model=None, data=(X, Y), **options):
    options = {"search": SEARCH, "metric": says_one, "progress": False} | options
    return nnassay.experiment(model or reader(), data, arms or [OURS, OURS.randomized()], **options)


def means(result, stratum="all"):
    rows = result.evidence.query("split == 'test' and stratum == @stratum")
    return rows.groupby("arm")["value"].mean().to_dict()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("experiment")
    far = items(300, seed=1)[0] + 9 * torch.eye(WIDTH)[0]
    keep = {"far <b>ones": (far, torch.ones(300).long())}
    run([OURS, OURS.randomized(), OURS.shuffled()], keep=keep, question="Does it $steer?", out=out)
    return out


def test_a_planted_effect_is_found_and_its_rows_are_those_of_a_plain_loop(folder):
    result = nnassay.load(folder)
    assert [(each.claim, each.where, each.verdict) for each in result.findings] == [
        ("beats-controls", {"arm": "ours", "stratum": "all"}, "supported"),
        ("retains", {"arm": "ours", "stratum": "far <b>ones"}, "supported"),
    ]
    rows = result.evidence.query("arm == 'ours' and split == 'test' and stratum == 'all'")
    vector = load_file(folder / "artifacts/fit-1-ours.safetensors")[rows["layer"].iloc[0]]
    index = rows["item"].str.removeprefix("data ").astype(int).tolist()
    assert set(rows["strength"]) == {1}
    assert rows["value"].tolist() == (X[index, 0] + vector[0] > 0).tolist()


@pytest.mark.usefixtures("figures")
def test_the_folder_opens_without_torch_or_the_users_code(folder):
    code = (
        "import sys; sys.modules['torch'] = None; import nnassay; from nnassay.cli import main\n"
        f"print(nnassay.load({str(folder)!r}).findings[0].verdict)\n"
        f"sys.argv[1:] = 'report', {str(folder)!r}; main()"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()[0]) == (0, "supported"), done.stderr
    figures = {path.stem for path in (folder / "figures").iterdir()}
    assert figures == {"arms", "contrasts", "search", "gain-and-harm"}
    assert "<b>ones" not in (folder / "report.html").read_text()


def test_pure_noise_with_a_search_is_rarely_supported():
    noise = Arm(
        "noise", "treatment", apply=add, fit=lambda _: {n: torch.randn(WIDTH) for n in LAYERS}
    )
    runs = [run([noise, noise.randomized()], seed=seed, margin=0) for seed in range(6)]
    assert sum(each.findings[0].verdict == "supported" for each in runs) <= 1
    # Against the untouched model alone, the search makes noise look like an effect.
    assert sum(means(each)["noise"] > means(each)["untouched"] + 0.05 for each in runs) >= 3


def test_every_draw_gets_the_same_halving_and_no_item_is_scored_twice():
    calls = Counter()

    def counted(trial):
        def change(h):
            calls[trial.arm.name, trial.draw, trial.setting["strength"]] += len(h)
            return h + trial.setting["strength"] * trial.fitted["0"]

        return {"0": change}

    ours = Arm("ours", "treatment", fit=mean_difference, apply=counted)
    strengths = np.linspace(0.02, 0.6, 24)
    result = run(
        [ours, ours.randomized()], search={"strength": strengths}, data=items(400), fast=False
    )
    rows = result.evidence.query("split == 'select'")
    sizes = rows.groupby(["arm", "draw", "step"], dropna=False).size().unstack()
    assert sizes.drop_duplicates().to_numpy().tolist() == [[24 * 20, 12 * 40, 6 * 80]]
    assert len(sizes) == 20 and "successive halving" in result._page.method
    # Three jobs have several trials, and try their first edit twice on four items.
    assert sum(calls.values()) == 20 * (24 * 20 + 12 * 20 + 6 * 40 + 160) + 3 * 2 * 4
    assert result.evidence.query("split == 'test' and arm == 'ours'")["strength"].min() > 0.45


@given(st.integers(1, 10_000), st.integers(1, 5000))
def test_halving_ends_with_one_setting_on_every_item(settings, count):
    rounds = halving(settings, count)
    assert (rounds[-1].items, rounds[-1].survivors) == (count, 1)
    assert len(rounds) == 1 or (rounds[0].items >= 16 and settings > 16)


def test_callbacks_see_only_the_fit_split():
    seen = set()

    def fit(trial):
        seen.update(trial.fit[0][:, 1].tolist())
        return mean_difference(trial)

    rows = run([Arm("ours", "treatment", fit=fit, apply=add)]).evidence.dropna(subset="item")
    scored = {X[int(name.split()[1]), 1].item() for name in rows["item"]}
    assert len(seen) == 120 and len(scored) == 180 and not seen & scored


def test_equal_items_and_clusters_stay_in_one_split():
    for data, cluster, group in (
        ((X[:100].repeat(3, 1), Y[:100].repeat(3)), None, lambda i: i % 100),
        ((X, Y), np.arange(300) // 10, lambda i: i // 10),
    ):
        result = run([OURS], data=data, cluster=cluster)
        rows = result.evidence.dropna(subset="item")
        groups = rows["item"].str.removeprefix("data ").astype(int).map(group)
        assert rows.groupby(groups)["split"].nunique().max() == 1
    assert result.findings[0].n == 12


@pytest.mark.parametrize(
    "test",
    [
        (X[199:], Y[199:]),
        (X[199:].double().numpy(), 1 - Y[199:].numpy()),
        TensorDataset(X[199:], Y[199:]),
        list(zip(X[199:], Y[199:], strict=True)),
    ],
)
def test_an_item_in_two_splits_is_refused_in_any_form(test):
    data = {"fit": (X[:100], Y[:100]), "select": (X[100:200], Y[100:200]), "test": test}
    with pytest.raises(InputError, match=r"'data test 0'.*'data select 99'.*leak"):
        run(data=data)


def test_every_form_of_data_gives_the_same_rows():
    flip = Arm("flip", "treatment", apply=lambda trial: {"0": torch.neg})
    options = {"metric": None, "search": None}
    expected = run([flip], **options)
    assert means(expected) == {"flip": 0, "untouched": 1}
    for data in (
        (X.numpy(), Y.tolist()),
        {"input": X, "labels": Y},
        DataLoader(TensorDataset(X, Y), batch_size=7, shuffle=True),
        list(zip(X, Y, strict=True)),
        iter(DataLoader(TensorDataset(X, Y), batch_size=7)),
    ):
        pd.testing.assert_frame_equal(run([flip], data=data, **options).evidence, expected.evidence)


def test_the_search_keeps_within_the_retain_margin_for_the_nulls_too():
    """The kept items score while they stay at 0, which a strength above about 0.6 undoes."""
    near = items(300, seed=2)[0]
    near[:, 0] = -1

    def metric(model, batch):
        return model(batch[0]).argmax(1) == batch[1] if len(batch) == 3 else says_one(model, batch)

    keep = {"zeros": (near, torch.zeros(300).long(), torch.zeros(300))}
    null = Arm("copy", "null", fit=mean_difference, apply=add)
    search = {"layer": ["0"], "strength": [0.2, 0.4, 2]}
    for options, best in (({"keep": keep}, 0.4), ({}, 2)):
        rows = run([OURS, null], search=search, metric=metric, **options).evidence
        assert set(rows.query("split == 'test' and arm != 'untouched'")["strength"]) == {best}


def test_an_unequal_search_and_a_missing_null_are_named():
    small = Arm(
        "small", "null", fit=mean_difference, apply=add, search={"layer": ["0"], "strength": [0.1]}
    )
    result = run([OURS, small])
    assert "'small' (1) had fewer" in result.findings[0].reason
    assert "'small' (1) had fewer" in result._page.method
    assert "no null" in run([OURS]).findings[0].reason
    assert "unequal" not in run().findings[0].reason


def test_an_arm_that_does_nothing_or_breaks_the_output_is_invalid():
    def verdict(change, **options):
        arm = Arm(
            "ours", "treatment", apply=lambda trial: {"0": lambda h: change(h, **trial.setting)}
        )
        return run([arm], **{"search": None} | options).findings[0]

    assert (
        verdict(lambda h: h).verdict == "invalid" and "does nothing" in verdict(lambda h: h).reason
    )
    assert verdict(lambda h: h * torch.nan).verdict == "invalid"
    assert verdict(lambda h: 2 * h).verdict == "refuted"
    assert verdict(lambda h, by: h - by, search={"by": [0, 1]}).verdict == "refuted"
    assert verdict(lambda h, by: h + by, search={"by": [torch.nan, 3]}).verdict == "supported"


@contextmanager
def negated(trial):
    trial.model[2].weight.data.neg_()
    yield


def pruned(trial):
    prune.l1_unstructured(trial.model[2], "weight", 1.0)
    return trial.model


def trained(trial):
    trial.model.train()(trial.fit[0]).sum().backward()
    torch.optim.SGD(trial.model.parameters(), 1).step()
    return {"weight": trial.model[2].weight}


def test_weights_that_arms_change_are_scored_and_put_back():
    model = reader()
    weight, state = model[2].weight, (copy.deepcopy(model.state_dict()), torch.get_rng_state())
    arms = [
        Arm("negated", "treatment", apply=negated),
        Arm("pruned", "null", apply=pruned),
        Arm("trained", "diagnostic", fit=trained, apply=lambda trial: {}),
    ]
    found = means(run(arms, model, metric=None, search=None))
    assert found["negated"] == 0 and found["trained"] == found["untouched"] == 1
    assert 0.3 < found["pruned"] < 0.7
    assert model[2].weight is weight and weight.equal(state[0]["2.weight"]) and weight.grad is None
    assert model.training and not tiny.hooks_on(model) and torch.get_rng_state().equal(state[1])


def test_arms_that_train_are_paired_by_seed_and_train_once_for_each_setting():
    starts = []

    def train(trial):
        model, (x, y) = nn.Linear(WIDTH, 2), trial.fit
        starts.append((trial.arm.name, trial.seed, model.weight.sum().item()))
        optimizer = torch.optim.SGD(model.parameters(), trial.setting["rate"])
        for _ in range(10):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        return model

    arms = [
        Arm("quick", "treatment", apply=train, search={"rate": np.linspace(0.5, 1, 20)}),
        Arm("slow", "baseline", apply=train, search={"rate": [1e-4, 1e-3]}),
    ]
    result = nnassay.experiment(None, items(400), arms, seeds=5, progress=False)
    assert result.findings[0].verdict == "supported" and result.evidence["seed"].nunique() == 5
    assert Counter(name for name, *_ in starts) == {"quick": 5 * 21, "slow": 5 * 3}
    assert len({start[1:] for start in starts}) == 5


def test_a_list_of_models_are_replicates():
    models = [reader() for _ in range(3)]
    for i, model in enumerate(models):
        model[2].weight.data[1, 1] = i / 10
    rows = run([OURS], models).evidence.query("split == 'test' and arm == 'untouched'")
    for seed, own in rows.groupby("seed"):
        index = own["item"].str.removeprefix("data ").astype(int).tolist()
        assert own["value"].tolist() == says_one(models[seed], (X[index],)).tolist()


def test_blocks_below_an_edit_run_once_a_batch_and_change_no_row():
    calls = Counter()

    class Counting(nn.Tanh):
        def forward(self, x):
            calls[len(x)] += 1
            return super().forward(x)

    model = nn.Sequential(nn.Sequential(Counting(), nn.Identity()), *reader()[1:])
    search = {"layer": LAYERS, "strength": [1, 2, 3]}
    fast = run(model=model, search=search, data=items(320))
    # On the 64 select items: the record, a preflight for each layer, and one for the first draw.
    assert calls[64] == 4
    pd.testing.assert_frame_equal(
        fast.evidence, run(model=model, search=search, data=items(320), fast=False).evidence
    )


def test_a_metric_that_generates_with_a_cache_gives_the_rows_of_whole_passes():
    model, ids = tiny.model("gpt2"), torch.randint(2, 600, (20, 4))

    def metric(model, batch):
        mask = torch.ones_like(batch)
        return model.generate(batch, attention_mask=mask, max_new_tokens=3, min_new_tokens=3)[:, -1]

    def scale(trial):
        return {"transformer.h.1": lambda h: h * trial.setting["by"] + 1}

    arms, options = [Arm("ours", "treatment", apply=scale)], {"search": {"by": [0.5, 2]}}
    found = (
        run(arms, model, ids, metric=metric, fast=f, **options).evidence for f in (True, False)
    )
    pd.testing.assert_frame_equal(*found)


def test_an_exception_keeps_its_type_and_names_the_arm_and_setting():
    def broken(trial):
        return {"0": lambda h: h / 1 if trial.setting["strength"] < 1 else {}["slot"]}

    with pytest.raises(KeyError, match="slot") as caught:
        run([Arm("ours", "treatment", apply=broken)])
    assert caught.value.__notes__ == ["In the arm 'ours', layer=0, strength=1.0."]


@pytest.mark.parametrize("changed", ["fit", "apply", "metric"])
def test_a_resume_is_refused_once_a_closure_changed(changed, tmp_path):
    knobs = dict.fromkeys(("fit", "apply", "metric"), 1.0)

    def fit(trial):
        return {name: knobs["fit"] * each for name, each in mean_difference(trial).items()}

    def apply(trial):
        return {"0": lambda h: h + knobs["apply"] * trial.setting["strength"] * trial.fitted["0"]}

    def metric(model, batch):
        return knobs["metric"] * model(batch[0])[:, 1]

    def again():
        return run([Arm("ours", "treatment", fit=fit, apply=apply)], metric=metric, out=tmp_path)

    whole = again().evidence
    (tmp_path / "evidence/test-2-ours.parquet").unlink()
    pd.testing.assert_frame_equal(again().evidence, whole)
    knobs[changed] = 1.1
    with pytest.raises(InputError, match=r"arm '(ours|untouched)' no longer gives"):
        again()


def test_a_resume_is_refused_for_another_margin_search_or_data(tmp_path):
    run([OURS], out=tmp_path)
    for options, words in (
        ({"margin": 0.2}, "margin was 0.1"),
        ({"search": {"layer": LAYERS, "strength": [1, 2]}}, "arms was"),
        ({"data": items(seed=1)}, "data items changed"),
    ):
        with pytest.raises(InputError, match=words):
            run([OURS], out=tmp_path, **options)


@given(st.sampled_from([(), (5,), (3, 7)]), st.sampled_from([torch.float32, torch.bfloat16]))
def test_a_randomized_tensor_has_the_same_norms(shape, dtype):
    real = {"v": (torch.randn(shape) + 3).to(dtype), "mask": torch.arange(40) < 10}
    drawn = randomized(real, seed=1)
    norms = (torch.atleast_1d(each["v"]).float().norm(dim=-1) for each in (drawn, real))
    torch.testing.assert_close(*norms, rtol=0.01, atol=0)
    assert drawn["v"].dtype == dtype and drawn["mask"].sum() == 10
    assert not drawn["mask"].equal(real["mask"])


def test_a_shuffled_null_gets_the_same_inputs_with_permuted_labels():
    seen = {}

    def fit(trial):
        seen[trial.draw] = trial.fit
        return mean_difference(trial)

    ours = Arm("ours", "treatment", fit=fit, apply=add)
    run([ours, ours.shuffled(draws=2)])
    assert seen[0][0].equal(seen[None][0]) and seen[0][1].sum() == seen[None][1].sum()
    assert len({tuple(labels.tolist()) for _, labels in seen.values()}) == 3


def returning(value):
    return [Arm("ours", "treatment", apply=lambda trial: value)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"arms": [Arm("a", "null")]}, "role treatment"),
        ({"arms": [OURS, OURS]}, "Two arms are named 'ours'"),
        ({"arms": ["ours"]}, "list of nnassay.Arm"),
        ({"arms": [Arm("a", "treatment", fit=mean_difference)]}, "has no apply"),
        ({"arms": returning(None)}, "returned a NoneType"),
        ({"arms": returning({"0": X[0]})}, "maps '0' to a Tensor"),
        ({"arms": returning({"9": torch.neg})}, "No module '9'"),
        ({"arms": [Arm("a", "treatment", fit=lambda t: X, apply=add)]}, "returned a Tensor"),
        (
            {
                "arms": [
                    Arm(
                        "a",
                        "treatment",
                        apply=lambda t: t.model[2].weight.data.zero_()[:0].tolist() or {},
                    )
                ]
            },
            "changed in place",
        ),
        ({"arms": [OURS, OURS.shuffled()], "data": X}, "no labels to shuffle"),
        ({"search": {"layer": "0"}}, "no list of values"),
        ({"search": {"a": range(200), "b": range(200)}}, "limit is 10,000"),
        ({"search": [1, 2]}, "names with lists"),
        ({"data": {"train": (X, Y), "test": (X, Y)}}, "splits under 'fit'"),
        ({"data": (X[:2], Y[:2])}, "too few items"),
        ({"data": (X, Y[:9])}, r"lengths \[9, 300\]"),
        ({"cluster": [1, 2]}, "one label for each item"),
        ({"keep": (X, Y)}, "must map up to 50 names"),
        ({"metric": lambda model, batch: model(batch[0]).mean()}, "one score for each item"),
        ({"metric": "auc"}, "metric cannot be 'auc'"),
        ({"model": [reader(), reader()]}, "same weights"),
        ({"model": 3}, "cannot be a int"),
        ({"margn": 0}, "Use margin"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises(InputError, match=words):
        run(**options)
