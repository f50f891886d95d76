"""One timeline for all ranks."""

import contextlib
import json
from collections.abc import Iterator

import numpy as np

from devplace import tracing
from devplace.distributed import Communicator
from devplace.files import PathLike, atomic_write


@contextlib.contextmanager
def recording(path: PathLike | None, communicator: Communicator) -> Iterator[list[tracing.Total]]:
    """Collective. After the block, rank 0 has written the timeline to `path`, and has its totals in the list."""
    totals: list[tracing.Total] = []
    communicator.require_agreement({"--profile": path is not None})
    if path is None:
        yield totals
        return
    with tracing.record(communicator.rank) as trace:
        yield totals
    own = json.dumps(trace.events if communicator.rank else []).encode()
    padded = own.ljust(max(communicator.allgather(len(own))))
    if (rows := communicator.gather(np.frombuffer(padded, np.uint8))) is not None:
        for row in rows:
            trace.merge(json.loads(row.tobytes()))
        with atomic_write(path) as file:
            file.write(trace.to_json())
        totals += trace.totals()
