"""Keeps torch's threads from spinning while other programs need the cores.

Between two operations a thread of GNU OpenMP spins for milliseconds, which is quickest on an idle
machine. On a busy one it uses up its turn on the core, and every operation then waits for it to be
given another. The spin's length is read from the environment as torch loads, too early for a
library. But OpenMP also documents that it spins only briefly while it has more threads than cores.
So while the cores are contended, we keep some spare threads asleep. Torch's own threads stay as
many as they were, and so no digit of a result changes.
"""

import ctypes
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_TASKS = Path("/proc/self/task")
_CONTENDED = 0.25
"""The share of its time that a thread may spend queued for a core."""
_SHORTEST_LOOK, _LOOK_FOR_EACH_THREAD = 0.1, 0.005
_LONGEST_HOLD = 64
"""In looks. Threads spin during a look, so this bounds the share of time that is lost to them."""
_FEW_SPARES = 64

_watching = threading.Lock()


@contextmanager
def sharing_cores() -> Iterator[None]:
    """While the block runs, waiting threads sleep if the machine is busy. It acts on Linux only."""
    with ExitStack() as stack:
        if _TASKS.is_dir() and _watching.acquire(blocking=False):
            stack.callback(_watching.release)
            done = threading.Event()
            watcher = threading.Thread(target=_watch, args=(done,), name="nnassay", daemon=True)
            # The work goes on unwatched where no thread can be started.
            with suppress(RuntimeError):
                watcher.start()
                stack.callback(watcher.join)
                stack.callback(done.set)
        yield


def _watch(done: threading.Event) -> None:
    """Waking a thread also queues it, so contention is measured only while no spare is held."""
    looks = 1
    with suppress(OSError, RuntimeError):
        while not done.is_set():
            before, start = _seconds_queued(), time.monotonic()
            look = max(_SHORTEST_LOOK, _LOOK_FOR_EACH_THREAD * len(before))
            if done.wait(look):
                return
            waits = (now - before.get(thread, now) for thread, now in _seconds_queued().items())
            if max(waits, default=0) < _CONTENDED * (time.monotonic() - start):
                looks = 1
                continue
            looks = min(4 * looks, _LONGEST_HOLD)
            # OpenMP ends a team only with the thread that started it.
            holder = threading.Thread(target=_hold_spares, args=(done, looks * look), daemon=True)
            holder.start()
            holder.join()


def _seconds_queued() -> dict[str, float]:
    """How long each other thread of this process has been ready to run, and without a core.

    The caller is left out, since even on an idle machine it queues behind torch's threads.
    """
    queued = {}
    for task in _TASKS.iterdir():
        with suppress(OSError):
            queued[task.name] = int((task / "schedstat").read_bytes().split()[1]) / 1e9
    queued.pop(str(threading.get_native_id()), None)
    return queued


def _hold_spares(done: threading.Event, seconds: float) -> None:
    """Starts a team with nothing to do, in each copy of GNU OpenMP that is loaded."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, AttributeError):
        loaded = re.findall(rb"/.*/libgomp[^/\n]*$", Path("/proc/self/maps").read_bytes(), re.M)
        for path in set(loaded):
            openmp = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)
            threads = openmp.omp_get_max_threads()
            # Whoever keeps to a few threads on a large machine may not be allowed many more.
            if threads > 1 and cores <= max(_FEW_SPARES, 2 * threads):
                openmp.GOMP_parallel(openmp.omp_get_thread_num, None, cores + 1, 0)
    done.wait(seconds)
