"""One timeline for all the ranks of a job."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from devplace import tracing
from devplace.arguments import as_path
from devplace.distributed.communicator import Communicator
from devplace.files import PathLike, atomic_write, scratch_beside


@contextlib.contextmanager
def profiled(path: PathLike | None, communicator: Communicator) -> Iterator[list[tracing.Total]]:
    """Record a `with` block on every rank, and have rank 0 write the merged timeline. Every rank must enter it.

    Args:
        path: The trace file, which Perfetto opens. With None, nothing is recorded.
        communicator: The job's, from `connect`.

    Yields:
        A list that holds, on rank 0 and once the block has ended, where the time went.

    Raises:
        FileError: The file cannot be written. That is found before the block begins.
    """
    totals: list[tracing.Total] = []
    if path is None:
        yield totals
        return
    file: Path = as_path("profile", path)
    if communicator.rank == 0:
        scratch_beside(file).close()
    with tracing.record(communicator.rank) as trace:
        yield totals
    others = communicator.allgather(trace.events if communicator.rank else [])
    if communicator.rank == 0:
        for events in others:
            trace.merge(events)
        with atomic_write(file) as output:
            output.write(trace.to_json())
        totals += trace.totals()
