"""PyTorch's functions that pick, place and rearrange elements."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.aten.calls import aten, called, operand
from devplace.export.operators.common.lists import places_where
from devplace.graph import Value


@aten("nonzero")
def nonzero(op: OpContext, x: Value) -> Value:
    places = op.g.op("NonZero", x.cast(np.bool_).with_rank(1)).transpose()
    return places if x.rank else places.slice(1, 0, 0)


@aten("masked_select")
def masked_select(op: OpContext, x: Value, mask: Value) -> Value:
    x = x.expand(mask.dims)
    return x.ravel().gather(places_where(mask.cast(np.bool_).expand(x.dims).ravel()))


def _as_rows(x: Value, indices: Sequence[Value]) -> tuple[Value, Value]:
    """`x` with the axes that these indices and masks cover made into one, and the rows of it that they name."""
    g, axis, terms = x.g, 0, []
    for index in indices:
        is_mask = index.dtype.name in ("bool", "uint8")
        start, axis = axis, axis + (index.rank if is_mask else 1)
        places = places_where(index.ravel()) if is_mask else g.where(index < 0, index + g.scalar(x.dim(start)), index)
        terms.append((places, axis))
    rows = functools.reduce(operator.add, (places * g.scalar(x.size(after, axis)) for places, after in terms))
    return x.reshape([x.size(0, axis), *x.dims[axis:]]), rows


@aten("index")
def index(op: OpContext, x: Value, first: Value, *rest: Value) -> Value:
    table, rows = _as_rows(x, [first, *rest])
    return table.gather(rows)


@aten("index_put")
def index_put(op: OpContext, x: Value, first: Value, *rest: Value, accumulate: bool = False) -> Value:
    *others, values = rest
    table, rows = _as_rows(x, [first, *others])
    updates = values.expand([*rows.dims, *table.dims[1:]]).reshape([rows.size(), *table.dims[1:]])
    return _scatter(table, 0, rows.ravel(), updates, "add" if accumulate else None).reshape_like(x)


def _scatter(x: Value, axis: int, index: Value, slices: Value, reduction: str | None) -> Value:
    """`x` with whole slices at the places of `axis` that the vector `index` names."""
    places = index.cast(np.int64).ravel().with_rank(x.rank - axis).expand(slices.dims)
    return x.g.op("ScatterElements", x, places, slices, axis=axis, reduction=reduction)


@aten("index_copy", "index_add")
def index_copy(op: OpContext, x: Value, index: Value, source: Value, *, dim: int, alpha: float = 1.0) -> Value:
    if called(op) == "index_copy":
        return _scatter(x, x.axis(dim), index, source, None)
    return _scatter(x, x.axis(dim), index, source * alpha, "add")


@aten("index_fill")
def index_fill(op: OpContext, x: Value, index: Value, value: Value | None = None, *, dim: int) -> Value:
    axis, dims = x.axis(dim), x.dims
    dims[axis] = index.size()
    return _scatter(x, axis, index, operand(op, value, "value").cast(x.dtype).expand(dims), None)


@aten("index_select")
def index_select(op: OpContext, x: Value, index: Value, *, dim: int) -> Value:
    return x.gather(index.ravel(), x.axis(dim))


@aten("gather", ignores=["sparse_grad"])
def gather(op: OpContext, x: Value, index: Value, *, dim: int) -> Value:
    return op.g.op("GatherElements", x, index, axis=x.axis(dim))


@aten("scatter", "scatter_add")
def scatter(op: OpContext, x: Value, index: Value, source: Value | None = None, *, dim: int) -> Value:
    g = op.g
    if source is None:
        updates = operand(op, None, "value").cast(x.dtype).expand(index.dims)
    else:
        updates = source if source.shape == index.shape else g.op("Slice", source, [0] * x.rank, g.sizes(index.dims))
    reduction = "add" if called(op) == "scatter_add" else None
    return g.op("ScatterElements", x, index, updates, axis=x.axis(dim), reduction=reduction)


@aten("unfold")
def unfold(op: OpContext, x: Value, *, dimension: int, size: int, step: int) -> Value:
    axis = x.axis(dimension)
    starts = op.g.range((x.dim(axis) - size) // step + 1) * step
    return x.gather(starts.unsqueeze(1) + op.g.range(size), axis).move_axis(axis + 1, -1)


@aten("transpose")
def swap_axes(op: OpContext, x: Value, *, dim0: int, dim1: int) -> Value:
    partners = {x.axis(dim0): x.axis(dim1), x.axis(dim1): x.axis(dim0)}
    return x.transpose(*(partners.get(axis, axis) for axis in range(x.rank)))


@aten("flip")
def flip(op: OpContext, x: Value, *, dims: Sequence[int]) -> Value:
    return op.g.refine(functools.reduce(lambda y, axis: y.slice(axis, -1, None, -1), dims, x), x.shape)


@aten("roll")
def roll(op: OpContext, x: Value, *, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    y = x if dims else x.ravel()
    for shift, axis in zip(shifts, dims or [0], strict=True):
        y = y.gather((op.g.range(y.dim(axis)) - shift) % y.dim(axis), y.axis(axis))
    return y.reshape_like(x)


@aten("tril", "triu")
def triangle(op: OpContext, x: Value, *, diagonal: int = 0) -> Value:
    beyond = op.g.range(x.dim(-1)) - op.g.range(x.dim(-2)).unsqueeze(1)
    return op.g.where(beyond <= diagonal if called(op) == "tril" else beyond >= diagonal, x, 0)


@aten("expand_as")
def expand_like(op: OpContext, x: Value, other: Value) -> Value:
    return x.expand(other.dims)


@aten("repeat")
def repeat(op: OpContext, x: Value, *, repeats: Sequence[int]) -> Value:
    return op.g.op("Tile", x.unsqueeze(*range(len(repeats) - x.rank)), list(repeats))


@aten("_dim_arange")
def count_along(op: OpContext, x: Value, *, dim: int) -> Value:
    return op.g.range(x.dim(dim))
