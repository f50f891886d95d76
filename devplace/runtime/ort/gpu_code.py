"""Which GPUs the installed ONNX Runtime has code for. On any other its kernels do not run, and it does not say so."""

import ctypes
import functools
import mmap
import struct
from pathlib import Path
from typing import NamedTuple

from devplace.devices.cuda import CudaGpu
from devplace.runtime.ort.engine import ort

# A fat binary is this header, its length and its entries: each a kind, two lengths and, further on, an architecture.
_FAT_BINARY = struct.pack("<IHH", 0xBA55ED50, 1, 16)
_LENGTH, _ENTRY = struct.Struct("<8xQ"), struct.Struct("<H2xIQ12xI")
_PTX, _MACHINE_CODE = 1, 2
_MAJOR, _MINOR = 75, 76


class GpuCode(NamedTuple):
    """Compute capabilities, such as 86 for 8.6."""

    compiled: frozenset[int] = frozenset()
    portable: frozenset[int] = frozenset()
    """Those with PTX, which the driver compiles for any later GPU."""

    def runs_on(self, capability: int) -> bool:
        is_compiled = any(each // 10 == capability // 10 and each <= capability for each in self.compiled)
        return is_compiled or any(each <= capability for each in self.portable)

    def __str__(self) -> str:
        later = [f"{min(self.portable) / 10} or later"] if self.portable else []
        return ", ".join([*(str(each / 10) for each in sorted(self.compiled)), *later])


def capability_of(gpu: CudaGpu) -> int:
    major, minor = ctypes.c_int(), ctypes.c_int()
    gpu.call("cudaDeviceGetAttribute", ctypes.byref(major), _MAJOR, gpu.index)
    gpu.call("cudaDeviceGetAttribute", ctypes.byref(minor), _MINOR, gpu.index)
    return 10 * major.value + minor.value


def missing_code(gpu: CudaGpu) -> str:
    """Why the CUDA provider cannot compute on this GPU, with the remedy. Empty if it can, or if that is unknown."""
    code, capability = installed_code(), capability_of(gpu)
    if not any(code) or code.runs_on(capability):
        return ""
    return (
        f"this GPU has the compute capability {capability / 10}, and ONNX Runtime {ort.__version__} has code only for "
        f"{code}. Use another GPU, or install an onnxruntime-gpu that was built for this one."
    )


@functools.cache
def installed_code() -> GpuCode:
    """Read from the provider's library. Empty where there is none, or where it has another form."""
    for path in Path(ort.__file__).parent.glob("capi/*onnxruntime_providers_cuda.*"):
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return _code_in(content)
    return GpuCode()


def _code_in(content: mmap.mmap) -> GpuCode:
    found: dict[int, set[int]] = {_PTX: set(), _MACHINE_CODE: set()}
    end = 0
    while (start := content.find(_FAT_BINARY, end)) >= 0:
        entry = start + _LENGTH.size
        end = entry + _LENGTH.unpack_from(content, start)[0]
        while entry < end:
            kind, header, length, capability = _ENTRY.unpack_from(content, entry)
            if end > len(content) or header < _ENTRY.size:
                return GpuCode()
            found.get(kind, set()).add(capability)
            entry += header + length
    return GpuCode(frozenset(found[_MACHINE_CODE]), frozenset(found[_PTX]))
