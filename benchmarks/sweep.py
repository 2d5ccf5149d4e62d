"""A full layer sweep on GPT-2: each layer's task vector into each layer, scored by exact match.

The baselines are in sweep_scripts.py. Ours is timed before and after them, so that drift favours
neither, and its time includes computing the prompts' keys and values, and the shortlist.
"""

import json
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from nnassay.data import load_task
from nnassay.lm import Edit, ItemScorer, LanguageModel, Question, source_of, states_at

MODEL = "openai-community/gpt2"
PROMPTS = 32
HOOK_LOOP = {"batched plain-hook loop": "hooks"}
STRIDES = {3: 3, 17: 13}
"""For each prompt length, the baselines run every nth condition, since all cost them the same.

Every third is four vectors for each layer, and every 13th is each layer's own vector.
"""


@dataclass(frozen=True)
class Sweep:
    questions: list[Question]
    edits: list[Edit]
    stride: int

    def for_scripts(self) -> dict[str, Any]:
        sample = self.edits[:: self.stride]
        layers = sorted({edit.layer for edit in sample})
        return {
            "prompts": [question.prompt for question in self.questions],
            "answers": [question.spellings[0][0] for question in self.questions],
            "vectors": [[e.vector.tolist() for e in sample if e.layer == i] for i in layers],
        }


class Turn(NamedTuple):
    """One sweep of ours, with its blocks' arithmetic and the GFLOP/s of products beside it."""

    right: Any
    seconds: float
    gflop: float
    torch_rate: float
    numpy_rate: float


def comparisons() -> Iterator[dict[str, Any]]:
    return against(HOOK_LOOP, Path(sys.executable))


def against(baselines: Mapping[str, str], python: Path) -> Iterator[dict[str, Any]]:
    """`baselines` gives each one's tool in sweep_scripts.py, and `python` runs them."""
    model = source_of(MODEL, "model", "cpu", "float32").load(512 << 20)
    with model.running():
        sweeps = list(_sweeps(model))
        ItemScorer(model, sweeps[0].questions[:2]).screen(sweeps[0].edits[-1:])
        before = [_ours(model, sweep) for sweep in sweeps]
        theirs = {name: _theirs(python, tool, sweeps) for name, tool in baselines.items()}
        after = [_ours(model, sweep) for sweep in sweeps]
    for name, results in theirs.items():
        for sweep, result, *turns in zip(sweeps, results, before, after, strict=True):
            yield _compared(name, sweep, result, turns)


def _sweeps(model: LanguageModel) -> Iterator[Sweep]:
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

    shown = [
        codec.prompt("".join(f" {x} -> {y}\n" for x, y in examples(10)) + f" {pool[i][0]} ->")
        for i in range(16)
    ]
    vectors = states_at(model, [(ids, [len(ids) - 1]) for ids in shown]).mean(dim=1)
    edits = [Edit(layer, vector, True) for layer in range(model.depth) for vector in vectors]
    for tokens, stride in STRIDES.items():
        # Each prompt has filler words of its own, so that no two share a prefix.
        fillers = ["".join(f" {x}" for x, _ in examples(tokens - 3)) for _ in queries]
        questions = [
            Question.of(codec, f"{filler} {x} ->", [y])
            for filler, (x, y) in zip(fillers, queries, strict=True)
        ]
        assert {len(question.prompt) for question in questions} == {tokens}
        yield Sweep(questions, edits, stride)


def _ours(model: LanguageModel, sweep: Sweep) -> Turn:
    weights = sum(each.numel() for each in model.blocks[0].parameters() if each.ndim == 2)
    tokens = []
    with ExitStack() as stack:
        for block in model.blocks:
            stack.enter_context(
                block.register_forward_pre_hook(lambda _, a: tokens.append(a[0][..., 0].numel()))
            )
        start = time.process_time()
        right, _ = ItemScorer(model, sweep.questions, checked=True).screen(sweep.edits)
        seconds = time.process_time() - start
    square = torch.rand(1536, 1536)
    return Turn(right, seconds, 2e-9 * weights * sum(tokens), _rate(square), _rate(square.numpy()))


def _rate(square: Any) -> float:
    """The GFLOP/s of the quickest of three products."""
    seconds = []
    for _ in range(3):
        start = time.process_time()
        square @ square
        seconds.append(time.process_time() - start)
    return 2e-9 * len(square) ** 3 / min(seconds)


def _theirs(python: Path, tool: str, sweeps: list[Sweep]) -> list[dict[str, Any]]:
    command = [python, Path(__file__).with_name("sweep_scripts.py"), tool, MODEL]
    given = json.dumps([sweep.for_scripts() for sweep in sweeps])
    done = subprocess.run(command, input=given, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def _compared(name: str, sweep: Sweep, theirs: dict[str, Any], turns: list[Turn]) -> dict[str, Any]:
    expected = np.array(theirs["right"])
    for turn in turns:
        if differ := (turn.right[:: sweep.stride] != expected).sum():
            raise SystemExit(f"nnassay and {name} disagree on {differ} answers.")
    # A sample has more than its share of right words, so the checks of their ends are not scaled.
    baseline = theirs["words"] * len(sweep.edits) / len(expected) + theirs["ends"]
    seconds, gflop, torch_rate, numpy_rate = np.mean([turn[1:] for turn in turns], axis=0)
    tokens = len(sweep.questions[0].prompt)
    return {
        "baseline": f"{name}, {tokens}-token prompts",
        "ratio": round(baseline / seconds, 2),
        "prompt_tokens": tokens,
        "baseline_cpu_seconds": round(baseline, 2),
        "our_cpu_seconds": round(seconds, 2),
        "conditions": len(sweep.edits),
        "baseline_conditions": len(expected),
        "prompts": len(sweep.questions),
        "right_answers": int(expected.sum()),
        "our_gflop": round(gflop),
        "torch_gflop_per_second": round(torch_rate, 1),
        "numpy_gflop_per_second": round(numpy_rate, 1),
        "share_of_torch_rate": round(gflop / seconds / torch_rate, 2),
    }
