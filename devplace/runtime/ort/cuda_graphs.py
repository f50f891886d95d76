"""Capturing the work on a stream as a CUDA graph, which is launched with one call.

ONNX Runtime's own `enable_cuda_graph` repeats a first run until it has captured it, cannot go back when that fails,
and does not look at what it has captured.
"""

import contextlib
import ctypes
import weakref
from collections.abc import Callable

from devplace.devices.cuda import CudaGpu
from devplace.errors import DeviceError, RunError

_THREAD_LOCAL, _CAPTURING = 1, 1
_COPY_NODE, _HOST_NODE = 1, 3
_PINNED, _ON_DEVICE = 1, 2


class _EndOfCopy(ctypes.Structure):
    _fields_ = (
        ("array", ctypes.c_void_p),
        ("position", ctypes.c_size_t * 3),
        ("address", ctypes.c_void_p),
        ("layout", ctypes.c_size_t * 3),
    )


class _Copy(ctypes.Structure):
    """cudaMemcpy3DParms."""

    _fields_ = (("source", _EndOfCopy), ("target", _EndOfCopy), ("extent", ctypes.c_size_t * 3), ("kind", ctypes.c_int))


class _Replay:
    def __init__(self, gpu: CudaGpu, stream: int, graph: ctypes.c_void_p) -> None:
        self._gpu, self._stream, self._executable = gpu, stream, ctypes.c_void_p()
        gpu.call("cudaGraphInstantiate", ctypes.byref(self._executable), graph, 0)
        weakref.finalize(self, _destroy, gpu, self._executable).atexit = False

    def __call__(self) -> None:
        self._gpu.call("cudaGraphLaunch", self._executable, self._stream)


def capture(gpu: CudaGpu, stream: int, work: Callable[[], object]) -> Callable[[], None] | str:
    """Gives the reason instead, if `work` waits, allocates or relies on the host. The GPU has done none of it."""
    graph, status = ctypes.c_void_p(), ctypes.c_int()
    try:
        gpu.call("cudaStreamBeginCapture", stream, _THREAD_LOCAL)
        try:
            gpu.call("cudaStreamIsCapturing", stream, ctypes.byref(status))
            if status.value != _CAPTURING:
                return "CUDA does not capture its stream"
            work()
        finally:
            with contextlib.suppress(DeviceError):  # It only repeats what spoilt the capture, and gives no graph.
                gpu.call("cudaStreamEndCapture", stream, ctypes.byref(graph))
        if not (graph and _can_repeat(gpu, graph)):
            return "one of its kernels relies on the host"
        return _Replay(gpu, stream, graph)
    except (DeviceError, RunError) as error:
        gpu.forget_error()
        return str(error).rpartition(". ")[0]  # Without the remedy.
    finally:
        if graph:
            gpu.call("cudaGraphDestroy", graph)


def _can_repeat(gpu: CudaGpu, graph: ctypes.c_void_p) -> bool:
    """A launch would call a host function again, and read pageable memory that has long had another use."""
    count, kind, copy = ctypes.c_size_t(), ctypes.c_int(), _Copy()
    gpu.call("cudaGraphGetNodes", graph, None, ctypes.byref(count))
    nodes = (ctypes.c_void_p * count.value)()
    if count.value:
        gpu.call("cudaGraphGetNodes", graph, nodes, ctypes.byref(count))
    for node in nodes:
        gpu.call("cudaGraphNodeGetType", node, ctypes.byref(kind))
        if kind.value == _HOST_NODE:
            return False
        if kind.value == _COPY_NODE:
            gpu.call("cudaGraphMemcpyNodeGetParams", node, ctypes.byref(copy))
            source, target = (_memory_at(gpu, end.address) for end in (copy.source, copy.target))
            if source not in (_PINNED, _ON_DEVICE) or target != _ON_DEVICE:
                return False
    return True


def _memory_at(gpu: CudaGpu, address: int) -> int:
    attributes = (ctypes.c_int * 64)()  # cudaPointerAttributes begins with the kind, and has grown between versions.
    gpu.call("cudaPointerGetAttributes", attributes, address)
    return int(attributes[0])


def _destroy(gpu: CudaGpu, executable: ctypes.c_void_p) -> None:
    with contextlib.suppress(DeviceError):
        gpu.call("cudaGraphExecDestroy", executable)
