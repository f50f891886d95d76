"""Sums, means and extremes over axes."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.rules import rule
from devplace.graph import Value


@rule("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2")
def reduce_axes(op: OpContext, x: Value, *, axes: Sequence[int] = (), keepdims: bool = True) -> Value:
    return _reduce(x, op.type.removeprefix("Reduce"), axes or range(x.rank), keepdims)


@rule(*(f"Reduce{end}{how}" for end in ("Front", "Back") for how in ("Sum", "Mean", "Max")))
def reduce_end(op: OpContext, x: Value, lengths: Value | None = None, *, num_reduce_dim: int = 1) -> Value:
    is_front = "Front" in op.type
    how = op.type.removeprefix("ReduceFront" if is_front else "ReduceBack")
    if not 0 <= num_reduce_dim <= x.rank or (lengths is not None and num_reduce_dim != 1):
        raise op.error(f"num_reduce_dim={num_reduce_dim} does not fit its inputs. Correct the net, or check --input.")
    axes = range(num_reduce_dim) if is_front else range(x.rank - num_reduce_dim, x.rank)
    if lengths is None:
        return x.reduce(how, axes)
    g, [axis] = op.g, axes
    lengths = lengths.reshape([size for index, size in enumerate(x.dims) if index != axis])
    positions = g.range(x.dim(axis), lengths.dtype).with_rank(x.rank - axis)
    # Caffe2 starts from the first element even where the length is 0.
    is_inside = positions < g.op("Max", lengths, 1).unsqueeze(axis)
    if how == "Max":
        return g.where(is_inside, x, -np.inf).reduce("Max", axes)
    total = g.where(is_inside, x, 0).sum(axes)
    return total / lengths.cast(x.dtype) if how == "Mean" else total


@rule("SumElements")
def sum_elements(op: OpContext, x: Value, *, average: bool = False) -> Value:
    return _reduce(x, "Mean" if average else "Sum", range(x.rank), keepdims=False)


@rule("AveragedLoss")
def averaged_loss(op: OpContext, x: Value) -> Value:
    return x.reduce("Mean", range(x.rank))


def _reduce(x: Value, how: str, axes: Sequence[int], keepdims: bool) -> Value:
    """Caffe2's mean of nothing is 0, and its extremes of nothing are the largest finite numbers."""
    y = x.reduce(how, axes, keepdims)
    if all(x.shape[axis] != 0 for axis in axes):
        return y
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    return x.g.full(y.dims, {"Max": limits.min, "Min": limits.max}.get(how, 0), x.dtype)
