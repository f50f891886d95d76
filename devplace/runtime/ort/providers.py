"""Which devices are usable here, and how a session is given the execution provider for one."""

import contextlib
import ctypes
import functools
import io
import os
import platform
import sys
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from devplace.devices import Backend, Device, backend_of
from devplace.devices.cuda import CudaGpu
from devplace.errors import DeviceError
from devplace.runtime.ort.engine import ort, plain_message

CPU_PROVIDER = "CPUExecutionProvider"
CUDA_PROVIDER = "CUDAExecutionProvider"
UNCOUNTED = sys.maxsize

_registered_libraries: set[str] = set()
_registering = threading.Lock()
_WEBGPU_QUEUE = threading.RLock()
_UNGUARDED = contextlib.nullcontext()


class Availability(NamedTuple):
    """How many devices of a kind there are. `problem` says why there are none."""

    devices: int
    problem: str = ""


def availability(backend: Backend) -> Availability:
    if backend.library is not None:
        try:
            found = len(_plugin_devices(backend))
        except Exception as error:
            return Availability(0, f"its provider cannot be loaded ({plain_message(error)})")
        return Availability(found, "" if found else "its provider finds no hardware")
    if backend.provider not in ort.get_available_providers():
        return Availability(0, f"this build of ONNX Runtime has no {backend.provider}")
    if backend.provider == CUDA_PROVIDER:
        return _cuda_availability()
    # A built-in provider cannot be asked. Opening a session shows whether it works.
    return Availability(UNCOUNTED if backend.index_option else 1)


def require(device: str | Device) -> Device:
    """`device` as it is known on this machine, or a DeviceError that says how many there are."""
    parsed = Device.parse(device)
    backend = backend_of(parsed)
    found, problem = availability(backend)
    if not found:
        raise DeviceError(
            f"cannot run on {parsed}: there are 0 usable {parsed.kind} devices, because {problem}. "
            f"{backend.remedy or 'Install its provider.'} Or choose the device cpu."
        )
    if parsed.index >= found:
        there_are = f"there is 1 {parsed.kind} device" if found == 1 else f"there are {found} {parsed.kind} devices"
        last = f" to {Device(parsed.kind, found - 1)}" if found > 1 else ""
        raise DeviceError(f"cannot run on {parsed}: {there_are}. Choose {Device(parsed.kind)}{last}.")
    return Device(parsed.kind, parsed.index)


def device_for_rank(device: str, local_rank: int) -> Device:
    """A kind with no index, such as `cuda`, gives each rank of a host its own device, in turn if there are too few."""
    first = require(device)
    if ":" in device:
        return first
    return Device(first.kind, local_rank % availability(backend_of(first)).devices)


def identity(device: Device) -> str:
    """Equal for two processes only if they use the same hardware, though a scheduler may show each GPU as cuda:0."""
    visible, address = os.environ.get("CUDA_VISIBLE_DEVICES", ""), ctypes.create_string_buffer(32)
    if device.kind == "cuda" and "MIG" not in visible:  # The parts of one GPU have one address.
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(cuda_library()).cudaDeviceGetPCIBusId(address, len(address), device.index)
    return f"{platform.node()} {address.value.decode() or f'{device} of {visible}'}"


def attach(options: Any, device: Device, extra: Mapping[str, str]) -> list[tuple[str, dict[str, str]]] | None:
    """The `providers` for a session on `device`; None where they had to be put into its `options` instead."""
    backend = backend_of(device)
    settings = {**backend.options_for(device), **extra}
    if backend.library is not None:
        options.add_provider_for_devices([_plugin_devices(backend)[device.index]], settings)
        return None
    return list({backend.provider: settings, CPU_PROVIDER: {}}.items())


@functools.cache
def cuda_gpu(device: Device) -> CudaGpu:
    return CudaGpu(cuda_library(), device.index)


def guard(device: Device) -> contextlib.AbstractContextManager[Any]:
    """Hold this while using `device`. All WebGPU sessions fill one command queue, which has no lock of its own."""
    return _WEBGPU_QUEUE if device.kind == "webgpu" else _UNGUARDED


@functools.cache
def default_threads() -> int:
    """One for each core that this process may use. Left to choose, ONNX Runtime also takes cores that it may not."""
    if sys.platform != "linux":
        return 0
    allowed = os.sched_getaffinity(0)
    try:
        return len({Path(f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list").read_text() for n in allowed})
    except OSError:
        return len(allowed)


def _plugin_devices(backend: Backend) -> list[Any]:
    assert backend.library is not None
    with _registering:
        if backend.provider not in _registered_libraries:
            if not any(device.ep_name == backend.provider for device in ort.get_ep_devices()):
                ort.register_execution_provider_library(f"devplace.{backend.name}", backend.library())
            _registered_libraries.add(backend.provider)
    return [device for device in ort.get_ep_devices() if device.ep_name == backend.provider]


def cuda_library() -> str:
    major = str(ort.cuda_version).partition(".")[0]
    return f"cudart64_{major}.dll" if sys.platform == "win32" else f"libcudart.so.{major}"


@functools.cache
def _cuda_availability() -> Availability:
    # This finds the libraries that pip installed, and prints advice that would land among a command's results.
    with contextlib.redirect_stdout(io.StringIO()):
        ort.preload_dlls()
    library = cuda_library()
    try:
        runtime = ctypes.CDLL(library)
    except OSError:
        return Availability(
            0, f"the CUDA {str(ort.cuda_version).partition('.')[0]} runtime ({library}) is not installed"
        )
    count = ctypes.c_int()
    if status := runtime.cudaGetDeviceCount(ctypes.byref(count)):
        runtime.cudaGetErrorString.restype = ctypes.c_char_p
        return Availability(0, f"CUDA reports: {runtime.cudaGetErrorString(status).decode(errors='replace')}")
    return Availability(count.value, "" if count.value else "CUDA finds no GPU")
