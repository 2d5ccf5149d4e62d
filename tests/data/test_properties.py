"""Seeded properties of every reader."""

import contextlib
import csv
import gzip
import io
import json
import struct

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from nnassay import InputError
from nnassay.data import (
    Table,
    _fields,
    _files,
    _json,
    _numbers,
    _table,
    load_data_set,
    load_task,
    read_table,
    to_numbers,
)

CELLS = st.text('ab ,;"\n=é0', min_size=1).map(str.strip).filter(bool)
NUMBERS = st.one_of(
    st.floats().map(repr),
    st.builds("{:.{}f}".format, st.floats(-2000, 2000), st.sampled_from([0, 2, 3, 3])),
)


def delimited(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


def outcome(read, *arguments):
    try:
        return read(*arguments).tolist()
    except InputError as error:
        return str(error)


@given(
    st.lists(NUMBERS, min_size=1, max_size=3),
    st.sampled_from(".,"),
    st.sampled_from(",;"),
    st.sampled_from([None, "point", "comma"]),
)
@settings(max_examples=100)
def test_arrow_reads_numbers_as_the_plain_parser_does(cells, mark, separator, decimal):
    table = Table(pd.DataFrame({"v": [c.replace(".", mark) for c in cells]}), "t", separator)
    fast = outcome(to_numbers, table, "v", decimal)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_numbers, "_plain_numbers", lambda *_: None)
        assert fast == outcome(to_numbers, table, "v", decimal)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=8), st.integers(1, 9))
def test_batches_change_no_cell_or_line_number(tmp_path_factory, rows, batch):
    rows = [[cell.replace("\n", "_") for cell in row] for row in rows]
    path = tmp_path_factory.mktemp("t") / "t.csv"
    path.write_text(delimited([("x", "y"), *rows, ("X", "Y"), *rows]), encoding="utf-8")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_table, "_CELLS_A_BATCH", batch)
        cells = read_table(path, ("x", "y")).cells
    assert cells.to_numpy().tolist() == rows * 2
    assert list(cells.index) == [n for n in range(2, 2 * len(rows) + 3) if n != len(rows) + 2]


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_the_quick_count_takes_no_blank_or_quoted_line_for_a_row(rows, separator):
    text = delimited([*rows, ("", ""), (), *[("a", "b")] * 100], separator).encode()
    assert not _files.has_more_rows(text, len(rows))
    assert _files.has_more_rows(text + b"a,b\n" * (len(rows) + 1), len(rows))


def longest(value):
    inner = list(value.values()) if isinstance(value, dict) else value
    return max([len(inner), *map(longest, inner)]) if isinstance(inner, list) else 0


@given(
    st.recursive(
        st.text('a,[]{}"\\', max_size=4) | st.integers(0, 9),
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(CELLS, inner, max_size=3),
        max_leaves=10,
    )
)
def test_the_quick_count_of_json_finds_the_longest_list(value):
    held = json.dumps({"rows": [value, [[]]] * 3}, indent=0).encode()
    most = max(6, longest(value))
    assert not _json.has_longer_list(held, most)
    assert _json.has_longer_list(held, 5)


NAMES = st.sampled_from([*sorted(_fields.KNOWN_NAMES), "role", "content", "columns", "data", "A"])
VALUES = st.recursive(
    st.sampled_from([None, True, 0, 1, 1.5, "", "a", "user", "assistant", "[1, 2]", "input"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)
FIELDS = "input output,question choices answer,messages,prompt chosen rejected,text context"
RECORDS = st.sampled_from(FIELDS.split(",")).flatmap(
    lambda names: st.fixed_dictionaries(dict.fromkeys(names.split(), VALUES))
)


@given(VALUES | RECORDS | st.lists(RECORDS, max_size=2))
@settings(max_examples=100)
def test_any_json_is_read_or_refused(tmp_path_factory, held):
    path = tmp_path_factory.getbasetemp() / "any.json"
    path.write_text(json.dumps(held))
    for read in (load_task, lambda path: to_numbers(read_table(path, ["input"], ["*"]), "input")):
        with contextlib.suppress(InputError):
            read(path)


def saved(save, *arguments, **options):
    held = io.BytesIO()
    save(held, *arguments, **options)
    return held.getvalue()


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def data_sets(x, y):
    """The files of grey images `x` in each format. The first is the one to harm."""
    labels = {"train-labels-idx1-ubyte": idx(y)}
    pngs = [saved(Image.fromarray(image).save, "PNG") for image in x]
    return {
        "npz": {"set.npz": saved(np.savez_compressed, x=x, y=y)},
        "idx": {"train-images-idx3-ubyte": idx(x)} | labels,
        "gz": {"train-images-idx3-ubyte.gz": gzip.compress(idx(x), mtime=0)} | labels,
        "png": {f"{label}/{n}.png": pngs[n] for n, label in enumerate(y)},
    }


def written(home, files):
    """The path to give a reader."""
    for name, content in files.items():
        (home / name).parent.mkdir(exist_ok=True)
        (home / name).write_bytes(content)
    return home if len(files) > 1 else home / name


@given(arrays(np.uint8, array_shapes(min_dims=3, max_dims=3, min_side=2, max_side=5)))
@settings(max_examples=15)
def test_every_format_gives_the_images_that_were_written(tmp_path_factory, x):
    y = (np.arange(len(x)) > 0).astype(np.uint8)
    for files in data_sets(x, y).values():
        read = load_data_set(written(tmp_path_factory.mktemp("d"), files)).train
        assert np.array_equal(read.x[:, 0], x) and np.array_equal(read.y, y)


def numbers(path):
    return to_numbers(read_table(path, ("arm", "value")), "value")


PAIRS = [("go", "went"), ("see, look", "saw"), ("é", '"a"')]
CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": [{"text": "b"}]}]
GREY = np.arange(32, dtype=np.uint8).reshape(2, 4, 4)
READERS = {
    "table": (numbers, {"t.csv": b'arm;value\n"a;b";0,5\nc;1e-3\nd;85%\n'}),
    "task": (load_task, {"t.csv": delimited([("input", "output"), *PAIRS]).encode()}),
    "bare task": (load_task, {"t.csv": delimited(PAIRS).encode()}),
    "parquet": (numbers, {"t.parquet": saved(pd.DataFrame({"arm": ["a"], "value": 1}).to_parquet)}),
    "gzip": (load_task, {"t.csv.gz": gzip.compress(delimited(PAIRS).encode(), mtime=0)}),
    "json table": (
        numbers,
        {"t.json": b'{"rows": [{"arm": ["a"], "value": 1.5}, {"value": "2"}]}'},
    ),
    "choices": (
        load_task,
        {"t.csv": b"prompt,classes,answer\na,\"['b', 'c']\",1\nd,\"[1,2]\",0\n"},
    ),
    "chat": (load_task, {"t.jsonl": json.dumps({"messages": CHAT}).encode()}),
    "json": (load_task, {"t.json": json.dumps([{"input": "a", "output": ["b"]}, *PAIRS]).encode()}),
} | {form: (load_data_set, files) for form, files in data_sets(GREY, np.uint8([0, 1])).items()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", READERS)
def test_a_harmed_file_is_read_or_refused_and_never_crashes(tmp_path, form):
    read, files = READERS[form]
    path, rng = written(tmp_path, files), np.random.default_rng(0)
    read(path)
    name, whole = next(iter(files.items()))
    for at in range(0, len(whole), 1 + len(whole) // 400):
        changed = whole[:at] + rng.bytes(1) + whole[at + 1 :]
        (tmp_path / name).write_bytes(whole[:at] if at % 4 == 0 else changed)
        with contextlib.suppress(InputError):
            read(path)
