"""Scoring multiple-choice questions, beside lm-evaluation-harness (`pip install lm_eval`).

Both get the same loaded model and the same texts, and must give the same log-probabilities. Each
time covers tokenizing and scoring, and ours the preflight too. Ours is timed before and after,
so that drift favours neither.
"""

import time
from collections.abc import Iterator
from importlib.metadata import version
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

from nnassay.data import Choice, load_task
from nnassay.lm import ItemScorer, LanguageModel, Prompting, source_of

GPT2, CHAT_MODEL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
BATCH_SIZE = 16


def comparisons() -> Iterator[dict[str, Any]]:
    for name, count in ((GPT2, 64), (CHAT_MODEL, 32)):
        model = source_of(name, "model", "cpu", None).load(512 << 20)
        for form, items in (("cities", cities(count)), ("letters", letters(count))):
            yield {"model": name, "choices": form} | compared(model, items)


def cities(count: int) -> list[Choice]:
    """Four capitals for each country, scored as text."""
    pairs = load_task("capital").items
    return [
        Choice(
            f"Question: What is the capital of {pairs[i].input}?\nAnswer:",
            tuple(pairs[(i + 37 * (k - i % 4)) % len(pairs)].outputs[0] for k in range(4)),
            i % 4,
        )
        for i in range(count)
    ]


def letters(count: int) -> list[Choice]:
    """The same in MMLU's form. For one-token choices, lm_eval too runs each prompt once."""
    opening = "The following are multiple choice questions (with answers) about geography.\n\n"
    found = []
    for item in cities(count):
        listed = "".join(f"{a}. {city}\n" for a, city in zip("ABCD", item.choices, strict=True))
        prompt = opening + item.prompt.replace("Answer:", f"{listed}Answer:")
        found.append(Choice(prompt, tuple("ABCD"), item.answer))
    return found


def compared(model: LanguageModel, items: list[Choice]) -> dict[str, Any]:
    harness = HFLM(model.module, tokenizer=model.codec.tokenizer, batch_size=BATCH_SIZE)
    chat = bool(model.codec.tokenizer.chat_template)

    def ours(items: list[Choice]) -> Any:
        return ItemScorer(model, items, Prompting(start_token=False)).log_probs([None])[0]

    def theirs(items: list[Choice]) -> Any:
        requests = []
        for item in items:
            asked = [{"role": "user", "content": item.prompt}]
            prompt = harness.apply_chat_template(asked) if chat else item.prompt
            endings = [choice if chat else f" {choice}" for choice in item.choices]
            requests += [Instance("loglikelihood", {}, (prompt, end), 0) for end in endings]
        return [each for each, _ in harness.loglikelihood(requests, disable_tqdm=True)]

    def timed(score: Any) -> tuple[Any, float]:
        start = time.process_time()
        return np.ravel(score(items)), time.process_time() - start

    theirs(items[:1])
    (found, before), (expected, baseline), (_, after) = timed(ours), timed(theirs), timed(ours)
    difference = float(np.abs(found - expected).max())
    if difference > 1e-3:
        raise SystemExit(f"A log-probability differs from lm_eval's by {difference:.2g}.")
    return {
        "baseline": f"lm_eval {version('lm_eval')}, batches of {BATCH_SIZE}",
        "chat": chat,
        "ratio": round(2 * baseline / (before + after), 2),
        "baseline_cpu_seconds": round(baseline, 2),
        "our_cpu_seconds": round((before + after) / 2, 2),
        "items": len(items),
        "largest_difference": float(f"{difference:.2g}"),
    }
