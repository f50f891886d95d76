"""The kernel for a sparse AdaGrad update."""

import ctypes
import functools
from ctypes import c_bool, c_float, c_int64, c_void_p
from typing import Any

import numpy as np

from devplace import kernels
from devplace.tensors import Array


def update_rows(table: Array, squares: Array, ids: Array, rows: Array, *settings: float) -> bool:
    """One step for each id in turn, by the rate, epsilon and weight decay. False if it cannot, and changed nothing."""
    if kernels.library() is None or not table.size or squares.shape not in (table.shape, table.shape[:1]):
        return False
    width = table.size // len(table)
    if rows.size != ids.size * width or not all(x.dtype == np.float32 and x.flags.carray for x in (table, squares)):
        return False
    arrays = table, squares, np.ascontiguousarray(ids, np.int64), np.ascontiguousarray(rows, np.float32)
    sizes = len(table), width, ids.size, squares.ndim < table.ndim
    return bool(_function()(*(array.ctypes.data for array in arrays), *sizes, *settings))


@functools.cache
def _function() -> Any:
    """Of the portable build, so that ranks on different processors keep equal tables."""
    signature = ctypes.CFUNCTYPE(c_bool, *[c_void_p] * 4, *[c_int64] * 3, c_bool, *[c_float] * 3)
    return signature(("sparse_adagrad", ctypes.CDLL(str(kernels.builds()["portable"]))))
