"""Exact match against a loop that decodes one prompt and one token at a time."""

import re

import numpy as np
import pytest
import tiny
import torch

from nnassay import Site
from nnassay.data import Item
from nnassay.lm import Edit, ItemScorer, Prompting, Question

WORDS = ["go", "see", "understand", "a", "cry", "forget", "walk", "bring", "swim", "keep"]


def forward(model, prompt, more, edit):
    def patch(module, args, output):
        (output[0] if isinstance(output, tuple) else output)[0, len(prompt) - 1] += edit.vector

    with model.blocks[edit.layer].register_forward_hook(patch):
        return model.module(torch.tensor([[*prompt, *more]])).logits[0, len(prompt) - 1 :]


def greedy(model, prompt, edit):
    said = []
    while model.codec.tokenizer.decode(said)[1:].count(" ") < 3 and len(said) < 14:
        said.append(int(forward(model, prompt, said, edit)[-1].argmax()))
    return model.codec.tokenizer.decode(said)


@pytest.fixture(scope="module")
def setting():
    """Answers come from the model's own replies, so that many are right and many nearly so."""
    words, module = tiny.tokenizer(), tiny.model("llama")
    with torch.no_grad():
        for text, token in words.get_vocab().items():
            if not re.fullmatch("Ġ?[a-z]+", text):
                module.lm_head.weight[token] = 0
    model, generator = tiny.wrap(module), torch.Generator().manual_seed(0)
    edits = [
        Edit(layer, size * torch.randn(32, generator=generator), False)
        for layer in range(3)
        for size in (0.0, 0.3, 1.0)
    ]
    with model.running():
        prompts = [model.codec.prompt(f" {word} ->") for word in WORDS]
        texts = [[greedy(model, prompt, edit) for prompt in prompts] for edit in edits]
    answers = []
    for i, text in enumerate(texts[0]):
        own = text.split()
        forms = [[own[0]], [" ".join(own[:2])], [own[0][:-1] or "x"], ["other", own[0]]]
        answers.append(forms[i % 4])
    questions = [
        Question.of(model.codec, f" {w} ->", a) for w, a in zip(WORDS, answers, strict=True)
    ]
    expected = np.array(
        [
            [
                any(re.match(rf" ?{answer}\b.", text) for answer in own)
                for text, own in zip(row, answers, strict=True)
            ]
            for row in texts
        ]
    )
    assert 0.15 < expected.mean() < 0.75
    return module, questions, edits, texts, expected


@pytest.fixture(scope="module")
def log_probs(setting):
    module, questions, edits, *_ = setting
    model = tiny.wrap(module)

    def of(question, edit):
        with torch.no_grad():
            return np.logaddexp.reduce(
                [
                    sum(forward(model, question.prompt, s, edit).log_softmax(1)[range(len(s)), s])
                    for s in question.spellings
                ]
            )

    return [[of(question, edit) for question in questions] for edit in edits]


@pytest.mark.parametrize(("fast", "memory"), [(True, 60_000), (True, 2**28), (False, 2**28)])
def test_matches_and_log_probabilities_equal_a_plain_loop(setting, log_probs, fast, memory):
    module, questions, edits, texts, expected = setting
    scorer = ItemScorer(tiny.wrap(module, memory=memory), questions, fast=fast, repeatable=True)
    assert np.array_equal(scorer.screen(edits)[0], expected)
    assert np.array_equal(scorer.screen(edits, range(3, 6))[0], expected[:, 3:6])
    scores = scorer.scores(edits)
    assert [each.values for each in scores] == expected.tolist()
    for each, own, row in zip(scores, log_probs, texts, strict=True):
        assert each.others["log-prob"] == pytest.approx(own, abs=1e-3)
        assert all(each.texts["said"]) and all(map(str.startswith, row, each.texts["said"]))


@pytest.mark.parametrize("memory", [100_000, 2**28])
def test_a_repeatable_scorer_gives_the_same_bits_whatever_it_scored_before(setting, memory):
    module, questions, edits, *_ = setting
    fresh, used = (
        ItemScorer(tiny.wrap(module, memory=memory), questions, checked=True, repeatable=True)
        for _ in range(2)
    )
    used.scores(edits[3:], range(5))
    used.screen(edits[:3])
    found = [
        (scorer.screen(edits[4:6])[1].tolist(), scorer.scores(edits[:3]))
        for scorer in (fresh, used)
    ]
    assert found[0] == found[1]


def test_an_edit_that_reaches_into_the_prompt_is_matched_as_the_plain_loop_does(setting):
    module, questions, edits, _, expected = setting
    model = tiny.wrap(module)
    sets = [
        {
            Site(model.sites[edit.layer], positions=-1): lambda h, edit=edit: h + edit.vector,
            model.sites[0]: lambda h: h,
        }
        for edit in edits[::2]
    ]
    assert [s.values for s in ItemScorer(model, questions).scores(sets)] == expected[::2].tolist()


def test_broken_logits_pass_no_screen(setting):
    module, questions, edits, _, expected = setting
    broken = Edit(1, torch.full((32,), torch.nan), False)
    correct, likelihoods = ItemScorer(tiny.wrap(module), questions).screen([broken, edits[3]])
    assert correct.tolist() == [[False] * len(questions), expected[3].tolist()]
    assert likelihoods[0].max() < likelihoods[1].min()


@pytest.mark.parametrize("fast", [True, False])
def test_the_item_scorer_matches_pairs_as_the_plain_loop_does(setting, fast):
    module, questions, edits, texts, expected = setting
    items = [Item(word, each.answers) for word, each in zip(WORDS, questions, strict=True)]
    prompting = Prompting(template=" {input} -> {output}\n")
    scorer = ItemScorer(tiny.wrap(module), items, prompting, fast=fast)
    for whole_words in (True, False):
        scores = scorer.scores(edits, whole_words=whole_words)
        assert [each.values for each in scores] == expected.tolist()
        for each, row in zip(scores, texts, strict=True):
            assert all(map(str.startswith, row, each.texts["said"]))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("pad", [None, "</s>"])
def test_a_prompt_scores_the_same_in_a_batch_as_alone(side, pad):
    model = tiny.wrap(tiny.model("gpt2"), tiny.tokenizer(padding_side=side, pad_token=pad), 200_000)
    questions = [Question.of(model.codec, f" {word} ->", ["the"]) for word in WORDS]
    vectors = torch.randn(len(WORDS), 32, generator=torch.Generator().manual_seed(0))
    with model.running():
        (batch,) = ItemScorer(model, questions).log_probs([Edit(0, vectors, False)])
        for question, vector, (found,) in zip(questions, vectors, batch, strict=True):
            logits = forward(model, question.prompt, [], Edit(0, vector, False))[0]
            (token,) = question.spellings[0]
            assert found == pytest.approx(float(logits.log_softmax(0)[token]), abs=1e-4)


@pytest.mark.parametrize("fast", [True, False])
def test_a_config_that_asks_for_tuples_changes_no_reply(fast):
    def replies(module):
        model = tiny.wrap(module)
        questions = [Question.of(model.codec, f" {word} ->", ["went"]) for word in WORDS]
        return ItemScorer(model, questions, fast=fast).scores([None])

    tupled = tiny.model("llama", return_dict=False)
    assert replies(tupled) == replies(tiny.model("llama"))
    assert tupled.config.return_dict is False
