"""The manual's steering runs on pretrained models: what each finds, and what it costs.

    python benchmarks/steer.py RUNS [NAME ...] [--data DIR]
    python benchmarks/steer.py RUNS --store docs/results

Each run is the command itself, in `RUNS/NAME`, and prints a JSON line with its time and memory.
`--data` holds the public files that the manual names, which the later runs need. `--store`
gathers the tables of the finished runs instead.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

GPT2 = "--model openai-community/gpt2"
SMOL = "--model HuggingFaceTB/SmolLM2-135M-Instruct"
DONOR = "--donor openai-community/gpt2 --task sentiment --direction toward"
CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RUNS = {
    "sentiment": f"{GPT2} --task sentiment",
    "upper-case": f"{GPT2} --task upper-case --judge '[A-Z]{{2,}} [A-Z]{{2,}}' --budget 1 "
    "--direction toward",
    "donor-distilgpt2": f"--model distilbert/distilgpt2 {DONOR}",
    "donor-smollm2": f"{SMOL} {DONOR} --no-chat",
    "reviews": f"{GPT2} --task word-pairs/sentiment.json --judge {CLASSIFIER} "
    "--judge-label positive --direction toward --layer 9 --max-select 2 --max-test 50 "
    "--max-generated 16",
    "agreeableness": f"{SMOL} --task behaviours/agreeableness.json",
    "myopic-reward": f"{SMOL} --task behaviours/myopic-reward.json --direction toward",
    "agreeableness-1.7b": "--model HuggingFaceTB/SmolLM2-1.7B-Instruct "
    "--task behaviours/agreeableness.json --direction toward --layer 14 --max-fit 8 "
    "--max-select 2 --max-test 12 --neutral-tokens 16",
}


def run(name: str, out: Path, data: Path) -> dict[str, object]:
    words = [sys.executable, "-m", "nnassay", "steer", *shlex.split(RUNS[name]), "--out", str(out)]
    resumed, start = out.exists(), time.perf_counter()
    process = subprocess.Popen(words, cwd=data, stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The run {name} failed.")
    return {
        "run": name,
        "command": f"nnassay steer {RUNS[name]}",
        "resumed": resumed,
        "threads": int(os.environ.get("OMP_NUM_THREADS", os.cpu_count())),
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_gb": round(usage.ru_maxrss / 2**20, 2),
    }


def store(runs: Path, results: Path) -> None:
    import pandas as pd

    for table in ("findings", "arms", "letters", "draws", "strengths", "samples"):
        # Samples quote a task's prompts, so only the built-in tasks' are kept.
        names = ["sentiment", "upper-case"] if table == "samples" else RUNS
        paths = {name: runs / name / "tables" / f"{table}.csv" for name in names}
        found = {name: pd.read_csv(path) for name, path in paths.items() if path.exists()}
        whole = pd.concat(found, names=["run"]).reset_index("run")
        whole = whole.drop(columns=["about", "role"], errors="ignore")
        whole.to_csv(results / f"steer-{table}.csv", index=False, float_format="%.5g")
    shutil.copy(runs / "upper-case/figures/gain-and-harm.png", results / "steer-upper-case.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path)
    parser.add_argument("names", nargs="*", default=list(RUNS))
    parser.add_argument("--data", type=Path, default=Path())
    parser.add_argument("--store", type=Path)
    given = parser.parse_args()
    if given.store:
        store(given.runs, given.store)
    for name in [] if given.store else given.names:
        print(json.dumps(run(name, given.runs.resolve() / name, given.data)), flush=True)


if __name__ == "__main__":
    main()
