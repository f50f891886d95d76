"""The calls of the CUDA runtime that devplace makes itself, beside ONNX Runtime. Streams and memory are addresses."""

import ctypes
from typing import Any

import numpy as np

from devplace.errors import DeviceError
from devplace.tensors import Array

_NOT_READY = 600
_NON_BLOCKING, _NO_TIMING, _BY_ADDRESS = 1, 2, 4


class CudaGpu:
    """One GPU. Every call selects it first, since each thread has a current device of its own.

    Args:
        library: The name of the runtime's library, which ONNX Runtime has loaded.
        index: The GPU's number.
    """

    def __init__(self, library: str, index: int) -> None:
        self.index = index
        self._runtime = ctypes.CDLL(library)
        self._runtime.cudaGetErrorString.restype = ctypes.c_char_p

    def select(self) -> None:
        self._check("cudaSetDevice", self._runtime.cudaSetDevice(self.index))

    def call(self, name: str, *arguments: Any) -> None:
        """Call any function that returns a status. Integers are passed whole, which suits addresses and sizes."""
        self._check(name, self._status(name, *arguments))

    def allocate(self, nbytes: int) -> int:
        return self._make("cudaMalloc", nbytes)

    def pinned(self, count: int) -> Array:
        """Float32 values in page-locked host memory. Give their address to `cudaFreeHost` in the end."""
        return np.ctypeslib.as_array((ctypes.c_float * count).from_address(self._make("cudaMallocHost", 4 * count)))

    def new_stream(self, *, is_blocking: bool = False) -> int:
        return self._make("cudaStreamCreateWithFlags", 0 if is_blocking else _NON_BLOCKING)

    def new_event(self) -> int:
        return self._make("cudaEventCreateWithFlags", _NO_TIMING)

    def order(self, first: int, then: int, event: int) -> None:
        """Make later work on the stream `then` wait for the work that is now on `first`. The host does not wait."""
        self.call("cudaEventRecord", event, first)
        self.call("cudaStreamWaitEvent", then, event, 0)

    def copy(self, target: int, source: int, nbytes: int, stream: int) -> None:
        self.call("cudaMemcpyAsync", target, source, nbytes, _BY_ADDRESS, stream)

    def wait(self, stream: int) -> None:
        self.call("cudaStreamSynchronize", stream)

    def is_idle(self, stream: int) -> bool:
        status = self._status("cudaStreamQuery", stream)
        if status != _NOT_READY:
            self._check("cudaStreamQuery", status)
        return status != _NOT_READY

    def forget_error(self) -> None:
        """CUDA keeps an error, and ONNX Runtime would blame its next kernel for it."""
        self._runtime.cudaGetLastError()

    def _make(self, name: str, argument: int) -> int:
        made = ctypes.c_void_p()
        self.call(name, ctypes.byref(made), argument)
        return made.value or 0

    def _status(self, name: str, *arguments: Any) -> int:
        self.select()
        whole = [ctypes.c_void_p(each) if isinstance(each, int) else each for each in arguments]
        return int(getattr(self._runtime, name)(*whole))

    def _check(self, name: str, status: int) -> None:
        if status:
            self.forget_error()
            reason = self._runtime.cudaGetErrorString(status).decode(errors="replace")
            raise DeviceError(f"{name} failed on cuda:{self.index}: {reason}. Run `devplace devices --check`.")
