"""Fully connected layers and matrix products."""

import math
from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.rules import rule
from devplace.graph import Value


@rule("FbGemmPack", "FbGemmPackTranspose", ignores=["no_packing"])
def packed_weight(op: OpContext, w: Value, *, axis_w: int = 1) -> Value:
    """The packed layout is no tensor. What stands for it is FC's weight, with the values that float16 leaves."""
    largest = float(np.finfo(np.float16).max)
    rounded = op.g.op("Clip", w.flatten(w.axis(axis_w)), -largest, largest).cast(np.float16)
    return rounded.cast(np.float32) if op.type == "FbGemmPack" else rounded.cast(np.float32).transpose()


@rule("FbFCPacked", ignores=["axis_w"])
def packed_fully_connected(op: OpContext, x: Value, w: Value, b: Value, *, axis: int = 1) -> Value:
    return fully_connected(op, x, w, b, axis=axis)


@rule("FC", "FCTransposed")
def fully_connected(op: OpContext, x: Value, w: Value, b: Value, *, axis: int = 1, axis_w: int = 1) -> Value:
    axis, is_transposed = x.axis(axis), op.type == "FCTransposed"
    w, b = w.flatten(w.axis(axis_w)), b.ravel()
    width, count = w.dims if is_transposed else w.dims[::-1]
    for given, needed in ((x.size(axis), width), (b.dim(0), count)):
        if isinstance(given, int) and isinstance(needed, int) and given != needed:
            raise op.error(
                f"its weight {w.spec} and bias {b.spec} do not fit its input {x.spec}. "
                "Check the size given with `inputs=`, and that these are not the weights of another net."
            )
    if axis == x.rank - 1 and axis > 1:
        return x @ (w if is_transposed else w.transpose()) + b
    y = op.g.op("Gemm", x.flatten(axis), w, b, transB=int(not is_transposed))
    return y.reshape([*x.dims[:axis], y.dim(1)])


@rule("MatMul")
def matrix_product(
    op: OpContext, a: Value, b: Value, *, axis_a: int = 1, axis_b: int = 1, trans_a: bool = False, trans_b: bool = False
) -> Value:
    a, b = a.flatten(a.axis(axis_a)), b.flatten(b.axis(axis_b))
    return op.g.op("Gemm", a, b, transA=int(trans_a), transB=int(trans_b)) if trans_a or trans_b else a @ b


@rule("BatchMatMul", ignores=["broadcast", "use_scratch"])
def batched_product(op: OpContext, a: Value, b: Value, *, trans_a: bool = False, trans_b: bool = False) -> Value:
    if trans_a and a.rank > 1 and b.rank == 1 and a.shape[-1] != a.shape[-2]:
        raise op.error(
            "with trans_a and a vector, Caffe2 is right only for square matrices. Fix the sizes with `inputs=`."
        )
    a = a.move_axis(-1, -2) if trans_a and a.rank > 1 else a
    b = b.move_axis(-1, -2) if trans_b and b.rank > 1 else b
    return (a @ b).with_rank(1)


@rule("ElementwiseLinear")
def elementwise_linear(op: OpContext, x: Value, w: Value, b: Value, *, axis: int = 1) -> Value:
    dims = x.dims[x.axis(axis) :]
    return x * w.reshape(dims) + b.reshape(dims)


@rule("TT")
def tensor_train(
    op: OpContext,
    x: Value,
    b: Value,
    cores: Value,
    *,
    inp_sizes: Sequence[int],
    out_sizes: Sequence[int],
    tt_ranks: Sequence[int],
) -> Value:
    y, start = x, 0
    for index in reversed(range(len(inp_sizes))):
        rows, columns = inp_sizes[index] * tt_ranks[index + 1], tt_ranks[index] * out_sizes[index]
        core = cores.slice(0, start, start + rows * columns).reshape([rows, columns])
        y = (y.reshape([-1, rows]) @ core).reshape([-1, out_sizes[index]]).transpose()
        start += rows * columns
    # The batch is the last axis by now, but Caffe2 transposes as if it were the first.
    dims = [x.dim(0), math.prod(out_sizes)]
    return y.reshape(dims).transpose().reshape(dims) + b
