"""Choosing the transport: the first that every rank has, and that sums known values as the host's MPI does."""

import contextlib
import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from itertools import accumulate
from typing import TypeVar

import numpy as np

from devplace.devices.cuda import CudaGpu
from devplace.distributed.communicator import PIECE, Communicator, name_ranks
from devplace.distributed.transports.nccl import NcclTransport
from devplace.distributed.transports.through_mpi import CudaAwareTransport, StagedTransport
from devplace.distributed.transports.transport import Transport
from devplace.errors import DevplaceError, DevplaceWarning, TrainingError, UsageError
from devplace.tensors import Array

T = TypeVar("T")

TRANSPORTS: dict[str, type[Transport]] = {
    kind.name: kind for kind in (NcclTransport, CudaAwareTransport, StagedTransport)
}
"""In order of preference."""

# Libraries choose their algorithm by the size, so a small and a large bucket are tried.
_TRIAL_COUNTS = (5, 4 * PIECE + 3)


class _Unusable(Exception):
    """Raised by all ranks together, with one text."""


def candidates(choice: str | None = None) -> list[type[Transport]]:
    """The transports to try, for a name or "auto". With none, DEVPLACE_TRANSPORT decides."""
    name = choice or os.environ.get("DEVPLACE_TRANSPORT") or "auto"
    if name != "auto" and name not in TRANSPORTS:
        given = f"there is no transport {name!r}" if choice else f"DEVPLACE_TRANSPORT is {name!r}"
        raise UsageError(f"{given}. Choose auto, {', '.join(TRANSPORTS)}.")
    return list(TRANSPORTS.values()) if name == "auto" else [TRANSPORTS[name]]


def plan_transport(choice: str | None = None) -> str:
    """What a job would try first, and why not a better one. It follows the word "through", and needs no other rank."""
    passed_over: list[str] = []
    for kind in candidates(choice):
        if not (obstacle := kind.obstacle()):
            return kind.summary + (f", because {' and '.join(passed_over)}" if passed_over else "")
        passed_over.append(obstacle)
    raise TrainingError(f"the GPUs cannot exchange through {kind.summary}: {obstacle}. Choose the transport auto.")


def open_transport(communicator: Communicator, gpu: CudaGpu, stream: int, choice: str | None = None) -> Transport:
    """Collective. Every rank gets the same kind, or the same error. Rank 0 warns of what was passed over.

    Args:
        communicator: The job's ranks.
        gpu: This rank's.
        stream: The CUDA stream on which the gradients are computed.
        choice: As for `candidates`. A transport that is chosen by name has no substitute.
    """
    kinds = candidates(choice)
    communicator.require_agreement({"the transport": kinds[0].name if len(kinds) == 1 else "auto"})
    reasons, is_any_broken = [], False
    for kind in kinds:
        if obstacle := _heard(communicator, kind.obstacle()):
            reasons.append(f"{kind.summary} is not there: {obstacle}.")
            continue
        try:
            transport = _tried(kind, communicator, gpu, stream)
        except _Unusable as fault:
            reasons.append(f"{kind.summary} does not work: {fault}. {kind.remedy}")
            is_any_broken = True
            continue
        if communicator.rank == 0 and reasons and (is_any_broken or kind is StagedTransport):
            advice = f"Set DEVPLACE_TRANSPORT={kind.name} to accept that."
            message = f"the GPUs exchange through {kind.summary}, which is slower. {' '.join(reasons)} {advice}"
            warnings.warn(message, DevplaceWarning, 2)
        return transport
    advice = " Or choose the transport auto." if len(kinds) == 1 else ""
    raise TrainingError(f"the GPUs cannot exchange gradients. {' '.join(reasons)}{advice}")


def _tried(kind: type[Transport], communicator: Communicator, gpu: CudaGpu, stream: int) -> Transport:
    def together(work: Callable[[], T]) -> T:
        return _on_all_ranks(communicator, kind, work)

    # Small whole numbers have one sum in any order, and these differ by rank and by position.
    mine = np.random.default_rng(communicator.rank).integers(-512, 512, sum(_TRIAL_COUNTS)).astype(np.float32)
    expected, own_ranks = mine.copy(), communicator.split(0)
    communicator.allreduce(expected)
    invitation = communicator.allgather(together(str if communicator.rank else kind.invitation))[0]
    address = together(lambda: gpu.allocate(mine.nbytes))
    transport = together(lambda: kind(own_ranks, gpu, stream))
    try:
        together(lambda: transport.connect(invitation))
        together(lambda: _check_sums(transport, stream, address, mine, expected))
    except _Unusable:
        # The memory is not freed, because an exchange that was given up may still write to it.
        with communicator.waiting(f"giving up on {kind.summary}"), contextlib.suppress(DevplaceError):
            transport.close()
        raise
    gpu.call("cudaFree", address)
    return transport


def _check_sums(transport: Transport, stream: int, address: int, mine: Array, expected: Array) -> None:
    gpu, sums = transport.gpu, np.empty_like(mine)
    gpu.copy(address, mine.ctypes.data, mine.nbytes, stream)
    for start, count in zip(accumulate(_TRIAL_COUNTS, initial=0), _TRIAL_COUNTS, strict=False):
        transport.begin(address + 4 * start, count)
    transport.wait()
    gpu.copy(sums.ctypes.data, address, sums.nbytes, stream)
    gpu.wait(stream)
    if not np.array_equal(sums, expected):
        raise TrainingError("its sums of known values differ from those of the host's MPI")


def _on_all_ranks(communicator: Communicator, kind: type[Transport], work: Callable[[], T]) -> T:
    """What `work` gives, if it succeeds on every rank in good time. A call that hangs is left to its thread."""
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=attempt, name=f"trial of {kind.summary}", daemon=True).start()
    # The ranks that are done wait for this one meanwhile, and must not reach the stall limit.
    patience = communicator.stall_seconds / 3
    try:
        error = outcome.exception(patience)
        problem = "" if error is None else (str(error) or repr(error)).removesuffix(kind.remedy).rstrip(". ")
    except TimeoutError:
        problem = f"it gave no answer in {patience:.3g} s"
    if problem := _heard(communicator, problem):
        raise _Unusable(problem)
    return outcome.result()


def _heard(communicator: Communicator, problem: str) -> str:
    """Collective. The first few of all ranks' problems, each with the ranks that have it unless all do."""
    holders: dict[str, list[int]] = {}
    for rank, theirs in enumerate(communicator.allgather(problem)):
        if theirs:
            holders.setdefault(theirs, []).append(rank)
    told = [
        text if len(ranks) == communicator.size else f"on {name_ranks(ranks)}, {text}"
        for text, ranks in holders.items()
    ]
    return "; ".join(told[:3])
