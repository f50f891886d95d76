"""Operators that read or write at given indices."""

from collections.abc import Callable

import numpy as np

from devplace.autodiff.rules.common import expand_like, filled_like, masked, rule
from devplace.errors import GraphError
from devplace.graph import Size, Value
from devplace.graph.derivatives import Gradients, Step, shares_ties
from devplace.tensors import Array

# Reading the gradient back by a table beats scattering it until the table is this many times longer than the indices.
_LONGEST_TABLE = 8


@rule("Gather")
def gather(step: Step, x: Value, indices: Value, *, axis: int = 0) -> Gradients:
    if x.known_shape is None or indices.known_shape is None:
        return [undo_rearranging(step.dy, x, lambda places: places.gather(indices, axis))]
    axis = x.axis(axis)
    dy = step.dy.reshape([*x.dims[:axis], indices.size(), *x.dims[axis + 1 :]])
    return [undo_gather(dy, indices.ravel(), axis, x.dim(axis))]


def undo_gather(dy: Value, indices: Value, axis: int, size: Size) -> Value:
    """Add each entry of `dy` along `axis` into the place, of `size` places, that the vector `indices` gives it."""
    g = dy.g
    if indices.constant is not None and isinstance(size, int) and (table := _short_table(indices.constant, size)).size:
        if table.max() == indices.constant.size:
            dy = g.op("Pad", dy, [int(position == dy.rank + axis) for position in range(2 * dy.rank)])
        return dy.gather(table[:, 0], axis) if table.shape[1] == 1 else dy.gather(table, axis).sum([axis + 1])
    zeros = g.full([*dy.dims[:axis], size, *dy.dims[axis + 1 :]], 0, dy.dtype)
    places = expand_like(indices.with_rank(dy.rank - axis), dy)
    return scatter_add(zeros, places, dy, axis)


def undo_rearranging(dy: Value, x: Value, rearrange: Callable[[Value], Value]) -> Value:
    """The gradient of `x`, for any function that only moves, drops and repeats its elements."""
    size = x.g.op("Size", x).ravel() if x.known_shape is None else x.size()
    return undo_gather(dy.ravel(), rearrange(x.g.range(size).reshape_like(x)).ravel(), 0, size).reshape_like(x)


def readers(places: Array, size: int) -> Array:
    """For each of the first `size` places, the positions in `places` that name it, padded with their count."""
    counts = np.bincount(places, minlength=size)[:size]
    table = np.full((size, counts.max()), places.size, np.int64)
    table[np.arange(counts.max()) < counts[:, None]] = np.argsort(places, kind="stable")[: counts.sum()]
    return table


def _short_table(indices: Array, size: int) -> Array:
    """The `readers`, or nothing if that is wasteful."""
    places = np.where(indices < 0, indices + size, indices)
    if not places.size or places.min() < 0 or places.max() >= size:
        return np.empty(0)
    return np.empty(0) if size * np.bincount(places).max() > _LONGEST_TABLE * places.size else readers(places, size)


@rule("GatherElements")
def gather_elements(step: Step, x: Value, indices: Value, *, axis: int = 0) -> Gradients:
    return [scatter_add(filled_like(x, 0), indices, step.dy, axis)]


@rule("GatherND")
def gather_nd(step: Step, x: Value, indices: Value, *, batch_dims: int = 0) -> Gradients:
    g, depth = step.g, indices.dim(-1)
    if not isinstance(depth, int):
        raise GraphError("the length of its index tuples is only known at run time. Give the indices a fixed shape")
    indexed = batch_dims + depth
    count = x.size(0, indexed)
    rows = g.op("GatherND", g.range(count).reshape(x.dims[:indexed]), indices, batch_dims=batch_dims).ravel()
    return [undo_gather(step.dy.reshape([rows.dim(0), x.size(indexed)]), rows, 0, count).reshape_like(x)]


@rule("Compress")
def compress(step: Step, x: Value, condition: Value, *, axis: int | None = None) -> Gradients:
    kept = step.g.op("NonZero", condition).ravel()
    if axis is None:
        return [undo_gather(step.dy, kept, 0, x.size()).reshape_like(x)]
    return [undo_gather(step.dy, kept, x.axis(axis), x.dim(axis))]


@rule("TopK")
def top_k(step: Step, x: Value, k: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Gradients:
    return [scatter_add(filled_like(x, 0), step.g.wrap(step.node.outputs[1]), step.dy, axis)]


@rule("Unique")
def unique(step: Step, x: Value, *, axis: int | None = None, sorted: int = 1) -> Gradients:
    """Of equal elements, the first gets the gradient."""
    firsts = step.g.ops("Unique", x, axis=axis, sorted=sorted, outputs=2)[1]
    if axis is None:
        return [undo_gather(step.dy, firsts, 0, x.size()).reshape_like(x)]
    return [undo_gather(step.dy, firsts, x.axis(axis), x.dim(axis))]


@rule("OneHot")
def one_hot(step: Step, indices: Value, depth: Value, values: Value, *, axis: int = -1) -> Gradients:
    g = step.g
    is_on = g.op("OneHot", indices.cast(np.int64), depth.cast(np.int64), np.arange(2, dtype=np.float32), axis=axis)
    of_on = (step.dy * is_on.cast(step.dy.dtype)).sum()
    return [None, None, g.concat([(step.dy.sum() - of_on).ravel(), of_on.ravel()])]


@rule("ScatterElements", "ScatterND")
def scatter(step: Step, x: Value, indices: Value, updates: Value, *, reduction: str = "none", **axis: int) -> Gradients:
    g, dy, op_type = step.g, step.dy, step.node.op_type

    def write(target: Value, entries: Value, how: str) -> Value:
        return g.op(op_type, target, indices, entries, reduction=how, **axis)

    def read(source: Value) -> Value:
        return g.op(op_type.replace("Scatter", "Gather"), source, indices, **axis)

    if reduction in ("none", "add"):
        return [write(dy, filled_like(updates, 0), "none") if reduction == "none" else dy, None, read(dy)]
    if reduction == "mul":
        own, other = x.equal(0).cast(x.dtype), updates.equal(0).cast(x.dtype)
        zeros, product = write(own, other, "add"), dy * write(x + own, updates + other, "mul")
        of_updates = masked(read(product), read(zeros).equal(other)) / (updates + other)
        return [masked(product, zeros.equal(own)) / (x + own), None, of_updates]
    own, other = x.equal(step.y).cast(x.dtype), updates.equal(read(step.y)).cast(x.dtype)
    share = dy / write(own, other, "add") if shares_ties(step) else dy
    return [share * own, None, read(share) * other]


def scatter_add(zeros: Value, indices: Value, updates: Value, axis: int) -> Value:
    """Not by ScatterND, whose threads in ONNX Runtime do not wait for each other where an index repeats."""
    wide = np.promote_types(zeros.dtype, np.float32)  # ONNX Runtime cannot add in half precision here.
    total = zeros.g.op("ScatterElements", zeros.cast(wide), indices, updates.cast(wide), axis=axis, reduction="add")
    return total.cast(zeros.dtype)
