"""Whole grafts between toy models, where the truth is known."""

import copy
import json
from functools import partial

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import nnassay
from nnassay.studies.graft_lm import _toy

PAIRS = [(item.input, item.outputs[0]) for item in _toy.task().items]
ONE_MAP = {"maps": "ridge"}


def graft(donor, recipient, task=PAIRS, **settings):
    return nnassay.graft(donor, recipient, task, shots=3, progress=False, **ONE_MAP | settings)


def verdicts(result):
    return {finding.claim: finding.verdict for finding in result.findings}


def on_test(result, arm, metric="accuracy"):
    return result.evidence.query("split == 'test' and arm == @arm and metric == @metric")


@pytest.fixture(scope="module")
def result(toy_run):
    return nnassay.load(toy_run)


def test_a_skill_transfers_into_a_rotated_twin(result):
    assert verdicts(result) == {
        "transfers": "supported",
        "own-vector-works": "supported",
        "share-recovered": None,
    }
    assert list(result.findings[0].where) == ["donor", "recipient", "task"]
    assert result.findings[2].estimate == pytest.approx(1, abs=0.1)


def test_every_arm_meets_every_test_item_once(result):
    rows = result.evidence.query("split == 'test' and metric == 'accuracy'")
    assert rows.groupby("role")["arm"].nunique().to_dict() == {
        "baseline": 2,
        "positive": 2,
        "treatment": 1,
        "null": 5,
        "diagnostic": 5,
    }
    assert not rows.duplicated(["arm", "draw", "item"]).any()
    assert set(rows.groupby(["arm", "draw"], dropna=False).size()) == {30}
    assert rows.groupby("arm")["draw"].nunique().loc[lambda n: n > 0].tolist() == [19] * 3
    assert set(rows["item"]).isdisjoint(result.evidence.query("split == 'select'")["item"])


def test_each_null_draw_gets_as_large_a_search_as_the_graft(result):
    rounds = result.evidence.query("metric == 'accuracy' and split == 'select'")
    rounds = rounds[rounds["step"].str.match("layers-|maps-")]
    sizes = rounds.groupby(["arm", "draw", "step"], dropna=False).size().unstack()
    for null in ("sham-map", "shuffled-pairs", "random-vector", "unrelated-task"):
        assert (sizes.loc[null] == sizes.loc["graft"].iloc[0]).all(axis=None)


def test_every_pair_of_layers_is_scored_only_on_request(result, toy):
    assert "grid" not in set(result.evidence["step"])
    full = graft(toy, toy, strengths=1, max_select=5, max_test=10, full_grid=True)
    cells = full.evidence.query("step == 'grid' and metric == 'accuracy'")
    depth = toy[0].config.num_hidden_layers
    assert cells.groupby(["donor_layer", "recipient_layer"]).size().tolist() == [5] * depth**2


def test_each_draw_is_tested_with_its_own_best_setting_on_select(result):
    setting = ["donor_layer", "recipient_layer", "map", "mode", "strength"]
    final = result.evidence.query("arm == 'sham-map' and step == 'maps-5'")
    for draw, tested in on_test(result, "sham-map").groupby("draw"):
        scores = (
            final[final["draw"] == draw].groupby([*setting, "metric"], dropna=False)["value"].mean()
        )
        best = scores.unstack().sort_values(["accuracy", "tie-break"]).reset_index().tail(1)
        chosen = scores.unstack().reset_index().merge(tested[setting].drop_duplicates())
        assert chosen["accuracy"].item() == best["accuracy"].item()
        assert chosen["tie-break"].item() == pytest.approx(best["tie-break"].item(), abs=1e-3)


def test_the_saved_vector_generates_the_stored_replies(result, toy, toy_run):
    with safe_open(toy_run / "artifacts/1-past-graft.safetensors", "pt") as saved:
        facts, vector = json.loads(saved.metadata()["facts"]), saved.get_tensor("vector")
    model, words = tiny.rotated(toy[0])[0], toy[1]
    change = (lambda h: vector) if facts["mode"] == "replace" else (lambda h: h + vector)
    rows = on_test(result, "graft", "log-prob")
    for row in rows.itertuples():
        ids = words(f"{facts['start_token']} {row.item} ->", return_tensors="pt")["input_ids"]
        with nnassay.edit(model, {nnassay.Site(facts["site"], positions=-1): change}):
            log_probs = model(ids).logits[0, -1].log_softmax(0).detach()
        assert words.decode(log_probs.argmax()) == row.said.split()[0]
        assert log_probs[words.convert_tokens_to_ids(row.expected)] == pytest.approx(
            row.value, abs=1e-3
        )


def test_the_saved_map_carries_states_as_the_planted_rotation_does(toy, tmp_path):
    twin, rotation = tiny.rotated(toy[0])
    graft(toy, (twin, toy[1]), maps="procrustes", donor_layers=0, recipient_layers=0, out=tmp_path)
    saved = load_file(tmp_path / "artifacts/1-task-graft.safetensors")
    with torch.no_grad(), nnassay.capture(toy[0], ["model.layers.0"]) as seen:
        toy[0](torch.arange(200)[None])
    states = seen["model.layers.0"]
    mapped = (states - saved["map_source_mean"]) @ saved["map_weight"] + saved["map_target_mean"]
    torch.testing.assert_close(mapped, states @ rotation, atol=1e-4, rtol=0)


def test_a_graft_into_itself_through_the_identity_is_the_own_vector(toy):
    result = graft(toy, toy, maps=["identity"])
    for metric in ("accuracy", "log-prob"):
        ours, own = (on_test(result, arm, metric) for arm in ("graft", "own-vector"))
        assert ours["value"].tolist() == own["value"].tolist()
    assert verdicts(result)["transfers"] == "supported"


@pytest.mark.parametrize("seed", range(2))
def test_shuffled_answers_are_never_supported(toy, seed):
    answers = np.random.default_rng(seed).permutation([y for _, y in PAIRS]).tolist()
    shuffled = [(x, y) for (x, _), y in zip(PAIRS, answers, strict=True)]
    assert "supported" not in verdicts(graft(toy, toy, shuffled, seed=seed, strengths=1)).values()


def test_a_model_that_only_repeats_the_examples_label_is_not_supported(toy):
    """Most answers are one word, which examples and vectors make the model say for any input."""
    model, words = copy.deepcopy(toy[0]), toy[1]
    label = words.convert_tokens_to_ids(PAIRS[0][1])
    with torch.no_grad():
        model.lm_head.weight[label, _toy.TASK] = 100
    task = [(x, PAIRS[0][1] if i % 5 else y) for i, (x, y) in enumerate(PAIRS)]
    result = graft((model, words), (model, words), task)
    assert on_test(result, "graft")["value"].mean() > 0.5
    assert "supported" not in verdicts(result).values()


@pytest.mark.parametrize("spoil", ["random weights", "no skill"])
def test_a_donor_without_the_skill_is_invalid(toy, spoil):
    donor = copy.deepcopy(toy[0])
    if spoil == "random weights":
        donor = tiny.model("gpt2", vocab_size=len(toy[1]), hidden_size=48)
    else:
        with torch.no_grad():
            donor.model.layers[0].self_attn.o_proj.weight.zero_()
    result = graft((donor, toy[1]), toy, donor_layers=0, strengths=1)
    assert verdicts(result)["transfers"] == "invalid" and "donor" in result.findings[0].reason
    assert verdicts(result)["own-vector-works"] == "supported"
    assert result.findings[2].estimate is None


@pytest.mark.slow
def test_plain_hooks_give_the_same_rows_and_the_result_says_so(result, toy_files):
    models = (str(toy_files / name) for name in ("donor", "recipient"))
    plain = graft(*models, toy_files / "past.csv", fast=False)
    assert "plain hooks" in str(plain) and "plain hooks" not in str(result)
    for arm in ("zero-shot", "few-shot", "graft", "own-vector"):
        assert on_test(plain, arm)["value"].tolist() == on_test(result, arm)["value"].tolist()


@pytest.mark.parametrize(("donor", "recipient"), [("gemma2", "mamba"), ("gpt_neox", "qwen2")])
@pytest.mark.slow
def test_unlike_models_and_tokenizers_run_to_a_verdict(donor, recipient):
    result = nnassay.graft(
        (tiny.model(donor).to(torch.bfloat16), tiny.tokenizer(sentencepiece=True, adds_bos=True)),
        (tiny.model(recipient, hidden_size=16, max_position_embeddings=64), tiny.tokenizer()),
        PAIRS[:20],
        shots=2,
        strengths=1,
        template="Q: {input}\nA: {output}\n\n",
        progress=False,
    )
    assert verdicts(result)["transfers"] == "invalid"
    assert ("plain hooks" in str(result)) == (recipient == "mamba")
    assert "past the context" in str(result)


def test_the_users_model_comes_back_as_it_was(toy):
    model = tiny.model("gpt2", vocab_size=len(toy[1])).train()
    model.transformer.h[0].eval().requires_grad_(False)
    model.lm_head.weight.grad = torch.ones_like(model.lm_head.weight)
    model.transformer.h[1].register_forward_hook(lambda *_: None)

    def state():
        return [(m, m.training) for m in model.modules()], [
            p.requires_grad for p in model.parameters()
        ]

    before, weights, rng = state(), copy.deepcopy(model.state_dict()), torch.get_rng_state()
    small = partial(graft, (model, toy[1]), (model, toy[1]), strengths=1, max_select=5, max_test=10)
    first = small()
    assert state() == before and tiny.hooks_on(model) == 1
    assert all(value.equal(weights[name]) for name, value in model.state_dict().items())
    assert model.lm_head.weight is model.transformer.wte.weight and model.lm_head.weight.grad.all()
    assert torch.get_rng_state().equal(rng) and torch.is_grad_enabled()
    pd.testing.assert_frame_equal(first.evidence, small().evidence)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_same_verdicts(result, toy_files):
    models = (str(toy_files / name) for name in ("donor", "recipient"))
    assert verdicts(graft(*models, toy_files / "past.csv", device="cuda")) == verdicts(result)
