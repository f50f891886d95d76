"""The distributions of Caffe2's random fills. The numbers come from our generators, so they differ from Caffe2's."""

import math

import numpy as np

from devplace.devices.device import Device
from devplace.devices.generators import Generator, default_generator
from devplace.errors import NetError
from devplace.net.ops import Op
from devplace.tensors import Array, DType

RANDOM_FILLS = {
    "UniformFill": "float32",
    "Float16UniformFill": "float16",
    "UniformIntFill": "int32",
    "UniqueUniformFill": "int32",
    "GaussianFill": "float32",
    "XavierFill": "float32",
    "MSRAFill": "float32",
}
_FLOAT = np.dtype(np.float32)


def draw(op: Op, dtype: DType, shape: tuple[int, ...], generator: Generator | None) -> Array:
    stream = (generator or default_generator(Device.from_option(op.device_option))).numpy()
    if op.type in ("UniformIntFill", "UniqueUniformFill"):
        return _integers(op, dtype, shape, stream)
    if op.type == "XavierFill":
        bound = math.sqrt(3 / _fan(op, shape, without_axis=0))
        values, scale, offset = stream.random(shape, np.float32), 2 * bound, -bound
    elif op.type == "MSRAFill":
        scale = math.sqrt(2 / _fan(op, shape, without_axis=1))
        values, offset = stream.standard_normal(shape, np.float32), 0.0
    elif op.type == "GaussianFill":
        offset, scale = float(scalar_argument(op, "mean", _FLOAT, 0)), float(scalar_argument(op, "std", _FLOAT, 1))
        values = stream.standard_normal(shape, np.float32)
    else:
        low, high = _bounds(op, _FLOAT)
        values, scale, offset = stream.random(shape, np.float32), high - low, low
    with np.errstate(all="ignore"):
        values *= scale
        values += offset
        return values.astype(dtype, copy=False)


def _integers(op: Op, dtype: DType, shape: tuple[int, ...], stream: "np.random.Generator") -> Array:
    if dtype not in (np.int32, np.int64):
        raise NetError(f"{op} cannot make {dtype.name}. Set its 'dtype' to INT32 or INT64.")
    low, high = map(int, _bounds(op, dtype))
    if op.type == "UniformIntFill":
        return np.asarray(stream.integers(low, high, shape, dtype, endpoint=True))
    if not math.prod(shape) <= high - low + 1 < 2**63:
        raise NetError(f"{op} cannot draw {math.prod(shape):,} different values from {low} to {high}. Change 'max'.")
    return np.asarray(stream.choice(high - low + 1, shape, replace=False) + low, dtype)


def _bounds(op: Op, dtype: DType) -> tuple[float, float]:
    low, high = scalar_argument(op, "min", dtype, 0).item(), scalar_argument(op, "max", dtype, 1).item()
    if not low < high:
        raise NetError(f"{op} has min={low} and max={high}. Make 'max' the larger.")
    return low, high


def _fan(op: Op, shape: tuple[int, ...], without_axis: int) -> int:
    if len(shape) <= without_axis:
        raise NetError(f"{op} has the shape {list(shape)}. Give it at least {without_axis + 1} dimensions.")
    return math.prod(shape[:without_axis] + shape[without_axis + 1 :]) or 1


def scalar_argument(op: Op, name: str, dtype: DType, default: int) -> Array:
    """A fill's argument as a scalar array of `dtype`, which must be able to hold it."""
    argument = op.argument(name)
    if dtype.kind == "O":
        if argument is None or argument.s is not None:
            return np.array(b"" if argument is None else argument.s, object)
    elif isinstance(value := default if argument is None else argument.value, int | float):
        with np.errstate(all="ignore"):
            scalar = np.array(value).astype(dtype)
        if dtype.kind in "fb" or scalar.item() == value:
            return scalar
    raise NetError(f"{op} makes {dtype.name}, but has {name}={op.args[name]!r:.100}. Give a value of that type.")
