"""Each shape of input gives what the long table gives, and no structure is passed over."""

import numpy as np
import pandas as pd
import pytest
import tables
from scipy.stats import ttest_ind, ttest_rel

import nnassay

OURS, BASE = np.random.default_rng(0).normal([[0.5], [0]], size=(2, 12))
LONG = tables.two_arms((OURS, BASE), ("item",))
PAIRED = tuple(ttest_rel(OURS, BASE).confidence_interval())


def ends(rows, **keywords):
    (finding,) = nnassay.compare(rows, **keywords).findings
    return pytest.approx((finding.low, finding.high))


def test_flags_name_the_columns_and_what_was_read_comes_first(command, tmp_path):
    rows = LONG.drop(columns="role").set_axis(["Model Name", "qid", "eval/acc"], axis=1)
    rows.to_csv(tmp_path / "rows.csv", index=False)
    flags = ["--arm", "model name", "--value", "eval/acc", "--item", "qid", "--baseline", "base"]
    status, said, _ = command("compare", tmp_path / "rows.csv", *flags, "--out", tmp_path / "run")
    assert status == 0 and said.splitlines()[:3] == [
        "Read 24 rows: metric eval/acc; stratum all",
        "  ours (treatment): 12 items",
        "  base (baseline): 12 items",
    ]
    (finding,) = nnassay.load(tmp_path / "run").findings
    assert (finding.low, finding.high) == pytest.approx(PAIRED)


@pytest.mark.parametrize("more", [{}, {"item": range(12)}, {"seed": range(12)}, {"third": -OURS}])
def test_a_column_for_each_arm_pairs_by_row(more):
    wide = pd.DataFrame({"old": BASE, "new": OURS} | more)
    assert ends(wide, baseline="old", treatment="new") == PAIRED


def test_a_file_a_folder_or_a_frame_for_each_arm_pairs_by_label(tmp_path):
    frames = {
        "base": pd.DataFrame({"id": range(12), "score": BASE}),
        "ours": pd.DataFrame({"id": range(12), "score": OURS})[::-1],
    }
    for name, rows in frames.items():
        (tmp_path / name / ".ipynb_checkpoints").mkdir(parents=True)
        for place in (f"{name}/rows.jsonl", f"{name}/.ipynb_checkpoints/rows.jsonl"):
            rows.to_json(tmp_path / place, orient="records", lines=True, double_precision=15)
    named = {"item": "id", "value": "score"}
    for given_as in (frames, *([tmp_path / a / end for a in frames] for end in ("", "rows.jsonl"))):
        (finding,) = nnassay.compare(given_as, **named).findings
        assert finding.where["arm"] == "ours" and (finding.low, finding.high) == pytest.approx(
            PAIRED
        )
    assert ends(tmp_path, arm="file", baseline="base/rows", **named) == PAIRED
    with pytest.raises(nnassay.InputError, match=r"'id' has labels that recur.*--item id"):
        nnassay.compare(frames, value="score")


def test_the_files_of_a_folder_are_named_before_they_count(tmp_path):
    grids = dict(zip(("ours", "base"), tables.crossed(np.random.default_rng(0)), strict=True))
    for name, grid in grids.items():
        (tmp_path / name).mkdir()
        for seed, values in enumerate(grid):
            pd.Series(values, name="value").rename_axis("item").to_csv(
                tmp_path / f"{name}/{seed}.csv"
            )
    folders = [tmp_path / "base", tmp_path / "ours"]
    with pytest.raises(nnassay.InputError, match="--seed file"):
        nnassay.compare(folders)
    long = nnassay.compare(tables.two_arms([*grids.values()], ("seed", "item"))).findings[0]
    assert ends(folders, seed="file") == (long.low, long.high)


@pytest.mark.parametrize("form", ["json", "columns.json", "jsonl", "parquet", "csv.gz", "xlsx"])
def test_the_usual_formats(tmp_path, form):
    path = tmp_path / f"rows.{form}"
    {
        "json": lambda: LONG.to_json(path, orient="records"),
        "columns.json": lambda: LONG.to_json(path),
        "jsonl": lambda: LONG.to_json(path, orient="records", lines=True),
        "parquet": lambda: LONG.to_parquet(path),
        "csv.gz": lambda: LONG.to_csv(path),
        "xlsx": lambda: LONG.to_excel(path),
    }[form]()
    assert ends(path) == PAIRED


def test_an_export_of_runs_with_a_crash(tmp_path):
    runs = LONG.rename(columns={"arm": "method", "item": "seed", "value": "test/loss"}).assign(
        Name=[f"run-{n}" for n in range(24)], State="finished", Runtime=np.arange(24) % 5, Notes="-"
    )
    runs = runs.drop(columns="role")
    named = {"arm": "method", "value": "test/loss", "baseline": "base"}
    assert ends(runs, **named) == PAIRED
    unpaired = tuple(ttest_ind(OURS, BASE, equal_var=False).confidence_interval())
    assert ends(runs, ignore=["seed", "Runtime"], **named) == unpaired
    runs.loc[3, ["State", "test/loss"]] = "crashed", None
    runs.to_csv(tmp_path / "runs.csv", index=False, quoting=1)
    with pytest.raises(nnassay.InputError, match=r"line 5.*--missing worst"):
        nnassay.compare(tmp_path / "runs.csv", **named)
    filled = np.where(np.arange(12) == 3, max(*OURS, *BASE), OURS)
    worst = nnassay.compare(tmp_path / "runs.csv", missing="worst", lower_is_better=True, **named)
    assert worst.findings[0].high == pytest.approx(ttest_rel(filled, BASE).confidence_interval()[1])


BARE = LONG.drop(columns="item")
PLACE = np.tile(range(12), 2)


@pytest.mark.parametrize(
    ("rows", "column"),
    [
        (BARE.assign(run=PLACE), "run"),
        (BARE.assign(repeat=PLACE), "repeat"),
        (BARE.assign(epoch=PLACE), "epoch"),
        (BARE.assign(global_step=range(24)), "global_step"),
        (BARE.assign(name=np.arange(24) // 4), "name"),
        (LONG.assign(patient=PLACE // 3), "patient"),
        (LONG.assign(job=np.arange(24) // 4), "job"),
        (LONG.assign(cluster=PLACE // 2, hospital=PLACE // 6), "hospital"),
        (BARE.assign(seed=PLACE, checkpoint=np.arange(24) // 6), "checkpoint"),
        (LONG.assign(item=PLACE // 2, sample=PLACE % 2), "sample"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_column_that_shapes_the_design_is_asked_about(rows, column):
    with pytest.raises(nnassay.InputError, match=rf"column '{column}'.*--repeat {column}"):
        nnassay.compare(rows)


@pytest.mark.parametrize(
    "more",
    [
        {"lr": 0.1},
        {"id": range(24)},
        {"text": PLACE * 7},
        {"error": ["timeout"] * 5 + [None] * 19},
        {"answer": [*"AABBCCDDAABB", *"ABCD" * 3]},
    ],
)
def test_any_other_column_changes_nothing(more):
    result = nnassay.compare(LONG.assign(**more))
    assert result.findings == nnassay.compare(LONG).findings and next(iter(more)) in result.notes[0]


def test_a_named_column_is_used():
    assert ends(BARE.assign(run=PLACE), seed="run") == PAIRED
    assert ends(LONG.assign(patient=PLACE // 3), ignore="patient") == PAIRED
    (steps,) = nnassay.compare(BARE.assign(epoch=PLACE), repeat="epoch").findings
    assert (steps.verdict, steps.low) == ("inconclusive", None) and "one run" in steps.reason


@pytest.mark.parametrize("seed", range(5))
def test_any_number_of_repeats_counts_as_their_mean(seed):
    rng = np.random.default_rng(seed)
    rows = LONG.loc[LONG.index.repeat(rng.integers(1, 5, 24))]
    noise = pd.Series(rng.normal(size=len(rows)), rows.index)
    noise = noise.to_numpy() - noise.groupby(level=0).transform("mean").to_numpy()
    rows = rows.assign(value=rows["value"] + noise, k=rows.groupby(level=0).cumcount().to_numpy())
    assert ends(rows.sample(frac=1, random_state=0), repeat="k") == PAIRED


def test_items_numbered_afresh_in_each_cluster():
    named = nnassay.compare(LONG.assign(cluster=PLACE // 3)).findings[0]
    assert ends(LONG.assign(cluster=PLACE // 3, item=PLACE % 3), nested=True) == (
        named.low,
        named.high,
    )
    by_cluster = ttest_rel(*(own.reshape(4, 3).mean(axis=1) for own in (OURS, BASE)))
    assert (named.low, named.high) == pytest.approx(tuple(by_cluster.confidence_interval()))


@pytest.mark.parametrize("unit", ["item", "seed"])
@pytest.mark.parametrize("form", ["{}.0", "{:03}", "{}e0", "+{}"])
def test_equal_numbers_are_one_label(unit, form):
    labels = [*map(form.format, range(12)), *map(str, range(12))]
    assert ends(BARE.assign(**{unit: labels})) == PAIRED


def test_an_item_may_be_called_total():
    assert ends(BARE.assign(item=[*"abcdefghijk", "total"] * 2)) == PAIRED


def test_numbered_sections_stay_apart():
    assert ends(BARE.assign(item=[f"1.{n + 1}" for n in PLACE])) == PAIRED


def test_rows_of_another_split_do_not_pass_for_test_rows():
    assert "'train'" in nnassay.compare(LONG.assign(split="train")).notes[0]
    with pytest.raises(nnassay.InputError, match="train and val"):
        nnassay.compare(tables.table(LONG.assign(split="train"), LONG.assign(split="val")))


def test_flags_that_override_the_role_column_say_so():
    result = nnassay.compare(LONG, baseline="ours")
    assert result.findings[0].where["arm"] == "base" and "'role'" in result.notes[0]


@pytest.mark.parametrize(
    ("rows", "keywords", "message"),
    [
        (LONG, {"baseline": "bsae"}, "no arm 'bsae'. Use one of 'ours', 'base'"),
        (LONG, {"baseline": "base", "treatment": "base"}, "two roles"),
        (LONG, {"cluster": "passage"}, "no column 'passage'"),
        (LONG, {"seed": "item", "cluster": "item"}, "two flags"),
        (LONG.assign(passage=None), {"cluster": "passage"}, "'passage' is empty throughout"),
        (LONG.assign(cluster=np.arange(24) // 3), {}, "item '0' in different clusters"),
        (BARE.assign(seed=[*range(11), "Mean"] * 2), {}, "row 11: the seed 'Mean'"),
        (LONG.assign(stratum=["a", "avg"] * 12), {"overall": True}, "the stratum 'avg'"),
        (
            {"id": ["a", "b", "c", "Total"], "old": [1, 0, 1, 2], "new": [1, 1, 1, 3]},
            {"baseline": "old", "treatment": "new"},
            "row 3 holds the total",
        ),
        (LONG, {"metric": "acc"}, "no metric 'acc'"),
        (LONG, {"claim": "no-worse"}, "needs a margin"),
        (LONG, {"claim": "equivalent", "margin": -1}, "needs a margin above 0"),
        (LONG, {"margin": 1e200}, "margin cannot be 1e"),
        (LONG.assign(value=PLACE % 2), {"claim": "no-worse", "margin": 1}, "use --margin 0.01"),
        (LONG.assign(value=PLACE % 2), {"margin": -2}, "use --margin -0.02"),
        (LONG.assign(value=10.0 ** (25 * PLACE)), {}, "row 5: the value 1e.125 is too large"),
        (LONG, {"ignore": "itme"}, "no column 'itme' to ignore. Use one of .*'item'"),
        (LONG, {"ignore": "arm"}, "'arm' is in use"),
        (LONG, {"lower": "loss"}, "no metric 'loss'"),
        (LONG, {"lower": "value", "higher": "value"}, "one direction"),
        (LONG, {"claim": "same"}, "'equivalent'"),
        (LONG, {"overall": True}, "--stratum"),
        (LONG, {"weights": "size"}, "Add --overall"),
        (LONG, {"clusters": "item"}, "Use cluster"),
        (LONG, {"margin": LONG}, "one list"),
        (LONG[["item", "value"]], {"baseline": "value"}, "--treatment COL"),
        ([LONG[["value"]], LONG[["item", "value"]]], {}, "has no column 'item'"),
        (["rows.csv", "./rows.csv"], {}, "given twice"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_mistake_gets_its_cause(rows, keywords, message):
    with pytest.raises(nnassay.InputError, match=message):
        nnassay.compare(rows, **keywords)


def test_runs_beside_clusters_are_not_passed_over():
    rows = pd.DataFrame(
        {"arm": arm, "role": role, "run": run, "item": f"{run}-{i}", "cluster": i // 2}
        for arm, role in (("ours", "treatment"), ("base", "baseline"))
        for run in range(3)
        for i in range(12)
    )
    with pytest.raises(nnassay.InputError, match="'run'"):
        nnassay.compare(rows.assign(value=np.sin(np.arange(72))))


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("train/epoch", np.arange(1, 13) / 4),
        ("step", np.arange(1, 13) / 4),
        ("lr", np.repeat([0.1, 0.01, 0.001, 0.5], [2, 2, 3, 5])),
        ("temperature", np.tile([0, 0.5, 1, 1.5], 3)),
        ("dropout", [0.1, 0.2, 0.2, 0.1, 0.1, 0.1, 0.2, 0.1, 0.1, 0.2, 0.1, 0.1]),
    ],
)
def test_a_wide_tables_steps_and_settings_are_not_taken_for_another_arm(column, values):
    wide = pd.DataFrame({"base": BASE, "ours": OURS, "third": OURS.round(1)})
    assert "third" in nnassay.compare(wide, baseline="base", treatment="ours").notes[0]
    with pytest.raises(nnassay.InputError, match=f"'{column}'"):
        nnassay.compare(wide.assign(**{column: values}), baseline="base", treatment="ours")
