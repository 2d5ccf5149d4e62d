"""Rows that are absent, and items that recur in clusters or strata, give no false support."""

import re

import numpy as np
import pandas as pd
import pytest
import tables
from scipy import stats

import nnassay

NORMAL = stats.norm.ppf((np.arange(20) + 0.5) / 20)
PAIRED = tables.two_arms((NORMAL, NORMAL[::-1]), ("seed",))


def last(rows, margin=0.0, **keywords):
    return nnassay.compare(rows, margin, **keywords).findings[-1]


def ends(finding):
    return pytest.approx((finding.low, finding.high))


def runs(ours, base, units=("seed",)):
    rows = tables.two_arms((ours, base), units)
    if "seed" in rows:
        rows["seed"] += 100 * (rows["arm"] == "ours")
    return rows


def welch(ours, base):
    return tuple(stats.ttest_ind(ours, base, equal_var=False).confidence_interval())


@pytest.mark.parametrize("units", [("seed",), ()])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_best_runs_of_equal_arms_get_no_verdict(units, sign):
    ours, base = sign * NORMAL[10:], sign * NORMAL
    rows = runs(ours, base, units)
    assert last(rows, uneven=True).verdict == ("supported" if sign > 0 else "refuted")
    for lower_is_better in (False, True):
        found = last(rows, lower_is_better=lower_is_better)
        assert found.verdict == "inconclusive" and welch(ours, base) == ends(found)
        # Half are lost, so the bound is one standard deviation.
        assert f"10 and 20 {'seeds' if units else 'rows'}" in found.reason
        assert f"up to {base.std(ddof=1):.2g} of it" in found.reason
    low, high = (np.append(ours, [end] * 10) for end in (base.min(), base.max()))
    worst = last(rows, missing="worst")
    assert (welch(low, base)[0], welch(high, base)[1]) == ends(worst)
    assert "10 of 40 values were missing" in worst.reason


def test_support_needs_the_interval_to_clear_the_margin_by_the_bound():
    ours, base = NORMAL[::2] + 9, NORMAL
    room = welch(ours, base)[0] - max(ours.std(ddof=1), base.std(ddof=1))
    verdicts = [last(runs(ours, base), room + step).verdict for step in (-0.01, 0.01)]
    assert verdicts == ["supported", "inconclusive"]
    assert "sqrt(q / (1 - q))" in nnassay.compare(runs(ours, base))._page.method


def test_a_control_that_lost_its_best_runs_is_seen_too_and_equivalence_is_held_on_both_sides():
    assert last(runs(NORMAL, NORMAL[:10])).verdict == "inconclusive"
    rows = runs(NORMAL[5:15], NORMAL)
    verdicts = [last(rows, 1, claim="equivalent", uneven=each).verdict for each in (True, False)]
    assert verdicts == ["supported", "inconclusive"]


@pytest.mark.parametrize(
    ("units", "base_shape"),
    [
        (("item", "repeat"), (40, 5)),
        (("item", "repeat"), (40, 1)),
        (("item", "seed"), (40, 5)),
        (("cluster", "place"), (40, 5)),
    ],
)
def test_absent_wrong_answers_count_as_blank_ones(units, base_shape):
    rng = np.random.default_rng(0)
    ours, base = rng.random((40, 5)) < 0.5, rng.random(base_shape) < 0.5
    whole = runs(ours, base, units)
    lost = (whole["arm"] == "ours") & (whole["value"] == 0) & (whole[units[1]] % 100 > 0)
    lost &= whole[units[0]] > 0
    whole = whole.drop(columns="place", errors="ignore")
    assert last(whole[~lost], uneven=True).verdict == "supported"
    found = last(whole[~lost])
    assert found.verdict == "inconclusive" and "--missing worst" in found.reason
    worst, best = last(whole[~lost], missing="worst"), whole.assign(value=whole["value"] + lost)
    assert (last(whole).low, last(best).high) == ends(worst)
    assert f"{lost.sum()} of {len(whole)} values were missing" in worst.reason


def test_a_null_whose_draws_lack_their_right_answers_is_not_beaten():
    rng = np.random.default_rng(0)
    ours = tables.arm("ours", "treatment", rng.random(60) < 0.5)
    null = tables.arm("sham", "null", rng.random((19, 60)) < 0.5, ("draw", "item"))
    rows = tables.table(ours, null[(null["value"] == 0) | (null["item"] % 19 == null["draw"])])
    assert [last(rows, uneven=each).verdict for each in (True, False)] == [
        "supported",
        "inconclusive",
    ]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("form", ["{}", "checkpoint-{}", "{:,}"])
def test_runs_that_went_on_longer_are_no_better(shared, form):
    ours, base = np.arange(20) + np.random.default_rng(0).normal(size=(2, 5, 20))
    rows = (tables.two_arms if shared else lambda pair, units: runs(*pair, units))(
        (ours, base[:, :10]), ("seed", "step")
    )
    rows["step"] = (rows["step"] * 100).map(form.format)
    assert last(rows, repeat="step", uneven=True).verdict == "supported"
    for missing in (None, "worst"):
        found = last(rows, repeat="step", missing=missing)
        assert found.verdict == "inconclusive" and "span different steps" in found.reason
    early = ours[:, :10].mean(axis=1), base[:, :10].mean(axis=1)
    oracle = tuple(stats.ttest_rel(*early).confidence_interval()) if shared else welch(*early)
    dropped = last(rows, repeat="step", missing="drop")
    assert oracle == ends(dropped)
    assert "50 of 200 values were missing, and were dropped with 50 partners" in dropped.reason


def test_designs_that_are_uneven_in_an_orderly_way_lack_nothing():
    rng = np.random.default_rng(0)
    steps = tables.two_arms(
        (rng.normal(size=(4, 20)), rng.normal(size=(4, 10))), ("seed", "repeat")
    )
    steps["repeat"] = (steps["repeat"] + 1) * np.where(steps["arm"] == "ours", 50, 100)
    greedy = tables.two_arms((rng.normal(size=(9, 5)), rng.normal(size=(9, 1))), ("item", "repeat"))
    raters = tables.two_arms(rng.normal(size=(2, 9, 5)), ("item", "repeat")).query("repeat <= item")
    own_items = runs(*rng.normal(size=(2, 3, 8)), ("seed", "item"))
    own_items["item"] += 8 * own_items["seed"]
    folds = tables.two_arms(rng.normal(size=(2, 20)), ("item",))
    folds["seed"] = np.where(folds["arm"] == "ours", folds["item"] % 5, 9 + folds["item"] % 10)
    for rows in (steps, greedy, raters, own_items, folds):
        assert last(rows, missing="worst") == last(rows) == last(rows, uneven=True)


@pytest.mark.parametrize("units", [("item",), ()])
def test_two_samples_of_items_may_differ_in_size_and_the_finding_says_that_they_do(units):
    def rows(right, total):
        both = tables.two_arms((tables.rate(right, total), tables.rate(48, 80)), units)
        return both.assign(item=range(len(both))) if units else both

    found = last(rows(56, 70))
    # Newcombe's (1998) worked example.
    assert (found.low, found.high) == pytest.approx((0.0524, 0.3339), abs=1e-4)
    assert found.verdict == "supported" and "have 70 and 80" in found.reason
    assert last(rows(56, 70), missing="worst").low == pytest.approx(last(rows(56, 80)).low)


def test_items_that_cross_clusters_get_the_two_way_analysis_of_variance():
    ours, base = tables.crossed(np.random.default_rng(0), seeds=6, items=40, by_seed=0.3)
    result = nnassay.compare(tables.two_arms((ours, base), ("cluster", "item")))
    gains = ours - base
    cells = gains - gains.mean(axis=0) - gains.mean(axis=1, keepdims=True) + gains.mean()
    squares = [40 * gains.mean(axis=1).var(ddof=1), 6 * gains.mean(axis=0).var(ddof=1)]
    parts = np.array([*squares, -(cells**2).sum() / (5 * 39)]) / 240
    df = parts.sum() ** 2 / (parts**2 / [5, 39, 5 * 39]).sum()
    assert stats.t.interval(0.95, df, gains.mean(), parts.sum() ** 0.5) == ends(result.findings[0])
    assert "--nested" in result.notes[0]


def test_an_item_that_is_in_every_cluster_weighs_as_much_as_it_counts():
    """One lucky question under 20 templates, each of which has one more question to itself."""
    noise = np.random.default_rng(0).normal(0, 0.1, (2, 20, 2))
    rows = tables.two_arms(noise + np.array([[[1, 0]], [[0, 0]]]), ("cluster", "item"))
    rows["item"] *= rows["cluster"] + 1
    assert last(rows, nested=True).verdict == "supported"
    assert last(rows).verdict == "inconclusive"


def test_a_crossed_finding_holds_for_one_checkpoint_and_needs_every_cell():
    rows = tables.two_arms(tables.crossed(np.random.default_rng(0), 9, 6), ("cluster", "item"))
    assert "this checkpoint only" in last(rows).reason
    with pytest.raises(nnassay.InputError, match="combinations of cluster and item"):
        last(rows.drop(3))
    with pytest.raises(nnassay.InputError, match="duplicate row"):
        last(tables.table(rows, rows[:1]))
    hidden = rows.assign(question=rows["item"], item=rows["item"] + 100 * rows["cluster"])
    with pytest.raises(nnassay.InputError, match="'question' seems to name the same items"):
        last(hidden)


@pytest.mark.parametrize("units", [("item",), ()])
@pytest.mark.parametrize("generalize", [False, True])
def test_one_test_under_many_prompts_is_not_many_tests(units, generalize):
    noise = np.random.default_rng(0).normal(0, 0.01, (8, 2, 20))
    pairs = (own + np.array([NORMAL + 0.3, 0 * NORMAL]) for own in noise)
    rows = tables.table(
        *(tables.two_arms(own, units).assign(stratum=n) for n, own in enumerate(pairs))
    )
    keywords = {"overall": True, "generalize": generalize}
    found, apart = last(rows, **keywords), last(rows, nested=True, **keywords)
    assert (found.verdict, apart.verdict) == ("inconclusive", "supported")
    shown = re.search(r"\[(\S+), (\S+)\] if the strata share", found.reason).groups()
    oracle = stats.ttest_1samp(NORMAL + 0.3, 0).confidence_interval()
    assert [*map(float, shown)] == pytest.approx(oracle, abs=0.02)


def test_runs_that_every_task_shares_are_asked_about():
    rows = tables.two_arms(np.random.default_rng(0).normal(size=(2, 3, 5)), ("stratum", "name"))
    rows["name"] = rows["arm"] + rows["name"].astype(str)
    assert len(nnassay.compare(rows).findings) == 3
    with pytest.raises(nnassay.InputError, match="'name' has labels that recur across strata"):
        last(rows, overall=True)


@pytest.mark.parametrize(
    ("rows", "said"),
    [
        (PAIRED.assign(State=["crashed", *["finished"] * 39]), "crashed in 1 row"),
        (PAIRED.assign(_step=[30, *[90] * 39]), "'_step' goes from 30 to 90"),
        (runs(80 + NORMAL, 0.8 + NORMAL / 100), "in percent"),
        (runs(np.tile(NORMAL, 2), np.tile(NORMAL, 2), ()), "comes 2 times"),
        (runs(NORMAL, NORMAL, ()).assign(item=range(40)), "No two arms share an item"),
        (runs(NORMAL, NORMAL).assign(stratum=[*"a" * 30, *"b" * 10]), "'ours' has no value in b"),
        (PAIRED.assign(stratum=["Sums", "sums."] * 20), "one stratum, spell it one way"),
        (pd.DataFrame({"base": NORMAL, "ours": NORMAL**3}), "in order"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_the_rows_cannot_prove_gets_a_note(rows, said):
    assert said in " ".join(nnassay.compare(rows, baseline="base", treatment="ours").notes)


def test_a_crashed_runs_last_value_is_asked_about_and_its_blank_is_not():
    rows = runs(NORMAL, NORMAL, ()).assign(State=["crashed", *["finished"] * 39])
    with pytest.raises(nnassay.InputError, match="crashed in 1 row with a value"):
        last(rows)
    rows.loc[0, "value"] = np.nan
    assert last(rows, missing="worst").low == pytest.approx(welch(NORMAL, NORMAL)[0])


def test_a_plain_table_gets_no_note():
    assert nnassay.compare(runs(NORMAL, NORMAL)).notes == []
