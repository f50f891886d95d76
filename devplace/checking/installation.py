"""What is installed for a device, read without computing on it."""

import contextlib
import ctypes
import platform
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import devplace
from devplace.checking.findings import Finding
from devplace.devices import Device, backend_of
from devplace.devices.cuda import CudaGpu
from devplace.distributed.transports.nccl import NcclTransport, nccl_version
from devplace.errors import DeviceError
from devplace.runtime.ort import providers
from devplace.runtime.ort.engine import ort
from devplace.runtime.ort.gpu_code import capability_of, installed_code, missing_code

_EXTRA = "Install devplace with its extra: `pip install '.[cuda]'` in its folder."
_CUDNN = "cudnn64_9.dll" if sys.platform == "win32" else "libcudnn.so.9"
_FIRST_DRIVERS = {12: 525, 13: 580}
_PROPERTIES_BYTES = 4096  # Room for any version's cudaDeviceProp, which begins with the name.


def examine(device: Device) -> Iterator[Finding]:
    yield Finding(
        "devplace", "ok", f"{devplace.__version__}, Python {platform.python_version()}, {platform.platform()}"
    )
    yield _onnx_runtime(device)
    backend = backend_of(device)
    count, problem = providers.availability(backend)
    if device.kind == "cuda":
        yield from _cuda(device, count, problem) if providers.CUDA_PROVIDER in ort.get_available_providers() else ()
    elif count:
        yield Finding("provider", "ok", backend.provider)
    else:
        yield Finding("provider", "failed", problem, backend.remedy or "Install the device's provider.")


def _versions(*packages: str) -> list[str]:
    found = []
    for package in packages:
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{package} {metadata.version(package)}")
    return found


def _onnx_runtime(device: Device) -> Finding:
    builds = _versions("onnxruntime", "onnxruntime-gpu")
    detail = ", ".join([*(builds or [ort.__version__]), *_versions("onnxruntime-ep-webgpu", "onnx", "numpy")])
    replace = "`pip uninstall onnxruntime onnxruntime-gpu`, and then install devplace again."
    if device.kind == "cuda" and providers.CUDA_PROVIDER not in ort.get_available_providers():
        if len(builds) > 1:
            return Finding(
                "ONNX Runtime", "failed", f"{detail}: the CPU build has replaced the other", f"Run {replace}"
            )
        remedy = "Where there is an onnxruntime-gpu[cuda,cudnn] for this platform, install it in onnxruntime's place."
        return Finding("ONNX Runtime", "failed", f"{detail}: this build has no CUDA provider", remedy)
    if len(builds) > 1:
        return Finding("ONNX Runtime", "warning", f"{detail}: two builds share one folder", f"Run {replace}")
    return Finding("ONNX Runtime", "ok", detail)


def _cuda(device: Device, count: int, problem: str) -> Iterator[Finding]:
    wanted, library = int(str(ort.cuda_version).partition(".")[0]), providers.cuda_library()
    release = _FIRST_DRIVERS.get(wanted)
    get_driver = (
        f"Install an NVIDIA driver for CUDA {wanted}{f', which is release {release} or later' * bool(release)}."
    )
    try:
        runtime = ctypes.CDLL(library)
    except OSError:
        yield Finding("CUDA", "failed", f"{library} cannot be loaded", f"{_EXTRA} {get_driver}")
        return
    version, driver = ctypes.c_int(), ctypes.c_int()
    runtime.cudaRuntimeGetVersion(ctypes.byref(version))
    runtime.cudaDriverGetVersion(ctypes.byref(driver))
    yield Finding("CUDA", "ok", _cuda_version(version.value) if version.value else library)
    yield _cudnn()
    if not driver.value:
        yield Finding("driver", "failed", "none is loaded", f"{get_driver} Give a container access to the GPUs.")
        return
    detail = f"{_driver_release()}for CUDA {_cuda_version(driver.value)}"
    if driver.value // 1000 < wanted:
        yield Finding("driver", "failed", detail, get_driver)
        return
    yield Finding("driver", "ok", detail)
    if device.index >= count:
        remedy = "Check nvidia-smi and CUDA_VISIBLE_DEVICES. Under a scheduler, ask it for a GPU."
        yield Finding("GPU", "failed", problem or f"there is no {device}, as CUDA finds only {count}", remedy)
        return
    try:
        yield from _gpu(CudaGpu(library, device.index), count)
    except DeviceError as error:
        remedy = "Check nvidia-smi: another process may have taken the GPU, or all of its memory."
        yield Finding("GPU", "failed", str(error).partition(". ")[0], remedy)
    if obstacle := NcclTransport.obstacle():
        yield Finding("NCCL", "warning", obstacle, f"It speeds up training on several GPUs. {_EXTRA}")
    else:
        yield Finding("NCCL", "ok", ", ".join([nccl_version(), *_versions("nccl4py")]))


def _gpu(gpu: CudaGpu, count: int) -> Iterator[Finding]:
    properties, free, total = ctypes.create_string_buffer(_PROPERTIES_BYTES), ctypes.c_size_t(), ctypes.c_size_t()
    gpu.call("cudaGetDeviceProperties", properties, gpu.index)
    gpu.call("cudaMemGetInfo", ctypes.byref(free), ctypes.byref(total))
    name, memory = properties.value.decode(errors="replace"), f"{free.value / 1e9:.1f} of {total.value / 1e9:.1f} GB"
    yield Finding("GPU", "ok", f"{name}, compute capability {capability_of(gpu) / 10}, {memory} free, one of {count}")
    problem, _, remedy = missing_code(gpu).partition(". ")
    if problem:
        yield Finding("GPU code", "failed", problem, remedy)
    elif any(installed_code()):
        yield Finding("GPU code", "ok", f"ONNX Runtime has code for {installed_code()}")
    else:
        yield Finding("GPU code", "warning", "cannot be read from this build", "The results below show if it runs.")


def _cudnn() -> Finding:
    try:
        version = ctypes.CDLL(_CUDNN).cudnnGetVersion()
    except OSError:
        return Finding("cuDNN", "failed", f"{_CUDNN} cannot be loaded", _EXTRA)
    return Finding("cuDNN", "ok", f"{version // 10000}.{version // 100 % 100}.{version % 100}")


def _cuda_version(code: int) -> str:
    return f"{code // 1000}.{code % 1000 // 10}"


def _driver_release() -> str:
    with contextlib.suppress(OSError):
        if release := re.search(r"\b\d{3,}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text(errors="replace")):
            return f"{release[0]}, "
    return ""
