import threading
from contextlib import closing

import pandas as pd
import pytest
from errands import (
    Errands,
    check_a_killed_worker_costs_only_its_job,
    check_closures_travel_and_errors_come_back,
    run_errands,
)

from nnassay._errors import RunError
from nnassay.runs import Job, Output
from nnassay.runs.workers._pool import Pool, WorkerDied


class Scripted:
    """A worker that loads as `how` says, and dies of any job whose key is `poison`."""

    def __init__(self, how):
        self.how, self.ran, self.stopped = how, [], threading.Event()

    def load(self):
        if self.how == "never":
            self.stopped.wait()
        if self.how != "well":
            raise WorkerDied("It was scripted.")

    def run(self, job, needs):
        self.ran.append(job.key)
        if job.key == "poison":
            raise WorkerDied
        return Output()

    def stop(self):
        self.stopped.set()


def finish(workers, size, *stages):
    done, fresh = [], iter(workers)
    with closing(Pool(lambda: next(fresh), size)) as pool:
        for keys in stages:
            done += [job.key for job, _ in pool.run([(Job(key, key, {}), {}) for key in keys])]
    return done


def test_a_killed_process_costs_only_its_job(tmp_path):
    found = check_a_killed_worker_costs_only_its_job(tmp_path, tmp_path / "run")
    alone = run_errands(Errands(tmp_path / "alone"), None, 1)
    pd.testing.assert_frame_equal(found, alone, check_exact=True)


def test_a_worker_with_no_room_holds_up_no_job_and_the_other_serves_every_stage():
    workers = [Scripted("never"), Scripted("well")]
    assert finish(workers, 2, "abc", "", "de") == workers[1].ran == list("abcde")
    assert all(worker.stopped.is_set() for worker in workers)


def test_a_job_that_kills_three_workers_stops_the_run():
    workers = [Scripted("well") for _ in range(4)]
    with pytest.raises(RunError, match="3 times that the job 'poison' ran"):
        finish(workers, 1, ["a", "poison"])
    assert [worker.ran for worker in workers] == [["a", "poison"], ["poison"], ["poison"], []]


def test_a_worker_may_die_as_it_starts_but_not_every_one():
    assert finish([Scripted("badly"), Scripted("well")], 1, "a") == ["a"]
    with pytest.raises(RunError, match=r"die as they start\. It was scripted"):
        finish([Scripted("badly") for _ in range(9)], 2, "ab")


def test_closures_reach_a_process_and_its_errors_come_back_whole():
    check_closures_travel_and_errors_come_back(workers=2)
