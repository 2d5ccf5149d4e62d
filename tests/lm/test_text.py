import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

from nnassay import InputError
from nnassay.lm import Codec, Question
from nnassay.lm._matching import Status, contains, status, token_f1, useful_tokens

CONFIG = tiny.model().config


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("text", [" go ->", "<s> go ->"])
def test_a_prompt_has_exactly_one_start_token(adds_bos, text):
    codec = Codec("m", tiny.tokenizer(adds_bos=adds_bos), CONFIG)
    assert codec.prompt(text) == (0, *tiny.tokenizer()(" go ->")["input_ids"])


def test_a_document_boundary_is_preferred_only_to_a_bos_that_is_never_added():
    for adds_bos, start in ((False, "<|endoftext|>"), (True, "<s>")):
        words = tiny.tokenizer(adds_bos=adds_bos)
        words.add_special_tokens({"pad_token": "<|endoftext|>"})
        codec = Codec("m", words, tiny.model(vocab_size=601).config)
        assert codec.names((codec.start,)) == [start]


def test_a_tokenizer_without_any_start_token_is_refused():
    with pytest.raises(InputError, match="no start token"):
        Codec(
            "m",
            tiny.tokenizer(bos_token=None, eos_token=None),
            tiny.model(bos_token_id=None).config,
        )


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_an_answer_keeps_its_leading_space(sentencepiece):
    codec = Codec("m", tiny.tokenizer(sentencepiece=sentencepiece), CONFIG)
    question = Question.of(codec, " go ->", ["went home"])
    assert question.prompt + question.spellings[0] == codec.prompt(" go -> went home")
    assert codec.text(question.spellings[0]) == " went home"


def test_every_part_ends_on_a_token_even_inside_a_word():
    codec = Codec("m", tiny.tokenizer(), CONFIG)
    ids, ends = codec.pieces([" th", "e", " end"])
    assert [codec.text(ids[1 : end + 1]) for end in ends] == [" th", " the", " the end"]


@pytest.mark.parametrize(
    ("text", "answers", "expected"),
    [
        (" Paris\n", ["Paris"], Status.RIGHT),
        (" Paris, France", ["Paris"], Status.RIGHT),
        (" Paris", ["Paris"], Status.SPELLED),
        (" Parisian", ["Paris"], Status.WRONG),
        (" paris\n", ["Paris"], Status.WRONG),
        (" Par", ["Paris"], Status.OPEN),
        ("\nParis", ["Paris"], Status.WRONG),
        (" New\n", ["New Delhi"], Status.WRONG),
        (" New ", ["New Delhi", "Delhi"], Status.OPEN),
        (" Delhi.", ["New Delhi", "Delhi"], Status.RIGHT),
        (" Bogot\ufffd", ["Bogotá"], Status.OPEN),
        (" well-known", ["well"], Status.WRONG),
        (" well->", ["well"], Status.RIGHT),
        (" 12.", ["12"], Status.SPELLED),
        (" 12.5", ["12"], Status.WRONG),
        (" 3/4", ["3"], Status.WRONG),
        (" 120", ["12"], Status.WRONG),
    ],
)
def test_an_answer_must_be_whole_and_must_end(text, answers, expected):
    assert status(text, answers) == expected


TEXT = st.text("ab1 .-\n", max_size=4)


@given(TEXT.map(str.strip).filter(bool), st.lists(TEXT, min_size=30, max_size=60), st.data())
def test_no_token_off_the_shortlist_can_lead_to_an_answer(answer, vocabulary, data):
    start = answer[: data.draw(st.integers(0, len(answer) - 1))]
    vocabulary += [answer[len(start) :] + each for each in vocabulary]
    useful = useful_tokens(vocabulary, [answer])
    for token, text in enumerate(vocabulary):
        assert token in useful or status(f" {start}{text}", [answer]) == Status.WRONG


@pytest.mark.parametrize(
    ("text", "answers", "holds", "f1"),
    [
        ("It is the Eiffel Tower.", ["An eiffel tower"], 1, 2 * 2 / (4 + 2)),
        ("Parisian", ["Paris"], 0, 0),
        ("tower, Eiffel", ["Rome", "Eiffel Tower"], 0, 1),
        ("B", ["A"], 0, 0),
        ("(A)", ["A"], 1, 1),
        ("", ["?"], 0, 0),
    ],
)
def test_containment_and_f1_go_by_normalised_words(text, answers, holds, f1):
    assert (contains(text, answers), token_f1(text, answers)) == (holds, pytest.approx(f1))
