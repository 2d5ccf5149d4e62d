"""Jobs that need no torch, and whose rows say how they were run."""

import os
import signal
import time
import traceback
from pathlib import Path

import numpy as np
import pytest

import nnassay
from nnassay.evidence import schema
from nnassay.runs import Dispatcher, Job, Manifest, Output, Runner, Stage, general_layout


class Errands:
    """Each start of a job leaves a line in `log`, with its key, its process and its first step."""

    def __init__(self, log):
        self.log = Path(log)

    def share_machine(self, workers):
        pass

    def starts(self, key):
        lines = [line.split() for line in self.log.read_text().splitlines()]
        return [(int(pid), int(step)) for name, pid, step in lines if name == key]

    def __call__(self, job, needs):
        so_far = job.checkpoint.load() or Output(arrays={"sum": np.zeros(1)}, facts={"step": 0})
        with self.log.open("a") as log:
            print(job.key, os.getpid(), so_far.facts["step"], file=log)
        if job.params.get("bad"):
            raise nnassay.InputError("That is no input.")
        total = so_far.arrays["sum"]
        for need in needs.values():
            total += need["sum"] + need.arrays["sum"] + need.facts["step"]
        for step in range(so_far.facts["step"], 4):
            total += np.random.default_rng([job.seed, step]).normal()
            job.checkpoint.save(Output(arrays={"sum": total}, facts={"step": step + 1}))
            if step == job.params.get("dies at"):
                os.kill(os.getpid(), signal.SIGKILL)
        while job.params.get("outlasts") and len(self.starts(job.params["outlasts"])) < 2:
            time.sleep(0.05)
        row = {"arm": job.key, "role": "diagnostic", "metric": "sum", "value": total[0]}
        return Output([row], {"sum": total}, {"step": 4})


def run_errands(errands, out, workers, first=None, second=None, device="cpu"):
    """Two jobs with these params, and a third that reads what they leave."""
    early = [
        Job("first", "first", first or {}, seed=1),
        Job("second", "second", second or {}, seed=2),
    ]
    last = Job("last", "last", {}, seed=3, needs={job.key: job for job in early})
    runner = Runner(out, workers, progress=False)
    return runner.run(
        [Stage("early", early), Stage("late", [last])],
        errands,
        manifest=Manifest(assay="errands", config={"device": device}, hashes={}),
        claims=[],
        schema=schema(),
        layout=general_layout,
    ).evidence


def check_a_killed_worker_costs_only_its_job(home, out):
    """`first` is still running when `second` is killed, and until `second` has started again."""
    errands = Errands(home / "log")
    found = run_errands(errands, out, 2, {"outlasts": "second"}, {"dies at": 1})
    assert [step for _, step in errands.starts("second")] == [0, 2]
    assert len(errands.starts("first")) == len(errands.starts("last")) == 1
    assert len({pid for key in ("first", "second") for pid, _ in errands.starts(key)}) == 3
    return found


def check_closures_travel_and_errors_come_back(workers):
    """The error's class is local, and pickle alone could not make it again."""

    class Fussy(Exception):
        def __init__(self, what, *, code):
            super().__init__(f"{what} ({code})")
            self.code = code

    def callback(seed):
        if seed == 2:
            error = Fussy("no good", code=7)
            error.add_note("In the arm 'mine'.")
            raise error from KeyError("deeper")
        return seed * scale

    def do(context, job, needs):
        return Output([{"arm": job.key, "value": context(job.seed)}])

    scale, rows = 1.5, []
    with pytest.raises(Fussy, match=r"no good \(7\)") as caught:
        for seed in (1, 2):
            result = Runner(None, workers, progress=False).run(
                [Stage("only", [Job("job", "job", {}, seed, do=do)])],
                Dispatcher(lambda seed: callback(seed)),
                manifest=Manifest(assay="errands", config={}, hashes={}),
                claims=[],
                schema=schema(),
                layout=general_layout,
            )
            rows += result.evidence["value"].tolist()
    error = caught.value
    assert (rows, error.code, error.__notes__) == ([1.5], 7, ["In the arm 'mine'."])
    assert isinstance(error.__cause__, KeyError)
    assert "in callback" in "".join(traceback.format_exception(error))
