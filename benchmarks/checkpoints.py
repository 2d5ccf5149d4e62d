"""The peak memory of comparing two 360M checkpoints, beside a script that scores one of them.

Each runs in a process of its own, in float32, on the same items. `ratio` is the script's peak
over ours.
"""

import os
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

TUNED, BASE = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-360M"
ITEMS = [(f"{n}, {n + 1}, {n + 2},", str(n + 3)) for n in range(10)]

ONE = f"""
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained({TUNED!r})
model = transformers.AutoModelForCausalLM.from_pretrained({TUNED!r}, dtype=torch.float32)
inputs = tokenizer([" ".join(each) for each in {ITEMS!r}], padding=True, return_tensors="pt")
with torch.no_grad():
    model(**inputs).logits.log_softmax(dim=2)
"""
BOTH = f"""
import nnassay
result = nnassay.reliance({TUNED!r}, {ITEMS!r}, base={BASE!r}, chat=False, progress=False)
assert result.findings[-1].claim == "kl-from-base" and result.findings[-1].estimate > 0
"""


def comparisons() -> Iterator[dict[str, Any]]:
    ours, theirs = _peak_mb(BOTH), _peak_mb(ONE)
    yield {
        "baseline": "one checkpoint, scored with transformers",
        "ratio": round(theirs / ours, 2),
        "baseline_peak_mb": theirs,
        "our_peak_mb": ours,
        "items": len(ITEMS),
    }


def _peak_mb(code: str) -> int:
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-c", code]).pid, 0)
    if status:
        raise SystemExit(f"This program failed:{code}")
    return usage.ru_maxrss >> (20 if sys.platform == "darwin" else 10)
