"""Tensors that stay in a device's memory between runs."""

import contextlib
import ctypes
import math
from collections.abc import Iterator, Sequence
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
_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_DLPACK_KINDS = {"i": 0, "u": 1, "f": 2, "b": 6}


class _DLTensor(ctypes.Structure):
    """The start of what a DLPack capsule points to."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("kind", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.c_void_p),
    )


_capsule_content = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def memory_of(device: Device) -> tuple[str, int]:
    """ONNX Runtime's name and index for the memory of `device`."""
    return (device.kind, device.index) if device.kind in _OWN_MEMORY else ("cpu", 0)


class DeviceTensor:
    """A tensor on a device. Make it with `from_array`, `zeros` or `from_dlpack`, or have a run leave one there.

    On the CPU and on CUDA, other libraries can share its memory through DLPack, as with `torch.from_dlpack`.
    """

    __slots__ = ("_owner", "device", "dtype", "ort_value", "shape")

    def __init__(self, ort_value: Any, device: Device, owner: object = None) -> None:
        self._owner = owner
        self.ort_value = ort_value
        """The `onnxruntime.OrtValue` that holds the data."""
        self.device = device
        kind = ort_value.data_type()
        self.dtype: DType = np.dtype(_DTYPES.get(kind) or kind.removeprefix("tensor(").removesuffix(")"))
        self.shape: tuple[int, ...] = tuple(ort_value.shape())

    @classmethod
    def from_array(cls, array: ArrayLike, device: str | Device) -> "DeviceTensor":
        """Copy an array to a device.

        Args:
            array: Numbers or booleans.
            device: Where the copy goes.

        Returns:
            The copy.

        Raises:
            DataError: The array holds something else.
            DeviceError: The device is not available, or is out of memory.
        """
        device = providers.require(device)
        # On the host the value would share the caller's memory.
        array = np.array(array, order="C", copy=True if memory_of(device)[0] == "cpu" else None)
        if array.dtype.kind not in "biuf" or not array.dtype.isnative:
            raise DataError(f"an array of {array.dtype} cannot be kept on {device}. Convert it to numbers.")
        try:
            with _copying(device, "to device", array.nbytes):
                return cls(ort.OrtValue.ortvalue_from_numpy(array, *memory_of(device)), device)
        except Exception as error:
            raise DeviceError(
                f"cannot put {TensorSpec.of(array)} on {device}: {plain_message(error)}. Check its free memory."
            ) from error

    @classmethod
    def from_dlpack(cls, tensor: Any) -> "DeviceTensor":
        """Share the memory of another library's tensor. The work that writes it must have ended before a run reads it.

        Args:
            tensor: A contiguous tensor on the CPU or on CUDA that supports DLPack.

        Returns:
            A tensor over the same memory, which keeps it alive.

        Raises:
            DataError: The tensor cannot be shared.
        """
        try:
            kind, index = tensor.__dlpack_device__()
            device = {_DLPACK_CPU: CPU, _DLPACK_CUDA: Device("cuda", index)}[kind]
            return cls(ort.OrtValue.from_dlpack(tensor), device)
        except Exception as error:
            raise _not_shared(tensor, error) from error

    @classmethod
    def over(cls, array: Array) -> "DeviceTensor":
        """Share the memory of an array.

        Args:
            array: A contiguous array.

        Returns:
            A tensor on the CPU.
        """
        return cls(ort.OrtValue.ortvalue_from_numpy(array), CPU)

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: DTypeLike, device: str | Device) -> "DeviceTensor":
        """Make a tensor of zeros.

        Args:
            shape: Its sizes.
            dtype: Its element type.
            device: Where it lives.

        Returns:
            The tensor.

        Raises:
            DeviceError: The device is not available, or is out of memory.
        """
        return cls.from_array(np.zeros(shape, dtype), device)

    @classmethod
    def at(cls, address: int, shape: Sequence[int], dtype: DTypeLike, device: Device, owner: object) -> "DeviceTensor":
        """Internal to devplace: a tensor over CUDA memory, which is valid for as long as `owner` lives."""
        capsule, dtype = ort.OrtValue.ortvalue_from_numpy(np.zeros(1)).__dlpack__(), np.dtype(dtype)
        described = _capsule_content(capsule, b"dltensor").contents
        described.device[:] = _DLPACK_CUDA, device.index
        described.kind, described.bits = _DLPACK_KINDS[dtype.kind], 8 * dtype.itemsize
        return cls(_narrowed(capsule, address, shape), device, owner)

    @property
    def address(self) -> int:
        """Internal to devplace: of its first element."""
        return int(self.ort_value.data_ptr())

    @property
    def nbytes(self) -> int:
        """The size of its content."""
        return int(self.ort_value.tensor_size_in_bytes())

    @property
    def has_views(self) -> bool:
        """Whether `view` and DLPack work, which they do where memory has addresses."""
        return self.ort_value.device_name() in ("cpu", "cuda")

    def view(self, offset: int, shape: Sequence[int]) -> "DeviceTensor":
        """A part of this tensor that shares its memory, and keeps it alive.

        Args:
            offset: The position of the part's first element, counted in C order.
            shape: The part's sizes.

        Returns:
            A tensor that can be bound, read and overwritten like any other.

        Raises:
            DataError: The part does not lie within this tensor.
            DeviceError: The device has no views.
        """
        if min((offset, *shape)) < 0 or offset + math.prod(shape) > math.prod(self.shape):
            raise DataError(f"{self!r} has no part of the shape {list(shape)} at {offset}. Choose one within it.")
        capsule = self.__dlpack__()
        address = self.address + int(offset) * self.dtype.itemsize
        return DeviceTensor(_narrowed(capsule, address, shape), self.device, self._owner)

    def numpy(self) -> Array:
        """Copy it to the host.

        Returns:
            A new array.
        """
        with _copying(self.device, "to host", self.nbytes):
            array: Array = self.ort_value.numpy()
        return array.copy() if self.ort_value.device_name() == "cpu" else array

    def copy_from(self, array: Array) -> None:
        """Overwrite the content. Bindings to this tensor and views of it stay valid.

        Args:
            array: The new content.

        Raises:
            DataError: It has another type or shape.
        """
        if (array.dtype, array.shape) != (self.dtype, self.shape):
            raise DataError(f"cannot copy {TensorSpec.of(array)} into {self!r}. Give the same dtype and shape.")
        with _copying(self.device, "to device", array.nbytes):
            self.ort_value.update_inplace(array)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError(f"{self!r} cannot be viewed without a copy")
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, *, stream: int | None = None, copy: bool | None = None, **wishes: Any) -> Any:
        # No stream needs to wait, because a run ends only when its kernels have.
        if not self.has_views:
            raise DeviceError(f"{self!r} cannot share its memory. Copy it with numpy().")
        if copy or wishes.get("dl_device") not in (None, self.__dlpack_device__()):
            raise BufferError(f"{self!r} is shared only as it is. Copy it with numpy().")
        return self.ort_value.__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CUDA, self.device.index) if self.ort_value.device_name() == "cuda" else (_DLPACK_CPU, 0)

    def __repr__(self) -> str:
        return f"<{TensorSpec(self.dtype, self.shape)} on {self.device}>"


Tensor = Array | DeviceTensor


def _narrowed(capsule: Any, address: int, shape: Sequence[int]) -> Any:
    """ONNX Runtime has no views, but takes a capsule of its own back after it was pointed elsewhere."""
    described, sizes = _capsule_content(capsule, b"dltensor").contents, (ctypes.c_int64 * len(shape))(*shape)
    described.data, described.ndim, described.shape, described.strides = address, len(shape), sizes, None
    return ort.OrtValue.from_dlpack(capsule)


@contextlib.contextmanager
def _copying(device: Device, direction: str, nbytes: int) -> Iterator[None]:
    if device.kind == "cuda":  # ONNX Runtime copies on the default stream of whichever GPU the thread has selected.
        providers.cuda_gpu(device).select()
    with providers.guard(device), tracing.span(direction, "copy", bytes=nbytes):
        yield


def as_tensor(value: Any) -> Tensor:
    """An array for what is on the host, and a DeviceTensor for what is not. What supports DLPack is not copied."""
    if isinstance(value, np.ndarray | DeviceTensor):
        return value
    if not hasattr(value, "__dlpack_device__"):
        return np.asarray(value)
    if value.__dlpack_device__()[0] == _DLPACK_CUDA:
        return DeviceTensor.from_dlpack(value)
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise _not_shared(value, error) from error


def _not_shared(tensor: object, error: Exception) -> DataError:
    return DataError(
        f"cannot take this {type(tensor).__name__} through DLPack: {plain_message(error)}. "
        "Give a contiguous tensor on the CPU or on CUDA, of a type that NumPy has, and with no gradient."
    )
