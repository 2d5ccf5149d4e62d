"""A full layer sweep on GPT-2: each layer's task vector into each layer, scored by exact match.

The baseline is a careful hook loop. It runs all prompts in one batch with no padding, applies the
head at the last position alone, and checks that a word ends only where the word was right.
Our time includes computing the prompts' keys and values, and the shortlist.
"""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from nnassay.data import load_task
from nnassay.lm import Edit, LanguageModel, Question, Scorer, source_of, states_at

MODEL = "openai-community/gpt2"
PROMPTS = 32


def comparisons() -> Iterator[dict[str, Any]]:
    model = source_of(MODEL, "model", "cpu", "float32").load(512 << 20)
    codec = model.codec
    pairs = [
        (item.input, item.outputs[0])
        for item in load_task("morph").items
        if len(codec.prompt(f" {item.input} {item.outputs[0]}")) == 3
    ]
    rng = np.random.default_rng(0)
    pairs = [pairs[i] for i in rng.permutation(len(pairs))]
    queries, pool = pairs[:PROMPTS], pairs[PROMPTS:]

    def examples(count: int) -> list[tuple[str, str]]:
        return [pool[i] for i in rng.permutation(len(pool))[:count]]

    with model.running():
        shown = [
            codec.prompt("".join(f" {x} -> {y}\n" for x, y in examples(10)) + f" {pool[i][0]} ->")
            for i in range(16)
        ]
        vectors = states_at(model, [(ids, [len(ids) - 1]) for ids in shown]).mean(dim=1)
        edits = [Edit(layer, vector, True) for layer in range(model.depth) for vector in vectors]
        for tokens in (3, 17):
            # Each prompt has filler words of its own, so that no two share a prefix.
            fillers = ["".join(f" {x}" for x, _ in examples(tokens - 3)) for _ in queries]
            questions = [
                Question.of(codec, f"{filler} {x} ->", [y])
                for filler, (x, y) in zip(fillers, queries, strict=True)
            ]
            assert {len(question.prompt) for question in questions} == {tokens}
            _hook_loop(model, questions, edits[:1])
            Scorer(model, questions, fast=True).screen(edits[:1])
            # Ours is timed before and after the baseline, so that drift favours neither.
            before, _ = _timed(_fast_path, model, questions, edits)
            theirs, expected = _timed(_hook_loop, model, questions, edits)
            after, found = _timed(_fast_path, model, questions, edits)
            if not np.array_equal(found, expected):
                raise SystemExit(f"The two disagree on {(found != expected).sum()} answers.")
            ours = (before + after) / 2
            yield {
                "baseline": f"batched plain-hook loop, {tokens}-token prompts",
                "ratio": round(theirs / ours, 2),
                "prompt_tokens": tokens,
                "baseline_seconds": round(theirs, 2),
                "our_seconds": round(ours, 2),
                "conditions": len(edits),
                "prompts": len(questions),
                "right_answers": int(found.sum()),
            }


def _timed(function: Any, *args: Any) -> tuple[float, Any]:
    start = time.perf_counter()
    result = function(*args)
    return time.perf_counter() - start, result


def _fast_path(model: LanguageModel, questions: list[Question], edits: list[Edit]) -> Any:
    return Scorer(model, questions, fast=True).screen(edits)[0]


def _hook_loop(model: LanguageModel, questions: list[Question], edits: list[Edit]) -> Any:
    ids = torch.tensor([question.prompt for question in questions])
    answers = torch.tensor([question.spellings[0] for question in questions])
    position = ids.shape[1] - 1

    def next_tokens(batch: torch.Tensor) -> torch.Tensor:
        return model.module(batch, use_cache=False, logits_to_keep=1).logits[:, 0].argmax(dim=1)

    rows = []
    for edit in edits:

        def patch(module: Any, args: Any, output: Any, edit: Edit = edit) -> None:
            (output[0] if isinstance(output, tuple) else output)[:, position] = edit.vector

        with model.blocks[edit.layer].register_forward_hook(patch):
            right = next_tokens(ids) == answers[:, 0]
            if right.any():
                after = next_tokens(torch.cat([ids, answers], dim=1)[right])
                ends = [not model.codec.tokenizer.decode(t)[:1].isalnum() for t in after.tolist()]
                right[right.clone()] = torch.tensor(ends)
        rows.append(right.numpy())
    return np.stack(rows)
