import csv
import hashlib
import io
import json

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnassay import InputError
from nnassay.data import bank_tasks, load_task, split_task

PAIRS = [("NA", "null"), ("007", "1.50"), ("big", "large"), ("big", "huge"), ("São", "a, b")]
EXPECTED = {"007": ("1.50",), "NA": ("null",), "São": ("a, b",), "big": ("huge", "large")}
OBJECTS = [{"input": x, "output": y} for x, y in PAIRS]


def delimited(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue()


NAMED = [("input", "output"), *PAIRS]
PIPED = "".join(f"| {x} | {y} |\n" for x, y in PAIRS)
SAVED = {
    "clean.csv": delimited(NAMED),
    "bom.csv": "\ufeff" + delimited(NAMED),
    "semicolons.csv": delimited(NAMED, ";"),
    "tabs.tsv": delimited(NAMED, "\t"),
    "tabs.csv": delimited(NAMED, "\t"),
    "capitals.csv": delimited([(" Input", "OUTPUT "), *PAIRS]),
    "blanks.csv": "\n,\n" + delimited(NAMED).replace("\r\n", "\n\n,\n"),
    "title.csv": "Synonyms, second try\n\n" + delimited(NAMED),
    "swapped.csv": delimited([(y, "note", x) for x, y in NAMED]),
    "bare.csv": delimited(PAIRS),
    "bare.tsv": delimited(PAIRS, "\t"),
    "bare semicolons.csv": delimited(PAIRS, ";"),
    "bare with title.csv": "Synonyms\n" + delimited(PAIRS),
    "other header.csv": delimited([("Word", "Synonym"), *PAIRS]),
    "half a header.csv": delimited([("Twin", "Input"), *(pair[::-1] for pair in PAIRS)]),
    "title and other header.csv": "Synonyms, March\n" + delimited([("word", "synonym"), *PAIRS]),
    "pandas.json": pd.DataFrame(OBJECTS).to_json(),
    "decomposed accents.csv": delimited(NAMED).replace("ã", "a\u0303"),
    "objects.json": "\ufeff" + json.dumps(OBJECTS, indent=1),
    "capitals.JSON": json.dumps([{"Input": x, "OUTPUT": y, "id": 1} for x, y in PAIRS]),
    "numbers.json": json.dumps(OBJECTS).replace('"1.50"', "1.50"),
    "lists.json": json.dumps(PAIRS),
    "wrapped.json": json.dumps({"name": "synonyms", "examples": OBJECTS}),
    "mapping.json": json.dumps(EXPECTED),
    "columns.json": json.dumps({"input": [x for x, _ in PAIRS], "output": [y for _, y in PAIRS]}),
    "target.json": json.dumps({"canary": "x", "examples": OBJECTS}).replace("output", "target"),
    "relation.json": json.dumps(
        {"templates": ["{} is"], "samples": [{"subject": x, "object": y} for x, y in PAIRS]}
    ),
    "described.json": json.dumps({"input": "a word", "output": "its like", "examples": OBJECTS}),
    "tagged.json": json.dumps({"tags": ["a"]} | pd.DataFrame(OBJECTS).to_dict("list")),
    "unnamed.txt": "| Left | Right |\n|---|---|\n" + PIPED,
    "nested.json": json.dumps({"data": {"rows": OBJECTS}}),
    "with a header.json": json.dumps(NAMED),
    **{
        f"pandas {orient}.json": pd.DataFrame(OBJECTS).to_json(orient=orient)
        for orient in ("split", "index", "table")
    },
    "lines.txt": "\n".join(map(json.dumps, OBJECTS)),
    "tabs.txt": delimited(PAIRS, "\t"),
    "commas.txt": delimited(PAIRS),
    "old line ends.csv": delimited(NAMED).replace("\n", ""),
    "quoted by R.tsv": "".join(f'"{x}"\t"{y}"\n' for x, y in NAMED),
    "metadata.csv": "Author:,me\n" + delimited(NAMED),
    "bare with a long title.csv": "Synonyms, second try\n\n" + delimited(PAIRS),
    "questions.csv": delimited([("Answer", "Question"), *(pair[::-1] for pair in PAIRS)]),
    "target first.csv": delimited([("target", "source"), *(pair[::-1] for pair in PAIRS)]),
    "joined.jsonl": "".join(f"\ufeff{json.dumps(each)}\n" for each in OBJECTS),
    "code.md": "|input|output|\n|-|-|\n" + "".join(f"|`{x}`|**{y}**|\n" for x, y in PAIRS),
    "labels.csv": delimited([("text", "label"), *PAIRS]),
    "table.md": "# Words\n\n| **Input** | Output |\n|:--|--:|\n" + PIPED + "\nThe end.",
    "unnamed.md": "| Left | Right |\n|---|---|\n" + PIPED,
    "fenced.csv": f"```csv\n{delimited(NAMED)}```\n",
    "table.txt": "| input | output |\n| --- | --- |\n" + PIPED,
    "lines.jsonl": "\n\n".join(map(json.dumps, OBJECTS)),
}


def read(folder, name, text):
    (folder / name).write_bytes(text.encode())
    return load_task(folder / name)


@pytest.mark.parametrize("name", SAVED)
def test_a_task_as_people_save_it_gives_the_clean_result(tmp_path, name):
    task = read(tmp_path, name, SAVED[name])
    assert {item.input: item.outputs for item in task.items} == EXPECTED
    assert task.digest == load_task(PAIRS).digest


def test_reading_a_first_row_as_a_pair_is_never_silent(tmp_path):
    assert (
        "('NA', 'null') was read as a pair" in read(tmp_path, "t.csv", SAVED["bare.csv"]).notes[0]
    )


@pytest.mark.parametrize("header", [[], [("input", "output")], [("word", "antonym")]])
@pytest.mark.parametrize("odd", [("input", "output"), ("output", "input")])
def test_input_and_output_can_be_a_pair_of_antonyms(tmp_path, header, odd):
    pairs = [*PAIRS, odd, ("up", "down")]
    assert read(tmp_path, "t.csv", delimited(header + pairs)).items == load_task(pairs).items


@pytest.mark.parametrize("above", [1, 3])
@pytest.mark.parametrize(
    "odd", [("output", "input"), ("question", "answer"), ("positive", "negative")]
)
def test_a_pair_near_the_top_that_reads_like_a_header_is_a_pair(tmp_path, above, odd):
    pairs = [*PAIRS[:above], odd, ("up", "down")]
    assert read(tmp_path, "t.csv", delimited(pairs)).items == load_task(pairs).items


@pytest.mark.parametrize("odd", [("output", "input"), ("positive", "negative"), ("text", "texts")])
def test_json_pairs_whose_words_are_names_of_fields(tmp_path, odd):
    pairs = [odd, ("hot", "cold"), ("up", "down")]
    for held in (pairs, dict(pairs)):
        assert read(tmp_path, "t.json", json.dumps(held)).items == load_task(pairs).items


@pytest.mark.parametrize(
    ("name", "text", "pairs"),
    [
        ("t.tsv", 'input\toutput\n"Stop," he said\tx\n', {'"Stop," he said': "x"}),
        ("t.tsv", 'input\toutput\n"Stop"\tx\n', {'"Stop"': "x"}),
        ("t.tsv", '"Go\tx\non"\ty\n', {'"Go': "x", 'on"': "y"}),
        ("t.tsv", 'input\toutput\n"""Stop"""\tx\n', {'"Stop"': "x"}),
        ("t.csv", 'input,output\n"Now I sing.\nThen, I",sang\n', {"Now I sing.\nThen, I": "sang"}),
        ("t.csv", 'input,output\n"Hi, you\nthere",x\n', {"Hi, you\nthere": "x"}),
        ("t.csv", 'input,output\n "a, b" , "one\ntwo"\n', {"a, b": "one\ntwo"}),
        ("t.csv", "input,output\n" + "a" * 200_000 + ",b", {"a" * 200_000: "b"}),
        ("t.md", '|input|output|\n|-|-|\n|"a" \\| b|c|', {'"a" | b': "c"}),
        ("t.jsonl", '{"input": "go", "output": "went"}\n', {"go": "went"}),
        ("t.jsonl", '["go", "went"]\n', {"go": "went"}),
        ("t.json", '{"question": "go", "answer": ["went"]}', {"go": "went"}),
        (
            "t.json",
            '{"input": "output", "output": "input"}',
            {"input": "output", "output": "input"},
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_quotes_long_cells_and_lone_records_give_what_was_meant(tmp_path, name, text, pairs):
    assert read(tmp_path, name, text).items == load_task(list(pairs.items())).items


def test_a_task_of_plain_pairs_hashes_as_its_pairs_alone():
    """Stored runs derive their seeds from this."""
    held = json.dumps([[[given, list(outputs)] for given, outputs in EXPECTED.items()]])
    assert load_task(PAIRS).digest == hashlib.sha256(held.encode()).hexdigest()


@pytest.mark.parametrize("columns", [["Input", "Output"], ["word", "synonym"]])
def test_a_frame_is_a_task(columns):
    assert load_task(pd.DataFrame(PAIRS, columns=columns)).items == load_task(PAIRS).items


def test_other_containers_are_tasks():
    frame = pd.DataFrame(OBJECTS)
    for held in (dict(frame), frame.set_index("input")["output"], pa.table(frame)):
        assert load_task(held).items == load_task(PAIRS).items


WORDS = st.text("ab ,;\t\"'é0", min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(WORDS, WORDS), min_size=1), st.sampled_from(",;\t"))
def test_any_words_survive_any_separator(tmp_path_factory, pairs, separator):
    text = delimited([("input", "output"), *pairs], separator)
    assert read(tmp_path_factory.mktemp("t"), "t.csv", text).items == load_task(pairs).items


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "input,result,note\na,b,c\n", "no column 'output'.*'result', 'note'.*--field"),
        ("t.csv", "input\na\nb\n", "no column 'output'"),
        ("t.csv", "input,output\na,b\nc,\n", "line 3: the output is empty"),
        ("t.csv", 'input,output\na,"b\nc,d\n', "line 2: .*never closed"),
        ("t.csv", "a,b\nc\ne,f\ng,h\n", "line 2 has 1"),
        ("t.csv", 'input,output\n"a,b\nc,d\ne",f\n', "line 2: .*never closed"),
        ("t.csv", "1,5;2\n3;4,5\n", "ambiguous"),
        ("t.json", '[{"input": "a"}]', "no field 'output'; its fields are 'input'"),
        ("t.json", '[{"input": "a", "output": null}]', "entry 1: the output is empty"),
        ("t.jsonl", '{"input": "a", "output": "b"}\n{"input"', "line 2 is not valid JSON"),
        ("t.csv", "input,output\n", "is empty"),
        ("t.csv", 'input,output\n"Stop" he said,speech\n', "line 2: .*text follows it"),
        ("t.csv", 'input,output\na,"b\nc,d\ne,"f\n', "line 2: .*never closed"),
        ("t.csv", 'input,output\nbig,"\nhuge,"\n', "line 2: .*never closed"),
        ("t.csv", "hot,cold\ninput,output\nup,down\n", "line 2 could be the header"),
        ("t.csv", "a,b,\nc,,d\ne,f,\n", "line 2 .*same columns"),
        ("t.csv", "input,output,Input\na,b,c\n", "two columns named 'input'"),
        ("t.csv", "question,answer,response\na,b,c\n", "'answer', 'response'.*--field output="),
        ("t.json", '{"big": "large", "big": "huge"}', "'big' more than once"),
        ("t.jsonl", '["a", "b"]\n{"input": "a", "input": "b"}', "line 2: .*more than once"),
        ("t.json", '[{"input": "a", "Input": "b", "output": "c"}]', "entry 1: .*one name"),
        ("t.json", '{"verb": ["go", "see"], "past": ["went", "saw"]}', "'verb', 'past'.*--field"),
        ("t.json", '{"en": ["a", "b", "c"], "fr": ["d", "e", "f"]}', "'en', 'fr'.*--field"),
        ("t.json", '{"en": {"0": "a"}, "fr": {"0": "d"}}', "'en', 'fr'.*--field"),
        ("t.json", '{"input": ["a", "b"], "output": ["c"]}', "unequal lengths"),
        ("t.jsonl", '{"en": "one", "fr": "un"}', "'en', 'fr'.*--field"),
        ("t.json", '{"train": [["a", "b"]], "test": [["c", "d"]]}', "'train', 'test'"),
        ("t.json", '[["\\ud83d", "b"]]', "entry 1: .*surrogate"),
        ("t.json", "[" * 100_000, "nested too deeply"),
        ("t.md", "|a|b|\n|-|-|\n|c|d|\n\n|x|y|\n|-|-|\n|e|f|\n", "line 1 and in .*line 5"),
        ("t.csv.gz", "input,output\n", "Cannot unpack"),
        ("t.csv", "classes,answer_index\n[1],0\n", "no column 'input'"),
        ("t.md", "|input|output|\n|-|-|\n|a|b|c\n", "line 3 has 3 cells"),
        ("t.csv", "input,output\na\0,b\n", "line 2 has a NUL"),
        ("t.json", '{"question": "a", "answer": "b", "cat": "c"}', "one record .* or 3 pairs"),
        ("t.json", '[["a", "b"],]', "line 1 is not valid JSON.*no comma before"),
        ("t.csv", "PK\x03\x04", "is a workbook or is compressed"),
        ("t.csv", '"input","output"\n"1","a","b"\n', "line 2 has 3 cells.*row.names"),
        ("t.xls", "x", "not read"),
        ("t.json", "3", "holds no items"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_task_gets_its_cause(tmp_path, name, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, name, text)


def split(task, seed=0, shots=10):
    return split_task(task, shots=shots, max_select=50, max_test=100, seed=seed)


@pytest.mark.parametrize(
    ("name", "tests"), [("morph", 100), ("antonym", 100), ("add-three", 100), ("capital", 92)]
)
def test_built_in_tasks_are_large_enough_and_leave_a_bank(name, tests):
    task = load_task(name)
    assert len(split(task).test) == tests
    assert sum(not other.shares_pairs_with(task) for other in bank_tasks()) >= 12


@given(st.integers(0, 1000), st.integers(26, 400), st.integers(0, 26))
def test_splits_are_disjoint_and_keep_relatives_together(seed, size, reversed_count):
    pairs = [(f"a{i}", f"b{i}") for i in range(size)]
    pairs += [(y, x) for x, y in pairs[:reversed_count]] + [("A0", "c")]
    task = load_task(pairs)
    parts = split(task, seed)
    families = [{item.input[1:] for item in part} for part in (parts.fit, parts.select, parts.test)]
    assert sum(map(len, families)) == len(set().union(*families))
    assert len(parts.fit) >= 11 and 5 <= len(parts.select) <= 50 and 10 <= len(parts.test) <= 100
    assert len({*parts.fit, *parts.select, *parts.test}) + parts.unused == len(task.items)


def test_a_task_too_small_to_split_is_refused():
    with pytest.raises(InputError, match=r"too small.*25 independent pairs, and needs 26"):
        split(load_task([(f"a{i}", f"b{i}") for i in range(25)]))
