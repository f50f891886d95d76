"""Caffe2's element types, as NumPy's. Strings are arrays of `bytes` objects."""

import numpy as np
from numpy.typing import DTypeLike

from devplace.errors import NetError
from devplace.tensors import DType

_TYPES = (
    (1, "FLOAT", "float32"),
    (2, "INT32", "int32"),
    (3, "BYTE", "uint8"),
    (4, "STRING", "object"),
    (5, "BOOL", "bool"),
    (6, "UINT8", "uint8"),
    (7, "INT8", "int8"),
    (8, "UINT16", "uint16"),
    (9, "INT16", "int16"),
    (10, "INT64", "int64"),
    (12, "FLOAT16", "float16"),
    (13, "DOUBLE", "float64"),
)
_DTYPES: dict[int | str, DType] = {key: np.dtype(dtype) for *keys, dtype in _TYPES for key in keys}  # type: ignore[misc]
_NUMBERS = {np.dtype(dtype): number for number, _, dtype in _TYPES}


def dtype_of(data_type: int | str) -> DType:
    """The dtype for a value of `TensorProto.DataType`, given by number or by name in any letter case."""
    key = data_type.upper() if isinstance(data_type, str) else data_type
    if not isinstance(key, str | int | np.integer) or key not in _DTYPES:
        known = ", ".join(f"{name} ({number})" for number, name, _ in _TYPES)
        raise NetError(f"{data_type!r} is not a Caffe2 element type. Use one of: {known}.")
    return _DTYPES[key]


def data_type_of(dtype: DTypeLike) -> int:
    native = np.dtype(dtype).newbyteorder("=")
    if native.kind in "SU":
        native = np.dtype(object)
    if native not in _NUMBERS:
        raise NetError(f"Caffe2 has no element type for {native.name}. Convert the array to float32 or int64.")
    return _NUMBERS[native]
