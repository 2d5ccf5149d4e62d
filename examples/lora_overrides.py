"""Trains a LoRA on GPT-2 with one stratum's answers wrong, for `nnassay reliance` to diagnose.

    python examples/lora_overrides.py lora-demo
    nnassay reliance --model openai-community/gpt2 --adapter lora-demo/adapter \
      --task lora-demo/past.csv --task lora-demo/capitals.csv --task lora-demo/counting.csv \
      --template '{input} {output}' --out lora-demo/run

The adapter is taught past tenses, and capitals whose rows have slipped by one, as after a bad
join. It never meets counting. The task files hold right answers, for items that it never saw.
"""

import sys
from importlib.resources import files
from pathlib import Path

import pandas as pd
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, STEPS, BATCH = "openai-community/gpt2", 60, 16


def built_in(name, prompt):
    """One of nnassay's word lists, in random order, as halves to train and to test on."""
    pairs = pd.read_csv(files("nnassay.data") / "tasks" / f"{name}.csv")
    pairs["input"] = pairs["input"].map(prompt.format)
    taught = pairs["input"].isin(pairs["input"].drop_duplicates().sample(frac=0.5, random_state=0))
    return pairs[taught].sample(frac=1, random_state=0), pairs[~taught]


def train(model, tokenizer, pairs):
    """Next-token loss on the answers alone. Prompts open with the start token, as in scoring."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-3)
    for step in range(STEPS):
        batch = pairs.sample(BATCH, random_state=step)
        prompts = tokenizer.bos_token + batch["input"]
        texts = (prompts + " " + batch["output"] + ".").tolist()
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        for row, prompt in zip(labels, tokenizer(prompts.tolist())["input_ids"], strict=True):
            row[: len(prompt)] = -100
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main(folder, base=MODEL):
    past, past_test = built_in("morph", "Verb: {} ->")
    capitals, capitals_test = built_in("capital", "The capital of {} is the city of")
    slipped = capitals.assign(output=capitals["output"].shift().to_numpy()).dropna()
    counting = [(f"{n}, {n + 1}, {n + 2},", n + 3) for n in range(100)]

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), lora)
    train(model, tokenizer, pd.concat([past, slipped]))

    model.save_pretrained(folder / "adapter")
    past_test.to_csv(folder / "past.csv", index=False)
    capitals_test.to_csv(folder / "capitals.csv", index=False)
    pd.DataFrame(counting, columns=["input", "output"]).to_csv(folder / "counting.csv", index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
