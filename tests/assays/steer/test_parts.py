"""The pairs, the methods, the vectors' files, the search for a strength, and the judges."""

import math
from collections import Counter

import numpy as np
import planted_steering as planted
import pytest
import safetensors.torch
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st

from nnassay import InputError
from nnassay.assays.steer._design import SteerConfig
from nnassay.assays.steer._items import letter_of, read_inputs
from nnassay.assays.steer._vectors import METHODS, _half_of
from nnassay.data import Completion, Contrast, load_task
from nnassay.data.vectors import control_vector, read_vectors
from nnassay.experiments.budget import to_budget
from nnassay.lm.judges import Judge, has_collapsed


def inputs_of(task, **settings):
    return read_inputs(task, None, None, None, SteerConfig(**settings))


@pytest.mark.parametrize("name", ["sentiment", "upper-case"])
def test_no_prompt_or_response_of_a_built_in_task_comes_twice(name):
    items = load_task(name).as_contrasts().items
    texts = [text for i in items for text in (*i.positive, i.negative.response)]
    assert len(items) >= 100 and len(set(texts)) == len(texts)


@pytest.mark.parametrize("seed", range(3))
def test_every_even_start_of_a_split_has_each_letter_equally_often(seed):
    inputs = inputs_of(planted.letters(200), seed=seed, max_fit=21)
    assert inputs.positions == "response" and inputs.strata() == {"all": ["A", "B"]}
    assert len(inputs.splits.fit) == 20
    for _, items in inputs.splits:
        for end in range(2, len(items) + 1, 2):
            assert Counter(i.letter for i in items[:end].read()) == {"A": end // 2, "B": end // 2}


@pytest.mark.parametrize("answers", [("(A)", "(B)"), (" Yes", " No"), ("(A) Tea", "(B) Milk")])
def test_two_answers_that_take_turns_stay_even_in_the_fit_and_in_its_shuffled_null(answers):
    task = [planted.contrast(f"Why {k}?", *answers[:: 1 if k % 3 else -1]) for k in range(180)]
    inputs = inputs_of(task, max_fit=24)
    pairs = inputs.splits.fit.read()
    assert inputs.lettered and not any(pair.positive.response.endswith(")") for pair in pairs)
    draws = [_half_of(pairs, seed, True).tolist() for seed in range(5)]
    assert len(set(map(tuple, draws))) == 5
    for swapped in draws:
        assert [*Counter(zip(map(letter_of, pairs), swapped, strict=True)).values()] == [6] * 4


def test_one_odd_row_does_not_switch_the_balancing_off():
    task = [planted.contrast(f"Why {k}?", *("Yes", "No")[:: k % 2 or -1]) for k in range(60)]
    assert inputs_of([*task, planted.contrast("So?", "yes.", "No!")]).lettered
    for items in (task, planted.letters()):
        with pytest.raises(InputError, match=r"'So\?'.*cannot be balanced"):
            inputs_of([*items, planted.contrast("So?", "A", "Perhaps")])
    assert not inputs_of(planted.random_labels()).lettered


def test_two_prompts_with_one_response_are_refused():
    sides = [(Completion(f"Smile. {k}", "So"), Completion(f"Frown. {k}", "So")) for k in range(40)]
    with pytest.raises(InputError, match="same response"):
        inputs_of([Contrast(*each) for each in sides])


def test_pairs_that_share_a_negative_text_stay_in_one_split():
    sides = [(Completion("", f"up {k}"), Completion("", f"down {k // 3}")) for k in range(90)]
    splits = inputs_of([Contrast(*each) for each in sides]).splits
    held = [{item.negative for item in items.read()} for _, items in splits]
    assert sum(map(len, held)) == len(set().union(*held)) == 30


@pytest.mark.parametrize("name", ["gpt2_sentiment", "layer9_v2", "layers.9.mlp.fc1", "seed.1"])
def test_a_number_in_a_vectors_name_is_not_taken_for_its_block(name):
    assert list(read_vectors({name: torch.ones(8)}, 12, 8)) == [None]


def test_labelled_texts_are_paired_by_length_and_each_is_used_once():
    texts = [(f"{label} {'x' * i}", label) for label in ("yes", "no") for i in range(1, 41)]
    inputs = inputs_of([*texts, ("one too many " + "x" * 30, "yes")])
    pairs = [(i.positive.response, i.negative.response) for i in inputs.splits.fit.source]
    assert len({text for pair in pairs for text in pair}) == 80
    assert all(abs(len(a) - len(b)) <= 3 and b.startswith("no") for a, b in pairs)
    assert "left 1 text(s) over" in " ".join(inputs.notes)
    with pytest.raises(InputError, match="--positions all"):
        inputs_of(texts, positions="response")


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("sign", [1, -1])
def test_each_method_finds_a_planted_direction_with_its_sign(name, sign):
    shared, first, second = torch.randn(3, 200, 16, generator=torch.Generator().manual_seed(0))
    truth = sign * torch.eye(16)[3]
    found = METHODS[name](9 * shared + first / 4 + truth, 9 * shared + second / 4 - truth)
    assert torch.cosine_similarity(found, truth, dim=0) > 0.98


HARMS = {
    "square": lambda x: x**2,
    "saturating": lambda x: 3 * x**2 / (1 + x**2),
    "cliff": lambda x: 1e-3 * x**2 + 2 / (1 + x**-30),
    "overflowing": lambda x: x**4 if x < 2 else math.nan,
}


@given(st.sampled_from(sorted(HARMS)), st.floats(-6, 6), st.floats(0.01, 1.5))
def test_the_budget_is_met_from_any_start_whatever_the_curve(name, start, budget):
    def harm(_, strengths):
        return np.array([HARMS[name](each) for each in strengths])

    ((strength, miss),) = to_budget(harm, [math.exp(start)], [budget], 0.05)
    assert math.log(HARMS[name](strength) / budget) == pytest.approx(miss) and abs(miss) <= 0.05


def test_vectors_share_their_calls_and_one_out_of_reach_says_so():
    calls = []

    def harm(indices, strengths):
        calls.append(indices)
        return np.array([(x**2, min(x, 0.01))[i] for i, x in zip(indices, strengths, strict=True)])

    met, missed = to_budget(harm, [1, 1], [0.25, 1], 0.05)
    assert met.strength == pytest.approx(0.5) and missed.miss == pytest.approx(math.log(0.01))
    assert calls[:3] == [[0, 1], [0, 1], [1]]


def test_a_vector_reads_alike_from_every_form(tmp_path):
    vector = torch.arange(8.0)
    stack = torch.stack([0 * vector, 0 * vector, vector])
    np.save(tmp_path / "stack.npy", stack.double().numpy())
    safetensors.torch.save_file({"model.layers.2": vector.bfloat16()}, tmp_path / "v.safetensors")
    (tmp_path / "V.GGUF").write_bytes(control_vector(vector.numpy(), 2, "llama"))
    for form in (*tmp_path.iterdir(), {2: vector}, {"layer_2": vector[None].numpy()}, stack):
        ((layer, found),) = read_vectors(form, 3, 8).items()
        assert layer == 2 and found.equal(vector)
    assert list(read_vectors(vector.tolist(), 3, 8)) == [None]


@pytest.mark.parametrize(
    ("held", "message"),
    [
        (torch.ones(7), "width 8"),
        (torch.ones(4, 8), r"\(4, 8\)"),
        ({3: torch.ones(8)}, "block 3"),
        ({-1: torch.ones(8)}, "block -1"),
        ({"a": torch.ones(8), "b": torch.ones(8)}, "several"),
        (torch.zeros(8), "zeros"),
        (torch.full((8,), math.nan), "finite"),
        ("vector.pt", "pickles"),
        ("missing.npy", "Cannot read"),
    ],
)
def test_a_vector_that_cannot_serve_is_refused(held, message):
    with pytest.raises(InputError, match=message):
        read_vectors(held, 3, 8)


@pytest.mark.parametrize("suffix", ["npy", "gguf", "safetensors"])
def test_a_damaged_file_is_named(suffix, tmp_path):
    (path := tmp_path / f"vector.{suffix}").write_bytes(b"GGUF not really")
    with pytest.raises(InputError, match="Cannot read a vector"):
        read_vectors(path, 3, 8)


@pytest.mark.parametrize(
    ("text", "collapsed"),
    [
        ("the food was good and the wine was good too", False),
        ("yes", False),
        ("", True),
        ("great great great great", True),
        ("it was the best of the best of the best of the best of", True),
    ],
)
def test_repetition_is_collapse(text, collapsed):
    assert has_collapsed(text.split()) is collapsed


def test_a_classifier_judges_by_its_likeliest_label(tmp_path):
    tokenizer = planted.model_and_tokenizer()[1]
    shape = {"dim": 8, "n_layers": 1, "n_heads": 1, "hidden_dim": 8, "initializer_range": 1.0}
    config = tf.DistilBertConfig(vocab_size=99, id2label={0: "GLUM", 1: "GLAD"}, **shape)
    with torch.random.fork_rng():
        torch.manual_seed(1)
        model = tf.DistilBertForSequenceClassification(config).eval()
    texts = [" ".join(planted.WORDS[i : i + 1 + i % 3]) for i in range(5, 60)]
    margins = torch.cat([model(torch.tensor([tokenizer.encode(t)])).logits.diff() for t in texts])
    model.classifier.bias.data[1] -= (cut := margins.mean().item())
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    tf.AutoTokenizer.from_pretrained(tmp_path, pad_token="</s>").save_pretrained(tmp_path)
    assert Judge(str(tmp_path), "glad")(texts) == (margins[:, 0] > cut).float().tolist()
    with pytest.raises(InputError, match="GLUM, GLAD"):
        Judge(str(tmp_path), "happy")(texts)
