import numpy as np
import pandas as pd
import pytest
import tables
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize
from scipy import stats as scipy_stats
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.proportion import confint_proportions_2indep, proportion_confint

from nnassay import stats


def labelled(values, **units):
    return stats.Sample(
        values, {unit: stats.Labels(codes, range(10**6)) for unit, codes in units.items()}
    )


def sample(values, *units, start=0):
    values = np.asarray(values, dtype=float)
    labels = (axis.ravel() + start for axis in np.indices(values.shape))
    return labelled(values.ravel(), **dict(zip(units, labels, strict=False)))


@pytest.mark.parametrize("n", [2, 3, 5, 40])
def test_t_intervals_agree_with_scipy(n):
    a, b = np.random.default_rng(n).normal(size=(2, n))
    paired, oracle = (
        stats.difference(sample(a, "seed"), sample(b, "seed")),
        scipy_stats.ttest_rel(a, b),
    )
    assert paired.interval == pytest.approx(tuple(oracle.confidence_interval()))
    assert 2 * min(paired.p_above(0), paired.p_below(0)) == pytest.approx(oracle.pvalue)
    one = scipy_stats.ttest_1samp(a, 0).confidence_interval()
    assert stats.mean(sample(a, "seed")).interval == pytest.approx(tuple(one))


@pytest.mark.parametrize("units", [(), ("seed",)])
def test_arms_with_no_shared_unit_get_welchs_interval(units):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=6), 3 * rng.normal(size=9)
    found = stats.difference(sample(a, *units), sample(b, *units, start=100))
    oracle = scipy_stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert found.interval == pytest.approx(tuple(oracle))
    assert "Welch" in found.method


@given(st.integers(2, 200), st.floats(0, 1))
def test_a_rate_gets_wilsons_interval(n, share):
    right = round(share * n)
    found = stats.mean(sample(tables.rate(right, n), "item"))
    assert found.interval == pytest.approx(proportion_confint(right, n, method="wilson"), abs=1e-8)


@given(st.integers(0, 30), st.integers(0, 45))
def test_unpaired_rates_get_newcombes_interval(first, second):
    found = stats.difference(sample(tables.rate(first, 30)), sample(tables.rate(second, 45)))
    oracle = confint_proportions_2indep(first, 30, second, 45, method="newcomb")
    assert found.interval == pytest.approx(oracle, abs=1e-8)


@given(st.integers(0, 25), st.integers(0, 25), st.integers(2, 50))
def test_paired_rates_get_the_score_interval(wins, losses, ties):
    """The oracle maximises the constrained likelihood numerically."""
    n = wins + losses + ties
    a = np.r_[np.ones(wins), np.zeros(losses), tables.rate(ties // 2, ties)]
    b = np.r_[np.zeros(wins), np.ones(losses), tables.rate(ties // 2, ties)]
    for lead in stats.difference(sample(a, "item"), sample(b, "item")).interval:

        def cost(q, lead=lead):
            cells = np.array([q + lead, q, 1 - 2 * q - lead]).clip(min=1e-300)
            return -np.dot([wins, losses, ties], np.log(cells))

        bounds = (max(0, -lead), (1 - lead) / 2)
        q = optimize.minimize_scalar(cost, bounds=bounds, options={"xatol": 1e-12}).x
        z = (wins - losses - n * lead) / np.sqrt(n * (2 * q + lead * (1 - lead)))
        assert abs(z) == pytest.approx(1.959964, abs=1e-4)


def test_crossed_seeds_and_items_add_both_variances():
    a, b = tables.crossed(np.random.default_rng(1), seeds=4)
    by_seed, by_item = (a - b).mean(1).var(ddof=1) / 4, (a - b).mean(0).var(ddof=1) / 50
    df = (by_seed + by_item) ** 2 / (by_seed**2 / 3 + by_item**2 / 49)
    oracle = scipy_stats.t.interval(0.95, df, (a - b).mean(), np.sqrt(by_seed + by_item))
    found = stats.difference(sample(a, "seed", "item"), sample(b, "seed", "item"))
    assert found.interval == pytest.approx(oracle)


def test_crossed_units_lose_their_overlap_where_that_narrows_the_interval():
    """The oracle is the quasi-F statistic, from the mean squares of a fitted ANOVA."""
    rng, shape, units = np.random.default_rng(0), (5, 4, 12), ("donor", "recipient", "item")
    ours = rng.normal(size=shape) + rng.normal(size=12)
    base = rng.normal(size=shape[1:])
    rows = pd.DataFrame(np.indices(shape).reshape(3, -1).T, columns=list("abc")).astype(str)
    table = anova_lm(ols("y ~ (a + b + c) ** 2", rows.assign(y=(ours - base).ravel())).fit())
    terms = table["mean_sq"] * [1, 1, 1, -1, -1, -1, 1] / ours.size
    df = terms.sum() ** 2 / (terms**2 / table["df"]).sum()
    oracle = scipy_stats.t.interval(0.95, df, (ours - base).mean(), terms.sum() ** 0.5)
    found = stats.difference(sample(ours, *units), sample(base, *units[1:]))
    assert found.interval == pytest.approx(oracle) and "overlap" in found.method


def test_a_grid_with_a_hole_keeps_the_overlap():
    values = np.random.default_rng(0).normal(size=(6, 12)) + np.arange(12)
    seeds, items = (axis.ravel() for axis in np.indices(values.shape))
    assert "overlap" in stats.mean(labelled(values.ravel(), seed=seeds, item=items)).method
    holed = labelled(values.ravel()[1:], seed=seeds[1:], item=items[1:])
    assert "overlap" not in stats.mean(holed).method


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("shape", [(3, 30), (30,)])
def test_swapping_the_arms_mirrors_the_interval(seed, shape):
    rng = np.random.default_rng(seed)
    a = sample(rng.random((3, 30)) < 0.95, "seed", "item")
    b = sample(rng.random(shape) < 0.1, *("seed", "item")[-len(shape) :])
    low, high = stats.difference(a, b).interval
    assert stats.difference(b, a).interval == pytest.approx((-high, -low)) and high <= 1


def test_seeds_that_nearly_agree_are_no_surer_than_their_items():
    """Paired t on the seeds' means would give 0.051 ± 0.003."""
    ours, base = nested([10, 10, 10, 10, 11]), nested([0] * 5)
    pooled = stats.difference(*(sample(arm.values, "item") for arm in (ours, base)))
    assert stats.difference(ours, base).interval == pytest.approx(pooled.interval)


@pytest.mark.parametrize("seeds", [2, 3, 4])
def test_few_seeds_beside_many_items_cover_at_every_ratio_of_variances(seeds):
    """By quadrature over the seeds' sample variance. That of 400 items is as good as known."""
    by_seed, by_item = (scipy_stats.zscore(np.arange(n), ddof=1) * n**0.5 for n in (seeds, 400))
    seen = scipy_stats.chi2.ppf((np.arange(100) + 0.5) / 100, seeds - 1) / (seeds - 1)
    for ratio in (1, 4, 12, 40, 150):
        grids = (np.add.outer(by_seed * (ratio * each) ** 0.5, by_item) for each in seen)
        reach = np.array([stats.mean(sample(grid, "seed", "item")).interval[1] for grid in grids])
        assert np.mean(2 * scipy_stats.norm.cdf(reach / (ratio + 1) ** 0.5) - 1) > 0.934


def nested(rights, items=200):
    labels = np.arange(len(rights) * items)
    outcomes = np.concatenate([tables.rate(right, items) for right in rights])
    return labelled(outcomes, seed=labels // items, item=labels)


def test_a_rate_over_seeds_gets_wilsons_interval_and_more_toward_a_half():
    rates = np.array([200, 200, 199, 180, 121]) / 200
    size = rates.mean() * (1 - rates.mean()) / scipy_stats.sem(rates) ** 2
    alpha = 2 * scipy_stats.norm.sf(scipy_stats.t.ppf(0.975, 4))
    oracle = proportion_confint(rates.mean() * size, size, alpha, method="wilson")
    low, high = stats.mean(nested([200, 200, 199, 180, 121])).interval
    assert high == pytest.approx(oracle[1]) and low < oracle[0]
    spread = scipy_stats.sem(rates) * (low * (1 - low) / (0.9 * 0.1)) ** 0.625
    assert (0.9 - low) / spread == pytest.approx(scipy_stats.t.ppf(0.975, 4))


def test_a_difference_of_rates_over_seeds_stays_within_one():
    found = stats.difference(nested([200, 200, 150]), nested([0, 0, 0]))
    oracle = scipy_stats.ttest_1samp([1, 1, 0.75], 0).confidence_interval()
    assert oracle.high > 1 and found.interval == pytest.approx((oracle.low, 1))


@pytest.mark.parametrize("yes_no", [False, True])
def test_items_nested_in_seeds_are_judged_on_seed_means(yes_no):
    values = np.random.default_rng(2).normal(size=(2, 4, 30))
    a, b = (values > 0) * 1.0 if yes_no else values
    units = {"seed": np.repeat(range(4), 30), "item": np.arange(120)}
    found = stats.difference(labelled(a.ravel(), **units), labelled(b.ravel(), **units))
    oracle = scipy_stats.ttest_rel(a.mean(1), b.mean(1)).confidence_interval()
    assert found.interval == pytest.approx(tuple(oracle))


def test_rates_that_agree_across_seeds_get_the_items_interval():
    one_seed = stats.difference(sample(np.ones(20), "item"), sample(np.zeros(20), "item"))
    three = stats.difference(*(sample(f((3, 20)), "seed", "item") for f in (np.ones, np.zeros)))
    assert three.interval == pytest.approx(one_seed.interval)
    assert three.interval[0] < 0.75


def test_no_interval_has_zero_width():
    base = np.array([0.1, 0.3, 0.2])
    shifted = stats.difference(sample(base + 0.01, "seed"), sample(base, "seed"))
    assert shifted.interval[0] < 0 < shifted.interval[1]
    flat = stats.difference(sample([0.9] * 3, "seed"), sample([0.5] * 3, "seed"))
    assert flat.interval == (None, None)
    assert flat.p_above(0) == 1


def test_draws_add_their_own_variance():
    rng = np.random.default_rng(3)
    ours, null = rng.normal(size=40), rng.normal(size=40)
    drawn = null + np.linspace(-3, 3, 19)[:, None]
    alone = stats.difference(sample(ours, "item"), sample(null, "item"))
    found = stats.difference(sample(ours, "item"), sample(drawn, "draw", "item"))
    added = np.linspace(-3, 3, 19).var(ddof=1) / 19
    assert found.variance_at(0) == pytest.approx(alone.variance_at(0) + added)


def test_an_arm_with_one_seed_is_as_noisy_as_one_seed_of_the_other():
    a, b = tables.crossed(np.random.default_rng(5), seeds=5)
    seeded, unseeded = sample(b[:1], "seed", "item"), sample(b[0], "item")
    one, none = (stats.difference(sample(a, "seed", "item"), each) for each in (seeded, unseeded))
    assert one.variance_at(0) == pytest.approx(none.variance_at(0) + a.mean(1).var(ddof=1))


def test_a_high_rate_over_many_seeds_is_covered_on_both_sides():
    rng = np.random.default_rng(6)
    outcomes = rng.random((400, 10, 50)) < rng.beta(4.5, 0.5, (400, 1, 50))
    low, high = np.array([stats.mean(sample(each, "seed", "item")).interval for each in outcomes]).T
    assert (low > 0.9).mean() <= 0.05 and (high < 0.9).mean() <= 0.05


def test_partly_shared_units_are_refused():
    with pytest.raises(stats.UnpairedError, match="seed '3'"):
        stats.difference(sample([1, 2, 3, 4], "seed"), sample([1, 2, 4], "seed"))


@pytest.mark.parametrize("count", [1, 4, 12])
def test_holm_agrees_with_statsmodels(count):
    p_values = (np.random.default_rng(count).random(count) ** 3).round(2)
    assert stats.holm(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


def test_the_share_of_a_gain_agrees_with_scipys_bootstrap():
    rng = np.random.default_rng(4)
    ours, own, base = (rng.normal(mean, 1, 300) for mean in (1, 2, 0))
    oracle = scipy_stats.bootstrap(
        (ours - base, own - base),
        lambda a, b, axis: a.mean(axis) / b.mean(axis),
        paired=True,
        method="percentile",
        random_state=0,
    ).confidence_interval
    share, *ends = stats.share_of_gain(*(sample(v, "item") for v in (ours, own, base)), "item")
    assert share == pytest.approx((ours - base).mean() / (own - base).mean())
    assert ends == pytest.approx(tuple(oracle), abs=0.01)


def test_a_share_is_undefined_without_a_gain_and_never_of_zero_width():
    nothing, half = sample(np.zeros(50), "item"), sample(tables.rate(25, 50), "item")
    assert stats.share_of_gain(half, nothing, nothing, "item") is None
    share, low, high = stats.share_of_gain(nothing, half, nothing, "item")
    assert low < share == 0 < high
