"""Fill operators: the arrays that they make, and the fills that make a given array."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from devplace.devices.generators import Generator
from devplace.errors import NetError
from devplace.net import limits
from devplace.net.dtypes import data_type_of, dtype_of
from devplace.net.messages import read_only
from devplace.net.ops import Argument, Op
from devplace.net.random_fills import RANDOM_FILLS, draw, scalar_argument
from devplace.tensors import Array, DType, TensorSpec

_GIVEN = {
    "GivenTensorFill": "float32",
    "GivenTensorDoubleFill": "float64",
    "GivenTensorBoolFill": "bool",
    "GivenTensorInt16Fill": "int16",
    "GivenTensorIntFill": "int32",
    "GivenTensorInt64Fill": "int64",
    "GivenTensorStringFill": "object",
    "GivenTensorByteStringToUInt8Fill": "uint8",
}
_QUANTIZED = {"Int8GivenTensorFill": "uint8", "Int8GivenIntTensorFill": "int32"}
_DTYPES = {
    **_GIVEN,
    **_QUANTIZED,
    "ConstantFill": "float32",
    "Float16ConstantFill": "float16",
    "DiagonalFill": "float32",
    "RangeFill": "float32",
    **RANDOM_FILLS,
}
_PART = "/stored_part_"
_TAKE_DTYPE = ("GivenTensorFill", "ConstantFill", "DiagonalFill", "UniqueUniformFill")


def is_fill(op: Op) -> bool:
    """Whether `op` makes one array from its arguments alone."""
    return op.type in _DTYPES and not op.inputs and len(op.outputs) == 1


def is_random(op: Op) -> bool:
    """Whether `op` is a random fill, with or without inputs."""
    return op.type in RANDOM_FILLS


def is_given(op: Op) -> bool:
    """Whether `op` is a fill that lists every element."""
    return "Given" in op.type and is_fill(op)


def fill_spec(op: Op) -> TensorSpec:
    """The type and shape of what a fill makes. Nothing is computed."""
    return TensorSpec(*_checked_layout(op))


def evaluate_fill(op: Op, generator: Generator | None = None) -> Array:
    """The read-only array that a fill makes. A random one draws from `generator`, or from its device's default."""
    dtype, shape = _checked_layout(op)
    if is_random(op):
        return read_only(draw(op, dtype, shape, generator))
    if is_given(op):
        return read_only(_given_values(op, dtype).reshape(shape))
    return read_only(_COMPUTED[op.type](op, dtype, shape))


def _checked_layout(op: Op) -> tuple[DType, tuple[int, ...]]:
    if not is_fill(op):
        raise NetError(f"{op} is not a fill with no inputs and one output, so its arguments do not give its value.")
    dtype, shape = _dtype(op), _shape(op)
    if is_given(op) and (count := len(_listed(op, dtype))) != math.prod(shape):
        raise NetError(
            f"{op} has {count:,} values of type {dtype.name}, but its shape {list(shape)} needs {math.prod(shape):,}. "
            "The init net is damaged: export it again."
        )
    # An empty array can have any other dimensions, but not in NumPy.
    size = math.prod(filter(None, shape)) * dtype.itemsize
    if size > limits.MAX_FILL_BYTES and not (is_given(op) and all(shape)):
        raise NetError(
            f"{op} asks for the shape {list(shape)}, over the limit of {limits.MAX_FILL_BYTES >> 30} GiB for one "
            "fill. Check its 'shape' argument."
        )
    return dtype, shape


def _dtype(op: Op) -> DType:
    if op.type in _TAKE_DTYPE and "dtype" in op.args:
        try:
            return dtype_of(op.args["dtype"])
        except NetError as error:
            raise NetError(f"{op} has a wrong 'dtype': {error}") from None
    if op.type in ("ConstantFill", "DiagonalFill") and isinstance(op.args.get("value"), int):
        return np.dtype(np.int64)
    return np.dtype(_DTYPES[op.type])


def _shape(op: Op) -> tuple[int, ...]:
    argument = op.argument("shape")
    if argument is not None and argument.ints is not None and len(argument.ints) > limits.MAX_RANK:
        raise NetError(f"{op} has more than {limits.MAX_RANK} dimensions, which is the limit. Check its 'shape'.")
    shape = [] if argument is None else argument.value
    if not isinstance(shape, list) or not all(isinstance(size, int) and size >= 0 for size in shape):
        raise NetError(f"{op} has the shape {shape!r:.100}. Make it a list of whole numbers, none of them negative.")
    if op.args.get("extra_shape") or op.args.get("input_as_shape"):
        raise NetError(f"{op} has 'extra_shape' or 'input_as_shape', but no input. Give it a 'shape' alone.")
    return tuple(shape)


def _listed(op: Op, dtype: DType) -> Array | Sequence[bytes]:
    """The elements of a given fill, as they are stored."""
    values = op.argument("values") or Argument("values")
    if op.type == "Int8GivenTensorFill":
        return np.frombuffer(values.s or b"", np.uint8)
    if op.type == "GivenTensorByteStringToUInt8Fill":
        return np.frombuffer(values.strings[0] if values.strings else b"", np.uint8)
    if dtype.kind == "O":
        return values.strings
    stored = values.floats if dtype.kind == "f" else values.ints
    return np.empty(0, dtype) if stored is None else stored


def _given_values(op: Op, dtype: DType) -> Array:
    stored = np.asarray(_listed(op, dtype), dtype if dtype.kind == "O" else None)
    with np.errstate(all="ignore"):
        values = stored.astype(dtype, copy=False)
    if dtype.kind in "iu" and values is not stored and not np.array_equal(values, stored):
        raise NetError(f"{op} has values that do not fit {dtype.name}. Use GivenTensorInt64Fill.")
    return values


def _constant(op: Op, dtype: DType, shape: tuple[int, ...]) -> Array:
    return np.broadcast_to(scalar_argument(op, "value", dtype, 0), shape)


def _diagonal(op: Op, dtype: DType, shape: tuple[int, ...]) -> Array:
    if len(shape) < 2 or (len(shape) > 2 and len(set(shape)) > 1):
        raise NetError(f"{op} has the shape {list(shape)}. Give it two dimensions, or more that are all equal.")
    array = np.zeros(shape, dtype)
    # Caffe2 keeps stepping through a tall matrix, so its diagonal wraps round.
    np.fill_diagonal(array, scalar_argument(op, "value", dtype, 0), wrap=True)
    return array


def _range(op: Op, dtype: DType, shape: tuple[int, ...]) -> Array:
    return np.arange(math.prod(shape)).astype(dtype).reshape(shape)


_COMPUTED: dict[str, Callable[[Op, DType, tuple[int, ...]], Array]] = {
    "ConstantFill": _constant,
    "Float16ConstantFill": _constant,
    "DiagonalFill": _diagonal,
    "RangeFill": _range,
}


def fill_ops(name: str, array: Array) -> tuple[Op, ...]:
    """Operators that make exactly `array` under `name` in Caffe2.

    That is one fill, except where Caffe2 has none: float16, int8, uint16, and float64 that float32 cannot hold.
    Those are fills of parts, and a last operator that joins them.
    """
    array = np.asarray(array)
    try:
        dtype = dtype_of(data_type_of(array.dtype))
    except NetError as error:
        raise NetError(f"cannot store {name!r}: {error}") from None
    if dtype == np.float16:
        return _joined("FloatToHalf", name, [array.astype(np.float32)])
    if dtype in (np.int8, np.uint16):
        return _joined("Cast", name, [array.astype(np.int32)], to=data_type_of(dtype))
    if dtype == np.float64 and len(terms := _float32_terms(name, array)) > 1:
        return _joined("Sum", name, terms)
    values: Any = array
    if dtype == np.uint8:
        values = [array.tobytes()]
    elif dtype.kind == "O":
        values = array.reshape(-1).tolist()
        if not all(isinstance(item, str | bytes) for item in values):
            raise NetError(f"cannot store {name!r}: it holds Python objects. Give an array of numbers or strings.")
    fill = next(fill for fill, made in _GIVEN.items() if made == dtype)
    return (Op.make(fill, (), name, shape=array.shape, values=values),)


def quantized_fill(name: str, integers: Array, scale: float, zero_point: int) -> Op:
    """The fill of an Int8 tensor, whose `integers` are uint8 or int32."""
    fill = next((fill for fill, made in _QUANTIZED.items() if made == integers.dtype), None)
    if fill is None:
        raise NetError(f"{name!r} is a quantised weight, and cannot hold {integers.dtype.name}. Give uint8 or int32.")
    values = integers.tobytes() if integers.dtype == np.uint8 else integers
    return Op.make(fill, (), name, shape=integers.shape, values=values, Y_scale=float(scale), Y_zero_point=zero_point)


def is_quantized(op: Op) -> bool:
    return op.type in _QUANTIZED


def _float32_terms(name: str, array: Array) -> list[Array]:
    """Up to three float64 arrays that float32 can hold, whose sum is `array`, down to 1e-45."""
    terms: list[Array] = []
    rest = array
    while not terms or (len(terms) < 3 and rest.any()):
        with np.errstate(all="ignore"):
            terms.append(rest.astype(np.float32).astype(np.float64))
            if np.any(np.isinf(terms[-1]) & np.isfinite(rest)):
                raise NetError(f"cannot store {name!r}: Caffe2's fills hold nothing beyond 3.4e38. Scale it down.")
            rest = np.where(np.isfinite(rest), rest - terms[-1], 0)
        rest = np.where(np.abs(rest) < 1e-45, 0, rest)
    return terms


def _part_name(name: str, index: int) -> str:
    return f"{name}{_PART}{index}"


def renamed_weight(blob: str, names: Mapping[str, str]) -> str:
    """`blob` under these new names. The parts of a weight follow it."""
    weight, separator, index = blob.partition(_PART)
    return names.get(weight, weight) + separator + index


def _joined(join: str, name: str, parts: list[Array], **args: int) -> tuple[Op, ...]:
    fills = [fill_ops(_part_name(name, index), part)[0] for index, part in enumerate(parts)]
    return (*fills, Op.make(join, [fill.outputs[0] for fill in fills], name, **args))


def joins_parts(op: Op) -> bool:
    """Whether `op` is the last of several operators from `fill_ops`."""
    return (
        op.type in ("FloatToHalf", "Cast", "Sum")
        and len(op.outputs) == 1
        and op.inputs == tuple(_part_name(op.outputs[0], index) for index in range(max(len(op.inputs), 1)))
    )


def join_parts(op: Op, parts: Sequence[Array]) -> Array:
    if any(part.shape != parts[0].shape or part.dtype.kind == "O" for part in parts):
        raise NetError(f"the inputs of {op} are not numbers of one shape. The init net is damaged: export it again.")
    if op.type == "Sum":
        return read_only(np.asarray(sum(parts[1:], parts[0])))
    return read_only(parts[0].astype(dtype_of(op.args.get("to", "FLOAT") if op.type == "Cast" else "FLOAT16")))
