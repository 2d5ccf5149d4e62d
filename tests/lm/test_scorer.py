"""The scorer against a loop that decodes one prompt and one token at a time."""

import re

import numpy as np
import pytest
import tiny
import torch

from nnassay.data import Item
from nnassay.lm import Edit, ItemScorer, Prompting, Question, Scorer

WORDS = ["go", "see", "understand", "a", "cry", "forget", "walk", "bring", "swim", "keep"]


def forward(model, prompt, more, edit):
    def patch(module, args, output):
        (output[0] if isinstance(output, tuple) else output)[0, len(prompt) - 1] += edit.vector

    with model.blocks[edit.layer].register_forward_hook(patch):
        return model.module(torch.tensor([[*prompt, *more]])).logits[0, len(prompt) - 1 :]


def greedy(model, prompt, edit):
    said = []
    while len(said) < 14:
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


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("memory", [150_000, 2**28])
def test_matches_and_log_probabilities_equal_a_plain_loop(setting, fast, memory):
    module, questions, edits, texts, expected = setting
    model = tiny.wrap(module, memory=memory)
    with model.running():
        scorer = Scorer(model, questions, fast=fast)
        assert np.array_equal(scorer.screen(edits)[0], expected)
        assert np.array_equal(scorer.screen(edits, 7)[0], expected[:, :7])
        assert np.array_equal(scorer.screen(edits, 9, start=3)[0], expected[:, 3:9])
        part = scorer.replies(edits, whole_words=False, start=3, stop=9)
        assert [[reply.right for reply in row] for row in part] == expected[:, 3:9].tolist()
        replies = scorer.replies(edits, whole_words=True)
        assert [[reply.right for reply in row] for row in replies] == expected.tolist()
        for edit, row, said in zip(edits, replies, texts, strict=True):
            for question, reply, text in zip(questions, row, said, strict=True):
                sums = [
                    sum(forward(model, question.prompt, s, edit).log_softmax(1)[range(len(s)), s])
                    for s in question.spellings
                ]
                assert reply.log_prob == pytest.approx(np.logaddexp.reduce(sums), abs=1e-3)
                assert reply.said and text.startswith(reply.said)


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
        scorer = Scorer(model, questions, fast=True)
        (batch,) = scorer.replies([Edit(0, vectors, False)], whole_words=False)
        for question, vector, reply in zip(questions, vectors, batch, strict=True):
            logits = forward(model, question.prompt, [], Edit(0, vector, False))[0]
            (token,) = question.spellings[0]
            assert reply.log_prob == pytest.approx(float(logits.log_softmax(0)[token]), abs=1e-4)


@pytest.mark.parametrize("fast", [True, False])
def test_a_config_that_asks_for_tuples_changes_no_reply(fast):
    def replies(module):
        model = tiny.wrap(module)
        questions = [Question.of(model.codec, f" {word} ->", ["went"]) for word in WORDS]
        with model.running():
            return Scorer(model, questions, fast=fast).replies([None], whole_words=True)

    tupled = tiny.model("llama", return_dict=False)
    assert replies(tupled) == replies(tiny.model("llama"))
    assert tupled.config.return_dict is False
