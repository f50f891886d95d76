"""Sums, means and extremes over axes."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.layout import channel_axis
from devplace.export.operators.elementwise import aligned_at_axis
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
        raise op.error(f"num_reduce_dim={num_reduce_dim} does not fit its inputs. Correct the net, or check `inputs=`.")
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


@rule("SumElements", "SumElementsInt")
def sum_elements(op: OpContext, x: Value, *, average: bool = False) -> Value:
    return _reduce(x, "Mean" if average else "Sum", range(x.rank), keepdims=False)


@rule("AveragedLoss")
def averaged_loss(op: OpContext, x: Value) -> Value:
    return x.reduce("Mean", range(x.rank))


@rule("SumSqrElements")
def sum_squares(op: OpContext, x: Value, *, average: bool = False) -> Value:
    return sum_elements(op, x * x, average=average)


@rule("LpNorm")
def sum_powers(op: OpContext, x: Value, *, p: int = 2, average: bool = False) -> Value:
    if p not in (1, 2):
        raise op.error(f"its p is {p}. Make it 1 or 2.")
    return sum_elements(op, x * x if p == 2 else op.g.op("Abs", x), average=average).reshape([1])


@rule("ReduceTailSum")
def sum_each_row(op: OpContext, x: Value) -> Value:
    return x.sum(range(1, x.rank))


@rule("RowwiseMax", "ColwiseMax")
def matrix_maxima(op: OpContext, x: Value) -> Value:
    return x.reduce("Max", [2 if op.type == "RowwiseMax" else 1])


@rule("SumReduceLike", ignores=["broadcast"])
def undo_broadcast(op: OpContext, x: Value, like: Value) -> Value:
    g, dims = op.g, aligned_at_axis(op, x, like).dims
    dims = [1] * (x.rank - len(dims)) + dims
    if all(isinstance(size, int) for size in dims):
        return x.sum([axis for axis, size in enumerate(dims) if size == 1]).reshape_like(like)
    axes = g.op("NonZero", g.sizes(dims).equal(1)).gather(0)
    return g.op("ReduceSum", x, axes, noop_with_empty_axes=1).reshape_like(like)


@rule("Moments")
def mean_and_variance(op: OpContext, x: Value, *, axes: Sequence[int] = (), keepdims: bool = True) -> Sequence[Value]:
    axes = axes or range(x.rank)
    centred = x - _reduce(x, "Mean", axes, keepdims=True)
    return _reduce(x, "Mean", axes, keepdims), _reduce(centred * centred, "Mean", axes, keepdims)


@rule("ChannelStats", "BatchMoments")
def channel_statistics(op: OpContext, x: Value) -> Sequence[Value]:
    """The sums or the means, of the elements and of their squares."""
    axes = [axis for axis in range(x.rank) if axis != channel_axis(op, x)]
    return [_reduce(y, "Sum" if op.type == "ChannelStats" else "Mean", axes, keepdims=False) for y in (x, x * x)]


def _reduce(x: Value, how: str, axes: Sequence[int], keepdims: bool) -> Value:
    """Caffe2's mean of nothing is 0, and its extremes of nothing are the largest finite numbers."""
    y = x.reduce(how, axes, keepdims)
    if all(x.shape[axis] != 0 for axis in axes):
        return y
    limits = np.finfo(x.dtype) if x.dtype.kind == "f" else np.iinfo(x.dtype)
    return x.g.full(y.dims, {"Max": limits.min, "Min": limits.max}.get(how, 0), x.dtype)
