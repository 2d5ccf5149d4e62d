"""Scoring GPT-2 with a LoRA on and off, beside the script that one would write with PEFT.

The baseline calls `generate` for as many tokens as the answers need, and one more to see that the
word ends. Our time is the whole call: checks, hashes, log-probabilities and verdicts included.
"""

import re
import time
from collections.abc import Iterator
from typing import Any

import peft
import torch
import transformers

import nnassay
from nnassay.data import Item, load_task

MODEL = "openai-community/gpt2"
BATCH = 32
QUESTION = "The capital of {input} is the city of {output}"
INSTRUCTION = "This is a list of facts about the countries of the world, taken from an atlas.\n"
TEMPLATES = {"a bare question": QUESTION, "after an instruction": INSTRUCTION + QUESTION}


def comparisons() -> Iterator[dict[str, Any]]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(MODEL), lora)
    items = load_task("capital").items
    _script(model.eval(), tokenizer, items[:2], QUESTION)
    for name, template in TEMPLATES.items():
        start = time.process_time()
        result = nnassay.reliance((model, tokenizer), "capital", template=template, progress=False)
        middle = time.process_time()
        expected = _script(model, tokenizer, items, template)
        ours, theirs = middle - start, time.process_time() - middle
        rows = result.evidence.query("metric == 'accuracy' and value == 1")
        found = set(zip(rows["arm"], rows["item"], strict=True))
        if found != expected:
            raise SystemExit(f"The two disagree on {sorted(found ^ expected)}.")
        yield {
            "baseline": f"generate in batches of {BATCH}, {name}",
            "ratio": round(theirs / ours, 2),
            "baseline_cpu_seconds": round(theirs, 2),
            "our_cpu_seconds": round(ours, 2),
            "items": len(items),
            "right_answers": len(found),
        }


def _script(
    model: Any, tokenizer: Any, items: tuple[Item, ...], template: str
) -> set[tuple[str, str]]:
    def right() -> Iterator[str]:
        for start in range(0, len(items), BATCH):
            batch = items[start : start + BATCH]
            prompts = [template.format(input=item.input, output="").rstrip() for item in batch]
            texts = [tokenizer.bos_token + prompt for prompt in prompts]
            inputs = tokenizer(texts, padding=True, return_tensors="pt")
            answers = tokenizer([f" {each}" for item in batch for each in item.outputs])
            most = max(map(len, answers["input_ids"])) + 1
            ids = model.generate(**inputs, max_new_tokens=most, pad_token_id=tokenizer.eos_token_id)
            replies = tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :])
            for item, reply in zip(batch, replies, strict=True):
                if any(re.match(rf" {re.escape(a)}(?![-'’]?\w)", reply) for a in item.outputs):
                    yield item.input

    on = {("on", item) for item in right()}
    with model.disable_adapter():
        return on | {("off", item) for item in right()}
