"""When spare threads are held, on a scripted account of the queue. benchmarks/busy.py times it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import nnassay
from nnassay import _threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It needs /proc.")

COUNTS_THREADS = """
import ctypes, os, sys, time
from nnassay import _threads

def reaches(wanted):
    deadline = time.monotonic() + 20
    while not wanted(len(os.listdir("/proc/self/task"))):
        assert time.monotonic() < deadline
        time.sleep(0.01)

def queued():
    looks.append(len(os.listdir("/proc/self/task")))
    return {"a thread": time.monotonic() * share}

openmp, cores, looks, share = ctypes.CDLL(sys.argv[1]), len(os.sched_getaffinity(0)), [], 0.05
_threads._seconds_queued = queued
with _threads.sharing_cores():
    reaches(lambda _: len(looks) > 4)
    assert set(looks) == {2}, looks
    share = 0.9
    reaches(lambda count: count > 2 + cores)
    share = 0.0
    reaches(lambda count: count == 2)
    share = 0.9
    reaches(lambda count: count > 2 + cores)
reaches(lambda count: count == 1)
assert openmp.omp_get_max_threads() == cores + 1
"""


def test_spare_threads_are_held_only_while_the_cores_are_contended():
    library = next(Path(torch.__file__).parent.glob("lib/libgomp*"), None)
    if library is None:
        pytest.skip("This torch brings no GNU OpenMP.")
    threads = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0)) + 1)}
    words = [sys.executable, "-c", COUNTS_THREADS, library]
    subprocess.run(words, env=os.environ | threads, check=True)


@pytest.mark.skipif(not Path("/proc/self/schedstat").exists(), reason="The kernel keeps no count.")
def test_the_watcher_counts_every_thread_but_itself():
    with ThreadPoolExecutor(1) as watcher:
        own = watcher.submit(threading.get_native_id).result()
        queued = watcher.submit(_threads._seconds_queued).result()
    assert str(threading.get_native_id()) in queued and str(own) not in queued


def test_one_watcher_lasts_as_long_as_an_assay_even_if_it_fails():
    def watchers():
        return sum(each.name == "nnassay" for each in threading.enumerate())

    def fails(x):
        with _threads.sharing_cores():
            seen.append(watchers())
        raise KeyboardInterrupt

    seen = []
    with pytest.raises(KeyboardInterrupt):
        nnassay.check_gradients(fails, (torch.ones(1),))
    assert (seen, watchers()) == ([1], 0)
