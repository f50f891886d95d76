"""Slicing, gathering, scattering and picking the largest elements."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import REQUIRED, OpContext
from devplace.export.operators.common.lists import highest, places_where
from devplace.export.operators.common.segments import combine_segments, lengths_of
from devplace.export.rules import rule
from devplace.graph import Value

_TO_THE_END = np.iinfo(np.int64).max


@rule("Slice")
def sliced(op: OpContext, x: Value, *bounds: Value) -> Value:
    g = op.g
    given = bounds or [g.sizes(op.args(name, int, REQUIRED)) for name in ("starts", "ends")]
    # In Caffe2 -1 is the position after the last element, for starts too.
    indices = (bound.cast(np.int64) for bound in given)
    starts, ends = (g.where(index.equal(-1), _TO_THE_END, g.where(index < 0, index + 1, index)) for index in indices)
    if starts.constant is None or ends.constant is None:
        return g.refine(g.op("Slice", x, starts, ends), [None] * x.rank)
    axes = np.flatnonzero((starts.constant != 0) | (ends.constant != _TO_THE_END))
    return g.op("Slice", x, starts.constant[axes], ends.constant[axes], axes) if axes.size else x


@rule("Gather", ignores=["wrap_indices", "dense_gradient"])
def gather(op: OpContext, data: Value, indices: Value, *, axis: int = 0, match_outer: bool = False) -> Value:
    axis = data.axis(axis)
    if data.shape[axis] == 0:
        return data  # As in Caffe2, whatever the shape of the indices.
    if match_outer and axis > 0:
        return op.g.op("GatherND", data, indices.cast(np.int64).unsqueeze(-1), batch_dims=axis)
    return data.gather(indices, axis)


@rule("BatchGather")
def batch_gather(op: OpContext, data: Value, indices: Value, *, match_outer: bool = False) -> Value:
    return gather(op, data, indices, axis=1, match_outer=match_outer)


@rule("RemoveDataBlocks")
def without_rows(op: OpContext, data: Value, indices: Value) -> Value:
    return data.gather(places_where(lengths_of(indices.cast(np.int64), data.dim(0)).equal(0)))


@rule("Scatter")
def scatter(op: OpContext, data: Value, indices: Value, updates: Value, *, axis: int = 1) -> Value:
    return op.g.op("ScatterElements", data, indices, updates, axis=data.axis(axis))


@rule("ScatterAssign")
def assign_rows(op: OpContext, data: Value, indices: Value, rows: Value) -> Value:
    g, indices = op.g, indices.ravel().cast(np.int64)
    # ONNX leaves open which write to a repeated index wins, so all of them carry the last row.
    last = combine_segments(g.range(indices.dim(0)), indices, data.dim(0), "max").gather(indices)
    return g.op("ScatterND", data, indices.unsqueeze(1), rows.reshape([*indices.dims, *data.dims[1:]]).gather(last))


@rule("CopyRowsToTensor")
def assign_one_row(op: OpContext, data: Value, indices: Value, row: Value) -> Value:
    return op.g.op("ScatterND", data, indices.cast(np.int64).unsqueeze(1), row.expand([*indices.dims, *row.dims]))


@rule("ScatterWeightedSum")
def add_to_rows(op: OpContext, data: Value, own_weight: Value, indices: Value, *pairs: Value) -> Value:
    g, indices = op.g, indices.ravel()
    dims = [*indices.dims, *data.dims[1:]]
    places = indices.with_rank(data.rank).expand(dims)
    # As in Caffe2, a row is scaled once for each time that it is named.
    if own_weight.constant is None or own_weight.constant.item() != 1:
        data = g.op("ScatterElements", data, places, g.scalar(own_weight, data.dtype).expand(dims), reduction="mul")
    for rows, weight in zip(pairs[::2], pairs[1::2], strict=True):
        data = g.op("ScatterElements", data, places, rows.reshape(dims) * g.scalar(weight, data.dtype), reduction="add")
    return data


@rule("ArgMax", "ArgMin")
def position_of_extreme(op: OpContext, x: Value, *, axis: int = -1, keepdims: bool = True) -> Value:
    return op.g.op(op.type, x, axis=x.axis(axis), keepdims=keepdims)


@rule("TopK")
def top_k(op: OpContext, x: Value, count: Value | None = None, *, axis: int = -1, k: int = -1) -> Sequence[Value]:
    g, axis = op.g, x.axis(axis)
    count = count if k == -1 else None  # In Caffe2 the argument wins.
    if count is None and k < 1:
        raise op.error("it needs a positive 'k', or a second input. Correct the net.")
    wanted = g.sizes([k if count is None else count])
    found = g.op("Min", wanted, g.sizes([x.dim(axis)]))
    values, indices = g.ops("TopK", x, found, outputs=2, axis=axis)
    others = [None if index == axis else size for index, size in enumerate(x.shape)]
    positions = g.op("GatherElements", g.range(x.size()).reshape_like(x), g.refine(indices, others), axis=axis)
    results = [g.refine(values, others), indices, positions]
    if (missing := wanted - found).elements != (0,):
        # Caffe2 fills up an axis that is shorter than k.
        pads = g.sizes([*[0] * (x.rank + axis), missing, *[0] * (x.rank - axis - 1)])
        results = [g.op("Pad", result, pads, fill) for result, fill in zip(results, (0, -1, -1), strict=True)]
        results = [
            g.refine(result, [k if size is None and count is None else size for size in others]) for result in results
        ]
    return results[0], results[1], results[2].ravel()


@rule("FlexibleTopK")
def top_k_by_row(op: OpContext, x: Value, counts: Value) -> Sequence[Value]:
    rows = x.flatten(x.rank - 1)
    kept = places_where((op.g.range(rows.dim(1)) < counts.ravel().unsqueeze(1)).ravel())
    return [result.ravel().gather(kept) for result in highest(rows, 0)]
