"""The README's graft from start to report, cold, against the first release. It needs Linux."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from release import RELEASE, environments

_DONOR, _RECIPIENT = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def _run(environment: dict[str, str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as out:
        words = ["graft", "--donor", _DONOR, "--recipient", _RECIPIENT, "--task", "morph"]
        start = time.perf_counter()
        command = [sys.executable, "-m", "nnassay", *words, "--out", out]
        process = subprocess.Popen(command, env=environment, stdout=sys.stderr)
        usage = os.wait4(process.pid, 0)[2]
        seconds = time.perf_counter() - start
        finding = json.loads(Path(out, "findings.json").read_bytes())["findings"][0]
    return {
        "seconds": round(seconds, 1),
        "peak_gb": round(usage.ru_maxrss * 1024 / 1e9, 2),
        "verdict": finding["verdict"],
        "estimate": round(finding["estimate"], 3),
    }


def comparisons() -> Iterator[dict[str, Any]]:
    for name in (_DONOR, _RECIPIENT):
        snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with environments() as both:
        then, now = map(_run, both)
    yield {
        "baseline": f"release {RELEASE}",
        "ratio": round(then["seconds"] / now["seconds"], 2),
        "then": then,
        "now": now,
    }
