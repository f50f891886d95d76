"""An asynchronous parameter server that answers ranks in batches."""

import contextlib
import math
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np

from devplace.devices import CPU, Stream
from devplace.distributed.communicator import aligned_zeros
from devplace.distributed.strategy import Outcome, Part, Plan, Strategy, piece_bytes
from devplace.errors import UsageError
from devplace.tensors import Array

_REQUEST, _GRADIENT, _ANSWER = range(3)
_PAUSE = -1


@dataclass
class BatchedServer(Strategy):
    """Ranks submit gradients to one thread of rank 0. Once `k` wait, one update with their mean answers them all.

    The order of arrival decides the result, so runs are not repeatable unless `k` is the number of ranks.
    """

    k: int | None = None
    """1 is fully asynchronous. The default is half of the ranks."""
    staleness: int | None = None
    """The most updates that a gradient may have missed, and the most steps that one rank may be ahead of another.

    The server waits for a rank that would fall further behind. The default is twice the ranks over `k`.
    """

    in_step = False

    def __post_init__(self) -> None:
        if (self.k is not None and self.k < 1) or (self.staleness is not None and self.staleness < 0):
            raise UsageError("batched-server needs k of 1 or more and a staleness of 0 or more.")

    def allocate(self) -> None:
        super().allocate()
        self._batch, self._bound = self._limits(self.communicator.size)
        self._line = self.communicator.split(0)
        self._courier = Stream(CPU, name="exchange")
        self._server: threading.Thread | None = None
        self._running = False
        self._stop_at = math.inf
        if self.communicator.rank == 0:
            self._master, self._sum, self._arrival = (aligned_zeros(self.optimizer.size) for _ in range(3))

    def exchange(self, loss: float, stop: bool) -> Outcome:
        if self.communicator.size == 1:
            self.apply(self.gradient)
            return Outcome(loss, stop)
        return self.submit(loss, stop).result()

    def submit(self, loss: float, stop: bool) -> Future[Outcome]:
        """Send `gradient` to the server. Until the future is done, `gradient` and `parameters` are in use."""
        if not self._running and self.communicator.rank == 0:
            self._master[:] = self.parameters
            self._server = threading.Thread(target=self._serve, args=(self.steps,), name="devplace server", daemon=True)
            self._server.start()
        self._running = True
        return self._courier.submit(self._ask, np.array([self.steps, loss, self.share, stop], np.float64))

    def part(self, where: slice, gradient: Array) -> Part:
        part = super().part(where, gradient)
        return part._replace(parameters=self._master[where]) if self._server else part

    def state(self) -> dict[str, Array]:
        self._pause()
        return super().state()

    def restore(self, state: Mapping[str, Array]) -> None:
        self._pause()
        super().restore(state)

    @contextlib.contextmanager
    def consensus(self) -> Iterator[None]:
        self._pause()
        yield

    def plan(self, size: int, hosts: Sequence[int]) -> Plan:
        batch, bound = self._limits(sum(hosts))
        summary = f"batched-server: rank 0 updates once {batch} ranks wait, with a staleness of at most {bound}"
        return Plan(summary, piece_bytes(size), 4 * size * (sum(hosts) - 1))

    def _limits(self, ranks: int) -> tuple[int, int]:
        batch = self.k or math.ceil(ranks / 2)
        if batch > ranks:
            raise UsageError(f"batched-server cannot wait for k={batch} of {ranks} ranks. Lower k.")
        return batch, 2 * math.ceil(ranks / batch) if self.staleness is None else self.staleness

    def _ask(self, request: Array) -> Outcome:
        answer = np.empty(2)
        self._line.send(request, 0, _REQUEST)
        self._line.send(self.gradient, 0, _GRADIENT)
        self._line.receive(answer, 0, _ANSWER)
        self._line.receive(self.parameters, 0, _ANSWER)
        return Outcome(float(answer[0]), bool(request[0] + 1 >= answer[1]))

    def _pause(self) -> None:
        """Let the server finish the other ranks' steps, and give all ranks its parameters."""
        if self._running:
            self._running = False
            self._line.send(np.full(4, float(_PAUSE)), 0, _REQUEST)
            self.communicator.barrier()
            if self._server:
                self._server.join()
                self._server = None
                self.parameters[:] = self._master
            self.communicator.broadcast(self.parameters)

    def _serve(self, first_step: int) -> None:
        ranks = self.communicator.size
        # For each rank that is computing: the update and the step at which it began.
        computing = dict.fromkeys(range(ranks), (self.updates, first_step))
        waiting: dict[int, Array] = {}
        furthest = first_step
        if self._stop_at <= first_step:
            self._stop_at = math.inf
        with self.communicator.guard():
            while computing:
                while (rank := self._line.sender(_REQUEST)) is None:
                    time.sleep(0.00005)
                self._line.receive(request := np.empty(4), rank, _REQUEST)
                del computing[rank]
                if request[0] != _PAUSE:
                    self._line.receive(self._arrival if waiting else self._sum, rank, _GRADIENT)
                    if waiting:
                        self._sum += self._arrival
                    waiting[rank] = request
                    furthest = max(furthest, int(request[0]))
                    if request[3]:
                        # The furthest rank may have had its answer already, so it hears of this a step later.
                        self._stop_at = min(self._stop_at, furthest + 2)
                if self._may_update(waiting, computing):
                    self._update_and_answer(waiting)
                    computing |= {rank: (self.updates, int(request[0]) + 1) for rank, request in waiting.items()}
                    waiting.clear()

    def _may_update(self, waiting: Mapping[int, Array], computing: Mapping[int, tuple[int, int]]) -> bool:
        if not waiting or (len(waiting) < self._batch and computing):
            return False
        leader = max(request[0] for request in waiting.values())
        return all(max(self.updates - update, leader - step) < self._bound for update, step in computing.values())

    def _update_and_answer(self, waiting: Mapping[int, Array]) -> None:
        steps, loss, share, _ = np.sum(list(waiting.values()), axis=0).tolist()
        self._sum *= self.communicator.size / len(waiting)
        self.apply(self._sum, step=int(steps) // len(waiting))
        for rank in waiting:
            self._line.send(np.array([loss / (share or 1), self._stop_at]), rank, _ANSWER)
            self._line.send(self._master, rank, _ANSWER)
