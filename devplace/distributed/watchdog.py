"""Ending a job that cannot go on, with one message.

Each rank has a watchdog thread. When its rank fails or has waited too long, it calls the roll: the other watchdogs
answer with what their ranks are doing, and promise to keep quiet. Of those who called at once, the lowest reports.
"""

import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import NoReturn, Protocol

from devplace.distributed.communicator import name_ranks
from devplace.distributed.environment import ALONE, JOB_FOLDER, Launcher, tasks_beside
from devplace.errors import WORDING, DevplaceError, TrainingError, UsageError

STALL_SECONDS = 300.0

_TICK_SECONDS = 0.05
_ANSWER_SECONDS = 3.0
_NOTICE_SECONDS = 20.0
_DEADLINE_PROGRAM = """
import json, os, select, sys, time
limit, stalled, notice_at, notice, tasks, deserted = json.loads(sys.argv[1])
def lives(task):
    try:
        return open(f"/proc/{task}/stat", "rb").read().rpartition(b")")[2].split()[0] != b"Z"
    except OSError:
        return False
start = time.monotonic()
while not select.select([0], [], [], 0.2)[0]:
    waited = time.monotonic() - start
    if waited > limit or not all(map(lives, tasks)):
        print(stalled if waited > limit else deserted, file=sys.stderr, flush=True)
        os.kill(os.getppid(), 9)
        break
    if notice and waited > notice_at:
        notice = print(notice, file=sys.stderr, flush=True)
"""


class Word(IntEnum):
    """What one watchdog says to another: a call, one of the answers, or that the job is over."""

    CALL = 0
    WORKING = 1
    WAITING = 2
    ENDED = 3
    CALLING = 4
    QUIT = 5


class Line(Protocol):
    """The watchdogs' own channel. Nothing on it waits for the other side."""

    rank: int
    size: int

    def tell(self, rank: int, word: int) -> None: ...
    def hear(self) -> tuple[int, int] | None: ...
    def abort(self, status: int) -> None: ...


class Watchdog:
    def __init__(self, line: Line, stall_seconds: float) -> None:
        self.stall_seconds = stall_seconds
        self.waits: dict[object, str] = {}
        """The exchanges under way, each under a key of its own."""
        self.ended = False
        self._line = line
        self._failure: tuple[str, int] | None = None
        self._promised_at: float | None = None
        self._calling = False
        self._ending = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="devplace watchdog", daemon=True)
        self._thread.start()

    def fail(self, error: BaseException) -> NoReturn:
        """End the job because of `error`."""
        if self._line.rank:
            # An error that all ranks meet is best told by the first.
            time.sleep(5 * _TICK_SECONDS)
        self._failure = self._failure or _describe(error, self._line.rank)
        while True:
            time.sleep(_TICK_SECONDS)

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _watch(self) -> None:
        first_seen: dict[object, float] = {}
        while not self._closed.wait(_TICK_SECONDS):
            self._answer()
            now, waits = time.monotonic(), self.waits.copy()
            first_seen = {key: first_seen.get(key, now) for key in waits}
            if self._promised_at is not None and now - self._promised_at < 3 * _ANSWER_SECONDS:
                continue
            if self._failure:
                self._call_roll(*self._failure, patience=_ANSWER_SECONDS)
                self._end(*self._failure)
            # The roll call and the abort are part of the limit.
            reserve = min(2 * _ANSWER_SECONDS, self.stall_seconds / 2)
            for key, since in first_seen.items():
                if now - since > self.stall_seconds - reserve:
                    self._end_stall(waits[key], patience=reserve / 2)

    def _end_stall(self, exchange: str, patience: float) -> NoReturn:
        stall = f"the job stalled: rank {self._line.rank} waited in {exchange}"
        advice = (
            "Check those ranks and the network, then go on with `resume=True`. "
            f"If they are only slow, raise `stall_seconds=` from {self.stall_seconds:g}."
        )
        answers = self._call_roll(f"{stall}, and cannot reach the other ranks. {advice}", 1, patience)
        self._end(f"{stall} {self._absentees(answers)}. {advice}", 1)

    def _answer(self) -> dict[int, int]:
        """Answer the calls that have come, and return the answers that have."""
        answers = {}
        while heard := self._line.hear():
            rank, word = heard
            if word == Word.QUIT:
                with self._ending:
                    _exit_soon()
                    threading.Event().wait()
            elif word != Word.CALL:
                answers[rank] = word
            elif self._calling:
                self._line.tell(rank, Word.CALLING)
            else:
                self._promised_at = time.monotonic()
                self._line.tell(rank, Word.ENDED if self.ended else Word.WAITING if self.waits else Word.WORKING)
        return answers

    def _call_roll(self, message: str, status: int, patience: float) -> dict[int, int]:
        """The others' answers, once it falls to this rank to report. If MPI itself hangs, ends with `message`."""
        backstop = threading.Timer(patience + 3 * _ANSWER_SECONDS, self._end, (message, status))
        backstop.daemon = True
        backstop.start()
        self._calling = True
        deadline = time.monotonic() + patience
        self._tell_others(Word.CALL)
        answers: dict[int, int] = {}
        outranked = False
        while outranked or (len(answers) < self._line.size - 1 and time.monotonic() < deadline):
            answers |= self._answer()
            outranked = any(rank < self._line.rank and word == Word.CALLING for rank, word in answers.items())
            time.sleep(_TICK_SECONDS / 10)
        return answers

    def _tell_others(self, word: Word) -> None:
        for rank in range(self._line.size):
            if rank != self._line.rank:
                self._line.tell(rank, word)

    def _absentees(self, answers: dict[int, int]) -> str:
        others = [rank for rank in range(self._line.size) if rank != self._line.rank]
        reasons = {Word.WORKING: "running, but not arriving", Word.ENDED: "already ended", None: "not answering"}
        found = [
            f"{name_ranks(ranks)} ({reason})"
            for word, reason in reasons.items()
            if (ranks := [rank for rank in others if answers.get(rank) == word])
        ]
        return f"for {' and '.join(found)}" if found else "and every other rank was waiting too"

    def _end(self, message: str, status: int) -> NoReturn:
        with self._ending:
            try:
                _report_failure(message, status, is_stall=self._failure is None)
                # A launcher that is told to abort drops the output that it has not yet passed on.
                time.sleep(0.2)
                _exit_soon()
                # A launcher that is cut off from this host cannot end its other ranks.
                self._tell_others(Word.QUIT)
                self._line.abort(status)
            finally:
                os._exit(status)


@contextlib.contextmanager
def startup_deadline(launcher: Launcher, stall_seconds: float) -> Iterator[None]:
    """Kill this rank if MPI does not start in time. That needs a process, since starting MPI holds the GIL."""
    rank, alone = launcher.rank, f"If this process is meant to run by itself, set {ALONE}=1."
    deserted = f"{launcher.name} started {launcher.size} tasks, but another has ended without joining this one. {alone}"
    tasks, started = tasks_beside(launcher)
    if len(tasks) < started:
        raise TrainingError(deserted)
    notice = "" if rank else f"Waiting for the other ranks that {launcher.name} started. {alone}"
    message = (
        f"error: the job stalled: rank {rank} waited {stall_seconds:g} s for the other ranks to start. "
        "Look above for one that failed, and check the hosts and the network."
    )
    # Staggered, so that the launcher has ended the job before a second rank speaks.
    seconds = min(stall_seconds + _ANSWER_SECONDS * rank.bit_length(), 1e6)
    orders = [seconds, message, _NOTICE_SECONDS, notice, tasks if len(tasks) == started else [], f"error: {deserted}"]
    command = [sys.executable, "-I", "-S", "-c", _DEADLINE_PROGRAM, json.dumps(orders)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) if os.name == "posix" else contextlib.nullcontext():
        yield


def _report_failure(message: str, status: int, is_stall: bool) -> None:
    """On a rank: hand the job's last word to `launch`, or print it under any other launcher."""
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
    with contextlib.suppress(KeyError, OSError):
        # For a batch script. srun's exit status is that of whichever task its own signals have ended.
        Path(os.environ["DEVPLACE_FAULT_FILE"]).write_text("stall\n" if is_stall else "error\n")
    with contextlib.suppress(KeyError, OSError):
        Path(os.environ[JOB_FOLDER], "failure").write_text(json.dumps([message, status, is_stall]))
        return
    plain = "".join(letter if letter.isprintable() or letter == "\n" else ascii(letter)[1:-1] for letter in message)
    os.write(2, f"error: {plain}\n".encode())


def _exit_soon() -> None:
    """Fall silent, and exit in a second unless the launcher is quicker. This works while MPI holds the GIL."""
    # MPI's own account of the abort would be a second message.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    faulthandler.dump_traceback_later(1, file=2, exit=True)


def _describe(error: BaseException, rank: int) -> tuple[str, int]:
    """The message and the exit status."""
    if isinstance(error, DevplaceError) and not os.environ.get("DEVPLACE_TRACEBACK"):
        message = WORDING.get()(error)
        return f"rank {rank}: {message}" if rank else message, 2 if isinstance(error, UsageError) else 1
    if isinstance(error, MemoryError):
        return f"rank {rank} is out of memory. Use a smaller batch or fewer ranks on a host.", 1
    if isinstance(error, KeyboardInterrupt):
        return f"rank {rank} was interrupted.", 128 + signal.SIGINT
    details = "".join(traceback.format_exception(error)).rstrip()
    return f"rank {rank} failed with {type(error).__name__}, which ends the job.\n{details}", 1


def default_stall_seconds() -> float:
    given = os.environ.get("DEVPLACE_STALL_SECONDS")
    try:
        seconds = float(given or STALL_SECONDS)
    except ValueError:
        seconds = 0
    if not seconds > 0:
        raise UsageError(f"DEVPLACE_STALL_SECONDS is {given!r}. Set it to a number of seconds above 0.")
    return seconds
