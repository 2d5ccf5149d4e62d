import numpy as np
import pandas as pd
import pytest
import tables
from hypothesis import given, settings
from hypothesis import strategies as st

import nnassay

ROWS = tables.table(
    tables.arm("ours", "treatment", [0.81, 0.845, 0.79, 1.234], ("seed",)),
    tables.arm("theirs", "baseline", [0.7, 0.75, 0.71, 0.72], ("seed",)),
    tables.arm("sham", "null", [0.5, 0.52, 0.49, 0.6], ("seed",)),
)
CLEAN = ROWS.to_csv(index=False, lineterminator="\n")
HEADER, BODY = CLEAN.split("\n", 1)
SAVED = {
    "bom and crlf": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old mac lines": CLEAN.replace("\n", "\r"),
    "semicolons with decimal commas": ROWS.to_csv(index=False, sep=";", decimal=","),
    "semicolons with points": ROWS.to_csv(index=False, sep=";"),
    "quoted decimal commas": ROWS.to_csv(index=False, decimal=","),
    "tabs": ROWS.to_csv(index=False, sep="\t"),
    "tabs with decimal commas": ROWS.to_csv(index=False, sep="\t", decimal=","),
    "capitals": HEADER.upper() + "\n" + BODY.replace("null", "NULL").replace("base", "Base"),
    "spaces": CLEAN.replace(",", " , "),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,\n"),
    "title": "Results, final; 2026\n\n" + CLEAN,
    "sep line": "sep=;\n" + ROWS.to_csv(index=False, sep=";"),
    "index column": ROWS.to_csv(),
    "empty columns": CLEAN.replace("\n", ",,\n"),
    "other order": ROWS.iloc[::-1, ::-1].to_csv(index=False),
    "float seeds": ROWS.astype({"seed": float}).to_csv(index=False),
    "percent": ROWS.assign(value=[f"{100 * v:.1f}%" for v in ROWS["value"]]).to_csv(index=False),
    "joined files": ROWS[:4].to_csv(index=False) + ROWS[4:].to_csv(index=False),
}


FINDINGS = nnassay.compare(ROWS).findings


def findings(tmp_path, text, **options):
    (tmp_path / "rows.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return nnassay.compare(tmp_path / "rows.csv", **options).findings


@pytest.mark.parametrize("form", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_result(tmp_path, form):
    assert findings(tmp_path, SAVED[form]) == FINDINGS


@settings(max_examples=15)
@given(st.integers(0, 2**32), st.sampled_from([",.", ";,", ";.", "\t.", "\t,"]), st.integers(-9, 9))
def test_any_numbers_survive_any_dialect(tmp_path_factory, seed, marks, power):
    rows = ROWS.assign(value=np.random.default_rng(seed).normal(size=12) * 10.0**power)
    text = rows.to_csv(index=False, sep=marks[0], decimal=marks[1])
    assert findings(tmp_path_factory.mktemp("t"), text) == nnassay.compare(rows).findings


def test_a_mark_that_could_be_either_is_refused_until_it_is_named(tmp_path):
    rows = ROWS.assign(value=1001 + np.arange(12) ** 2)
    text = rows.assign(value=[f"{v:,}" for v in rows["value"]]).to_csv(index=False)
    with pytest.raises(nnassay.InputError, match=r"line 2: '1,001' is ambiguous.*--decimal"):
        findings(tmp_path, text)
    assert findings(tmp_path, text, decimal="point") == nnassay.compare(rows).findings


def test_yes_and_no_are_rates(tmp_path):
    rows = tables.two_arms(tables.yes_no(np.random.default_rng(0)), ("item",))
    text = rows.assign(value=rows["value"].map({1: "Yes", 0: "FALSE"})).to_csv(index=False)
    assert findings(tmp_path, text) == nnassay.compare(rows).findings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        (HEADER, "no rows"),
        (CLEAN.replace("role", "kind"), "no column 'role'"),
        (CLEAN.replace("seed", "Value"), "two columns named 'value'"),
        (CLEAN.replace("0.845", "oops"), "line 3: the value is 'oops'"),
        (CLEAN.replace("0.845", "NaN"), "line 3: the value is 'NaN'"),
        (CLEAN.replace("0.845", ""), "line 3: the value is empty"),
        (CLEAN.replace("0.845", "0,845"), "line 3 has 5 cells"),
        (CLEAN.replace("0.845", "0,845").replace("\n", ",,\n"), "line 3 has"),
        (CLEAN.replace("0.845", '"0,845"'), "line 3: .*one decimal mark"),
        (SAVED["semicolons with decimal commas"].replace("1,234", "1.234"), "line 5: .*ambiguous"),
        (SAVED["percent"].replace("84.5%", "84.5"), "line 3: .*no % sign"),
        (CLEAN.replace("baseline", "control"), "line 6: 'control' is no role"),
        (CLEAN.replace("treatment,1", "null,1"), "line 3: the arm 'ours' has a second role"),
        (CLEAN.replace("treatment,1", "treatment,0"), "line 3: a duplicate row"),
        (CLEAN.replace("treatment,1", "treatment,"), "line 3: the seed is empty"),
        (CLEAN.replace("treatment,1", "treatment,9"), "do not pair up: .* seed '1'"),
        (CLEAN.replace("treatment", "positive"), "No arm has the role treatment"),
        (ROWS[:4].to_csv(index=False), "No arm has the role baseline or null"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_table_gets_its_cause(tmp_path, text, message):
    with pytest.raises(nnassay.InputError, match=message):
        findings(tmp_path, text)


def test_a_role_that_pandas_read_as_missing_is_explained(tmp_path):
    (tmp_path / "rows.csv").write_text(CLEAN)
    with pytest.raises(nnassay.InputError, match="keep_default_na"):
        nnassay.compare(pd.read_csv(tmp_path / "rows.csv"))


def test_the_users_frame_is_left_alone_and_its_index_does_not_matter():
    rows = ROWS.set_axis([7] * 12).rename(columns=str.upper)
    before = rows.copy()
    assert nnassay.compare(rows).findings == nnassay.compare(ROWS).findings
    pd.testing.assert_frame_equal(rows, before)


def test_an_accent_typed_two_ways_is_one_name():
    rows = ROWS.assign(stratum=["é", "e\u0301"] * 6)
    assert nnassay.compare(rows).findings == nnassay.compare(ROWS.assign(stratum="é")).findings


def test_units_in_the_index_are_units():
    assert (
        nnassay.compare(ROWS.set_index(["arm", "seed"])).findings == nnassay.compare(ROWS).findings
    )


def test_controls_that_do_not_pair_with_each_other_get_a_message():
    values = np.random.default_rng(0).normal(size=(5, 9))
    rows = tables.table(
        tables.arm("ours", "treatment", values[0]),
        tables.arm("base", "baseline", values, ("seed", "item")),
        tables.arm("sham", "null", values[:3], ("seed", "item")),
    )
    with pytest.raises(nnassay.InputError, match="'sham' and 'base' do not pair up"):
        nnassay.compare(rows)


def test_strata_metrics_and_splits_are_never_pooled():
    flipped = ROWS.assign(value=-ROWS["value"])
    for column, other in (("stratum", "b"), ("metric", "b")):
        rows = tables.table(ROWS.assign(**{column: "a"}), flipped.assign(**{column: other}))
        first, second = nnassay.compare(rows).findings
        assert first.estimate > 0 > second.estimate and second.where[column] == other
    result = nnassay.compare(tables.table(ROWS.assign(split="test"), flipped.assign(split="val")))
    assert result.findings == nnassay.compare(ROWS).findings
    assert "12 of 24" in result.notes[0]


def test_a_stratum_without_a_control_is_invalid():
    rows = tables.table(ROWS.assign(stratum="a"), ROWS[:8].assign(stratum="b"))
    assert nnassay.compare(rows).findings[1].verdict == "invalid"
