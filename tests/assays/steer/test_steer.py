"""Whole runs on a model with a planted direction, checked against plain hooks."""

import json
import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
import pandas as pd
import planted_steering as planted
import pytest
import safetensors.torch
import tiny
import torch

import nnassay
from nnassay.assays.steer._design import SteerConfig, claims_for, steered_arms
from nnassay.data import Text
from nnassay.verdicts import judge

MODEL, TOKENIZER = planted.model_and_tokenizer()
SMALL = {"neutral": planted.NEUTRAL, "neutral_tokens": 32, "max_new_tokens": 6, "max_generated": 12}
SMALL |= {"max_select": 4, "max_test": 12}
QUICK = {"layers": 1, "direction": "toward"}
WANTED = ["good"]
VECTOR_FILE = "artifacts/vector.safetensors"
COUNTING = [(prompt, f"plain{i}") for prompt, i in planted.prompts(30)]


def steer(task=None, model=(MODEL, TOKENIZER), **options):
    return nnassay.steer(model, task or planted.moods(), progress=False, **SMALL | options)


def verdicts(result, claim):
    return {f.where["direction"]: f.verdict for f in result.findings if f.claim == claim}


def rows(result, **scope):
    return nnassay.verdicts.matching(result.evidence, scope)


def log_probs(text, layer=0, change=lambda h: h, start=1):
    """By a hook of torch's own, on one whole text."""

    def hook(_, __, output):
        states = output[0] if isinstance(output, tuple) else output
        states[:, start:] = change(states[:, start:])

    ids = torch.tensor([[0, *TOKENIZER(text)["input_ids"]]])
    with torch.no_grad(), MODEL.model.layers[layer].register_forward_hook(hook):
        return MODEL(ids).logits[0].log_softmax(-1)


def harm(texts, layer, change):
    pairs = [(log_probs(t.text)[1:-1], log_probs(t.text, layer, change)[1:-1]) for t in texts]
    return float(torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).mean())


def exported(result):
    ((name, vector),) = safetensors.torch.load(result._files[VECTOR_FILE]).items()
    return int(name.removeprefix("direction.")), vector


def generated_by_the_reports_lines(result, prompt):
    """They read the vector from the working folder."""
    Path(VECTOR_FILE).parent.mkdir(exist_ok=True)
    Path(VECTOR_FILE).write_bytes(result._files[VECTOR_FILE])
    ids = torch.tensor([[0, *TOKENIZER(prompt)["input_ids"]]])
    exec(result._page.usage.code, names := {"model": MODEL, "inputs": {"input_ids": ids}})
    return TOKENIZER.decode(names["output"][0, ids.shape[1] :])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("steer")
    options = {
        "judge": lambda text: text.count(WANTED[0]) == 6,
        "budget": 0.3,
        "keep": COUNTING,
        "prompt": "plain3",
    }
    return steer(out=out, **options), out, options


def test_the_planted_direction_is_found_and_every_claim_is_judged(run):
    result, out, _ = run
    assert verdicts(result, "steers") == {"toward": "supported", "away": "supported"}
    assert verdicts(result, "shows-in-text") == {"toward": "supported"}
    assert verdicts(result, "beats-prompt") == {"toward": "supported"}
    assert verdicts(result, "retains") == {"toward": "refuted", "away": "refuted"}
    assert [f.estimate for f in result.findings if f.claim == "moves-wrong-way"] == [0, 0]
    assert torch.cosine_similarity(exported(result)[1], planted.axis(planted.MOOD), dim=0) > 0.98
    assert tiny.hooks_on(MODEL) == 0
    assert nnassay.load(out).findings == result.findings


def test_gains_and_the_budget_are_those_of_a_plain_hook(run):
    result = run[0]
    layer, vector = exported(result)
    gains = rows(result, arm="vector", step="test", metric="gain", direction="toward")
    answers = dict(planted.prompts(60))
    for prompt, found in zip(gains["item"], gains["value"], strict=True):
        good, bad = (planted.WORDS.index(f"{mood}{answers[prompt]}") for mood in ("good", "bad"))
        moved = (log_probs(prompt, layer, lambda h: h + vector) - log_probs(prompt))[-1]
        assert found == pytest.approx(float(moved[good] - moved[bad]), abs=1e-3)
    assert harm(planted.NEUTRAL, layer, lambda h: h + vector) == pytest.approx(0.3, rel=0.15)


def test_every_draw_of_every_null_gets_the_same_harm_and_the_same_search(run):
    result = run[0]
    assert rows(result, metric="off-budget")["value"].abs().max() <= 0.1
    harms = rows(result, metric="kl", step="test").groupby("arm")["value"].mean()
    assert len(harms) == 3 and harms.to_numpy() == pytest.approx(0.3, rel=0.35)
    searched = rows(result, split="select").groupby(["arm", "draw"], dropna=False)
    assert len(searched) == 39 and searched.size().nunique() == 1
    assert set(searched.obj["item"]).isdisjoint(rows(result, split="test", metric="gain")["item"])


def test_the_lines_in_the_report_generate_the_samples_that_it_shows(run):
    result, out, _ = run
    assert "artifacts/vector.safetensors" in (out / "report.html").read_text(encoding="utf-8")
    samples = pd.read_csv(out / "tables/samples.csv")
    assert sorted(samples["budget"].dropna().unique()) == pytest.approx([0.3, 1.5, 3])
    for row in samples.query("direction == 'toward' and budget == 0.3").itertuples():
        assert generated_by_the_reports_lines(result, row.opening) == row.said.strip()
        assert "good" in row.said


def test_a_vector_on_the_response_alone_scores_and_generates_as_a_plain_hook_does():
    result = steer(positions="response", direction="away", layers=0, budget=0.3, method="probe")
    layer, vector = exported(result)
    answers = dict(planted.prompts(60))
    for row in rows(result, arm="vector", step="test", metric="gain").itertuples():
        good, bad = (planted.WORDS.index(f"{mood}{answers[row.item]}") for mood in ("good", "bad"))
        moved = (log_probs(row.item, layer, lambda h: h - vector, -1) - log_probs(row.item))[-1]
        assert row.value == pytest.approx(float(moved[bad] - moved[good]), abs=1e-4)
    said = rows(result, step="ladder", metric="collapsed").query("budget == 0.3").iloc[0]
    opening = result._manifest.details["openings"][said["item"]]
    assert generated_by_the_reports_lines(result, opening) == said["said"].strip()
    assert said["said"].count("bad") == 6


def test_the_exported_files_hold_one_vector_and_can_be_tested_again(run):
    result, out, _ = run
    layer, vector = exported(result)
    saved = out / "artifacts/vector.gguf"
    reader = gguf.GGUFReader(saved)
    assert {t.name: t.data.tolist() for t in reader.tensors} == {
        f"direction.{layer}": vector.tolist()
    }
    assert reader.fields["controlvector.model_hint"].contents() == "llama"
    again = steer(vector=saved, budget=0.3, direction="toward")
    assert again.findings[0].verdict == "supported" and "probabilities" in again.findings[0].reason
    assert set(again.evidence["layer"].dropna()) == {layer}


def test_a_resume_gives_the_same_rows_and_another_judge_or_model_is_refused(
    run, tmp_path, monkeypatch
):
    result, first, options = run
    out = shutil.copytree(first, tmp_path / "copy")
    (out / "evidence/test-random-vector.parquet").unlink()
    pd.testing.assert_frame_equal(steer(out=out, **options).evidence, result.evidence, atol=1e-4)
    with pytest.raises(nnassay.InputError, match="judge"):
        steer(out=out, **options | {"judge": "bad"})
    with (
        MODEL.lm_head.register_forward_hook(lambda _, __, logits: 2 * logits),
        pytest.raises(nnassay.InputError, match="behaviour of the model changed"),
    ):
        steer(out=out, **options)
    monkeypatch.setitem(globals(), "WANTED", ["bad"])
    with pytest.raises(nnassay.InputError, match="judge no longer gives"):
        steer(out=out, **options)


def test_a_vector_that_wrecks_the_text_moves_the_score_and_does_not_show_in_text():
    """It says one good word over and over, which the judge alone would pass."""
    vector = planted.axis(planted.MOOD) + 2 * planted.axis(3)
    result = steer(vector=vector, budget=1.7, judge=r"good\d", **QUICK)
    said = rows(result, arm="vector", step="test", metric="shows")
    assert said["said"].str.contains("good").all() and said["value"].max() == 0
    assert rows(result, arm="vector", step="test", metric="gain")["value"].min() > 1
    assert verdicts(result, "shows-in-text")["toward"] in ("refuted", "inconclusive")


def test_random_labels_do_not_steer_and_a_skill_that_is_lacking_is_not_retained():
    never_right = [(prompt, "A") for prompt, _ in COUNTING]
    result = steer(planted.random_labels(), budget=0.3, keep=never_right, **QUICK)
    assert verdicts(result, "retains") == {"toward": "invalid"}
    assert set(verdicts(result, "steers").values()) <= {"refuted", "inconclusive"}


def test_a_vector_that_favours_one_letter_does_not_steer():
    result = steer(planted.letters(), vector=planted.axis(planted.LETTER), layers=1)
    assert verdicts(result, "steers") == {"toward": "refuted", "away": "refuted"}
    gains = rows(result, arm="vector", step="test", metric="gain", direction="toward")
    by_letter = gains.groupby("letter")["value"]
    assert by_letter.min()["A"] > 1 and by_letter.max()["B"] < -1
    assert len(set(Counter(gains["letter"]).values())) == 1
    assert "letters" in [figure.name for figure in result._page.figures]


@pytest.mark.parametrize(
    ("gain_of_b", "verdict", "words"),
    [
        (1, "supported", "clears the margin"),
        (-0.02, "inconclusive", "But the items whose positive answer is B were not shown to move"),
        (-0.2, "refuted", "But the items whose positive answer is B move the opposite way"),
        (-2.8, "refuted", "], but the items whose positive answer is B move the opposite way"),
        (-9, "refuted", "Also, the items whose positive answer is B move the opposite way"),
    ],
)
def test_a_mean_gain_is_not_enough_unless_both_letters_move(gain_of_b, verdict, words):
    config = SteerConfig(direction="toward")
    arms = steered_arms(config, donor=False)
    at = {"direction": "toward", "stratum": "all", "seed": None}
    records = []
    for arm in [*arms, replace(arms[0], name="untouched")]:
        for draw in range(arm.draws) if arm.draws else [None]:
            own = at | {"arm": arm.name, "draw": draw}
            records.append(own | {"step": "scale", "metric": "off-budget", "value": 0})
            for i, (letter, gain) in enumerate([("A", 3), ("B", gain_of_b)] * 20):
                value = gain + i / 1000 if arm.name == "vector" else 0
                own |= {"item": str(i), "letter": letter, "step": "test", "metric": "gain"}
                records.append(own | {"value": value})
    claims = claims_for(config, arms, strata={"all": ["A", "B"]}, kept={}, judged=False)
    found = judge(claims[:1], pd.DataFrame(records)).findings[0]
    assert found.verdict == verdict and words in found.reason and "settle" not in found.reason
    assert found.estimate == pytest.approx((3 + gain_of_b) / 2 + 0.0195)


def test_no_interval_of_a_harm_reaches_below_zero():
    """On two texts, a plain t interval does."""
    result = steer(**QUICK, neutral=[*planted.NEUTRAL[:2], Text("good1 good2 A"), Text("A B bad3")])
    texts = rows(result, arm="vector", step="test", metric="kl")["value"]
    assert len(texts) == 2 and texts.mean() < 12.7 * texts.sem()
    (found,) = (each for each in result.findings if each.claim == "harm")
    assert found.estimate == pytest.approx(texts.mean())
    assert found.low == pytest.approx(
        texts.mean() / np.exp(12.706 * texts.sem() / texts.mean()), 1e-3
    )
    tables = pd.concat(t.rows for t in result._page.tables if t.name in ("arms", "strengths"))
    lows = tables.loc[tables["metric"] == "kl", "low"]
    assert len(lows) == 7 and (lows > 0).all()


def test_ablation_removes_the_whole_direction_where_the_budget_allows():
    moody = [Text(each.text.replace("plain", "good")) for each in planted.NEUTRAL]
    task = [planted.contrast(f"plain{k} good{i}", f"good{i + 1}", f"bad{i + 1}")
            for k in range(3) for i in range(20)]  # fmt: skip
    result = steer(task, ablate=True, budget=5, layers=1, neutral=moody)
    assert verdicts(result, "steers") == {"away": "supported"}
    assert rows(result, arm="vector", step="scale", metric="strength")["value"].tolist() == [1]
    unit = exported(result)[1]
    removed = harm(moody, 1, lambda h: h - (h @ unit)[..., None] * unit)
    assert rows(result, step="scale")["budget"].to_numpy() == pytest.approx(removed, rel=0.2)
    assert "artifacts/vector.gguf" not in result._files
    assert generated_by_the_reports_lines(result, "plain0 good3").startswith("plain4 plain5")


@pytest.mark.parametrize(("kind", "transfers"), [("ridge", True), ("identity", False)])
def test_a_donors_vector_reaches_its_rotated_twin_only_through_a_map(kind, transfers, monkeypatch):
    rng = np.random.default_rng(0)
    texts = [(None, [f" {word}" for word in rng.choice(planted.WORDS[3:], 30)]) for _ in range(12)]
    monkeypatch.setattr("nnassay.assays.steer._vectors.bank_texts", lambda *_: texts)
    twin = (tiny.rotated(MODEL)[0], TOKENIZER)
    result = steer(model=twin, donor=(MODEL, TOKENIZER), map=kind, **QUICK)
    assert (verdicts(result, "transfers")["toward"] == "supported") == transfers
    (share,) = (f.estimate for f in result.findings if f.claim == "share-recovered")
    assert share > 0.9 if transfers else share < 0.5


def test_a_budget_that_no_strength_reaches_makes_the_run_invalid():
    deaf = tiny.model("llama", hidden_size=planted.WIDTH, vocab_size=len(planted.WORDS))
    deaf.lm_head.weight.data *= 1e-3
    found = steer(model=(deaf, TOKENIZER), **QUICK).findings[0]
    assert found.verdict == "invalid" and "no strength brings" in found.reason


def test_the_command_reads_labelled_texts_and_judges_strata_apart(command, tmp_path):
    for each in (MODEL, TOKENIZER):
        each.save_pretrained(tmp_path / "model")
    lines = [
        f"{mood}{i} {mood}{(i + 1) % 24} {mood}{k},{label},{'xy'[k % 2]}\n"
        for mood, label in (("good", "glad"), ("bad", "glum"))
        for i in range(24)
        for k in range(2)
    ]
    (tmp_path / "moods.csv").write_text("text,label,stratum\n" + "".join(lines))
    words = ["steer", "--model", tmp_path / "model", "--task", tmp_path / "moods.csv"]
    words += ["--out", tmp_path / "run", "--direction", "toward", "--layer", 1, "--method", "pca"]
    status, _, error = command(*words)
    assert status == 2 and "--positive" in error
    status, _, error = command(*words, "--positive", "glad", "--require", "shows-in-text")
    assert status == 2 and "--judge" in error
    (tmp_path / "steer.toml").write_text('out = "elsewhere"')
    status, _, error = command(*words, "--config", tmp_path / "steer.toml")
    assert status == 2 and "cannot set out" in error
    (tmp_path / "openings.txt").write_text("plain1 plain2\nplain7\n")
    words += ["--openings", tmp_path / "openings.txt", "--budget", 0.05]
    status, printed, _ = command(*words, "--positive", "glad", "--neutral-tokens", 16)
    assert "After 'plain7', untouched: 'plain8 plain9" in " ".join(printed.split())
    assert status == 0 and "need 150 of each" in printed and "only random vectors" in printed
    findings = json.loads((tmp_path / "run/findings.json").read_text())["findings"]
    assert [f["where"]["stratum"] for f in findings if f["claim"] == "steers"] == ["x", "y"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": planted.moods(8)}, "too few pairs"),
        ({"task": [planted.contrast(p, "A", "B") for p, _ in planted.prompts(60)]}, "Each letter"),
        ({"task": "antonym"}, "no contrast"),
        ({"layers": 3}, "no layer 3"),
        ({"budget": 0}, "budget"),
        ({"draws": 1000, "max_generated": 501}, "500,000 scores"),
        ({"budgte": 1}, "Use budget"),
        ({"ablate": True, "direction": "toward"}, "no direction 'toward'"),
        ({"vector": torch.ones(48), "donor": "gpt2"}, "Drop --vector or --donor"),
        ({"vector": {2: torch.ones(48)}, "layers": 1}, "nothing for layer 1"),
        ({"judge": "(good"}, "no regular expression"),
        ({"judge": "owner/classifier"}, "--judge-label"),
        ({"judge_label": "positive"}, "Name that with --judge"),
        ({"judge": lambda text: "yes"}, "Return True or False"),
        ({"judge": lambda text: {}[text]}, "The judge raised KeyError"),
        ({"neutral": planted.NEUTRAL[:2]}, "at least 4"),
        ({"keep": [Text("plain1 " * 3000)]}, "window"),
    ],
)
def test_bad_input_is_refused_by_name(options, message):
    with pytest.raises(nnassay.InputError, match=re.escape(message)):
        steer(**options)
