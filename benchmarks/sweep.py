"""A layer sweep on GPT-2 through `experiment`, beside nnsight, TransformerLens and a hook loop.

Each layer's task vector replaces the last token's state in each layer, and 32 prompts are scored
by exact match. Our time is the whole call: its hashes, preflights, rows and verdict included. It is
taken before and after the baselines, so that drift favours neither.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import patching
import peers
import torch
from patching import Pair, Subject
from patching_scripts import HOOKS, now
from torch import Tensor

import nnassay

PROMPTS, TEMPLATE = 32, " {input} ->"

Sample = dict[int, list[int]]
"""Some layers, each with the vectors that a baseline puts there. All cost it the same."""


class Turn(NamedTuple):
    """One sweep of ours, and torch's GFLOP/s on a large square product just after it."""

    rows: pd.DataFrame
    seconds: float
    rate: float


def sweep(subject: Subject, vectors: Tensor, select: list[Pair], test: list[Pair]) -> pd.DataFrame:
    """The sweep as a user writes it."""

    def patch(trial: Any) -> dict[Any, Any]:
        site = nnassay.Site(subject.blocks[trial.setting["layer"]], positions=-1)
        return {site: vectors[trial.setting["vector"]].expand_as}

    result = nnassay.experiment(
        subject.pair,
        {"select": select, "test": test},
        [nnassay.Arm("patched", "treatment", apply=patch)],
        search={"layer": range(len(vectors)), "vector": range(len(vectors))},
        template=TEMPLATE,
        halving=False,
        progress=False,
    )
    return patching.in_order(result.evidence.query("split == 'select'"), select, "vector")


def comparisons() -> Iterator[dict[str, Any]]:
    scripts = peers.scripts("patching_scripts.py", "nnsight", "transformer-lens", HOOKS)
    return against(scripts, patching.loaded())


def against(scripts: peers.Scripts, subject: Subject) -> Iterator[dict[str, Any]]:
    model, tokenizer = subject.pair
    pairs, rng = patching.past_tenses(tokenizer), np.random.default_rng(0)
    asked, test, pool = pairs[:PROMPTS], pairs[PROMPTS : PROMPTS + 2], pairs[PROMPTS + 2 :]

    def examples(count: int) -> list[Pair]:
        return [pool[i] for i in rng.permutation(len(pool))[:count]]

    def ours(select: list[Pair]) -> Turn:
        start = now(model.device)
        rows = sweep(subject, vectors, select, test)
        return Turn(rows, now(model.device) - start, _product_rate(model.device))

    shown = ["".join(f" {x} -> {y}\n" for x, y in examples(10)) + f" {q} ->" for q, _ in pool[:16]]
    vectors = patching.mean_states(model, subject.blocks, patching.ids_of(tokenizer, shown))
    samples = _samples(len(vectors))
    # Each prompt has filler words of its own, so that no two share a prefix.
    prompts = {
        tokens: [("".join(f"{w} " for w, _ in examples(tokens - 3)) + x, y) for x, y in asked]
        for tokens in samples
    }
    work = [
        patching.for_scripts(tokenizer, TEMPLATE, prompts[tokens])
        | {"layer": layer, "vectors": vectors[own].tolist(), "adds": False}
        for tokens, sample in samples.items()
        for layer, own in sample.items()
    ]
    sweep(subject, vectors[:2], asked[:2], test)  # The first call pays for imports.
    before = {tokens: ours(select) for tokens, select in prompts.items()}
    given = {"model": model.name_or_path, "patches": work}
    theirs = {name: script(given) for name, script in scripts.items()}
    after = {tokens: ours(select) for tokens, select in prompts.items()}
    for name, found in theirs.items():
        for tokens, sample in samples.items():
            both = zip(work, found["patches"], strict=True)
            own = [result for each, result in both if len(each["prompts"][0]) == tokens]
            yield _compared(name, subject, tokens, sample, own, [before[tokens], after[tokens]])


def _samples(depth: int) -> dict[int, Sample]:
    """For each length of prompt, in tokens."""

    def near(twelfths: int, steps: set[int]) -> Sample:
        layer = depth * twelfths // 12
        return {layer: sorted({(layer + step) % depth for step in steps})}

    steps = {-4, -1, 0, 1}
    return {3: near(4, steps) | near(7, steps) | near(10, steps), 17: near(8, {-1, 0})}


def _product_rate(device: torch.device) -> float:
    side, seconds = 1536 if device.type == "cpu" else 8192, []
    square = torch.rand(side, side, device=device)
    for _ in range(3):
        start = now(device)
        square @ square
        seconds.append(now(device) - start)
    return 2e-9 * side**3 / min(seconds)


def _compared(
    name: str, subject: Subject, tokens: int, sample: Sample, theirs: list[Any], turns: list[Turn]
) -> dict[str, Any]:
    differences = [
        patching.difference(
            turn.rows[(turn.rows["layer"] == layer) & turn.rows["vector"].isin(own)],
            result["right"],
            result["log_probs"],
            name,
        )
        for turn in turns
        for (layer, own), result in zip(sample.items(), theirs, strict=True)
    ]
    depth, sampled = len(subject.blocks), sum(map(len, sample.values()))
    # A sample has more than its share of right words, so the checks of their ends are not scaled.
    baseline = sum(each["words"] * depth**2 / sampled + each["ends"] for each in theirs)
    seconds, rate = np.mean([turn[1:] for turn in turns], axis=0)
    # The least arithmetic: each prompt once, then its last token in the blocks above each edit.
    weights = subject.model.get_submodule(subject.blocks[0]).parameters()
    block = 2e-9 * sum(each.numel() for each in weights if each.ndim == 2)
    in_blocks = PROMPTS * block * ((tokens - 1) * depth + depth**2 * (depth - 1) / 2)
    in_head = PROMPTS * depth**2 * 2e-9 * subject.model.lm_head.weight.numel()
    return {
        "baseline": name,
        "prompt_tokens": tokens,
        "ratio": round(baseline / seconds, 2),
        "baseline_seconds": round(baseline, 1),
        "our_seconds": round(seconds, 1),
        "conditions": depth**2,
        "baseline_conditions": sampled,
        "prompts": PROMPTS,
        "right_answers_compared": int(sum(np.sum(each["right"]) for each in theirs)),
        "largest_difference": float(f"{max(differences):.2g}"),
        "least_gflop_in_blocks": round(in_blocks),
        "least_gflop_in_head": round(in_head),
        "torch_gflop_per_second": round(rate, 1),
        "highest_ratio": round(baseline * rate / (in_blocks + in_head), 2),
        "highest_ratio_with_no_head": round(baseline * rate / in_blocks, 2),
    }
