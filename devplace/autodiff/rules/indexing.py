"""Operators that read or write at given indices."""

import numpy as np

from devplace.autodiff.rules.common import expand_like, filled_like, rule
from devplace.errors import GraphError
from devplace.graph import Size, Value
from devplace.graph.derivatives import Gradients, Step
from devplace.tensors import Array

# Reading the gradient back by a table beats scattering it until the table is this many times longer than the indices.
_LONGEST_TABLE = 8


@rule("Gather")
def gather(step: Step, x: Value, indices: Value, *, axis: int = 0) -> Gradients:
    axis = x.axis(axis)
    dy = step.dy.reshape([*x.dims[:axis], indices.size(), *x.dims[axis + 1 :]])
    return [undo_gather(dy, indices.ravel(), axis, x.dim(axis))]


def undo_gather(dy: Value, indices: Value, axis: int, size: Size) -> Value:
    """Add each entry of `dy` along `axis` into the place, of `size` places, that the vector `indices` gives it."""
    g = dy.g
    if indices.constant is not None and isinstance(size, int) and (table := _readers(indices.constant, size)).size:
        if table.max() == indices.constant.size:
            dy = g.op("Pad", dy, [int(position == dy.rank + axis) for position in range(2 * dy.rank)])
        return dy.gather(table[:, 0], axis) if table.shape[1] == 1 else dy.gather(table, axis).sum([axis + 1])
    zeros = g.full([*dy.dims[:axis], size, *dy.dims[axis + 1 :]], 0, dy.dtype)
    places = expand_like(indices.with_rank(dy.rank - axis), dy)
    return _scatter_add(zeros, places, dy, axis)


def _readers(indices: Array, size: int) -> Array:
    """For each place, the positions in `indices` that name it, padded with their count. Empty if that is wasteful."""
    places = np.where(indices < 0, indices + size, indices)
    if not places.size or places.min() < 0 or places.max() >= size:
        return np.empty(0)
    counts = np.bincount(places, minlength=size)
    if size * counts.max() > _LONGEST_TABLE * places.size:
        return np.empty(0)
    table = np.full((size, counts.max()), places.size, np.int64)
    table[np.arange(counts.max()) < counts[:, None]] = np.argsort(places, kind="stable")
    return table


@rule("GatherElements")
def gather_elements(step: Step, x: Value, indices: Value, *, axis: int = 0) -> Gradients:
    return [_scatter_add(filled_like(x, 0), indices, step.dy, axis)]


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
    return [_scatter_add(filled_like(x, 0), step.g.wrap(step.node.outputs[1]), step.dy, axis)]


@rule("ScatterElements")
def scatter_elements(
    step: Step, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Gradients:
    g, dx = step.g, step.dy
    if _overwrites(reduction):
        dx = g.op("ScatterElements", dx, indices, filled_like(updates, 0), axis=axis)
    return [dx, None, g.op("GatherElements", step.dy, indices, axis=axis)]


@rule("ScatterND")
def scatter_nd(step: Step, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Gradients:
    g, dx = step.g, step.dy
    if _overwrites(reduction):
        dx = g.op("ScatterND", dx, indices, filled_like(updates, 0))
    return [dx, None, g.op("GatherND", step.dy, indices)]


def _overwrites(reduction: str) -> bool:
    if reduction not in ("none", "add"):
        raise GraphError(f"the reduction {reduction!r} has no gradient. Put a StopGradient behind it")
    return reduction == "none"


def _scatter_add(zeros: Value, indices: Value, updates: Value, axis: int) -> Value:
    """Not by ScatterND, whose threads in ONNX Runtime do not wait for each other where an index repeats."""
    wide = np.promote_types(zeros.dtype, np.float32)  # ONNX Runtime cannot add in half precision here.
    total = zeros.g.op("ScatterElements", zeros.cast(wide), indices, updates.cast(wide), axis=axis, reduction="add")
    return total.cast(zeros.dtype)
