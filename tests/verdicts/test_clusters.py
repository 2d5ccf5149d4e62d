"""Items that share a cluster, in any assay's evidence."""

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats
from tables import arm

from nnassay import InputError
from nnassay.verdicts import Claim, judge

SIZES = [1, 2, 3, 5, 9, 20]
GROUPS = np.repeat(range(len(SIZES)), SIZES)


def judged(ours, base, clusters, units=("item",), **claim):
    rows = pd.concat([arm("ours", "treatment", ours, units), arm("base", "baseline", base, units)])
    rows = rows.reindex(columns=["arm", "role", "seed", "draw", "item", "value"]).assign(metric="m")
    if clusters is not None:
        rows["cluster"] = pd.array(clusters, dtype="string")[rows["item"].astype(int)]
    shared = {"name": "c", "kind": "contrast", "arm": "ours", "metric": "m", "baselines": ["base"]}
    return judge([Claim(**shared | claim)], rows).findings[0]


def names(groups):
    return [f"passage {each}" for each in groups]


def matrix_cr2(y, groups):
    """Bell and McCaffrey's variance and degrees of freedom, by their general matrix formulas."""
    rest = np.eye(len(y)) - 1 / len(y)
    columns = []
    for own in (groups == each for each in np.unique(groups)):
        adjusted = linalg.inv(linalg.sqrtm(rest[np.ix_(own, own)]).real)
        columns.append(rest[:, own] @ adjusted.sum(axis=1) / len(y))
    g = np.stack(columns, axis=1)
    roots = linalg.eigvalsh(g.T @ g)
    return ((y @ g) ** 2).sum(), roots.sum() ** 2 / (roots**2).sum()


def test_unequal_clusters_get_cr2_with_bell_and_mccaffreys_freedom():
    rng = np.random.default_rng(0)
    base = rng.normal(size=len(GROUPS))
    gain = rng.normal(size=len(SIZES))[GROUPS] + rng.normal(size=len(GROUPS))
    variance, df = matrix_cr2(gain, GROUPS)
    found = judged(base + gain, base, names(GROUPS))
    assert (found.low, found.high) == pytest.approx(
        stats.t.interval(0.95, df, gain.mean(), variance**0.5)
    )
    assert found.n == 6 and "6 clusters" in found.reason and "CR2" in found.method


@pytest.mark.parametrize(("shape", "units"), [((), ()), ((5,), ("seed",)), ((19,), ("draw",))])
def test_copies_of_an_item_in_its_cluster_add_nothing(shape, units):
    ours, base = np.random.default_rng(1).normal(size=(2, *shape, 12)) + np.arange(12)
    ours += np.arange(12) / 5
    copies = np.repeat(range(12), 4)
    plain = judged(ours, base, None, (*units, "item"))
    copied = judged(ours[..., copies], base[..., copies], names(copies), (*units, "item"))
    assert (copied.low, copied.high, copied.n) == pytest.approx((plain.low, plain.high, plain.n))


def test_an_item_with_no_cluster_stands_alone():
    ours, base = np.random.default_rng(2).normal(size=(2, 8))
    assert judged(ours, base, [None] * 8) == judged(ours, base, None)
    some, named = (judged(ours, base, own) for own in (["a", "a", *[None] * 6], list("aabcdefg")))
    assert (some.low, some.n) == pytest.approx((named.low, 7))


def test_one_lucky_cluster_of_right_answers_is_no_support():
    ours, base = (GROUPS == 5) * 1.0, np.zeros(len(GROUPS))
    assert judged(ours, base, None).verdict == "supported"
    assert judged(ours, base, names(GROUPS)).verdict == "inconclusive"


@pytest.mark.parametrize("lost", [0, 1, 2])
def test_copies_of_right_answers_make_a_rare_loss_no_less_likely(lost):
    """The clusters' variance is near 0 here, and says little of a loss that was not seen."""
    ours, base, copies = (np.arange(50) >= lost) * 1.0, np.ones(50), np.repeat(range(50), 4)
    plain = judged(ours, base, None, margin=-0.06)
    copied = judged(ours[copies], base[copies], names(copies), margin=-0.06)
    assert copied.low == pytest.approx(plain.low, rel=0.015)
    assert (copied.verdict, copied.n) == ("inconclusive", 50) and "design effect" in copied.method


def test_one_cluster_gives_no_interval():
    found = judged(np.arange(5.0) + 9, np.zeros(5), ["a"] * 5)
    assert (found.verdict, found.low) == ("inconclusive", None) and "one cluster" in found.reason


def test_an_item_in_two_clusters_is_refused():
    rows = arm("ours", "treatment", np.eye(2), ("seed", "item"), metric="m", draw=None)
    with pytest.raises(InputError, match="two clusters"):
        claim = Claim(name="c", kind="estimate", arm="ours", metric="m")
        judge([claim], rows.assign(cluster=list("aabb")))


def test_a_caveat_ends_the_reason():
    assert judged([2, 3, 5], [0, 0, 0], None, caveat="Take care.").reason.endswith(". Take care.")


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_in_any_arm_is_invalid(bad):
    assert judged([2, 3, bad], [0, 0, 0], None).verdict == "invalid"
    assert judged([2, 3, 4], [0, 0, bad], names([0, 0, 1])).verdict == "invalid"
