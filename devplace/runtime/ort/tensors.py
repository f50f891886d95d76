"""Tensors that stay in a device's memory between runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from devplace import tracing
from devplace.devices import CPU, Device
from devplace.errors import DataError, DeviceError
from devplace.runtime.ort import providers
from devplace.runtime.ort.engine import ort, plain_message
from devplace.tensors import Array, DType, TensorSpec

# The kinds of memory that ONNX Runtime lets Python allocate. Other backends keep such tensors on the host.
_OWN_MEMORY = ("cuda", "webgpu", "cann", "dml")
_DTYPES = {"tensor(float)": "float32", "tensor(double)": "float64"}


def memory_of(device: Device) -> tuple[str, int]:
    """ONNX Runtime's name and index for the memory of `device`."""
    return (device.kind, device.index) if device.kind in _OWN_MEMORY else ("cpu", 0)


class DeviceTensor:
    """A tensor on a device. Make one with `from_array` or `zeros`, or have a run leave its outputs there."""

    __slots__ = ("device", "dtype", "ort_value", "shape")

    def __init__(self, ort_value: Any, device: Device) -> None:
        self.ort_value = ort_value
        """The `onnxruntime.OrtValue` that holds the data."""
        self.device = device
        kind = ort_value.data_type()
        self.dtype: DType = np.dtype(_DTYPES.get(kind) or kind.removeprefix("tensor(").removesuffix(")"))
        self.shape: tuple[int, ...] = tuple(ort_value.shape())

    @classmethod
    def from_array(cls, array: ArrayLike, device: str | Device) -> "DeviceTensor":
        """A copy of `array` on `device`."""
        device = providers.require(device)
        # On the host the value would share the caller's memory.
        array = np.array(array, order="C", copy=True if memory_of(device)[0] == "cpu" else None)
        if array.dtype.kind not in "biuf" or not array.dtype.isnative:
            raise DataError(f"an array of {array.dtype} cannot be kept on {device}. Convert it to numbers.")
        try:
            with providers.guard(device), tracing.span("to device", "copy", bytes=array.nbytes):
                return cls(ort.OrtValue.ortvalue_from_numpy(array, *memory_of(device)), device)
        except Exception as error:
            raise DeviceError(
                f"cannot put {TensorSpec.of(array)} on {device}: {plain_message(error)}. Check its free memory."
            ) from error

    @classmethod
    def over(cls, array: Array) -> "DeviceTensor":
        """A tensor on the CPU that shares the memory of a contiguous array."""
        return cls(ort.OrtValue.ortvalue_from_numpy(array), CPU)

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: DTypeLike, device: str | Device) -> "DeviceTensor":
        return cls.from_array(np.zeros(shape, dtype), device)

    @property
    def nbytes(self) -> int:
        return int(self.ort_value.tensor_size_in_bytes())

    def numpy(self) -> Array:
        """A copy on the host."""
        with providers.guard(self.device), tracing.span("to host", "copy", bytes=self.nbytes):
            array: Array = self.ort_value.numpy()
        return array.copy() if self.ort_value.device_name() == "cpu" else array

    def copy_from(self, array: Array) -> None:
        """Overwrite the content. Bindings to this tensor stay valid."""
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise DataError(f"cannot copy {TensorSpec.of(array)} into {self!r}. Give the same dtype and shape.")
        with providers.guard(self.device), tracing.span("to device", "copy", bytes=array.nbytes):
            self.ort_value.update_inplace(array)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"{self!r} cannot be viewed without a copy")
        return np.asarray(self.numpy(), dtype)

    def __repr__(self) -> str:
        return f"<{TensorSpec(self.dtype, self.shape)} on {self.device}>"


Tensor = Array | DeviceTensor
