"""Verdicts on models whose behaviour in each arm is known."""

from contextlib import nullcontext

import pandas as pd
import pytest
import torch
from planted_memory import IDS, ITEMS, LABELS, STRATA, WithMemory, oracle, verdicts, votes

import nnassay

FOUR = ("helps", "overrides", "path-degraded", "interface-fails")


def run(model, strata=STRATA, **options):
    return nnassay.reliance(model, strata, **{"switch": "memory", "progress": False} | options)


@pytest.mark.parametrize(
    ("off", "on", "with_oracle", "reference", "holding"),
    [
        (0.3, 0.9, 0.9, 0.3, {"helps"}),
        (0.9, 0.2, 0.2, 0.9, {"overrides"}),
        (0.3, 0.3, 0.3, 0.9, {"path-degraded"}),
        (0.3, 0.3, 0.9, 0.3, {"interface-fails"}),
        (0.5, 0.2, 0.2, 0.9, {"overrides", "path-degraded"}),
        (0.6, 0.62, 0.63, 0.61, set()),
    ],
)
def test_planted_claims_hold_and_the_others_are_refuted(off, on, with_oracle, reference, holding):
    result = run(WithMemory(off, on, with_oracle), oracle=oracle, reference=votes(reference))
    assert verdicts(result) == {c: "supported" if c in holding else "refuted" for c in FOUR}
    planted = (on - off, off - on, reference - off, with_oracle - on)
    assert [f.estimate for f in result.findings[:4]] == pytest.approx(planted, abs=0.004)


def test_the_gap_to_the_reference_is_divided_and_no_cause_is_named():
    result = run(WithMemory(off=0.5, on=0.2), reference=votes(0.95))
    share = result.findings[-1]
    assert (share.claim, share.estimate) == ("share-overridden", pytest.approx(0.3 / 0.75))
    assert share.low < 0.4 < share.high
    assert "cannot be told without a no-injection model" in result.notes[0]
    assert "losses" not in str(result)


@pytest.mark.parametrize(
    ("no_injection", "cause", "words"),
    [(0.3, "losses-interfere", "losses harm"), (0.9, "add-on-took-over", "did the work")],
)
def test_a_no_injection_model_tells_the_causes_apart(no_injection, cause, words):
    result = run(WithMemory(0.3, 0.3), reference=votes(0.9), no_injection=votes(no_injection))
    supported = {claim for claim, verdict in verdicts(result).items() if verdict == "supported"}
    assert supported == {"path-degraded", cause}
    assert words in result.notes[0]


def test_a_small_sample_is_inconclusive():
    few = IDS[::30]
    result = run(WithMemory(0.5, 0.7), {"few": (few, LABELS[few])})
    assert verdicts(result)["helps"] == "inconclusive"


def test_strata_are_judged_apart():
    model = WithMemory(off=1, on=0.5)
    model.own.weight[:150] = 0
    strata = {"first": (IDS[:150], LABELS[:150]), "rest": (IDS[150:], LABELS[150:])}
    held = [(f.claim, f.where) for f in run(model, strata).findings if f.verdict == "supported"]
    assert held == [("helps", {"stratum": "first"}), ("overrides", {"stratum": "rest"})]


def test_a_switch_that_changes_no_logit_makes_every_claim_invalid():
    result = run(WithMemory(0.3, 0.3), switch=nullcontext, reference=votes(0.9))
    assert set(verdicts(result).values()) == {"invalid"}
    assert "changes no logit" in result.findings[0].reason


def test_one_changed_logit_of_the_last_item_makes_the_run_valid():
    model = WithMemory(0.5, 0.5)
    model.memory.weight.zero_()
    model.memory.weight[ITEMS - 1, 3] = 0.01
    assert set(verdicts(run(model)).values()) == {"refuted"}


def test_the_sham_gives_each_item_the_content_of_another():
    addresses = []

    def recorded(model, batch):
        addresses.append(batch[0])
        return oracle(model, batch)

    result = run(WithMemory(0.3, 0.6, 1), oracle=recorded, sham=True, batch_size=ITEMS)
    assert sorted(addresses[-1].tolist()) == IDS.tolist() and not (addresses[-1] == IDS).any()
    assert verdicts(result)["content-matters"] == verdicts(result)["interface-fails"] == "supported"


def test_an_oracle_that_works_with_any_content_shows_no_failing_interface():
    result = run(WithMemory(0.3, 0.3, 0.9), oracle=oracle, sham=oracle)
    assert verdicts(result)["interface-fails"] == "refuted"


@pytest.mark.parametrize(
    "metric",
    [
        None,
        lambda model, batch: model(batch[0]).argmax(dim=1) == batch[1],
        lambda model, batch: [model(i[None]).argmax() == y for i, y in zip(*batch, strict=True)],
    ],
    ids=["accuracy", "the user's", "item by item"],
)
@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_logits_that_are_not_numbers_are_no_wrong_answers(metric, fault):
    model = WithMemory(0.9, 0.9)
    model.memory.weight[100:] = fault
    assert set(verdicts(run(model, metric=metric)).values()) == {"invalid"}


def test_a_base_is_off_and_what_was_lost_is_counted_and_listed(tmp_path):
    tuned, base = votes(0.5), votes(1)
    base.weight[:100] = base.weight[:100].roll(1, dims=1)
    strata = {"taught": (IDS[:100], LABELS[:100])}
    keep = {"same": (IDS[100:150].repeat(2), LABELS[100:150].repeat(2)), "all": (IDS, LABELS)}
    result = run(tuned, strata, switch=None, base=base, keep=keep, out=tmp_path)
    assert [(f.claim, f.where["stratum"], f.verdict) for f in result.findings] == [
        ("helps", "taught", "supported"),
        ("overrides", "taught", "refuted"),
        ("retains", "same", "supported"),
        ("retains", "all", "refuted"),
    ]
    churn = pd.read_csv(tmp_path / "tables/won-and-lost.csv").values.tolist()
    assert churn == [["taught", 100, 100, 0], ["same", 100, 0, 0], ["all", 300, 100, 150]]
    lost = pd.read_csv(tmp_path / "tables/lost.csv")
    assert lost["item"].tolist() == list(range(150, 300))
    assert (lost["said off"] == lost["expected"]).all()
    assert (lost["said on"] == (lost["expected"] + 1) % 7).all()


def test_heads_are_measured_with_the_oracle_and_never_pooled(tmp_path, figures):
    def heads(model, batch):
        return {"key": (model(batch[0]), batch[1]), "steady": (["a"] * len(batch[1]),) * 2}

    strata = {"seen": (IDS[:150], LABELS[:150]), "new": (IDS[150:], LABELS[150:])}
    result = run(WithMemory(0, 0, oracle=0.5), strata, oracle=oracle, heads=heads, out=tmp_path)
    found = {tuple(f.where.values()): f.estimate for f in result.findings if "head" in f.where}
    assert (found["seen", "key"], found["new", "key"], found["new", "steady"]) == (1, 0, 1)
    (warning,) = [note for note in result.notes if "disagree" in note]
    assert "'key': 1.00 on seen, and 0.00 on new" in warning
    table = pd.read_csv(tmp_path / "tables/heads.csv").set_index(["head", "stratum"])
    assert table["commonest"]["key", "seen"] == "0 (22), 1 (22), 2 (22), 3 (21), 4 (21)"
    assert nnassay.load(tmp_path).findings == result.findings
