"""Logs that lm-evaluation-harness and Inspect really wrote, held against their own means."""

import json
import shutil
import sys
import tarfile

import eval_logs
import numpy as np
import pytest
import tables

import nnassay

JUDGED = {
    ("pick_one", "acc"),
    ("cloze", "acc"),
    ("write", "exact_match,strict"),
    ("write", "exact_match,loose"),
}


@pytest.fixture
def home(tmp_path):
    with tarfile.open(eval_logs.STORED) as stored:
        stored.extractall(tmp_path, filter="data")
    return tmp_path


def compared(home, second="tuned", **keywords):
    return nnassay.compare([home / "base", home / second], **keywords)


def samples(home, arm="tuned", task="pick_one"):
    return next(home.glob(f"{arm}/*/samples_{task}_*"))


def rewrite(path, change):
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))


def check_means(home):
    result = compared(home)
    means = result.evidence.groupby(["arm", "stratum", "metric"])["value"].mean()
    assert {key[1:] for key in means.index} == JUDGED and means.nunique() > 2
    for (arm, task, metric), mean in means.items():
        theirs = json.loads(next(home.glob(f"{arm}/*/results_*")).read_text())["results"][task]
        assert mean == pytest.approx(theirs[metric if "," in metric else f"{metric},none"])
    assert [each.n for each in result.findings] == [24] * 4
    assert all(name in result.notes[0] for name in ("bleu", "f1", "perplexity"))


def test_our_means_are_the_harnesss_own(home):
    check_means(home)


@pytest.mark.peer
def test_and_those_of_the_harness_that_is_installed(tmp_path):
    pytest.importorskip("lm_eval")
    eval_logs.harness(tmp_path)
    check_means(tmp_path)


def test_any_path_to_a_run_serves_and_the_order_of_lines_does_not_matter(home):
    def figures(rows, **keywords):
        found = nnassay.compare(rows, metric="acc", **keywords).findings
        return [(each.low, each.high) for each in found if each.where["stratum"] == "pick_one"]

    expected = figures([home / "base", home / "tuned"])
    rewrite(samples(home), reversed)
    for pattern in ("*", "*/results_*", "*/samples_pick*"):
        assert figures([next(home.glob(f"{a}/{pattern}")) for a in ("base", "tuned")]) == expected
    shutil.rmtree(home / "short")
    assert figures(home, baseline="tiny-0") == expected


def test_a_metric_a_filter_and_a_field_can_be_picked(home):
    assert len(compared(home, metric="exact_match").findings) == 2
    assert len(compared(home, metric="exact_match,loose").findings) == 1
    assert set(compared(home, cluster="passage").evidence["cluster"]) == {*"012345"}
    with pytest.raises(nnassay.InputError, match="'perplexity' has no value for each item"):
        compared(home, metric="perplexity")
    with pytest.raises(nnassay.InputError, match=r"no field 'topic'.*passage"):
        compared(home, cluster="topic")


def test_another_limit_is_refused_with_the_counts(home):
    with pytest.raises(nnassay.InputError, match="'base' has 24 and 'short' has 20, and 20 are in"):
        compared(home, "short")
    for way, n in (("drop", 20), ("worst", 24)):
        for finding in compared(home, "short", missing=way).findings:
            assert finding.n == n and "4 of 48 values were missing" in finding.reason


def test_another_version_of_a_task_is_refused_until_its_items_are_paired(home):
    expected = [each.estimate for each in compared(home).findings]
    rewrite(
        samples(home), lambda lines: (x.replace('"doc_hash": "', '"doc_hash": "2') for x in lines)
    )
    for keywords in ({}, {"missing": "worst"}):
        with pytest.raises(nnassay.InputError, match=r"0 are in all.*--item doc_id"):
            compared(home, **keywords)
    assert [each.estimate for each in compared(home, item="doc_id").findings] == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [*lines[:9], lines[9][:50]], "cut off: it has 9 whole lines of the 24"),
        (lambda lines: lines[:9], "cut off: it has 9 whole lines of the 24"),
        (lambda lines: [lines[0][:50], "\n", *lines[1:]], "damaged: line 1"),
        (lambda lines: [lines[0].replace('"acc": ', '"acc": "n/a", "was": '), *lines[1:]], "'n/a'"),
        (lambda lines: [], "empty or cut off"),
        (lambda lines: lines * 2, "line 25: doc_id 0 comes a second time"),
    ],
)
def test_a_damaged_log_gets_its_cause(home, command, change, message):
    rewrite(samples(home), change)
    status, _, said = command("compare", home / "base", home / "tuned", "--out", home / "run")
    assert status == 2 and message in said and samples(home).name in said


def test_a_run_that_is_not_whole_or_not_alone_gets_its_cause(home):
    def refused(message):
        with pytest.raises(nnassay.InputError, match=message):
            compared(home)

    shutil.copytree(home / "short", home / "tuned/again")
    refused("two runs of 'cloze'")
    shutil.rmtree(home / "tuned/again")
    samples(home).unlink()
    refused("'pick_one', whose samples file is missing")
    rewrite(next(home.glob("tuned/*/results_*")), lambda lines: lines[:40])
    refused("results_.* is cut off or damaged")
    for task in ("cloze", "write"):
        samples(home, task=task).unlink()
    refused("--log_samples")


def test_an_inspect_log_asks_for_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "inspect_ai", None)
    (tmp_path / "a.eval").touch()
    with pytest.raises(nnassay.InputError, match=r"nnassay\[inspect\]"):
        nnassay.compare(tmp_path / "a.eval")


@pytest.mark.peer
@pytest.mark.parametrize("form", ["eval", "json"])
def test_inspects_epochs_errors_and_clusters(tmp_path, form):
    read = pytest.importorskip("inspect_ai.log").read_eval_log
    right = np.random.default_rng(0).random((2, 12, 3)) < [[[0.7]], [[0.4]]]
    answers = np.where(right, "yes", "no").tolist()

    def log(name, own, **options):
        return eval_logs.inspect(tmp_path, name, own, log_format=form, **options)

    def figures(rows, **keywords):
        (finding,) = nnassay.compare(rows, **keywords).findings
        return finding.estimate, finding.low, finding.high

    ours, base = log("ours", answers[0], task="sums_cot"), log("base", answers[1])
    means = nnassay.compare([base, ours]).evidence.groupby("arm")["value"].mean()
    assert means.tolist() == pytest.approx(
        [read(each).results.scores[0].metrics["accuracy"].value for each in (base, ours)]
    )
    rows = tables.two_arms(right, ("item", "repeat"))
    assert figures([base, ours]) == pytest.approx(figures(rows))
    clustered = figures(rows.assign(cluster=rows["item"] // 4))
    assert figures([base.parent, ours.parent], cluster="passage") == pytest.approx(clustered)

    answers[0][5] = [None] * 3
    failed = log("failed", answers[0])
    rows.loc[(rows["arm"] == "ours") & (rows["item"] == 5), "value"] = np.nan
    for way in ("worst", "drop"):
        assert figures([base, failed], missing=way) == pytest.approx(figures(rows, missing=way))
    ours.write_bytes(ours.read_bytes()[:-200])
    for path, message in (
        (failed, "3 samples ended in an error"),
        (ours, "cut off or damaged"),
        (log("stopped", answers[0], fail_on_error=True, max_samples=1), "its status is 'error'"),
        (log("short", answers[1], limit=8), "'base' has 12 and 'short' has 8"),
        (log("other", answers[1], question="Riddle"), "same id and another input"),
    ):
        with pytest.raises(nnassay.InputError, match=message):
            nnassay.compare([base, path])


def test_a_renamed_log_with_its_keys_sorted_is_known(home):
    for arm in ("base", "tuned"):
        lines = map(json.loads, samples(home, arm).read_text().splitlines())
        (home / f"{arm}.jsonl").write_text("\n".join(json.dumps(x, sort_keys=True) for x in lines))
    (found,) = nnassay.compare([home / "base.jsonl", home / "tuned.jsonl"], metric="acc").findings
    assert found.low == compared(home, metric="acc").findings[1].low


def test_half_a_character_in_an_answer_is_no_damage(home):
    expected = compared(home).findings
    rewrite(samples(home), lambda lines: (x.replace("{", '{"said": "\\ud83d", ', 1) for x in lines))
    assert compared(home).findings == expected
