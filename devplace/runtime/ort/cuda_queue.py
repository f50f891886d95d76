"""Work on one CUDA stream, for which the host waits only when it needs a result."""

import contextlib
import gc
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from devplace import tracing
from devplace.devices import Device
from devplace.devices.cuda import CudaGpu
from devplace.errors import DeviceError
from devplace.runtime.ort import providers
from devplace.runtime.ort.binding import Binding
from devplace.runtime.ort.cuda_graphs import capture
from devplace.runtime.ort.pool import trim_pool
from devplace.runtime.ort.program import Program
from devplace.runtime.ort.tensors import DeviceTensor, Tensor
from devplace.runtime.ort.work_queue import WorkQueue
from devplace.tensors import Array

_SMALLEST_BUFFER = 4096
# ONNX Runtime frees the pinned arguments of a session's kernels only at the end of a run that waits.
_WAIT_EVERY = 64


class _Memory:
    """Bytes on the GPU or pinned on the host, for as long as this lives. Freeing them waits for the GPU."""

    def __init__(self, gpu: CudaGpu, nbytes: int, *, is_pinned: bool = False) -> None:
        self.nbytes = nbytes
        if is_pinned:
            self.bytes = gpu.pinned(nbytes // 4).view(np.uint8)
        self.address = self.bytes.ctypes.data if is_pinned else gpu.allocate(nbytes)
        weakref.finalize(self, _free, gpu, "cudaFreeHost" if is_pinned else "cudaFree", self.address).atexit = False


class _Lease:
    """What a tensor keeps of a buffer that it has only borrowed."""


class CudaQueue(WorkQueue):
    can_capture = True

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.gpu = gpu = providers.cuda_gpu(device)
        # A blocking stream is ordered with the default one, and a kernel that uses that one spoils a capture.
        self.stream, self._uploading, self._uploaded = (
            gpu.new_stream(is_blocking=True),
            gpu.new_stream(),
            gpu.new_event(),
        )
        self._idle: dict[tuple[bool, int], list[_Memory]] = defaultdict(list)
        self._busy: list[tuple[bool, _Memory]] = []
        """The buffers that only queued work still uses."""
        self._is_capturing = False
        self._unwaited: weakref.WeakKeyDictionary[Binding, int] = weakref.WeakKeyDictionary()
        self.trim()  # The arena never gives back the first memory that it took, so that had better be little.

    def load(self, model: ir.Model, **settings: Any) -> Program:
        return super().load(model, cuda_stream=self.stream, **settings)

    def zeros(self, shape: Sequence[int], dtype: DTypeLike = np.float32) -> DeviceTensor:
        memory = _Memory(self.gpu, max(math.prod(shape), 1) * np.dtype(dtype).itemsize)
        self.clear(tensor := DeviceTensor.at(memory.address, shape, dtype, self.device, memory))
        return tensor

    def upload(self, array: Array) -> DeviceTensor:
        with tracing.span("to device", "copy", bytes=array.nbytes):
            memory, lease = self._borrow(array.nbytes, is_pinned=False), _Lease()
            weakref.finalize(lease, self._busy.append, (False, memory))
            self.gpu.copy(memory.address, self._pinned_copy(array), array.nbytes, self._uploading)
            self.gpu.order(self._uploading, self.stream, self._uploaded)
            return DeviceTensor.at(memory.address, array.shape, array.dtype, self.device, lease)

    def copy(self, target: DeviceTensor, source: Tensor) -> None:
        assert (target.dtype, target.nbytes) == (source.dtype, source.nbytes)
        if target.nbytes:
            address = source.address if isinstance(source, DeviceTensor) else self._pinned_copy(source)
            self.gpu.copy(target.address, address, target.nbytes, self.stream)

    def clear(self, target: DeviceTensor) -> None:
        self.gpu.call("cudaMemsetAsync", target.address, 0, target.nbytes, self.stream)

    def read(self, source: DeviceTensor) -> Array:
        pinned = self._borrow(source.nbytes, is_pinned=True)
        self._busy.append((True, pinned))
        self.gpu.copy(pinned.address, source.address, source.nbytes, self.stream)
        self.wait()
        return pinned.bytes[: source.nbytes].view(source.dtype).reshape(source.shape).copy()

    def wait(self) -> None:
        ending = len(self._busy)
        with tracing.span("wait for the device"):
            self.gpu.wait(self.stream)
        for is_pinned, memory in self._busy[:ending]:
            self._idle[is_pinned, memory.nbytes].append(memory)
        del self._busy[:ending]

    def run(self, binding: Binding, inputs: Mapping[str, Tensor], *, needs_host: bool) -> dict[str, Any]:
        if needs_host:
            # ONNX Runtime copies inputs beside the stream, and reuses host memory that a copy has yet to read.
            self.wait()
            return binding.run(inputs)
        self._unwaited[binding] = runs = (self._unwaited.get(binding, 0) + 1) % _WAIT_EVERY
        return binding.run(inputs, waits=not (runs or self._is_capturing))

    def capture(self, work: Callable[[], object]) -> Callable[[], None] | str:
        self._is_capturing, collects = True, gc.isenabled()
        gc.disable()  # What it found might free GPU memory, which a capture forbids.
        try:
            return capture(self.gpu, self.stream, work)
        finally:
            self._is_capturing = False
            if collects:
                gc.enable()

    def trim(self) -> None:
        self.wait()
        self._idle.clear()
        self.era += 1
        trim_pool(self.device, lambda model: self.load(model, threads=1), self.zeros([1]))

    def _borrow(self, nbytes: int, *, is_pinned: bool) -> _Memory:
        size = 1 << (max(nbytes, _SMALLEST_BUFFER) - 1).bit_length()
        idle = self._idle[is_pinned, size]
        return idle.pop() if idle else _Memory(self.gpu, size, is_pinned=is_pinned)

    def _pinned_copy(self, array: Array) -> int:
        pinned = self._borrow(array.nbytes, is_pinned=True)
        self._busy.append((True, pinned))
        pinned.bytes[: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
        return pinned.address


def _free(gpu: CudaGpu, call: str, address: int) -> None:
    with contextlib.suppress(DeviceError):  # A GPU that has failed has said so before.
        gpu.call(call, address)
