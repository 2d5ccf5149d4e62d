"""The rules by which a contrast is judged, each on a planted table."""

import numpy as np
import pytest
from scipy.stats import binom, ttest_1samp
from tables import arm, rate, table

import nnassay
from nnassay.stats._estimate import Estimate, Student
from nnassay.verdicts import Claim, judge

BASE = arm("base", "baseline", rate(0, 100))


def ours(right, name="ours", **columns):
    return arm(name, "treatment", rate(right, 100), **columns)


def draws(*rights):
    return arm("sham", "null", [rate(right, 100) for right in rights], ("draw", "item"))


def only(*arms, margin=0.1, **options):
    (finding,) = nnassay.compare(table(*arms), margin, **options).findings
    return finding


@pytest.mark.parametrize(
    ("right", "verdict"), [(40, "supported"), (11, "inconclusive"), (1, "refuted")]
)
def test_the_interval_is_held_against_the_margin(right, verdict):
    finding = only(ours(right), BASE)
    assert finding.verdict == verdict
    assert (finding.estimate, finding.n) == (pytest.approx(right / 100), 100)
    assert (finding.low > 0.1, finding.high < 0.1) == (verdict == "supported", verdict == "refuted")


def test_no_effect_is_not_refuted_at_a_margin_of_zero():
    assert only(ours(0), BASE, margin=0).verdict == "inconclusive"


def test_a_fresh_run_of_the_size_that_is_advised_has_80_percent_power():
    total = int(only(ours(14), BASE).reason.split("a fresh run of about ")[1].split()[0])
    # With no loss, the score test is Wilson's, and its exact power is a binomial tail.
    needed = total * 0.1 + 1.959964 * (total * 0.1 * 0.9) ** 0.5
    assert binom.sf(needed, total, 0.14) == pytest.approx(0.8, abs=0.03)


def test_the_closest_control_is_reported_and_a_leak_is_named():
    finding = only(ours(90), BASE, arm("intercept", "null", rate(89, 100)))
    assert (finding.verdict, finding.estimate) == ("refuted", pytest.approx(0.01))
    assert "leak" in finding.reason and "'intercept'" in finding.reason


def test_a_null_that_leads_by_a_sliver_of_the_margin_is_no_leak():
    sliver = arm("sham", "null", np.eye(100)[:19], ("draw", "item"))
    assert "leak" in only(ours(60), BASE, sliver, margin=0).reason
    assert "leak" not in only(ours(60), BASE, sliver).reason


def test_the_closest_control_is_the_nearest_and_not_the_noisiest():
    finding = only(ours(100), arm("near", "baseline", rate(50, 100)), draws(*[0] * 12, *[90] * 7))
    assert (finding.verdict, finding.estimate) == ("supported", pytest.approx(0.5))


def test_refuting_is_corrected_for_the_number_of_controls():
    nulls = [arm(f"null {i}", "null", rate(0, 100)) for i in range(9)]
    assert only(ours(4), BASE).verdict == "refuted"
    corrected = only(ours(4), BASE, *nulls)
    assert corrected.verdict == "inconclusive"
    # At 0.025 / 10, ((2.807 * 0.3 + 0.8416 * 0.196) / 0.06) ** 2 = 281.7.
    assert "about 282 items" in corrected.reason


@pytest.mark.parametrize(
    ("rights", "verdict"),
    [
        ([0] * 19, "supported"),
        ([0], "inconclusive"),
        ([0] * 18, "inconclusive"),
        ([0] * 18 + [60], "inconclusive"),
        ([0] * 18 + [59], "supported"),
        ([0] * 38 + [70] * 2, "supported"),
        ([0] * 37 + [70] * 3, "inconclusive"),
    ],
)
def test_a_treatment_must_outrank_enough_draws(rights, verdict):
    finding = only(ours(60), BASE, draws(*rights))
    assert finding.low > 0.1
    assert finding.verdict == verdict


def test_a_failed_positive_control_makes_the_claim_invalid():
    assert only(ours(60), BASE, arm("known", "positive", rate(2, 100))).verdict == "invalid"
    assert only(ours(60), BASE, arm("known", "positive", rate(50, 100))).verdict == "supported"


def test_a_diagnostic_is_never_a_control_whatever_its_name():
    assert only(ours(60), BASE, arm("null", "diagnostic", rate(99, 100))).verdict == "supported"


def test_holm_runs_within_a_stratum_and_not_across():
    assert only(ours(17), BASE).verdict == "supported"
    family = nnassay.compare(table(ours(17), ours(10, "b"), ours(10, "c"), BASE), 0.1).findings
    assert family[-1].verdict == "inconclusive" and "Holm" in family[-1].reason
    strata = [
        rows.assign(stratum=name)
        for name, right in (("a", 17), ("b", 10), ("c", 10))
        for rows in (ours(right), BASE)
    ]
    assert nnassay.compare(table(*strata), 0.1).findings[0].verdict == "supported"


def test_lower_can_be_better():
    worse = arm("base", "baseline", rate(60, 100))
    finding = only(ours(10), worse, lower_is_better=True)
    assert (finding.verdict, finding.estimate) == ("supported", pytest.approx(-0.5))
    assert only(ours(10), worse).verdict == "refuted"


def test_one_model_holds_for_that_checkpoint_only():
    assert "checkpoint" in only(ours(60), BASE).reason


def test_a_single_row_settles_nothing():
    finding = only(arm("ours", "treatment", [5, 6, 7], ("seed",)), arm("b", "baseline", [0.2], ()))
    assert (finding.verdict, finding.low) == ("inconclusive", None)


def judged(rows, *claims):
    evidence = nnassay.compare(table(rows, BASE)).evidence
    shared = {"name": "claim", "arm": "ours", "metric": "value"}
    return judge([Claim(**shared | claim) for claim in claims], evidence).findings


@pytest.mark.parametrize(
    ("claim", "verdict"),
    [
        ({"kind": "threshold", "margin": 0.4}, "supported"),
        ({"kind": "threshold", "margin": 0.55}, "inconclusive"),
        ({"kind": "threshold", "margin": 0.4, "direction": "below"}, "refuted"),
        ({"kind": "exact", "margin": 1.0}, "supported"),
        ({"kind": "exact", "margin": 0.5}, "refuted"),
        ({"kind": "exact", "margin": 0.5, "quantile": 0.3}, "supported"),
        ({"kind": "exact", "margin": 0.5, "quantile": 0.5}, "refuted"),
        ({"kind": "estimate"}, None),
        ({"kind": "threshold", "arm": "absent"}, "invalid"),
    ],
)
def test_the_other_kinds_of_claim(claim, verdict):
    assert judged(ours(60), claim)[0].verdict == verdict


@pytest.mark.filterwarnings("ignore:.*encountered:RuntimeWarning")
@pytest.mark.parametrize("size", [1e200, 1.7e308])
@pytest.mark.parametrize(
    ("direction", "baselines"), [("above", ()), ("below", ("base",)), ("within", ("low", "base"))]
)
def test_values_that_overflow_settle_nothing(size, direction, baselines):
    values = {"ours": [size, size / 2, -size], "base": [-size, 0, size], "low": [0, 1, 2]}
    arms = (arm(name, "baseline", own, ("seed",), draw=None) for name, own in values.items())
    kind = "contrast" if baselines else "threshold"
    own = {"kind": kind, "direction": direction, "baselines": baselines, "units": ("seed",)}
    claim = Claim(name="c", arm="ours", metric="m", margin=1, **own)
    judgement = judge([claim], table(*arms).assign(metric="m"))
    assert judgement.findings[0].verdict == "inconclusive"
    assert all(each.p == each.p_holm == 1 for each in judgement.comparisons)


@pytest.mark.parametrize(
    ("value", "variance", "df"), [(np.nan, 1, 4), (9, np.nan, 4), (9, 1, np.nan)]
)
def test_a_p_value_is_never_nan(value, variance, df):
    found = Estimate(value, 5, "seed", "t interval", lambda _: variance, Student(df))
    assert found.p_above(0) == found.p_below(0) == 1


def test_the_log_scale_gives_the_geometric_mean_and_its_t_interval():
    norms = np.array([2e-9, 8e-9, 5e-8, 1e-8])
    shared = {"name": "claim", "arm": "ours", "metric": "norm", "units": ("seed",)}
    claim = Claim(kind="threshold", margin=1e-7, scale="log", **shared)
    rows = arm("ours", "treatment", norms, ("seed",), metric="norm", draw=None)
    (finding,) = judge([claim], rows).findings
    ends = np.exp(ttest_1samp(np.log(norms), 0).confidence_interval())
    assert finding.verdict == "refuted"
    assert (finding.low, finding.high) == pytest.approx(ends)
    assert finding.figures == f"9.46e-09 [{ends[0]:.3g}, {ends[1]:.3g}]"
    assert judge([claim], rows.assign(value=[0, 1, 2, 3])).findings[0].verdict == "invalid"


@pytest.mark.parametrize(
    ("values", "notes", "verdict", "reason"),
    [
        ([0.5, 3], ["fine", "too far"], "refuted", "Too far."),
        ([np.inf, None], ["too far", "a kink"], "invalid", "is not a finite number."),
        ([None, None], ["a kink", "a pole"], "inconclusive", "A kink."),
        ([0.5, None], ["fine", "a kink"], "inconclusive", "A kink."),
        ([3, None], ["too far", "a kink"], "refuted", "Too far."),
        ([0.5, None], ["fine", None], "invalid", "is not a finite number."),
    ],
)
def test_an_exact_check_is_explained_by_its_rows(values, notes, verdict, reason):
    rows = arm("ours", "treatment", values, metric="error", note=notes, seed=None, draw=None)
    claim = Claim(name="claim", kind="exact", arm="ours", metric="error", margin=1)
    (finding,) = judge([claim], rows).findings
    assert finding.verdict == verdict and finding.reason.endswith(reason)


def test_a_failed_preflight_is_invalid_and_not_refuted():
    check = Claim(name="check", kind="exact", arm="ours", metric="value", failure="it moved")
    (finding,) = judged(ours(1), {"kind": "threshold", "margin": 0.5, "preflights": [check]})
    assert finding.verdict == "invalid" and "it moved" in finding.reason


def test_exploratory_claims_are_marked_and_cost_the_primary_nothing():
    contrast = {"kind": "contrast", "baselines": ["base"], "margin": 0.1}
    other = contrast | {"margin": 0.2, "primary": False}
    primary, exploratory, _ = judged(ours(17), contrast, other, other)
    assert primary.verdict == "supported" and "exploratory" in exploratory.reason


def test_a_preflight_with_no_wording_gives_its_own_reason_even_where_rows_are_lost():
    rows = arm("ours", "treatment", [1, None], note=["it diverged", None], seed=None, draw=None)
    rows["metric"] = ["fault", "loss"]
    shared = {"name": "claim", "arm": "ours"}
    check = Claim(kind="exact", metric="fault", **shared)
    claim = Claim(kind="threshold", metric="loss", preflights=[check], **shared)
    assert judge([claim], rows).findings[0].reason == "Nothing can be said, because it diverged."


def test_log_mean_is_the_arithmetic_mean_with_the_delta_method():
    sizes = np.random.default_rng(0).lognormal(-9, 2, 200)
    rows = arm("ours", "treatment", sizes, ("item",), seed=None, draw=None, metric="norm")
    claim = Claim(name="claim", kind="estimate", arm="ours", metric="norm", scale="log-mean")
    (finding,) = judge([claim], rows).findings
    ends = np.array(ttest_1samp(sizes / sizes.mean() - 1, 0).confidence_interval())
    assert finding.estimate == pytest.approx(sizes.mean())
    assert (finding.low, finding.high) == pytest.approx(sizes.mean() * np.exp(ends))


@pytest.mark.parametrize(
    ("seeds", "margin", "verdict"),
    [(6, 2, "supported"), (6, 4, "refuted"), (5, 2, "inconclusive"), (6, 3, "inconclusive")],
)
def test_a_threshold_takes_the_sign_test_where_all_units_agree(seeds, margin, verdict):
    rows = arm("ours", "treatment", [3.0] * seeds, ("seed",), metric="m", item=None, draw=None)
    claim = Claim(name="claim", kind="threshold", arm="ours", metric="m", margin=margin)
    (finding,) = judge([claim], rows).findings
    assert (finding.verdict, finding.low) == (verdict, None)


@pytest.mark.parametrize(
    ("margin", "bar", "verdict"),
    [
        (0.1, 0.4, "supported"),
        (0.1, 0.55, "inconclusive"),
        (0.1, 0.9, "refuted"),
        (0.55, 0.9, "refuted"),
        (0.9, 0.4, "refuted"),
    ],
)
def test_a_condition_must_hold_as_well(margin, bar, verdict):
    own = {"name": "c", "kind": "threshold", "arm": "ours", "metric": "value"}
    claim = {"margin": margin, "conditions": [Claim(margin=bar, failure="it is low", **own)]}
    (finding,) = judged(ours(60), own | claim)
    assert finding.verdict == verdict
    ending = "but it is low (measured: 0.60 [0.50, 0.69])."
    assert finding.reason.lower().endswith(ending) == (bar > 0.4)


def test_the_warning_of_a_leak_can_be_turned_off():
    rows = table(ours(90), arm("sham", "null", rate(50, 100)))
    claim = {"kind": "contrast", "baselines": ["base"], "nulls": ["sham"]}
    warned, quiet = judged(rows, claim, claim | {"leak_warning": False})
    assert "leak" in warned.reason and "leak" not in quiet.reason


def test_a_stored_claim_keeps_the_edition_of_the_rules_that_judged_it():
    """The figures are those that the first release gave."""
    grid = np.add.outer([0, 0.3, 0.4], np.arange(12) / 6 - 0.8)
    rows = arm("ours", "treatment", grid, ("seed", "item"), metric="m", draw=None)
    held = {"name": "c", "kind": "threshold", "arm": "ours", "metric": "m"}
    old, new = judge([Claim.stored(held), Claim(**held | {"name": "d"})], rows).findings
    assert old.low == pytest.approx(-0.139049552) and "more items would settle it" in old.reason
    assert new.low < old.low and "Cochran" in new.method and "Satterthwaite" in old.method
    assert Claim.stored(Claim(**held).model_dump()).rules == 2
