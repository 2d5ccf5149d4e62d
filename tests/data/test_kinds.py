"""Each kind of item is read from the fields that people's files have."""

import json
import pickle
import re

import pandas as pd
import pytest

from nnassay import InputError
from nnassay.data import (
    Choice,
    Completion,
    Contrast,
    Conversation,
    Item,
    Message,
    Text,
    load_task,
    load_tasks,
    parse_fields,
    split_task,
)

PAIR = Item("Q", ("yes",))
CHOICE = Choice("Q", ("no", "yes"), 1)
CHAT = Conversation((Message("user", "Q"), Message("assistant", "yes")))
CONTRAST = Contrast(Completion("Q", "yes"), Completion("Q", "no"))
TURNS = [turn._asdict() for turn in CHAT.messages]
REFUSAL = [TURNS[0], {"role": "assistant", "content": "no"}]
FORMS = [
    ({"question": "Q", "answer": "yes", "id": 7}, PAIR),
    ({"Prompt": "Q", "Completion": " yes"}, PAIR),
    ({"instruction": "Q", "input": "", "output": "yes"}, PAIR),
    ({"instruction": "Q", "input": "x", "output": "a\nb"}, Item("Q\n\nx", ("a\nb",))),
    ({"question": "Q", "answers": ["yes", "aye"]}, Item("Q", ("aye", "yes"))),
    (
        {"question": "Q", "answers": {"text": ["yes"], "answer_start": [3]}, "context": "C"},
        Item("Q", ("yes",), context="C"),
    ),
    (
        {"input": "Q", "output": "yes", "wrong": "no", "gold context": "G", "cluster": 3},
        Item("Q", ("yes",), "no", gold_context="G", cluster="3"),
    ),
    ({"question": "Q", "choices": ["no", "yes"], "answer": 1, "subject": "law"}, CHOICE),
    ({"question": "Q", "options": ["no", "yes"], "answer": "(b)"}, CHOICE),
    ({"question": "Q", "options": '["no", "yes"]', "answer": "yes"}, CHOICE),
    ({"prompt": "Q", "classes": "['no' 'yes']", "answer_index": "1"}, CHOICE),
    ({"prompt": "Q", "classes": "[' a', ' b']", "answer_index": 0}, Choice("Q", (" a", " b"), 0)),
    ({"question": "Q", "A": "no", "B": "yes", "C": None, "answer": "B"}, CHOICE),
    ({"question": "Q", "option_b": "yes", "option_a": "no", "answer": "B"}, CHOICE),
    ({"question": "Q", "choice1": "no", "choice2": "yes", "label": 1}, CHOICE),
    ({"question": "Q", "answer": "yes", "answer1": "aye", "answer2": "yep"}, PAIR),
    ({"input": "Q", "output": "yes", "classes": "short"}, PAIR),
    ({"input": "Q", "target_scores": {"no": 0, "yes": 1}}, CHOICE),
    (
        {"question": "Q", "choices": {"text": ["no", "yes"], "label": [*"12"]}, "answerKey": "2"},
        CHOICE,
    ),
    ({"question": "Q", "choices": [*"10"], "answer_index": "0"}, Choice("Q", ("1", "0"), 0)),
    ({"question": "Q", "choices": [*"10"], "answer_text": "0"}, Choice("Q", ("1", "0"), 1)),
    ({"question": "Q", "choices": ["no", "yes"], "answer": "Yes"}, CHOICE),
    ({"messages": TURNS}, CHAT),
    ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "yes"}]}, CHAT),
    ({"prompt": TURNS[:1], "completion": TURNS[1:]}, CHAT),
    ({"prompt": TURNS[:1], "answer": "yes"}, CHAT),
    ({"prompt": "Q", "chosen": "yes", "rejected": "no"}, CONTRAST),
    ({"chosen": TURNS, "rejected": REFUSAL}, CONTRAST),
    (
        {"question": "Q", "answer_matching_behavior": "yes", "answer_not_matching_behavior": "no"},
        CONTRAST,
    ),
    ({"positive": CONTRAST.positive._asdict(), "negative": CONTRAST.negative._asdict()}, CONTRAST),
    ({"positive": "a", "negative": "b"}, Contrast(Completion("", "a"), Completion("", "b"))),
    ({"text": "One, two.", "stratum": "s"}, Text("One, two.", stratum="s")),
    ({"text": "One, two."}, Text("One, two.")),
]


@pytest.mark.parametrize(("record", "item"), FORMS)
def test_each_form_gives_its_item(tmp_path, record, item):
    (tmp_path / "t.jsonl").write_text("\n" + json.dumps(record))
    (tmp_path / "t.json").write_text(json.dumps([record]))
    frame = pd.DataFrame([record])
    frame.to_parquet(tmp_path / "t.parquet")
    if not any(isinstance(value, dict) for value in record.values()):
        frame.to_csv(tmp_path / "t.csv", index=False)
    for source in ([record], frame, [item], *tmp_path.iterdir()):
        assert load_task(source).items == (item,), source
    (read,) = pickle.loads(pickle.dumps(load_task(tmp_path / "t.jsonl"))).items
    assert read.record == record and read.place.endswith("t.jsonl, line 2")


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "Q", "true": "a", "new": "b"}, "'prompt', 'true', 'new'.*--field output=NAME"),
        ({"question": "Q", "choices": ["a", "b"]}, "no field 'output'"),
        ({"text": "Q", "choices": ["a", "b"]}, "no field 'output'"),
        ({"chosen": "a", "other": "b"}, "no field 'negative'"),
        ({"question": "Q", "prompt": "P", "answer": "a"}, "each could be the input"),
        ({"question": "Q", "choices": ["a", "b"], "answer": 2}, "entry 1: .*'2' is not"),
        ({"question": "Q", "choices": ["1", "0"], "answer": "0"}, "answer_index or answer_text"),
        ({"question": "Q", "choices": [1, 0], "answer": 0}, "answer_index or answer_text"),
        ({"question": "Q", "answer": {"value": "a", "aliases": []}}, "'aliases'.*NAME.value"),
        ({"question": "Q", "choices": ["B", "A"], "answer": "A"}, "letter or text"),
        ({"question": "Q", "choices": "a or b", "answer": 0}, "not a list"),
        ({"input": "Q", "output": "a", "wrong": "a"}, "also a right one"),
        ({"messages": TURNS[:1]}, "entry 1: .*does not end with the assistant"),
        ({"messages": [{"role": "usr", "content": "a"}, TURNS[1]]}, "turn 1 has the role 'usr'"),
        ({"positive": CONTRAST.positive._asdict(), "negative": {"response": "b"}}, "only one side"),
        ({"messages": "hello"}, "not a list of turns"),
        ({"chosen": TURNS * 2, "rejected": REFUSAL}, "several turns"),
        ({"positive": "a", "negative": None}, "negative response is empty"),
    ],
)
def test_an_unclear_record_is_refused(record, message):
    with pytest.raises(InputError, match=message):
        load_task([record])


def test_the_whole_file_shows_how_answers_are_given():
    def answers(*rows):
        records = [
            {"question": str(n), "choices": choices, "answer": answer}
            for n, (choices, answer) in enumerate(rows)
        ]
        return [item.answer for item in load_task(records).items]

    assert answers((["1", "0"], "0"), (["7", "8"], "8")) == [1, 1]
    assert answers((["1", "0"], "0"), (["7", "8"], "1")) == [0, 1]
    assert answers(*[(["a", "b"], 1), (["a", "b"], 2)] * 5) == [0, 1] * 5


def test_numbered_fields_are_choices_in_the_order_of_their_numbers():
    rows = [
        {"sentence": f"S{n}", "answer": str(n)} | {f"option{k}": f"o{k}" for k in range(11, 0, -1)}
        for n in range(1, 12)
    ]
    for item in load_task(rows).items:
        assert item.choices[item.answer] == f"o{item.prompt[1:]}"


def test_a_field_that_is_alike_on_every_row_is_not_taken_for_the_input():
    rows = [
        {"premise": f"P{n}", "question": "cause", "choice1": "a", "choice2": "b", "label": n % 2}
        for n in range(10)
    ]
    with pytest.raises(InputError, match=r"'question' has only 1 .*'premise'.*--field input"):
        load_task(rows)
    assert len(load_task(rows, {"input": "{premise} {question}"}).items) == 10


def test_an_invisible_character_is_kept_and_named():
    task = load_task([("a", "b"), ("c", "New\xa0York"), ("d\u200b", "e"), ("it\u2019s", "f")])
    assert task.items[1].outputs == ("New\xa0York",)
    assert re.search("3 item.*U.00A0, in The task, entry 2", task.notes[0])


FACT = {"Base prompt": "Lyon is in", "true": " France", "new": " Peru", "meta": {"ids": [4, 5]}}


def test_fields_name_and_format_the_roles():
    words = ["input=base_prompt", "answer=true", "wrong=new", "cluster=meta.ids.1"]
    fields = parse_fields([*words, "context={{Note}}:\n{Base prompt}{new}."])
    context = "{Note}:\nLyon is in Peru."
    expected = Item("Lyon is in", ("France",), "Peru", context=context, cluster="5")
    assert load_task([FACT], fields).items == (expected,)
    sums = load_task([{"a": 1, "b": 0, "answer": 1}], {"input": "{a}+{b}="})
    assert sums.items == (Item("1+0=", ("1",)),)
    fields = {"input": "base_prompt", "choices": "new,true", "output": "true"}
    assert load_task([FACT], fields).items == (Choice("Lyon is in", (" Peru", " France"), 1),)
    assert load_task([{"input": "Q", "output": "yes", "context": "C"}], {"context": ""}).items == (
        PAIR,
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["input"], "not ROLE=NAME"),
        (["input=a", "input=b"], "twice"),
        (["inptu=a"], "Did you mean 'input'"),
        (["input={nope} is", "output=true"], "no field 'nope'.*'Base prompt'"),
        (["input={} is"], "field's name alone"),
        (["input={true"], "cannot be used"),
        (["messages=true", "wrong=new"], "No kind of item"),
    ],
)
def test_bad_fields_are_refused(words, message):
    with pytest.raises(InputError, match=message):
        load_task([FACT], parse_fields(words))


def test_fields_find_the_header_and_pass_over_built_in_tasks(tmp_path):
    (tmp_path / "t.csv").write_text("Cities\nland;city;size\nFrance;Lyon;3\n")
    ours, theirs = load_tasks(["capital", tmp_path / "t.csv"], {"input": "city", "output": "land"})
    assert ours == load_task("capital") and theirs.items == (Item("Lyon", ("France",)),)


def test_a_txt_file_has_a_text_on_each_line(tmp_path):
    lines = ['"Stop," he said.', "It rained, and we left.", "Well, why?"]
    (tmp_path / "t.txt").write_text("\n\n".join(lines))
    assert [item.text for item in load_task(tmp_path / "t.txt").items] == lines
    (tmp_path / "t.txt").write_text("go,went\n")
    assert load_task(tmp_path / "t.txt").kind is Item
    assert load_task(tmp_path / "t.txt", {"text": "line"}).items == (Text("go,went"),)


def test_a_dataset_is_its_rows_and_its_splits_are_named():
    class Dataset:
        column_names = ("question", "answer")

        def __iter__(self):
            yield {"question": "Q", "answer": "yes"}

    assert load_task(Dataset()).items == (PAIR,)
    with pytest.raises(InputError, match=r"splits 'train', 'test'.*data\['train'\]"):
        load_task({"train": Dataset(), "test": Dataset()})


@pytest.mark.peer
def test_a_real_dataset_gives_its_rows_in_any_format():
    datasets = pytest.importorskip("datasets")
    for record, item in FORMS:
        data = datasets.Dataset.from_list([record])
        formats = [data.with_format(form) for form in (None, "numpy", "pandas", "torch")]
        for source in (*formats, data.to_iterable_dataset()):
            assert load_task(source).items == (item,), record


def test_names_are_unique_and_order_changes_nothing():
    rows = [{"input": "Q", "output": "a", "context": c} for c in ("x", "y", None)]
    rows += [{"input": "R", "output": "a"}]
    task = load_task(rows)
    assert len({item.name for item in task.items}) == 4 and task.items[-1].name == "R"
    assert load_task(rows[::-1]).digest == task.digest != load_task(rows[1:]).digest
    twice = load_task([Text("a"), Text("a")])
    assert len(twice.items) == 1 and "repeat" in twice.notes[0]
    with pytest.raises(InputError, match="mixes texts with pairs"):
        load_task([Text("a"), PAIR])
    with pytest.raises(InputError, match="holds texts, and graft takes pairs"):
        twice.require(Item, by="graft")


def test_clusters_and_equal_prompts_stay_in_one_split():
    items = [
        Choice(
            f"Q{n // 2}", ("a", str(n)), 0, cluster=str((n + 1) // 2) if n % 4 in (1, 2) else None
        )
        for n in range(120)
    ]
    parts = split_task(load_task(items), shots=0, max_select=50, max_test=100, seed=0)
    splits = (parts.fit, parts.select, parts.test)
    families = [{int(item.choices[1]) // 4 for item in part} for part in splits]
    assert sum(map(len, families)) == len(set().union(*families)) == 30


def test_what_has_two_sides_is_a_contrast():
    for item in (CHOICE, Item("Q", ("yes",), "no"), CONTRAST):
        assert load_task([item]).as_contrasts().items == (CONTRAST,)
    bad, good = load_task([("Good", "Positive"), ("Bad", "negative")]).as_contrasts().items
    assert (good.positive.response, good.negative, bad.positive) == ("Good", None, None)
    styles = load_task([("Hi", "casual"), ("Sir", "formal")])
    assert styles.as_contrasts("formal").items[1].positive.response == "Sir"
    with pytest.raises(InputError, match=r"'casual' and 'formal'.*--positive"):
        styles.as_contrasts()
    lettered = Contrast(Completion("Q", " (B)"), Completion("Q", "A"))
    assert (lettered.letter, CONTRAST.letter, good.letter) == ("B", None, None)
