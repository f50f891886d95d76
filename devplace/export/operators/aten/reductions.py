"""PyTorch's reductions, scans and sorts."""

import math
from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.aten.calls import aten, called, promoted, widened
from devplace.graph import Size, Value

_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "mean": "Mean", "logsumexp": "LogSumExp"}


def _axes(op: OpContext, x: Value) -> list[int]:
    """Those that `dim` names, as one number or as a list; every axis if it names none."""
    is_list = op.has("dim") and isinstance(op.source.args["dim"], list)
    named = op.args("dim", int) if is_list or not op.has("dim") else [op.arg("dim", int)]
    return named or list(range(x.rank))


@aten(*_REDUCTIONS)
def reduce(op: OpContext, x: Value, *, keepdim: bool = False) -> Value:
    return widened(x).reduce(_REDUCTIONS[called(op)], _axes(op, x), keepdim)


@aten("any", "all")
def quantify(op: OpContext, x: Value, *, keepdim: bool = False) -> Value:
    holds, is_any = x.cast(np.bool_), called(op) == "any"
    count = (holds if is_any else ~holds).cast(np.int64).sum(_axes(op, x), keepdim)
    return (count > 0 if is_any else count.equal(0)).cast(np.uint8 if x.dtype == np.uint8 else np.bool_)


@aten("var", "std")
def spread(op: OpContext, x: Value, *, unbiased: bool = True, keepdim: bool = False) -> Value:
    axes = _axes(op, x)
    count: Size = math.prod(map(x.dim, axes))
    centred = x - x.reduce("Mean", axes, keepdims=True)
    variance = (centred * centred).sum(axes, keepdim) / op.g.scalar(count - int(unbiased), x.dtype)
    return variance if called(op) == "var" else op.g.op("Sqrt", variance)


@aten("norm")
def norm(op: OpContext, x: Value, *, p: float = 2.0, keepdim: bool = False) -> Value:
    axes, sizes = _axes(op, x), op.g.op("Abs", x)
    if math.isinf(p):
        return sizes.reduce("Max" if p > 0 else "Min", axes, keepdim)
    if p == 0:
        return (sizes > 0).cast(x.dtype).sum(axes, keepdim)
    return op.g.op("Pow", op.g.op("Pow", sizes, p).sum(axes, keepdim), 1 / p)


@aten("max", "min")
def extreme(
    op: OpContext, x: Value, other: Value | None = None, *, dim: int | None = None, keepdim: bool = False
) -> Sequence[Value]:
    how = called(op).title()
    if other is not None:
        return [op.g.op(how, *promoted(x, other))]
    if dim is None:
        return [x.reduce(how, range(x.rank))]
    return x.reduce(how, [dim], keepdim), op.g.op(f"Arg{how}", x, axis=x.axis(dim), keepdims=keepdim)


@aten("argmax", "argmin", "_argmax", "_argmin")
def place_of_extreme(op: OpContext, x: Value, *, dim: int | None = None, keepdim: bool = False) -> Value:
    x, axis = (x.ravel(), 0) if dim is None else (x, x.axis(dim))
    return op.g.op(f"Arg{called(op)[-3:].title()}", x, axis=axis, keepdims=keepdim)


@aten("cumsum")
def running_sum(op: OpContext, x: Value, *, dim: int) -> Value:
    return op.g.op("CumSum", widened(x), x.axis(dim))


@aten("topk", ignores=["sorted"])
def top(op: OpContext, x: Value, *, k: int, dim: int = -1, largest: bool = True) -> Sequence[Value]:
    return op.g.ops("TopK", x, [k], outputs=2, axis=x.axis(dim), largest=largest)


@aten("sort", "argsort")
def sort(op: OpContext, x: Value, *, dim: int = -1, descending: bool = False) -> Sequence[Value]:
    results = op.g.ops("TopK", x, op.g.sizes([x.dim(dim)]), outputs=2, axis=x.axis(dim), largest=descending)
    return [op.g.refine(result, x.shape) for result in results][called(op) == "argsort" :]


@aten("_unique", "_unique2")
def unique(
    op: OpContext, x: Value, *, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> Sequence[Value]:
    if not sorted:
        op.warn("PyTorch's unique values come in no fixed order with sorted=0. Here they are sorted.")
    values, _, inverse, counts = op.g.ops("Unique", x.ravel(), outputs=4)
    nothing = op.g.constant([], np.int64)
    has_inverse = return_inverse or return_counts
    return values, inverse.reshape_like(x) if has_inverse else nothing, counts if return_counts else nothing
