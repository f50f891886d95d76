"""Sums by MPI. It knows nothing of streams and moves data only while it is called, so a thread does the waiting."""

from abc import abstractmethod
from concurrent.futures import Future

from devplace.devices import CPU, Stream
from devplace.devices.cuda import CudaGpu
from devplace.distributed.communicator import PIECE, Communicator
from devplace.distributed.transports.transport import Transport
from devplace.errors import TrainingError

_STAGED = 4 * PIECE


class _ThreadedTransport(Transport):
    def __init__(self, communicator: Communicator, gpu: CudaGpu, stream: int) -> None:
        super().__init__(communicator, gpu, stream)
        self._thread = Stream(CPU, name="exchange")
        self._under_way: list[Future[None]] = []
        # Each bucket of a step has an event of its own, so that it does not wait for a later one's gradients.
        self._written: list[int] = []

    def begin(self, address: int, count: int) -> None:
        if len(self._under_way) == len(self._written):
            self._written.append(self.gpu.new_event())
        written = self._written[len(self._under_way)]
        self.gpu.call("cudaEventRecord", written, self._computing)
        self._under_way.append(self._thread.submit(self._sum, address, count, written))

    def wait(self) -> None:
        under_way, self._under_way = self._under_way, []
        for bucket in under_way:
            bucket.result()

    def close(self) -> None:
        while self._written:
            self.gpu.call("cudaEventDestroy", self._written.pop())
        super().close()

    @abstractmethod
    def _sum(self, address: int, count: int, written: int) -> None: ...


class CudaAwareTransport(_ThreadedTransport):
    name = "mpi"
    summary = "CUDA-aware MPI"
    remedy = "Load an MPI that was built for this CUDA, and turn on its support for GPUs."

    @classmethod
    def obstacle(cls) -> str:
        # Any other MPI crashes on a GPU's address, so this cannot be left to a trial.
        try:
            from devplace.distributed.mpi import is_cuda_aware
        except TrainingError:
            return "no MPI library can be loaded"
        if (is_aware := is_cuda_aware()) is None:
            return "only the ranks of a job can ask whether MPI is CUDA-aware"
        return "" if is_aware else "the MPI library does not say that it is CUDA-aware"

    def _sum(self, address: int, count: int, written: int) -> None:
        self.gpu.call("cudaEventSynchronize", written)
        self.communicator.allreduce_at(address, count)


class StagedTransport(_ThreadedTransport):
    """While MPI sums one piece in pinned memory, the next is downloaded and the one before uploaded."""

    name = "host"
    summary = "pinned host memory and MPI"
    remedy = "Run `devplace devices --check`, and check the limit on locked memory."

    def __init__(self, communicator: Communicator, gpu: CudaGpu, stream: int) -> None:
        super().__init__(communicator, gpu, stream)
        self._pinned = gpu.pinned(2 * _STAGED).reshape(2, _STAGED)

    def close(self) -> None:
        # A thread that still sums must keep its memory.
        if all(bucket.done() for bucket in self._under_way):
            self.gpu.call("cudaFreeHost", self._pinned.ctypes.data)
        super().close()

    def _sum(self, address: int, count: int, written: int) -> None:
        gpu, stream = self.gpu, self._stream
        pieces = [
            (address + 4 * start, self._pinned[index % 2, : count - start])
            for index, start in enumerate(range(0, count, _STAGED))
        ]
        gpu.call("cudaStreamWaitEvent", stream, written, 0)
        gpu.copy(pieces[0][1].ctypes.data, address, pieces[0][1].nbytes, stream)
        for index, (home, values) in enumerate(pieces):
            gpu.wait(stream)
            for next_home, next_values in pieces[index + 1 : index + 2]:
                gpu.copy(next_values.ctypes.data, next_home, next_values.nbytes, stream)
            self.communicator.allreduce(values)
            gpu.copy(home, values.ctypes.data, values.nbytes, stream)
        gpu.wait(stream)
