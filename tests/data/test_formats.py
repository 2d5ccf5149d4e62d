"""Tables and tasks come out of every format as they went in, and a large file is refused early."""

import datetime
import gzip
import json
import tracemalloc

import numpy as np
import openpyxl
import pandas as pd
import pytest

from nnassay import InputError
from nnassay.data import load_table, load_task, read_table, to_numbers

WRITERS = {
    "csv": lambda frame, path: frame.to_csv(path, index=False),
    "old.csv": lambda frame, path: frame.to_csv(path, index=False, lineterminator="\r"),
    "csv.gz": lambda frame, path: frame.to_csv(path),
    "tsv.bz2": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "jsonl.xz": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "records.json": lambda frame, path: frame.to_json(path, orient="records", indent=1),
    "columns.json": lambda frame, path: frame.to_json(path),
    "index.json": lambda frame, path: frame.to_json(path, orient="index"),
    "split.json": lambda frame, path: frame.to_json(path, orient="split"),
    "table.json": lambda frame, path: frame.to_json(path, orient="table"),
    "lists.json": lambda frame, path: path.write_text(json.dumps(frame.to_dict("list"))),
    "parquet": lambda frame, path: frame.to_parquet(path),
    "indexed.parquet": lambda frame, path: frame.set_index(frame.columns[0]).to_parquet(path),
    "xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "titled.xlsx": lambda frame, path: frame.to_excel(path, startrow=3, startcol=2),
}
ROWS = pd.DataFrame({"Arm": ["null", "NA", "007"], "Init seed": [0, 1, 2], "value": [1.234, 2, -5]})
PAIRS = [("NA", "null"), ("007", "1.50"), ('a "b",\nc', "São")]


def saved(folder, frame, form):
    WRITERS[form](frame, folder / f"t.{form}")
    return folder / f"t.{form}"


@pytest.mark.parametrize("form", WRITERS)
def test_a_table_in_any_format(tmp_path, form):
    table = read_table(saved(tmp_path, ROWS, form), ("arm", "value"), ("*_seed",))
    assert table.cells["arm"].tolist() == ["null", "NA", "007"]
    assert to_numbers(table, "init_seed").tolist() == [0, 1, 2]
    assert to_numbers(table, "value").tolist() == [1.234, 2, -5]


@pytest.mark.parametrize("form", [form for form in WRITERS if form != "index.json"])
def test_a_table_whose_names_are_not_known(tmp_path, form):
    cells = read_table(saved(tmp_path, ROWS, form), (), ("*",)).cells
    assert [name for name in cells if name != "index"] == ["arm", "init_seed", "value"]
    assert len(cells) == 3


@pytest.mark.parametrize("form", WRITERS)
def test_a_task_in_any_format(tmp_path, form):
    path = saved(tmp_path, pd.DataFrame(PAIRS, columns=["input", "output"]), form)
    assert load_task(path).items == load_task(PAIRS).items


def test_all_columns_keep_repeated_odd_and_nested_ones(tmp_path):
    (tmp_path / "t.csv").write_text(
        "Runs, March\n;Name;name;eval/acc [%];\n0;a;b;0,5;\n1;c;d;1,5;\n"
    )
    for required in ((), ("eval/acc [%]",)):
        table = read_table(tmp_path / "t.csv", required, ("*",))
        assert set(table.cells) == {"name", "name.1", "eval/acc_[%]"}
        assert to_numbers(table, "eval/acc_[%]").tolist() == [0.5, 1.5]
    (tmp_path / "t.csv").write_text(",self\n0,0.5\n1,0.7\n")
    assert list(read_table(tmp_path / "t.csv", (), ("*",)).cells) == ["self"]
    (tmp_path / "t.jsonl").write_text(f'{{"seed": {2**60 + 1}, "c": {{"k": [1]}}}}\n\n{{"c": 1}}')
    table = read_table(tmp_path / "t.jsonl", ("c",), ("*",))
    assert table.cells.iloc[0].tolist() == ['{"k": [1]}', 2**60 + 1]
    assert table.place(1).endswith("line 3")


def test_blanks_are_nan_on_request_and_words_never_are():
    table = load_table({"v": ["0,5", "", "NA", "-inf", None], "w": [*"1234", "oops"]}, "vw", ())
    np.testing.assert_array_equal(to_numbers(table, "v", blanks=True), [0.5, *[np.nan] * 4])
    with pytest.raises(InputError, match="row 4: the w is 'oops'"):
        to_numbers(table, "w", blanks=True)


def test_other_columns_show_whether_a_mark_groups_thousands(tmp_path):
    def widths(*others):
        lines = [f"{width}\t{other}" for width, other in zip(("1.024", "512"), others, strict=True)]
        (tmp_path / "t.tsv").write_text("\n".join(["width\tother", *lines]))
        return to_numbers(read_table(tmp_path / "t.tsv", ("width", "other")), "width").tolist()

    assert widths("0,5", "1.200,5") == [1024, 512]
    assert widths("0.5", "2") == widths("1,5", "a label") == [1.024, 512]
    with pytest.raises(InputError, match=r"line 2: '1.024' is ambiguous"):
        widths("0,5", "NA")


@pytest.mark.parametrize("cell", [1j, f"1e{'9' * 5000}%"], ids=["complex", "long exponent"])
def test_what_only_looks_like_a_number_is_refused(cell):
    with pytest.raises(InputError, match="not a finite number"):
        to_numbers(load_table({"v": [cell]}, "v", ()), "v")


def test_half_of_a_character_is_named_and_a_whole_one_is_read(tmp_path):
    path = tmp_path / "t.jsonl"
    path.write_text('{"v": "\\ud83d\\ude00"}\n')
    assert read_table(path, "v").cells["v"].tolist() == ["😀"]
    path.write_text('{"v": 1}\n{"v": ["\\ud83d"]}\n')
    with pytest.raises(InputError, match="line 2 holds half of a character"):
        read_table(path, "v")


def test_joined_files_and_bold_cells(tmp_path):
    (tmp_path / "t.csv").write_bytes("\ufeffv\r\n1\r\n\ufeffv\r\n2\r\n".encode())
    (tmp_path / "t.md").write_text("| v |\n|---|\n| 1 |\n| **2** |\n")
    for path in tmp_path.iterdir():
        assert to_numbers(read_table(path, "v"), "v").tolist() == [1, 2]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_has_true_numbers_and_several_sheets(tmp_path):
    rows = [["arm", "value"], ["a", 1.234], [], ["b", "0,5"]]
    path = workbook(tmp_path / "t.xlsx", notes=[["Read me"]], runs=rows)
    table = read_table(path, ("arm", "value"))
    assert to_numbers(table, "value", "comma").tolist() == [1.234, 0.5]
    assert table.place(1).endswith("sheet 'runs', row 4")
    with pytest.raises(InputError, match=r"'first' and in .*'second'"):
        read_table(workbook(path, first=rows, second=rows), ("arm", "value"))


def test_a_sheets_dates_are_words_and_its_errors_are_not(tmp_path):
    rows = [["input", "output"], [3, datetime.date(2020, 1, 2)], ["a_x000D_\nb", "c"]]
    path = workbook(tmp_path / "t.xlsx", words=rows)
    assert load_task(path).items == load_task([("3", "2020-01-02"), ("a\nb", "c")]).items
    with pytest.raises(InputError, match="row 4: the output is empty"):
        load_task(workbook(path, words=[*rows, ["a", "#N/A"]]))


@pytest.mark.parametrize("form", WRITERS)
@pytest.mark.parametrize("rows", [11, 300])
def test_rows_past_the_limit_are_refused(tmp_path, monkeypatch, form, rows):
    monkeypatch.setattr("nnassay.data._table.MAX_ROWS", 10)
    monkeypatch.setattr("nnassay.data._task_records.MAX_ITEMS", 10)
    path = saved(tmp_path, pd.DataFrame({"input": ["a"] * rows, "output": "b"}), form)
    if rows == 300:  # far past the limit, no text is decoded
        monkeypatch.delattr("nnassay.data._files._decoded")
        monkeypatch.delattr("nnassay.data._files._filled_rows")
    with pytest.raises(InputError, match="more than 10 rows"):
        read_table(path, ("input", "output"))
    with pytest.raises(InputError, match="more than 10 items"):
        load_task(path)


def test_json_is_counted_by_its_records_however_it_is_indented(tmp_path, monkeypatch):
    monkeypatch.setattr("nnassay.data._task_records.MAX_ITEMS", 10)
    records = [{"input": str(n), "output": "b"} for n in range(12)]
    (tmp_path / "t.json").write_text(json.dumps(records[:10], indent=0))
    assert len(load_task(tmp_path / "t.json").items) == 10
    (tmp_path / "t.jsonl").write_text("".join(f"  {json.dumps(each)}\n" for each in records))
    monkeypatch.delattr("nnassay.data._files._decoded")
    with pytest.raises(InputError, match="more than 10 items"):
        load_task(tmp_path / "t.jsonl")


def test_a_small_file_that_unpacks_past_the_limit_is_never_held(tmp_path, monkeypatch):
    for name in ("MAX_BYTES", "MAX_WORKBOOK_BYTES"):
        monkeypatch.setattr(f"nnassay.data._files.{name}", 2**22)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(bytes(2**24)))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="more than 4 MB"):
            load_task(tmp_path / "t.csv.gz")
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()
    repeated = pd.DataFrame({"input": ["a" * 5000] * 1000, "output": "b"})
    distinct = repeated.assign(input=repeated["input"] + repeated.index.astype(str))
    for frame, form in ((repeated, "parquet"), (distinct, "xlsx")):
        path = saved(tmp_path, frame, form)
        assert path.stat().st_size < 2**20
        with pytest.raises(InputError, match="more than 4 MB"):
            load_task(path)


@pytest.mark.parametrize("form", ["csv.gz", "tsv.bz2", "jsonl.xz", "parquet", "xlsx"])
def test_a_file_that_is_cut_short_is_named(tmp_path, form):
    path = saved(tmp_path, ROWS, form)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match=f"{path.name}.*Save it again"):
        read_table(path, ("arm", "value"))
