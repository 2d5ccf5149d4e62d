"""`nnassay.calibration`, against definitions, plain loops and simulated truths."""

import subprocess
import sys

import forecasts as plain
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import nnassay
from nnassay.stats import Clusters, agreement
from nnassay.verdicts import standard_errors_by

# Unbalanced: in the draws of an initialization, and in the initializations of a cell.
TABLE = plain.simulated(np.random.default_rng(0), ragged=True).query("init_seed < depth + 2")


def found(table=TABLE, predictor="good_gap", **options):
    findings = nnassay.calibration(table, **options).findings
    return {each.claim: each for each in findings if each.where == {"predictor": predictor}}


def test_the_jackknife_is_that_of_leaving_each_initialization_out():
    """Copying the rest of a cell m times, and other cells m - 1 times, gives the usual weights."""
    findings, whole = found(), plain.figures(TABLE, "good_gap")
    scales = {name: (np.log, np.exp) if "mae" in name else (np.arctanh, np.tanh) for name in whole}
    parts = []
    for _, cell in TABLE.groupby(plain.CELLS):
        m, others = cell["init_seed"].nunique(), TABLE.drop(cell.index)
        rests = (cell[cell["init_seed"] != seed] for seed in range(m))
        tables = (pd.concat([rest] * m + [others] * (m - 1), ignore_index=True) for rest in rests)
        replicates = pd.DataFrame([plain.figures(each, "good_gap") for each in tables])
        parts.append((m, {n: (m - 1) * scales[n][0](replicates[n]).var(ddof=0) for n in whole}))
    for name, (there, back) in scales.items():
        variance = sum(part[name] for _, part in parts)
        df = variance**2 / sum(part[name] ** 2 / (m - 1) for m, part in parts)
        ends = back(stats.t.interval(0.95, df, there(whole[name]), variance**0.5))
        each = findings[name]
        assert (each.verdict, each.n) == (None, 22)
        assert (each.estimate, each.low, each.high) == pytest.approx((whole[name], *ends))


def test_the_bootstrap_agrees_with_a_plain_loop():
    findings = found(interval="bootstrap")
    low, high = plain.bootstrap_loop(TABLE, ["good_gap"], 4000, seed=1)[:, 0]
    for name, *ends in zip(("mae", "relative-mae", "correlation"), low, high, strict=True):
        # At these counts an end's Monte Carlo error is about 1.3% of the interval's length.
        assert [findings[name].low, findings[name].high] == pytest.approx(
            ends, abs=0.04 * np.ptp(ends)
        )
    assert findings == found(interval="bootstrap") != found(interval="bootstrap", bootstrap_seed=1)
    assert findings["beats-baseline"] == found()["beats-baseline"]


def test_the_jackknife_covers_with_four_initializations_a_cell():
    rng, covered = np.random.default_rng(0), []
    truth = plain.figures(plain.simulated(rng, inits=4000), "good_gap")
    tables = [plain.simulated(rng) for _ in range(400)]
    cells = tables[0].groupby(plain.CELLS).ngroup().to_numpy()
    clusters = Clusters(cells, tables[0]["init_seed"].to_numpy(), "seed")
    for table in tables:
        gaps = table["good_gap"].to_numpy(), table["empirical_gap"].to_numpy()
        for name in ("mae", "correlation"):
            figure = getattr(agreement, name)(*gaps)
            low, high = map(figure.unscaled, clusters.jackknife(figure).interval)
            covered.append(low <= truth[name] <= high)
    assert 0.93 <= np.mean(covered) <= 0.975


def test_a_pooled_correlation_that_is_all_depth_shows_within_cells():
    noise = np.random.default_rng(0).normal(0, 0.01, len(TABLE))
    deep = TABLE.assign(empirical_gap=TABLE["empirical_gap"] + TABLE["depth"])
    findings = found(deep.assign(good_gap=TABLE["depth"] + noise))
    assert findings["correlation"].low > 0.95
    assert findings["within-correlation"].low < 0 < findings["within-correlation"].high


@pytest.mark.parametrize(
    ("share", "verdict"), [(0.3, "supported"), (1, "inconclusive"), (3, "refuted")]
)
def test_beating_the_baseline(share, verdict):
    y = TABLE["empirical_gap"]
    table = TABLE.assign(good_gap=y + share * (TABLE["good_gap"] - y))
    finding = found(table.rename(columns={"baseline_gap": "old_gap"}), baseline="Old_Gap")
    errors = [plain.figures(table, column)["mae"] for column in ("good_gap", "baseline_gap")]
    assert finding["beats-baseline"].verdict == verdict
    assert finding["beats-baseline"].method == "stratified jackknife over seeds, on the log scale"
    assert finding["beats-baseline"].estimate == pytest.approx(errors[0] / errors[1])


@pytest.mark.parametrize("interval", ["jackknife", "bootstrap"])
@pytest.mark.parametrize(
    ("change", "claim", "defined", "reason"),
    [
        (lambda t: t.assign(good_gap=0.1), "correlation", False, "'good_gap' is constant"),
        (
            lambda t: t.assign(empirical_gap=0.1),
            "correlation",
            False,
            "'empirical_gap' is constant",
        ),
        (lambda t: t.assign(good_gap=t["depth"] / 7), "within-correlation", False, "each cell"),
        (
            lambda t: t.assign(empirical_gap=t["empirical_gap"] - 0.52),
            "relative-mae",
            False,
            "zero",
        ),
        (lambda t: t.assign(baseline_gap=t["empirical_gap"]), "beats-baseline", False, "no error"),
        (
            lambda t: t.query("depth > 1 or init_seed == 0"),
            "mae",
            True,
            "'depth 1, width 32' has one",
        ),
        (lambda t: t.assign(good_gap=t["empirical_gap"]), "mae", True, "is 0, with no interval"),
        (lambda t: t.assign(good_gap=3 * t["empirical_gap"]), "correlation", True, "no interval"),
        (lambda t: t.head(1), "mae", True, "has one seed"),
    ],
)
def test_what_cannot_be_had_is_said(change, claim, defined, reason, interval):
    findings = found(change(TABLE), interval=interval, bootstrap_samples=200)
    assert (findings[claim].estimate is not None, findings[claim].low) == (defined, None)
    assert reason in findings[claim].reason
    numbers = [v for f in findings.values() for v in (f.estimate, f.low, f.high) if v is not None]
    assert np.isfinite(numbers).all()


@pytest.mark.parametrize("size", [30, 1e90])
def test_a_rare_blow_up_is_warned_of(size):
    assert "Beware" not in found()["mae"].reason
    table = TABLE.assign(good_gap=TABLE["good_gap"].mask(TABLE.index == 5, size))
    assert "blows up in 1 of" in found(table)["mae"].reason


def retyped(text):
    header, *rows = text.splitlines()
    return "\r\n".join(
        [
            "\ufeffForecasts, March",
            "",
            header.title().replace("_", " "),
            *rows[:9],
            header,
            *rows[9:],
        ]
    )


@pytest.mark.parametrize(
    "saved",
    [
        lambda t: t.to_csv(sep=";", decimal=",", index=False),
        lambda t: t.iloc[::-1, ::-1].assign(comment="a, b").to_csv(sep="\t"),
        lambda t: t.astype(float).to_csv(index=False, quoting=1),
        lambda t: t.assign(init_seed=t["init_seed"] + 2**62).to_csv(index=False),
        lambda t: retyped(t.to_csv(index=False)),
    ],
)
def test_a_file_as_people_save_it(saved, tmp_path):
    (tmp_path / "rows.csv").write_text(saved(TABLE), "utf-8", newline="")
    assert found(tmp_path / "rows.csv", interval="bootstrap") == found(interval="bootstrap")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("depth,width,seed,empirical_gap,a_gap\n1,2,0,1,1", "no column 'init_seed'"),
        ("depth,width,init_seed,empirical_gap,a\n1,2,0,1,1", "0 predictors"),
        ("depth,width,init_seed,empirical_gap,a_gap,A_gap\n1,2,0,1,1,1", "two columns named"),
        ("{}\n1,2,0,1,1\n1,2,1,,1", "line 3: the empirical_gap is empty"),
        ("{}\n1,2,0,1,n/a", "line 2: the a_gap is 'n/a'"),
        ("{}\n1,2,0,1,inf", "line 2: the a_gap is 'inf'"),
        ("{}\n1,2,0,1,1e300", "line 2: .* diverged"),
        ("{}\n1,wide,0,1,1", "line 2: the width is 'wide'"),
        ("{}\n1.5,2,0,1,1", "line 2: the depth is 1.5"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(text, message, tmp_path):
    (tmp_path / "rows.csv").write_text(text.format("depth,width,init_seed,empirical_gap,a_gap"))
    with pytest.raises(nnassay.InputError, match=message):
        nnassay.calibration(tmp_path / "rows.csv")


def test_standard_errors_are_over_initializations_within_strata():
    rows = pd.DataFrame({"depth": 1, "stratum": [*"aaabb"], "seed": [0, 0, 1, 0, 1]})
    (mean,) = standard_errors_by(
        rows.assign(value=[0, 2, 7, 10, 18]), ["depth"], "seed"
    ).itertuples()
    assert (mean.estimate, mean.high - mean.estimate) == ((4 + 14) / 2, np.hypot(3, 4) / 2)


@pytest.mark.usefixtures("figures")
def test_the_command_draws_one_depth_and_five_widths_without_torch(tmp_path):
    table = plain.simulated(np.random.default_rng(0), depths=[2], widths=range(1, 6))
    table.rename(columns={"good_gap": r"$\bad&_gap"}).to_csv(tmp_path / "rows.csv")
    script = "import sys, nnassay.cli as c; sys.modules['torch'] = None; c.main()"
    words = ["calibration", "rows.csv", "--out", "run", "--require", "beats-baseline"]
    done = subprocess.run([sys.executable, "-c", script, *words], cwd=tmp_path, capture_output=True)
    assert (done.returncode, done.stderr) == (1, b"")
    latex = (tmp_path / "run/tables/finite_time_metrics_ci.tex").read_text()
    assert r"\$\textbackslash{}bad\&\_gap & " in latex
    assert (tmp_path / "run/figures/finite_time_calibration.pdf").exists()
    assert (
        nnassay.load(tmp_path / "run").findings
        == nnassay.calibration(tmp_path / "rows.csv").findings
    )
