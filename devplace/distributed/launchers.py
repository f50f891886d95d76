"""Joining the job of the launcher that started this process."""

import os
from numbers import Integral

from devplace.arguments import require
from devplace.distributed.communicator import Communicator
from devplace.distributed.environment import ALONE, ancestor_programs, find_launcher, library_candidates
from devplace.errors import UsageError


def must_launch(ranks: int | None) -> bool:
    """Whether `ranks` asks this process to start a job. Under a launcher it may only repeat the job's size."""
    require("ranks", ranks, Integral | None, "a whole number")
    if ranks is not None and ranks < 1:
        raise UsageError(f"`ranks=` must be at least 1, not {ranks}.")
    launcher = find_launcher()
    if launcher is None:
        return ranks is not None and ranks > 1
    if ranks is not None and ranks != (size := launcher.size or connect().size):
        raise UsageError(
            f"`ranks=` is {ranks}, but {launcher.name} started {size} ranks. "
            f"Leave it out, or set {ALONE}=1 to start a job apart."
        )
    return False


def connect(stall_seconds: float | None = None) -> Communicator:
    """The communicator of the job that this process belongs to. Without a launcher, MPI is never loaded.

    Args:
        stall_seconds: A rank that waits this long for another ends the job. The default is the last value given, or
            DEVPLACE_STALL_SECONDS, or 300.

    Returns:
        All the job's ranks, or a group of one.

    Raises:
        TrainingError: No MPI library is found that works with the launcher.
        UsageError: The limit is not above 0.
    """
    if stall_seconds is not None and not stall_seconds > 0:
        raise UsageError(f"the stall limit must be more than 0 seconds, not {stall_seconds}.")
    launcher = find_launcher()
    if launcher is None:
        return Communicator()
    if "MPI4PY_LIBMPI" not in os.environ:
        os.environ["MPI4PY_LIBMPI"] = os.pathsep.join(library_candidates(launcher, ancestor_programs()))
    from devplace.distributed.mpi import join

    return join(launcher, stall_seconds)
