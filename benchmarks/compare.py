"""`nnassay compare` on 57 tasks and 5 arms: its time, and how that grows with the rows.

Each case is the whole command in a fresh process, from the files to the report. The baseline is a
script that pairs the same rows and takes SciPy's bootstrap interval, and draws nothing.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

TASKS, ITEMS, ARMS = 57, 14_000, 5
_DATE = "2026-01-01T00-00-00.000000"
_OURS = """
import atexit, sys
from nnassay.cli import main
atexit.register(lambda: print("torch" in sys.modules))
main()
"""
_SCRIPT = """
import sys, numpy as np, pandas as pd, scipy.stats
wide = pd.read_csv(sys.argv[1]).pivot(index=["stratum", "item"], columns="arm", values="value")
for task, own in wide.groupby("stratum"):
    for arm in wide.columns[1:]:
        gains = (own[arm] - own["model-0"]).to_numpy()
        found = scipy.stats.bootstrap((gains,), np.mean, n_resamples=1000, method="percentile")
        print(task, arm, found.confidence_interval)
"""


def comparisons() -> Iterator[dict[str, object]]:
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        _rows(ITEMS).to_csv(home / "rows.csv", index=False)
        first, baseline = (
            _compared(home / "run", home / "rows.csv"),
            _run(_SCRIPT, home / "rows.csv")[0],
        )
        rival = {"baseline_seconds": baseline, "ratio": round(baseline / first["seconds"], 2)}
        yield {"input": "a CSV", "rows": ITEMS * ARMS, **first, **rival}
        _rows(10 * ITEMS).to_csv(home / "rows.csv", index=False)
        ours = _compared(home / "run-larger", home / "rows.csv")
        growth = round(ours["seconds"] / first["seconds"], 2)
        yield {"input": "a CSV", "rows": 10 * ITEMS * ARMS, **ours, "growth": growth}
        ours = _compared(home / "run-logs", *_write_logs(home, _rows(ITEMS)))
        yield {"input": "the harness's folders", "rows": ITEMS * ARMS, **ours}


def _rows(items: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    tasks = np.sort(rng.choice(TASKS, items, p=rng.dirichlet(np.full(TASKS, 4))))
    chance = rng.uniform(0.2, 0.8, items)
    shared = pd.DataFrame({"stratum": [f"task_{n:02}" for n in tasks], "item": range(items)})
    return pd.concat(
        shared.assign(arm=f"model-{arm}", value=(rng.random(items) < chance + arm / 100) * 1.0)
        for arm in range(ARMS)
    )


def _write_logs(home: Path, rows: pd.DataFrame) -> list[Path]:
    """In lm-evaluation-harness's layout, with four choices after a prompt of 500 characters."""
    asked = {f"gen_args_{n}": {"arg_0": "word " * 100, "arg_1": "A"} for n in range(4)}
    for arm, tasks in rows.groupby("arm"):
        (home / arm).mkdir()
        results = {}
        for task, own in tasks.groupby("stratum"):
            results[task] = {"alias": task, "acc,none": own["value"].mean(), "sample_len": len(own)}
            with (home / arm / f"samples_{task}_{_DATE}.jsonl").open("w") as file:
                for number, (item, value) in enumerate(zip(own["item"], own["value"], strict=True)):
                    sample = {"doc_id": number, "doc": {}, "arguments": asked, "metrics": ["acc"]}
                    print(json.dumps(sample | {"doc_hash": f"{item:064}", "acc": value}), file=file)
        (home / arm / f"results_{_DATE}.json").write_text(json.dumps({"results": results}))
    return [home / arm for arm in rows["arm"].unique()]


def _compared(out: Path, *paths: Path) -> dict[str, float]:
    flags = ("--baseline", "model-0", "--overall", "--out", out)
    seconds, said = _run(_OURS, "compare", *paths, *flags)
    findings = json.loads((out / "findings.json").read_text())["findings"]
    return {"findings": len(findings), "loads_torch": said.endswith("True\n"), "seconds": seconds}


def _run(code: str, *words: object) -> tuple[float, str]:
    start = time.perf_counter()
    said = subprocess.check_output([sys.executable, "-c", code, *map(str, words)], text=True)
    return round(time.perf_counter() - start, 2), said
