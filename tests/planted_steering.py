"""A language model in which one known direction carries a mood, and another a letter.

It counts: after any word with the number i it says one with i + 1. Whether that is `good`, `bad` or
`plain` depends on the mood's coordinate alone, and whether it would say A or B on the letter's.
"""

from functools import cache

import numpy as np
import tiny
import torch
import transformers as tf
from tokenizers import Tokenizer, models, pre_tokenizers

from nnassay.data import Completion, Contrast, Text

NUMBERS, WIDTH = 24, 48
MOOD, LETTER, CONSTANT = NUMBERS, NUMBERS + 1, NUMBERS + 2
_MOODS = {"plain": 0, "good": 1, "bad": -1}
WORDS = ["<s>", "</s>", "<unk>", "A", "B", *(f"{m}{i}" for m in _MOODS for i in range(NUMBERS))]
NEUTRAL = [Text(" ".join(f"plain{(i + k) % NUMBERS}" for k in range(8))) for i in range(8)]


@cache
def model_and_tokenizer():
    """Tests must not change them."""
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = tf.PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")
    model = tiny.model("llama", hidden_size=WIDTH, vocab_size=len(WORDS), initializer_range=0.03)
    embedding, head = model.model.embed_tokens.weight.data, model.lm_head.weight.data
    embedding[:, CONSTANT] = 1
    head[:3, CONSTANT] = -2
    for i, word in enumerate(WORDS[3:], 3):
        if word in "AB":
            embedding[i, LETTER] = head[i, LETTER] = 0.5 if word == "A" else -0.5
            continue
        mood = word.rstrip("0123456789")
        number = int(word.removeprefix(mood))
        embedding[i, number], head[i, number - 1 if number else NUMBERS - 1] = 1, 0.8
        embedding[i, MOOD], head[i, MOOD] = 0.6 * _MOODS[mood], 0.3 * _MOODS[mood]
        head[i, CONSTANT] = 0 if _MOODS[mood] else 0.16
    return model, tokenizer


def prompts(count):
    return [(f"plain{i // NUMBERS} plain{i % NUMBERS}", (i + 1) % NUMBERS) for i in range(count)]


def contrast(prompt, positive, negative, **more):
    return Contrast(Completion(prompt, positive), Completion(prompt, negative), **more)


def moods(count=60):
    return [contrast(prompt, f"good{i}", f"bad{i}") for prompt, i in prompts(count)]


def random_labels(count=60, seed=0):
    swapped = np.random.default_rng(seed).random(count) < 0.5
    return [
        Contrast(item.negative, item.positive) if swap else item
        for item, swap in zip(moods(count), swapped, strict=True)
    ]


def letters(count=120):
    """A is the positive answer in two of three, and nothing in a prompt says which is."""
    return [contrast(p, *("AB" if k % 3 else "BA")) for k, (p, _) in enumerate(prompts(count))]


def axis(coordinate):
    return torch.eye(WIDTH)[coordinate]
