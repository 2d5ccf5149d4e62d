"""What large inputs cost, and how soon those past a limit are refused.

    OMP_NUM_THREADS=1 python benchmarks/sizes.py [limits] [million] [growth]

Prints one JSON line for each case, with its CPU seconds and peak resident memory. Each case runs
in a fork, so this needs Linux.
"""

import gzip
import json
import os
import resource
import struct
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import nnassay
from nnassay.data import load_data_set, load_task

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

_CAP = 2**30
Record = dict[str, object]


def limits(home: Path) -> Iterator[Record]:
    """Each reader may take 1 GB of address space beyond what the imports took."""
    (home / "sparse.csv").touch()
    os.truncate(home / "sparse.csv", 501 * 2**20)
    _write_lines(home / "rows.csv", "arm,role,item,value", "ours,treatment,{},0.5", 5_100_000)
    _write_lines(home / "pairs.csv", "input,output", "word{0},answer{0}", 1_100_000)
    _write_lines(home / "pairs.json", "[", '["word{0}", "answer{0}"],', 1_100_000)
    _write_lines(home / "pairs.jsonl", "", '  {{"input": "a{0}", "output": "b{0}"}}', 1_100_000)
    with gzip.open(home / "packed.csv.gz", "wb", compresslevel=1) as file:
        file.writelines(bytes(2**20) for _ in range(600))
    # One long text, which Parquet stores once.
    repeated = pa.DictionaryArray.from_arrays(np.zeros(5000, np.int32), ["a" * 10**7])
    pq.write_table(pa.table({"text": repeated}), home / "texts.parquet", store_schema=False)
    for name in ("images/cat", "images/dog", "idx"):
        (home / name).mkdir(parents=True)
    for name in ("cat", "dog"):
        Image.new("1", (9000, 9000)).save(home / f"images/{name}/0.png")
    for name in ("images-idx3", "labels-idx1"):
        header = struct.pack(">HBB3I", 0, 8, 3, 9000, 1024, 1024)
        (home / f"idx/train-{name}-ubyte").write_bytes(header)
    cases = {
        "a file of 501 MB": partial(nnassay.compare, home / "sparse.csv"),
        "a table of 5,100,000 rows": partial(nnassay.compare, home / "rows.csv"),
        "a task of 1,100,000 pairs": partial(load_task, home / "pairs.csv"),
        "1,100,000 pairs in JSON": partial(load_task, home / "pairs.json"),
        "1,100,000 pairs in JSON Lines": partial(load_task, home / "pairs.jsonl"),
        "a gzip file that unpacks to 600 MB": partial(load_task, home / "packed.csv.gz"),
        "a Parquet file that decodes to 50 GB": partial(load_task, home / "texts.parquet"),
        "images of 9,000 x 9,000 pixels": partial(load_data_set, home / "images"),
        "a data set of 8.8 GB": partial(load_data_set, home / "idx"),
    }
    for name, read in cases.items():
        yield {"refused": name, **_forked(partial(_refused_under_cap, read))}


def million(home: Path) -> Iterator[Record]:
    """The whole command in a fresh process, from a CSV of 17-digit numbers to the report."""
    for items in (10_000, 100_000):
        _write_results(home / "rows.csv", items)
        words = ["-m", "nnassay", "compare", home / "rows.csv", "--out", home / str(items)]
        child = subprocess.Popen([sys.executable, *words], stdout=subprocess.DEVNULL)
        yield {"command": "compare", "rows": 10 * items, **_cost(child.pid)}


def growth(home: Path) -> Iterator[Record]:
    """Each assay from Python, at one size and at ten times that, with no report."""
    for name, (unit, usual, work) in _jobs().items():
        work(usual // 2)  # Here, so that the forks have the imports.
        for size in (usual, 10 * usual):
            yield {"assay": name, unit: size, **_forked(partial(work, size))}


def _jobs() -> dict[str, tuple[str, int, Callable[[int], object]]]:
    import forecasts
    import planted_grafts
    import torch

    from nnassay.studies.graft_lm import _toy

    toy, words = _toy.planted("toy", code=20), _toy.task().items

    def examples(count: int) -> tuple[torch.Tensor, torch.Tensor]:
        return forecasts.gaussian(count, 16, 1, torch.float32)[0], torch.arange(count) % 2

    def graft(draws: int) -> object:
        task = {each.input: each.outputs for each in words}
        return nnassay.graft(toy, toy, task, shots=3, draws=draws, progress=False)

    def graft_activations(items: int) -> object:
        target, control = (planted_grafts.stratum(channel, items) for channel in (1, 0))
        return planted_grafts.graft(target=target, control=control)

    def audit(seeds: int) -> object:
        sizes = {"depth": 1, "width": 8, "epochs": 1, "seeds": seeds}
        return nnassay.audit("dfa", examples(500), progress=False, **sizes)

    def forecast(inits: int) -> object:
        return nnassay.forecast(examples(32), widths=[16], inits=inits, draws=2, progress=False)

    def reliance(items: int) -> object:
        model = forecasts.network([16, 16, 2], dtype=torch.float32)
        return nnassay.reliance(model, {"all": examples(items)}, switch="0", progress=False)

    def calibration(rows: int) -> object:
        gaps = np.random.default_rng(0).random((rows, 2))
        table = pd.DataFrame(gaps, columns=["empirical_gap", "my_gap"])
        return nnassay.calibration(table.assign(depth=1, width=1, init_seed=range(rows)))

    return {
        "graft": ("null draws", 39, graft),
        "graft_activations": ("items", 500, graft_activations),
        "audit": ("seeds", 2, audit),
        "forecast": ("initializations", 4, forecast),
        "reliance": ("items", 5000, reliance),
        "calibration": ("rows", 10_000, calibration),
    }


def _write_lines(path: Path, header: str, form: str, count: int) -> None:
    with path.open("w") as file:
        print(header, file=file)
        file.writelines(map(f"{form}\n".format, range(count)))


def _write_results(path: Path, items: int) -> None:
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        print("arm,role,seed,item,value", file=file)
        for arm in ("ours,treatment", "theirs,baseline"):
            for seed in range(5):
                values = enumerate(rng.normal(size=items).tolist())
                file.writelines(f"{arm},{seed},q{item},{value}\n" for item, value in values)


def _refused_under_cap(read: Callable[[], object]) -> None:
    taken = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (taken + _CAP, taken + _CAP))
    try:
        read()
    except nnassay.InputError as error:
        assert "limit" in str(error) or "at most" in str(error), error
    else:
        raise AssertionError("It was not refused.")


def _forked(work: Callable[[], object]) -> Record:
    if pid := os.fork():
        return _cost(pid)
    try:
        work()
        os._exit(0)
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)


def _cost(pid: int) -> Record:
    _, status, used = os.wait4(pid, 0)
    assert status == 0, "The case failed."
    return {"cpu_s": round(used.ru_utime + used.ru_stime, 2), "peak_mb": used.ru_maxrss // 1024}


def main(names: list[str]) -> None:
    parts = {each.__name__: each for each in (limits, million, growth)}
    for name in names or parts:
        with tempfile.TemporaryDirectory() as home:
            for record in parts[name](Path(home)):
                print(json.dumps(record), flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
