"""The types of a node's inputs: what literals become, and what must be widened for ONNX Runtime."""

import functools
from collections.abc import Sequence

import numpy as np
import onnx

from devplace.errors import GraphError
from devplace.graph.value import Operand, Value
from devplace.tensors import Array, DType

_WORDS = ("int32", "int64")
_BYTES_AND_WORDS = ("uint8", "int8", *_WORDS)

# The integer types that ONNX Runtime's CPU kernels take, for the operators that lack some.
_INTEGER_KERNELS = {
    **dict.fromkeys(("ArgMax", "ArgMin", "ReduceMax", "ReduceMin", "TopK"), _BYTES_AND_WORDS),
    **dict.fromkeys(("Clip", "Max", "Min"), (*_BYTES_AND_WORDS, "uint32", "uint64")),
    **dict.fromkeys(("CumSum", "MatMul", "Pow", "ReduceL1", "ReduceMean", "ReduceProd", "ReduceSum"), _WORDS),
    **dict.fromkeys(("Greater", "GreaterOrEqual", "Less", "LessOrEqual"), (*_BYTES_AND_WORDS, "uint32", "uint64")),
    "Neg": ("int8", "int16", *_WORDS),
    "NonZero": ("bool", "uint8", *_WORDS),
    "Pad": ("bool", *_BYTES_AND_WORDS),
    "Unique": ("int8", "int64"),
    "Where": _BYTES_AND_WORDS,
}


def type_variables(formal: Sequence[onnx.defs.OpSchema.FormalParameter], count: int) -> list[str]:
    """The schema's name for the type of each of `count` inputs or outputs. The last may be variadic."""
    return [formal[min(position, len(formal) - 1)].type_str for position in range(count)]


def literal(operand: Operand, position: int, operands: Sequence[Operand | None], variables: Sequence[str]) -> Array:
    """The array for a literal input, in the type of a partner that must have the same."""
    array = np.asarray(operand)
    if isinstance(operand, np.ndarray | np.generic):
        return array
    variable = variables[position]
    partners = (other for other, its in zip(operands, variables, strict=True) if its == variable)
    dtype = next((other.dtype for other in partners if isinstance(other, Value | np.ndarray | np.generic)), None)
    if dtype is None and variable.startswith("tensor("):
        dtype = np.dtype({"float": "float32"}.get(variable[7:-1], variable[7:-1]))
    elif dtype is None:
        dtype = np.dtype(np.int64 if array.size == 0 else np.float32 if array.dtype.kind == "f" else array.dtype)
    with np.errstate(all="ignore"):
        converted = array.astype(dtype)
    if dtype.kind != "f" and not np.array_equal(converted, array):
        raise GraphError(f"the constant {operand} cannot be combined with {dtype.name} values")
    return converted


@functools.cache
def kernel_type(op_type: str, dtype: DType) -> DType:
    """`dtype`, or if ONNX Runtime lacks that kernel, the narrowest type with one that holds all its values."""
    kernels = _INTEGER_KERNELS.get(op_type)
    if kernels is None or dtype.kind not in "biu" or dtype.name in kernels:
        return dtype
    return next((np.dtype(name) for name in kernels if np.can_cast(dtype, name)), dtype)
