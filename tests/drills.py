"""Fault drills: a command runs in forked children, and each is struck at a random moment.

A moment is a random write to the run folder, plus a random delay. After each fault, every
finished job must be untouched, and any verdict that can be read must be the unbroken run's. The
command then resumes, and must end with the unbroken run's files, byte for byte.
"""

import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from dataclasses import asdict
from functools import partial

import nnassay

_WRITES_BETWEEN_FAULTS = 6
_HARMS = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "deleted": lambda path: path.unlink(),
    "zeroed": lambda path: path.write_bytes(b"PAR1" + bytes(60) + path.read_bytes()[64:]),
}


class Child:
    """`command(out)` in a fork. `strike` is called just before the given write's rename."""

    def __init__(self, command, out, write=None, strike=None):
        sys.stdout.flush()
        self._pipe, inlet = os.pipe()
        self.pid = os.fork()
        if self.pid:
            os.close(inlet)
            return
        status = 1
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            sys.stdout = sys.stderr = os.fdopen(inlet, "w", buffering=1)
            sys.addaudithook(partial(_watch, str(out), itertools.count(), write, strike))
            status = _status_of(command, out)
        finally:
            os._exit(status)

    def end(self):
        """The exit status, negative for a signal, and all that it printed."""
        with os.fdopen(self._pipe) as pipe:
            said = pipe.read()
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1]), said


def _status_of(command, out):
    try:
        command(out)
    except SystemExit as stop:
        return stop.code
    except BaseException:
        traceback.print_exc()
        return 1
    return 0


def _watch(out, count, write, strike, event, arguments):
    if event == "os.rename" and str(arguments[1]).startswith(out) and next(count) == write:
        strike()


def _send(number, delay=0.0):
    if delay:
        threading.Timer(delay, os.kill, (os.getpid(), number)).start()
    else:
        os.kill(os.getpid(), number)


def _contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def _finished_jobs(folder):
    """A file that is written again gets a new time, whatever it holds."""
    return {(path.name, path.stat().st_mtime_ns) for path in folder.glob("evidence/[!.]*")}


class Drill:
    """One command under each fault. Every method counts what it saw, or raises AssertionError."""

    def __init__(self, command, home, seed=0):
        self._command, self._rng = command, random.Random(seed)
        self.clean, self._out = home / "clean", home / "struck"
        start = time.monotonic()
        # In this process, so that each fork has the imports.
        command(self.clean)
        self._files = _contents(self.clean)
        self._pace = (time.monotonic() - start) / len(self._files)
        self._findings = json.loads(self._files["findings.json"])["findings"]
        self.jobs = len(_finished_jobs(self.clean))

    def kill(self, times):
        return self._repeat(times, partial(self._signal, signal.SIGKILL), -signal.SIGKILL, "")

    def interrupt(self, times):
        return self._repeat(times, partial(self._signal, signal.SIGINT), 130, "Stopped.")

    def fill_disk(self, times):
        """A limit on a file's size makes the system refuse the next write part way through."""

        def fault():
            room = self._rng.randrange(100)
            return partial(resource.setrlimit, resource.RLIMIT_FSIZE, (room, room))

        return self._repeat(times, fault, 3, "Make room")

    def damage(self):
        """Each harm is done to a random job's file. One resume then has to mend them all."""
        self._restart(self.clean)
        paths = self._rng.sample(sorted(self._out.glob("evidence/*")), len(_HARMS))
        for path, harm in zip(paths, _HARMS.values(), strict=True):
            harm(path)
            assert self._check_verdicts() != "same"
            shutil.copy(self.clean / "evidence" / path.name, path)
        for path, harm in zip(paths, _HARMS.values(), strict=True):
            harm(path)
        assert Child(self._command, self._out).end()[0] == 0
        self._check_files()
        return Counter(list(_HARMS))

    def two_writers(self, times):
        """A second writer starts while the first is held in mid-write; then two start at once."""
        self._restart()
        for _ in range(times):
            write = self._rng.randrange(_WRITES_BETWEEN_FAULTS)
            first = Child(self._command, self._out, write, partial(_send, signal.SIGSTOP))
            try:
                os.waitpid(first.pid, os.WUNTRACED)
                before = _contents(self._out)
                status, said = Child(self._command, self._out).end()
                assert (status, "Another process" in said) == (2, True), said
                assert _contents(self._out) == before
            finally:
                os.kill(first.pid, signal.SIGKILL)
                first.end()
        racers = [Child(self._command, self._out) for _ in range(2)]
        ends = sorted(racer.end() for racer in racers)
        assert ends[0][0] == 0 and (ends[1][0] == 0 or "Another process" in ends[1][1]), ends
        self._check_files()
        return Counter({"refused": times + (ends[1][0] == 2)})

    def _signal(self, number):
        # A quarter fall between a file's last byte and its rename, which chance would never hit.
        delay = self._rng.uniform(0, self._pace) if self._rng.random() < 0.75 else 0.0
        return partial(_send, number, delay)

    def _repeat(self, times, fault, status, message):
        """Strikes, resumes and strikes again, and starts afresh once a run has reached its end."""
        seen = Counter()
        self._restart()
        while seen.total() < times:
            before = _finished_jobs(self._out)
            write = self._rng.randrange(max(_WRITES_BETWEEN_FAULTS, self.jobs // 2))
            ended, said = Child(self._command, self._out, write, fault()).end()
            assert self._kept(before)
            outcome = self._check_verdicts()
            if ended:
                assert ended == status and message in said and "Traceback" not in said, (
                    ended,
                    said,
                )
                seen["in the report" if outcome == "same" else "among the jobs"] += 1
            if outcome == "same" or seen.total() == times:
                self._resume()
                self._restart()
        return seen

    def _kept(self, before):
        return before <= _finished_jobs(self._out)

    def _check_verdicts(self):
        stored = self._out / "findings.json"
        assert not stored.exists() or stored.read_bytes() == self._files["findings.json"]
        try:
            findings = nnassay.load(self._out).findings
        except nnassay.InputError:
            return "refused"
        if [asdict(each) for each in findings] == self._findings:
            return "same"
        assert all(each.verdict in ("invalid", None) and each.n == 0 for each in findings)
        return "invalid"

    def _resume(self):
        before = _finished_jobs(self._out)
        status, said = Child(self._command, self._out).end()
        assert status == 0, said
        assert self._kept(before)
        self._check_files()

    def _check_files(self):
        files = _contents(self._out)
        unlike = [name for name in files | self._files if files.get(name) != self._files.get(name)]
        assert not unlike, unlike

    def _restart(self, source=None):
        shutil.rmtree(self._out, ignore_errors=True)
        if source:
            shutil.copytree(source, self._out)


def nnassay_command(*words):
    """`nnassay WORDS --out OUT`, as a function of OUT."""
    from nnassay.cli import main

    def command(out):
        given, sys.argv = sys.argv, ["nnassay", *map(str, words), "--out", str(out)]
        try:
            main()
        except SystemExit as stop:
            if stop.code:
                raise
        finally:
            sys.argv = given

    return command
