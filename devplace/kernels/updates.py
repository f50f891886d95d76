"""The kernels for optimizers' updates. `native/updates.c` describes their arguments."""

import ctypes
import functools
from ctypes import POINTER, c_bool, c_double, c_float, c_int64, c_void_p
from typing import Any

import numpy as np

from devplace import kernels
from devplace.tensors import Array

_FLOATS, _FLOAT32 = POINTER(c_float), np.dtype(np.float32)
_SIGNATURES: dict[str, list[Any]] = {
    "sgd": [None, c_int64, *[_FLOATS] * 3, *[c_float] * 3, c_bool],
    "adam": [None, c_int64, *[_FLOATS] * 4, *[c_float] * 4, *[c_double] * 2],
    "sparse_adagrad": [c_bool, *[c_void_p] * 4, *[c_int64] * 3, c_bool, *[c_float] * 3],
}


@functools.cache
def function(name: str) -> Any:
    """Of the portable build, so that ranks on different processors keep equal weights."""
    return ctypes.CFUNCTYPE(*_SIGNATURES[name])((name, ctypes.CDLL(str(kernels.builds()["portable"]))))


def as_vectors(*arrays: Array) -> list[c_float]:
    """Arguments for arrays of one shape. Empty unless each has float32 values, is contiguous and can be written."""
    if not all(_is_plain(array) and array.shape == arrays[0].shape for array in arrays):
        return []
    return [c_float.from_buffer(array.data) for array in arrays]


def _is_plain(array: Array) -> bool:
    return array.dtype is _FLOAT32 and array.size > 0 and array.flags.carray


def sparse_adagrad(table: Array, squares: Array, ids: Array, rows: Array, *settings: float) -> bool:
    """One step for each id in turn, by the rate, epsilon and weight decay. False if it cannot, and changed nothing."""
    if kernels.library() is None or not (_is_plain(table) and _is_plain(squares)):
        return False
    width = table.size // len(table)
    if rows.size != ids.size * width or squares.shape not in (table.shape, table.shape[:1]):
        return False
    arrays = table, squares, np.ascontiguousarray(ids, np.int64), np.ascontiguousarray(rows, np.float32)
    sizes = len(table), width, ids.size, squares.ndim < table.ndim
    return bool(function("sparse_adagrad")(*(array.ctypes.data for array in arrays), *sizes, *settings))
