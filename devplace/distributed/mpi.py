"""The communicator over MPI. Importing this module loads the MPI library, and `join` starts it.

Every exchange is started without blocking and then polled, so that a waiting rank can give way to others on its
core, and the watchdog can see what it waits for.
"""

import atexit
import contextlib
import ctypes
import json
import os
import re
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import mpi4py
import numpy as np

from devplace.distributed.communicator import PIECE, Communicator, usable_cores
from devplace.distributed.environment import OPEN_MPI, Launcher
from devplace.distributed.waits import CLOCK
from devplace.distributed.watchdog import Watchdog, default_stall_seconds, startup_deadline
from devplace.distributed.window import STORES_ARE_ORDERED, Turnstile, open_window
from devplace.errors import DevplaceWarning, TrainingError, UsageError
from devplace.tensors import Array

_REMEDY = "Load the cluster's MPI module or set MPI4PY_LIBMPI to its libmpi; on one host, `ranks=` needs no launcher."
if "SLURM_STEP_ID" in os.environ:
    _REMEDY += (
        " Give srun --mpi=pmix for Open MPI, or --mpi=pmi2 for an MPICH, such as the one that comes with devplace."
    )

# The wrong library may abort as it starts, so it is looked at first.
mpi4py.rc(initialize=False, finalize=True)
try:
    from mpi4py import MPI
except (ImportError, RuntimeError) as error:
    raise TrainingError(f"cannot load an MPI library. {_REMEDY}") from error

_SHIFT_TAG = 1001
_QUICK_POLLS = 32
_AWAKE_SECONDS = 0.02
# Counting a shorter wait would slow the steps of a tiny model.
_UNCOUNTED_SECONDS = 50e-6
_give_way: Callable[[], object] = getattr(os, "sched_yield", lambda: time.sleep(0))


class MpiCommunicator(Communicator):
    def __init__(self, comm: MPI.Intracomm, watchdog: Watchdog, parent: Communicator | None = None) -> None:
        self._comm, self._watchdog = comm, watchdog
        self.rank, self.size = comm.rank, comm.size
        self._host: Communicator | None = None
        self._arrive: Callable[[], MPI.Request | Turnstile] = comm.Ibarrier
        if parent is None:
            self._survey_hosts()
        else:
            self.local_rank, self.local_size = parent.local_rank, parent.local_size
            self.hosts, self.threads = parent.hosts, parent.threads

    @property
    def stall_seconds(self) -> float:
        return self._watchdog.stall_seconds

    @contextlib.contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        waits, key = self._watchdog.waits, object()
        waits[key] = what
        try:
            yield
        finally:
            del waits[key]

    def allreduce_at(self, address: int, count: int) -> None:
        # Open MPI's non-blocking reductions do not take a GPU's memory.
        with CLOCK.running():
            self._comm.Allreduce(MPI.IN_PLACE, [MPI.buffer.fromaddress(address, 4 * count), MPI.FLOAT])

    def barrier(self) -> None:
        if self.size > 1:
            self._run("a barrier", self._arrive)

    def allreduce(self, array: Array) -> None:
        for piece in _pieces(array):
            self._run("an allreduce", self._comm.Iallreduce, MPI.IN_PLACE, piece)

    def reduce(self, array: Array) -> None:
        for piece in _pieces(array):
            self._run("a reduce", self._comm.Ireduce, *((piece, None) if self.rank else (MPI.IN_PLACE, piece)))

    def broadcast(self, array: Array) -> None:
        for piece in _pieces(array):
            self._run("a broadcast", self._comm.Ibcast, [piece, MPI.BYTE])

    def alltoall(self, outgoing: Array, incoming: Array) -> None:
        self._run("an all-to-all", self._comm.Ialltoall, [outgoing, MPI.BYTE], [incoming, MPI.BYTE])

    def allgather(self, value: Any) -> list[Any]:
        mine = json.dumps(value).encode()
        lengths = np.empty(self.size, np.int64)
        self._run("an allgather", self._comm.Iallgather, np.array([len(mine)], np.int64), lengths)
        texts = np.empty(lengths.sum(), np.uint8)
        self._run("an allgather", self._comm.Iallgatherv, [mine, MPI.BYTE], [texts, lengths.tolist(), MPI.BYTE])
        return [json.loads(text.tobytes()) for text in np.split(texts, lengths.cumsum()[:-1])]

    def send(self, array: Array, to: int, tag: int = 0) -> None:
        for piece in _pieces(array):
            self._run("a send", self._comm.Isend, [piece, MPI.BYTE], to, tag)

    def receive(self, array: Array, source: int, tag: int = 0) -> None:
        for piece in _pieces(array):
            self._run("a receive", self._comm.Irecv, [piece, MPI.BYTE], source, tag)

    def sender(self, tag: int = 0) -> int | None:
        status = MPI.Status()
        return status.source if self._comm.Iprobe(MPI.ANY_SOURCE, tag, status) else None

    def shift(self, outgoing: Array, incoming: Array, by: int) -> None:
        to, source = (self.rank + by) % self.size, (self.rank - by) % self.size
        for sent, received in zip(_pieces(outgoing), _pieces(incoming), strict=True):
            receipt = self._comm.Irecv([received, MPI.BYTE], source, _SHIFT_TAG)
            self._run("a ring exchange", self._comm.Isend, [sent, MPI.BYTE], to, _SHIFT_TAG)
            self._run("a ring exchange", MPI.Request, receipt)

    def split(self, group: int) -> "MpiCommunicator":
        # Split blocks and spins, so the ranks meet first where the watchdog sees them.
        self.barrier()
        return MpiCommunicator(MPI.Intracomm(self._comm.Split(group, self.rank)), self._watchdog, self)

    def host(self) -> Communicator:
        if self._host is None:
            self.barrier()
            host = self.split(self._first_rank_on_host())
            if limit := _window_ranks():
                host = host.split(host.rank // limit)
            window = open_window(host, Turnstile.SPACING * host.size) if host.size > 1 else None
            if window is not None and STORES_ARE_ORDERED:
                host._arrive = Turnstile(window, host.rank).arrive
            elif window is None and host.size > 1:
                if self.rank == 0:
                    warnings.warn("ranks on one host cannot share memory, so they send messages.", DevplaceWarning, 2)
                host = host.split(host.rank)
            self._host = host
        return self._host

    def share(self, count: int) -> Array:
        window = open_window(self, count) if self.size > 1 else super().share(count)
        if window is None:
            raise TrainingError(
                f"cannot share {4 * count:,} bytes among {self.size} ranks. "
                "Raise the limits on memory and file size, or set DEVPLACE_WINDOW_RANKS=1."
            )
        return window

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        try:
            yield
        except GeneratorExit:
            raise
        except BaseException as error:
            if isinstance(error, SystemExit) and not error.code:
                raise
            self._watchdog.fail(error)

    def _run(self, what: str, start: Callable[..., MPI.Request | Turnstile], *arguments: object) -> None:
        waits, key = self._watchdog.waits, object()
        waits[key] = what
        try:
            _wait(start(*arguments))
        finally:
            del waits[key]

    def _first_rank_on_host(self) -> int:
        local = self._comm.Split_type(MPI.COMM_TYPE_SHARED, self.rank)
        first = local.group.Translate_ranks([0], self._comm.group)[0]
        local.Free()
        return first

    def _survey_hosts(self) -> None:
        first, cores = self._first_rank_on_host(), usable_cores()
        everyone = self.allgather((first, cores))
        local = {rank: set(theirs) for rank, (host, theirs) in enumerate(everyone) if host == first}
        self.local_rank, self.local_size = list(local).index(self.rank), len(local)
        self.hosts = tuple(Counter(host for host, _ in everyone).values())
        # A launcher may have bound each rank to cores of its own, which need no sharing out.
        self.threads = max(1, len(cores) // sum(not theirs.isdisjoint(cores) for theirs in local.values()))


class _Line:
    """The watchdogs' channel: messages with no content, whose tag is the word."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self.rank, self.size = comm, comm.rank, comm.size

    def tell(self, rank: int, word: int) -> None:
        with contextlib.suppress(MPI.Exception):
            self._comm.Isend(b"", rank, word).Free()

    def hear(self) -> tuple[int, int] | None:
        status = MPI.Status()
        with contextlib.suppress(MPI.Exception):
            # A probe may only fetch a message, for the next one to find.
            if any(self._comm.Iprobe(status=status) for _ in range(3)):
                self._comm.Recv(bytearray(), status.source, status.tag)
                return status.source, status.tag
        return None

    def abort(self, status: int) -> None:
        MPI.COMM_WORLD.Abort(status)


_joined: tuple[Communicator, Watchdog] | None = None


def join(launcher: Launcher, stall_seconds: float | None) -> Communicator:
    global _joined
    world, watchdog = _joined = _joined or _start(launcher, stall_seconds or default_stall_seconds())
    watchdog.stall_seconds = stall_seconds or watchdog.stall_seconds
    return world


def _start(launcher: Launcher, stall_seconds: float) -> tuple[Communicator, Watchdog]:
    vendor = MPI.get_vendor()[0]
    if launcher.name == OPEN_MPI and vendor != "Open MPI":
        raise TrainingError(f"{launcher.name} started this job, but the MPI library found is {vendor}. {_REMEDY}")
    with startup_deadline(launcher, stall_seconds):
        if not MPI.Is_initialized():
            MPI.Init_thread()
        world, line, farewell = (MPI.COMM_WORLD.Dup() for _ in range(3))
    size = world.size
    if size != (launcher.size or size) or size <= launcher.rank:
        raise TrainingError(
            f"{launcher.name} started {launcher.size or 'several'} ranks, but the MPI library, {vendor}, sees {size}: "
            f"they do not belong together. {_REMEDY}"
        )
    if MPI.Query_thread() < MPI.THREAD_MULTIPLE:
        raise TrainingError(f"this build of {vendor} lacks MPI_THREAD_MULTIPLE. Use one that has it.")
    watchdog = Watchdog(_Line(line), stall_seconds)

    @atexit.register
    def leave() -> None:
        # Stay to answer the roll until all have ended. Rank 0 may have long work of its own, so this has no limit.
        watchdog.ended = True
        if not MPI.Is_finalized():
            _wait(farewell.Ibarrier())
        watchdog.close()

    sys.excepthook = lambda _, error, __: watchdog.fail(error)
    communicator = MpiCommunicator(world, watchdog)
    _unlink_shared_memory()
    return communicator, watchdog


def is_cuda_aware() -> bool | None:
    """What the library says of itself. None before it has started, when it cannot be asked."""
    if not MPI.Is_initialized():
        return None
    if os.environ.get("MPICH_GPU_SUPPORT_ENABLED") == "1" and "CRAY" in MPI.Get_library_version():
        return True
    # A name is looked up in the whole process, or in the libraries that mpi4py's module was linked with.
    for library in (None, MPI.__file__) if sys.platform == "linux" else ():
        if query := getattr(ctypes.CDLL(library), "MPIX_Query_cuda_support", None):
            return bool(query())
    return False


def _unlink_shared_memory() -> None:
    """MPICH removes its files only when it ends in order. Once all ranks have mapped them, they need no names."""
    with contextlib.suppress(OSError):
        for name in set(re.findall(rb" (/dev/shm/mpich_\w+)$", Path("/proc/self/maps").read_bytes(), re.MULTILINE)):
            Path(os.fsdecode(name)).unlink(missing_ok=True)


def _wait(request: MPI.Request | Turnstile) -> None:
    done = request.Test
    for _ in range(_QUICK_POLLS):
        if done():
            return
    start = time.monotonic()
    while time.monotonic() - start < _UNCOUNTED_SECONDS:
        if done():
            return
        _give_way()
    with CLOCK.running():
        while not done():
            if time.monotonic() - start < _AWAKE_SECONDS:
                _give_way()
            else:
                time.sleep(0.0001)


def _pieces(array: Array) -> list[Array]:
    if not array.flags.c_contiguous:
        raise UsageError("only contiguous arrays can be exchanged. Pass a copy.")
    flat = array.reshape(-1)
    return [flat] if len(flat) <= PIECE else [flat[start : start + PIECE] for start in range(0, len(flat), PIECE)]


def _window_ranks() -> int:
    given = os.environ.get("DEVPLACE_WINDOW_RANKS") or "0"
    if not given.isdecimal():
        raise UsageError(f"DEVPLACE_WINDOW_RANKS is {given!r}. Set it to a number of ranks.")
    return int(given)
