"""No worse, equivalent, overall, missing rows, the methods paragraph, and planning."""

import html
import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import tables
from matplotlib.figure import Figure
from scipy import stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.power import TTestIndPower, TTestPower
from statsmodels.stats.weightstats import ttost_paired

import nnassay
from nnassay.report._methods import methods

RNG = np.random.default_rng(0)
SIZES = (8, 15, 40)
TASKS = [RNG.normal([[n / 40], [0]], size=(2, n)) for n in SIZES]
GAINS = [ours - base for ours, base in TASKS]
STRATA = tables.table(
    *(tables.two_arms(own, ("item",)).assign(stratum=str(n)) for n, own in enumerate(TASKS))
)


def last(rows, margin=0.0, **keywords):
    return nnassay.compare(rows, margin, **keywords).findings[-1]


def paragraph(result):
    return methods(result._page, result._judgement, result._manifest.model_dump())


@pytest.mark.parametrize(("seed", "margin"), [*enumerate(np.linspace(0.2, 2, 6))])
def test_no_worse_and_equivalent_are_statsmodels_one_sided_tests(seed, margin):
    ours, base = np.random.default_rng(seed).normal(size=(2, 10))
    both, above, below = ttost_paired(ours, base, -margin, margin)
    rows = tables.two_arms((ours, base), ("seed",))
    for p, keywords in (
        (both, {"claim": "equivalent"}),
        (above[1], {"claim": "no-worse"}),
        (below[1], {"claim": "no-worse", "lower_is_better": True}),
    ):
        finding = last(rows, margin, **keywords)
        assert finding.claim == keywords["claim"] and f"p = {p:.2g})" in finding.reason
        assert (finding.verdict == "supported") == (p <= 0.025)


@pytest.mark.parametrize(
    ("shift", "no_worse", "equivalent"),
    [(0, "supported", "supported"), (9, "supported", "refuted"), (-9, "refuted", "refuted")],
)
def test_a_large_gain_is_no_worse_and_not_equivalent(shift, no_worse, equivalent):
    rows = tables.two_arms(TASKS[2] + [[shift], [0]], ("item",))
    verdicts = [last(rows, 3, claim=claim).verdict for claim in ("no-worse", "equivalent")]
    assert verdicts == [no_worse, equivalent]


@pytest.mark.parametrize(
    ("keywords", "verdicts", "said"),
    [
        ({}, ["supported"] * 2, ["Higher is better.", "If it is a loss, add --lower valLoss."]),
        ({"lower": "valLoss"}, ["supported", "refuted"], ["Higher is better.", "Lower is better."]),
        ({"higher": "valLoss"}, ["supported"] * 2, ["Higher is better."] * 2),
        ({"lower_is_better": True}, ["refuted"] * 2, ["add --higher acc.", "Lower is better."]),
        ({"lower_is_better": True, "higher": "acc"}, ["supported", "refuted"], ["is better."] * 2),
    ],
)
def test_each_metric_has_a_direction_which_its_finding_gives(keywords, verdicts, said):
    rows = tables.two_arms(TASKS[2] + [[3], [0]], ("item",))
    both = tables.table(rows.assign(metric="acc"), rows.assign(metric="valLoss"))
    findings = nnassay.compare(both, **keywords).findings
    assert [each.verdict for each in findings] == verdicts
    assert all(each.reason.endswith(end) for each, end in zip(findings, said, strict=True))


def test_a_loss_in_a_columns_name_and_a_margin_that_may_mislead_are_warned_of():
    wide = pd.DataFrame({"old_mse": [0.5, 0.3, 0.4], "new_mse": [0.2, 0.3, 0.1]})
    named = {"baseline": "old_mse", "treatment": "new_mse"}
    assert "add --lower-is-better" in last(wide, **named).reason
    assert "add --lower-is-better" in nnassay.plan(wide, 0.1, **named).sizes[0].reason
    assert "no worse, and not better" in last(wide, -0.1, **named).reason
    assert "within 0 to 1, and the margin is 1" in last(wide, 1, claim="no-worse", **named).reason


@pytest.mark.parametrize("scale", [1e-99, 1e99])
def test_the_units_of_the_values_change_no_verdict_and_no_plan(scale):
    scaled = STRATA.assign(value=STRATA["value"] * scale)
    assert last(scaled, overall=True).low / scale == pytest.approx(last(STRATA, overall=True).low)
    plain, *others = (
        nnassay.plan(*each).sizes[-1]
        for each in ((STRATA, 0.5), (scaled, scale / 2), (STRATA, scale))
    )
    assert [each.needed["item"] for each in others] == [
        plain.needed["item"],
        2 if scale > 1 else None,
    ]


def test_paired_rates_give_their_counts_and_mcnemars_p():
    ours, base = np.repeat([[1, 0, 1, 0], [0, 1, 1, 0]], [17, 6, 40, 30], axis=1)
    p = mcnemar([[40, 17], [6, 30]], exact=False, correction=False).pvalue / 2
    said = f"17 items won and 6 lost; one-sided p = {p:.2g}"
    assert said in last(tables.two_arms((ours, base), ("item",))).reason


def test_equal_clusters_agree_with_statsmodels():
    groups = np.arange(40) // 5
    fit = sm.OLS(GAINS[2], np.ones(40)).fit("pinv", "cluster", {"groups": groups}, use_t=True)
    finding = last(tables.two_arms(TASKS[2], ("item",)).assign(cluster=np.tile(groups, 2)))
    assert (finding.low, finding.high) == pytest.approx(fit.conf_int()[0])


@pytest.mark.parametrize("weights", ["equal", "size"])
def test_the_overall_mean_is_the_stratified_one(weights):
    shares = np.array(SIZES) / sum(SIZES) if weights == "size" else np.full(3, 1 / 3)
    parts = shares**2 * [stats.sem(own) ** 2 for own in GAINS]
    df = parts.sum() ** 2 / (parts**2 / (np.array(SIZES) - 1)).sum()
    oracle = stats.t.interval(0.95, df, shares @ [own.mean() for own in GAINS], parts.sum() ** 0.5)
    finding = last(STRATA, overall=True, weights=weights)
    assert finding.where["stratum"] == "overall"
    assert (finding.low, finding.high) == pytest.approx(oracle)


def test_for_tasks_like_these_it_is_a_t_interval_over_tasks():
    oracle = stats.ttest_1samp([own.mean() for own in GAINS], 0).confidence_interval()
    finding = last(STRATA, overall=True, generalize=True)
    assert (finding.low, finding.high, finding.n) == pytest.approx((*oracle, 3))


@pytest.mark.parametrize("unit", ["seed", "cluster"])
def test_what_strata_share_counts_once(unit):
    alone = tables.two_arms(TASKS[1], ("item",))
    copies = tables.table(*(alone.assign(stratum=name) for name in "abc"))
    assert "--cluster" in nnassay.compare(copies, overall=True).notes[0]
    named = copies.rename(columns={"item": unit})
    for rows in (named, named.assign(item=named[unit])):
        found, expected = last(rows, overall=True), last(alone)
        assert (found.low, found.high) == pytest.approx((expected.low, expected.high))


def test_holm_across_strata_is_shown_beside_each_verdict():
    gains = np.random.default_rng(3).normal(size=(57, 10))
    rows = tables.two_arms((gains, 0 * gains), ("stratum", "item"))
    result = nnassay.compare(rows.assign(stratum=rows["stratum"] + 100))
    p = stats.ttest_1samp(gains, 0, axis=1, alternative="greater").pvalue
    adjusted = multipletests(p, method="holm")[1]
    assert result._judgement.tests["p_holm_strata"].to_numpy() == pytest.approx(adjusted)
    lucky = [each for each in result.findings if each.verdict == "supported"]
    assert len(lucky) == (p <= 0.025).sum() > 0
    assert all("fails Holm's correction for the 57" in each.reason for each in lucky)
    assert f"{len(lucky)} are supported, and 0 remain" in result.notes[-1]


def test_a_forest_of_many_strata_draws_each_treatments_interval():
    values = np.random.default_rng(0).normal(size=(6, 7, 5))
    roles, units = ["baseline", *["treatment"] * 5], ("stratum", "item")
    arms = (tables.arm(str(n), role, values[n], units) for n, role in enumerate(roles))
    result = nnassay.compare(tables.table(*arms), 1, claim="equivalent")
    _, second = result._page.figures
    second.panels[0].draw(axes := Figure().add_subplot())
    drawn = [tuple(line[:, 0]) for line in axes.collections[0].get_segments()]
    assert drawn == [(each.low, each.high) for each in result.findings if each.where["arm"] == "5"]
    assert [each.get_xdata()[0] for each in axes.lines if each.get_label() == "margin"] == [1, -1]


def test_lost_answers_are_refused_filled_against_the_claim_or_counted():
    ours, base = tables.yes_no(np.random.default_rng(1), items=200)
    lost = (ours == 0) & (np.arange(200) % 2 == 0)
    whole = tables.two_arms((ours, base), ("item",))
    absent = whole.drop(np.flatnonzero(lost))
    with pytest.raises(nnassay.InputError, match="--missing worst") as refusal:
        nnassay.compare(absent)
    assert "drop" not in str(refusal.value)
    best = last(tables.two_arms((np.where(lost, 1, ours), base), ("item",)))
    for rows in (absent, whole.assign(value=absent["value"])):
        worst, dropped = last(rows, missing="worst"), last(rows, missing="drop")
        assert (worst.low, worst.high) == pytest.approx((last(whole).low, best.high))
        assert dropped.estimate == pytest.approx((ours - base)[~lost].mean())
        assert (worst.verdict, dropped.verdict) == ("inconclusive", "supported")
        assert f"{lost.sum()} of 400 values were missing, and were dropped" in dropped.reason


def test_the_limits_of_the_promise_are_stated():
    losses = np.random.default_rng(0).lognormal(0, 1.5, (2, 50)) * [[1], [0.01]]
    assert "skewed" in last(tables.two_arms(losses, ("item",))).reason
    assert "skewed" not in last(tables.two_arms(TASKS[2], ("item",))).reason
    seeds = tables.two_arms(TASKS[0][:, :5] + [[9], [0]], ("seed",))
    assert "5 seeds cannot exclude a failure in up to 45% of runs" in last(seeds).reason


@pytest.mark.parametrize("seeds", [2, 3, 4])
def test_the_interval_can_be_made_again_from_the_methods_paragraph(seeds):
    ours, base = tables.crossed(np.random.default_rng(1), seeds=seeds)
    result = nnassay.compare(tables.two_arms((ours, base), ("seed", "item")))
    said, (finding,) = paragraph(result), result.findings
    parts = np.array([stats.sem((ours - base).mean(axis)) ** 2 for axis in (1, 0)])
    dfs = np.array([seeds - 1, 49])
    assert ("Cochran and Cox's (1950)" in said, "Satterthwaite" in said) == (seeds < 4, seeds == 4)
    if seeds < 4:
        critical = parts @ stats.t.ppf(0.975, dfs) / parts.sum()
    else:
        critical = stats.t.ppf(0.975, parts.sum() ** 2 / (parts**2 / dfs).sum())
    assert finding.high - finding.estimate == pytest.approx(critical * parts.sum() ** 0.5)


@pytest.mark.usefixtures("figures")
def test_the_report_cites_what_it_used_and_nothing_else():
    rows = tables.two_arms(TASKS[2], ("item",))
    result = nnassay.compare(rows.assign(cluster=rows["item"] // 5), 2, claim="equivalent")
    page = html.unescape(result._repr_html_())
    assert page.count("@article{") == 2
    assert "@article{bell2002" in page and "@article{schuirmann1987" in page


def test_paired_rates_are_planned_by_connors_formula():
    ours, base = np.repeat([[1, 0, 1], [0, 1, 1]], [30, 20, 150], axis=1)
    (size,) = nnassay.plan(tables.two_arms((ours, base), ("item",)), 0.02).sizes
    level, power = stats.norm.ppf([0.975, 0.8])
    connor = (level * 0.25**0.5 + power * (0.25 - 0.02**2) ** 0.5) ** 2 / 0.02**2
    assert size.needed == {"item": math.ceil(connor)} and size.pilot == {"item": 200}


@pytest.mark.parametrize("unit", ["item", "seed", "cluster"])
@pytest.mark.parametrize("lower_is_better", [False, True])
def test_means_are_planned_as_statsmodels_plans_them(unit, lower_is_better):
    rows, gains = tables.two_arms(TASKS[2], ("seed" if unit == "seed" else "item",)), GAINS[2]
    if unit == "cluster":
        rows = tables.table(rows, rows.assign(item=rows["item"] + 40))
        rows["cluster"] = rows["item"] % 40
    (size,) = nnassay.plan(rows, 0.4, margin=0.1, lower_is_better=lower_is_better).sizes
    spread, test = gains.std(ddof=1), {"alpha": 0.025, "power": 0.8, "alternative": "larger"}
    assert size.needed == {unit: math.ceil(TTestPower().solve_power(0.3 / spread, **test))}
    least = TTestPower().solve_power(nobs=len(gains), **test) * spread + 0.1
    assert size.detectable == pytest.approx(least, rel=1e-3)


def test_a_small_pilot_gets_the_size_whose_expected_power_is_80_percent():
    (size,) = nnassay.plan(tables.two_arms(TASKS[0], ("seed",)), 0.5).sizes
    n, rng = size.needed["seed"], np.random.default_rng(0)
    spreads = GAINS[0].std(ddof=1) * np.sqrt(7 / rng.chisquare(7, (10_000, 1)))
    runs = stats.ttest_1samp(rng.normal(0.5, spreads, (10_000, n)), 0, 1, alternative="greater")
    assert size.cautious == size.needed and f"needs {n} seeds" in size.reason
    assert np.mean(runs.pvalue <= 0.025) == pytest.approx(0.8, abs=0.015)


def test_unpaired_runs_are_planned_for_each_arm():
    rows = tables.two_arms(stats.zscore(TASKS[1], axis=1, ddof=1), ())
    oracle = TTestIndPower().solve_power(0.5, alpha=0.025, power=0.8, alternative="larger")
    assert nnassay.plan(rows, 0.5).sizes[0].needed == {"row": math.ceil(oracle)}


def test_more_items_do_not_make_up_for_seeds(command, tmp_path):
    rows = tables.two_arms(tables.crossed(np.random.default_rng(0), seeds=4), ("seed", "item"))
    (size,) = nnassay.plan(rows, 0.6).sizes
    assert size.needed["item"] is None and size.needed["seed"] > 4
    rows.to_csv(tmp_path / "pilot.csv")
    status, said, _ = command("plan", tmp_path / "pilot.csv", "--effect", 0.6)
    assert status == 0 and f"needs {size.needed['seed']} seeds and 50 items" in said


@pytest.mark.parametrize(
    ("values", "effect", "keywords", "message"),
    [
        ([[1, 0, 1], [0, 0, 1]], 0, {}, "--effect above 0"),
        ([[1, 0, 1], [0, 0, 1]], 2, {}, "--effect 0.02"),
        ([[1, 0, 1], [0, 0, 1]], math.nan, {}, "finite"),
        ([[1, 5, 2], [0, 0, 1]], 1e200, {}, "cannot be 1e"),
        ([[1, 0, 1], [0, 0, 1]], 0.2, {"claim": "equivalent", "margin": 0.1}, "within ±0.1"),
        ([[0.8], [0.7]], 0.1, {}, "no spread"),
    ],
)
def test_what_cannot_be_planned_is_refused(values, effect, keywords, message):
    pilot = pd.DataFrame(dict(zip("ab", values, strict=True)))
    with pytest.raises(nnassay.InputError, match=message):
        nnassay.plan(pilot, effect, baseline="b", treatment="a", **keywords)
