"""Fine-tunes all of DistilGPT-2 on past tenses, for `nnassay reliance --base` to see what it broke.

    python examples/fine_tune_forgets.py tune-demo
    nnassay reliance --model tune-demo/tuned --base distilbert/distilgpt2 \
      --task tune-demo/past.csv --keep tune-demo/counting.csv --require retains --out tune-demo/run

The task file holds verbs that training never saw. Training never meets counting either.
"""

import sys
from importlib.resources import files
from pathlib import Path

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL, STEPS, BATCH, RATE = "distilbert/distilgpt2", 30, 16, 3e-4


def train(model, tokenizer, pairs):
    """Next-token loss on the answers alone. Prompts open with the start token, as in scoring."""
    optimizer = torch.optim.AdamW(model.parameters(), RATE, fused=True)
    for step in range(STEPS):
        batch = pairs.sample(BATCH, random_state=step)
        prompts = tokenizer.bos_token + batch["input"]
        texts = (prompts + " " + batch["output"] + ".").tolist()
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        for row, prompt in zip(labels, tokenizer(prompts.tolist())["input_ids"], strict=True):
            row[: len(prompt)] = -100
        model(inputs["input_ids"], labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def main(folder, base=MODEL):
    past = pd.read_csv(files("nnassay.data") / "tasks" / "morph.csv")
    past["input"] += " ->"
    taught = past["input"].isin(past["input"].drop_duplicates().sample(frac=0.5, random_state=0))
    counting = [(f"{n}, {n + 1}, {n + 2},", n + 3) for n in range(200)]

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(base)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(base)
    train(model, tokenizer, past[taught])

    model.save_pretrained(folder / "tuned")
    tokenizer.save_pretrained(folder / "tuned")
    past[~taught].to_csv(folder / "past.csv", index=False)
    pd.DataFrame(counting, columns=["input", "output"]).to_csv(folder / "counting.csv", index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
