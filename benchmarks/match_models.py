"""Times `nnassay match --model` on real models, and plants two faults in GPT-2.

    python benchmarks/match_models.py times > docs/results/match-models.jsonl
    python benchmarks/match_models.py faults > docs/results/match-planted.jsonl

The command's seconds are wall time, with its start-up and its report. It downloads both models.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import nnassay

GPT2, SMOL = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def of_command(name: str, dtype: str) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        words = ["match", "--model", name, "--dtype", dtype, "--out", out]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "nnassay", *words], check=True, stdout=sys.stderr)
        seconds = time.perf_counter() - start
        result = nnassay.load(out)
    maths = result.evidence.query("claim == 'same-maths'")
    return {
        "model": name,
        "dtype": dtype,
        "seconds": round(seconds, 1),
        "verdicts": Counter(str(each.verdict) for each in result.findings),
        "largest_gap": maths["measured"].max(),
        "top_token_differs": maths["top_token_differs"].max(),
    }


def planted() -> Iterator[dict[str, Any]]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(GPT2),
        AutoTokenizer.from_pretrained(GPT2),
    )
    inputs = dict(tokenizer("The river rose in the night", return_tensors="pt"), use_cache=False)
    other = copy.deepcopy(model)
    other.transformer.h[7].ln_2.eps = 1e-6
    with torch.no_grad():
        result = nnassay.check_match(model, other, inputs)
    yield refutations("an epsilon of 1e-6 in block 7", result)
    model.transformer.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    result = nnassay.check_model((model, tokenizer), tokens=6)
    yield refutations("the attention mask is ignored", result)


def refutations(fault: str, result: nnassay.Result) -> dict[str, Any]:
    refuted = [str(each) for each in result.findings if each.verdict == "refuted"]
    return {"model": GPT2, "fault": fault, "refuted": refuted}


def timed() -> Iterator[dict[str, Any]]:
    return (of_command(name, dtype) for name in (GPT2, SMOL) for dtype in ("float32", "bfloat16"))


def main() -> None:
    parts = {"times": timed, "faults": planted}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    for row in parts[parser.parse_args().part]():
        print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
