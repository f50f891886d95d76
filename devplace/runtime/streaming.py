"""Running every call of a plan, shared among ranks, with the results in order."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from devplace import tracing
from devplace.devices import Stream
from devplace.distributed import Communicator
from devplace.runtime.feeds import CallPlan
from devplace.runtime.results import as_arrays
from devplace.tensors import Array


def run_calls(
    plan: CallPlan, run: Callable[[Any], Mapping[str, Any]], communicator: Communicator
) -> Iterator[tuple[range, dict[str, Array]]]:
    """On rank 0, each call's samples and results. The other ranks do their share, and yield nothing.

    The calls are dealt out in turn and collected a round at a time, so memory does not grow with the data.
    """
    communicator.require_agreement({"the number of samples": plan.samples, "the batch size": plan.batch_size})
    rank, size = communicator.rank, communicator.size

    def read(call: int) -> Any:
        with tracing.span("read", "data"):
            return plan.read(plan.rows(call)) if call < plan.calls else {}

    with Stream(name="reader") as reader:
        upcoming = reader.submit(read, rank)
        for first in range(0, plan.calls, size):
            if (call := first + rank) < plan.calls:
                inputs, upcoming = upcoming.result(), reader.submit(read, call + size)
                results = as_arrays(run(inputs), explain=call == 0)
                if rank:
                    _send(communicator, results)
                else:
                    yield plan.rows(call), results
            for other in range(1, min(size, plan.calls - first)) if rank == 0 else ():
                yield plan.rows(first + other), _receive(communicator, other)
            communicator.barrier()


def _send(communicator: Communicator, results: Mapping[str, Array]) -> None:
    header = json.dumps([(name, array.dtype.str, array.shape) for name, array in results.items()]).encode()
    with tracing.span("send results", "exchange"):
        communicator.send(np.array([len(header)], np.int64), 0)
        for array in (np.frombuffer(header, np.uint8), *results.values()):
            communicator.send(array.reshape(-1).view(np.uint8), 0)


def _receive(communicator: Communicator, rank: int) -> dict[str, Array]:
    def receive(shape: list[int], dtype: str) -> Array:
        array = np.empty(shape, dtype)
        communicator.receive(array.reshape(-1).view(np.uint8), rank)
        return array

    with tracing.span("receive results", "exchange", rank=rank):
        length = np.empty(1, np.int64)
        communicator.receive(length, rank)
        header = json.loads(receive(length.tolist(), "u1").tobytes())
        return {name: receive(shape, dtype) for name, dtype, shape in header}
