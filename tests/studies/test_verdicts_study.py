"""The verdicts study: its simulators, its references, and the error rates at a small size."""

from unittest import mock

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats as scipy_stats
from statsmodels.stats.contingency_tables import mcnemar
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import ztest
from tables import arm, table

import nnassay
from nnassay.studies.verdicts import _rivals as textbook
from nnassay.studies.verdicts._designs import DESIGNS

IN_SCOPE = [name for name, design in DESIGNS.items() if design.in_scope]


def simulated(design, count, *, planted):
    simulate, effect, *_ = DESIGNS[design]
    with mock.patch.object(textbook, "_RESAMPLES", 2):
        return simulate(np.random.default_rng(1), count, effect * planted)


@pytest.mark.usefixtures("figures")
def test_the_study_counts_what_each_way_of_judging_answered(command, tmp_path):
    config, out = tmp_path / "two.toml", tmp_path / "run"
    config.write_text('designs = ["search", "3 seeds"]\ntables = 150')
    assert command("study", "verdicts", "--size", "smoke", "--config", config, "--out", out)[0] == 0
    assert {path.stem for path in out.glob("figures/*.pdf")} == {"rates", "power"}
    rates = pd.read_csv(out / "tables/rates.csv").set_index(["design", "effect", "metric", "arm"])
    assert len(rates) == 20 and (rates["n"] == 150).all()
    false = rates.xs(("none", "supported"), level=("effect", "metric"))
    assert (false.xs("usual practice", level="arm")["low"] > 0.05).all()
    assert (false.xs("nnassay", level="arm")["low"] < 0.05).all()
    # In these two designs our test is the textbook's, table for table.
    kept = [each for each in nnassay.load(out).findings if each.claim == "keeps-power"]
    assert [(each.verdict, each.estimate) for each in kept] == [("supported", 0)] * 2


def test_an_unknown_design_is_refused_with_the_known_ones(command, tmp_path):
    (tmp_path / "bad.toml").write_text('designs = ["crossed"]')
    status, *text = command(
        "study", "verdicts", "--config", tmp_path / "bad.toml", "--out", tmp_path / "run"
    )
    assert status == 2 and "'random null'" in "".join(text)


@pytest.mark.parametrize("design", IN_SCOPE)
@pytest.mark.slow
def test_noise_is_rarely_supported_and_an_effect_is_found(design):
    """The bounds leave room for the Monte Carlo error of so few tables."""
    noise, planted = simulated(design, 100, planted=False), simulated(design, 50, planted=True)
    answers = noise.judged()
    assert answers.supported.mean() <= 0.1
    assert answers.covered.mean() >= 0.87 or not DESIGNS[design].covers
    # So few units get a wider interval than the textbook's, which supports too much there.
    few = design.startswith(("2 seeds x", "3 seeds x", "3 x", "6 unequal", "templates", "clusters"))
    # With no flag, a verdict on runs that were cut short must allow for the steps that they lost.
    cautious = few or design == "runs cut short, no flag"
    least = 0.2 if cautious else max(planted.textbook.mean() - 0.16, 0.4)
    assert planted.judged().supported.mean() >= least


def test_a_design_that_is_out_of_scope_gets_rates_and_no_target(command, tmp_path):
    config, out = tmp_path / "one.toml", tmp_path / "run"
    config.write_text('designs = ["a rare diverging seed"]\ntables = 100')
    assert command("study", "verdicts", "--config", config, "--out", out)[0] == 0
    false, unwarned, _ = nnassay.load(out).findings
    assert false.verdict is None and false.low < 0.9**5 < false.high and unwarned.estimate == 0


@pytest.mark.parametrize("design", DESIGNS)
def test_a_simulators_truth_is_the_mean_of_what_it_draws(design):
    tables = simulated(design, 200, planted=True)
    means = [each.values.reshape(200, -1) for each in tables.arms]
    if design == "lost items":
        means[0] = np.nan_to_num(means[0])
    if design == "crashed seeds":  # The mean of the part of the normal that was lost.
        lost = tables.truth + scipy_stats.truncnorm.mean(-np.inf, -0.52)
        means[0] = np.nan_to_num(means[0], nan=lost)
    weights, strata = None, tables.groups.get("stratum")
    if design == "10 strata at once":
        weights = strata == strata[0]
    if design == "overall, equal weights":
        weights = 1 / (strata == strata[:, None]).sum(axis=1)
    means = [np.average(each, axis=1, weights=weights) for each in means]
    errors = means[0] - (means[-1] if len(means) > 1 else 0) - tables.truth
    assert scipy_stats.ttest_1samp(errors, 0).pvalue > 1e-4


@pytest.mark.parametrize("design", ["3 seeds x items", "random null"])
def test_a_table_is_judged_as_compare_judges_it_alone(design):
    tables = simulated(design, 12, planted=True)
    alone = [
        nnassay.compare(
            table(*(arm(a.role.value, a.role.value, a.values[i], a.units) for a in tables.arms))
        ).findings[0]
        for i in range(12)
    ]
    expected = [finding.verdict == "supported" for finding in alone]
    assert list(tables.judged().supported) == expected and 0 < sum(expected) < 12


def test_the_textbook_tests_agree_with_statsmodels_and_scipy():
    rng = np.random.default_rng(0)
    gains = rng.choice([-1, 0, 1], (60, 50), p=[0.15, 0.5, 0.35])
    counts = [[[0, (own > 0).sum()], [(own < 0).sum(), 0]] for own in gains]
    p = np.array([mcnemar(each, exact=False, correction=False).pvalue for each in counts])
    assert list(textbook.mcnemar(gains)) == list((p < 0.05) & (gains.sum(axis=1) > 0))
    scores = rng.normal(1, 1, (60, 4, 5))
    p = scipy_stats.ttest_1samp(scores, 0, axis=2, alternative="greater").pvalue
    # Whether any claim passes is the same for Holm and Bonferroni, and this is far quicker.
    expected = [multipletests(each, 0.025, "bonferroni")[0].any() for each in p]
    assert list(textbook.paired_t(scores)) == expected
    assert list(textbook.quasi_f(scores[:, 0])) == list(p[:, 0] < 0.025)
    groups, gains = np.repeat(range(4), [5, 10, 15, 20]), rng.normal(0.3, 1, (30, 50))
    robust = {"cov_type": "cluster", "cov_kwds": {"groups": groups}, "use_t": True}
    lows = np.array([sm.OLS(own, np.ones(50)).fit(**robust).conf_int()[0, 0] for own in gains])
    assert list(textbook.cluster_robust_t(gains, groups)) == list(lows > 0)
    p = ztest(gains.T, alternative="larger")[1]
    assert list(textbook.stratified_z([gains], np.ones(1))) == list(p < 0.025)


def test_the_bootstrap_over_three_seeds_is_their_range():
    """Each extreme has a chance of 1 in 27, which is more than 2.5%. So it covers 3 times in 4."""
    gains = np.random.default_rng(0).normal(size=(200, 3))
    answers = textbook.bootstrap(np.random.default_rng(1), gains, 0.0)
    assert np.mean(answers.covered == (np.ptp(np.sign(gains), axis=1) > 0)) > 0.97
