"""Between sparse and dense tensors: by indices, by ranges and by masks."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common import segments
from devplace.export.operators.common.lists import places_where
from devplace.export.rules import rule
from devplace.graph import Size, Value
from devplace.graph.guards import checked_indices


@rule("SparseToDense")
def to_dense(
    op: OpContext, indices: Value, rows: Value, like: Value | None = None, *, output_first_dim: int = 0
) -> Value:
    count = segments.largest_of(indices + 1) if like is None else like.dim(0)
    return segments.combine_segments(rows, indices, output_first_dim if output_first_dim > 0 else count)


@rule("SparseToDenseMask", ignores=["max_skipped_indices"])
def to_dense_by_ids(
    op: OpContext,
    ids: Value,
    rows: Value,
    default: Value,
    lengths: Value | None = None,
    *,
    mask: Sequence[int],
    return_presence_mask: bool = False,
) -> Sequence[Value]:
    if min(mask, default=-1) < 0 or len(set(mask)) < len(mask):
        raise op.error("its 'mask' must list ids, none of them negative or repeated. Correct the net.")
    g, width = op.g, len(mask)
    columns = _positions_in(mask, ids.cast(np.int64))
    # The ids that are not in the mask go to one more column, which is cut off.
    if lengths is None:
        sources = _last_writes(columns, width + 1).slice(0, 0, width)
    else:
        places = segments.segment_ids(lengths, ids.dim(0)) * (width + 1) + columns
        sources = _last_writes(places, lengths.dim(0) * (width + 1))
        sources = sources.reshape([lengths.dim(0), width + 1]).slice(1, 0, width)
    dense = g.concat([rows, default.unsqueeze(0)]).gather(sources)
    return [dense, sources >= 0] if return_presence_mask else [dense]


@rule("BatchSparseToDense")
def batch_to_dense(
    op: OpContext,
    lengths: Value,
    columns: Value,
    values: Value,
    like: Value | None = None,
    *,
    dense_last_dim: int = -1,
    default_value: float = 0,
) -> Value:
    if like is None and dense_last_dim < 1:
        raise op.error("it needs a positive 'dense_last_dim', or a fourth input. Correct the net.")
    height, width = lengths.dim(0), dense_last_dim if like is None else like.dim(1)
    sources = _last_writes(_flat_places(lengths, columns, width), height * width)
    return segments.gather_or_fill(values.ravel(), sources, default_value).reshape([height, width])


@rule("BatchDenseToSparse")
def batch_to_sparse(op: OpContext, lengths: Value, columns: Value, dense: Value) -> Value:
    return dense.ravel().gather(_flat_places(lengths, columns, dense.dim(1)))


@rule("SegmentOneHot")
def segment_one_hot(op: OpContext, lengths: Value, columns: Value, size: Value) -> Value:
    height, width = lengths.dim(0), size.ravel()
    counts = segments.lengths_of(_flat_places(lengths, columns, width), height * width)
    return (counts > 0).cast(np.float32).reshape([height, width])


@rule("GatherRanges")
def gather_ranges(op: OpContext, values: Value, ranges: Value) -> tuple[Value, Value]:
    starts, lengths = ranges.gather(0, 2), ranges.gather(1, 2)
    return values.gather(segments.rows_of_ranges(starts.ravel(), lengths.ravel())), lengths.sum([1]).cast(np.int32)


@rule("GatherRangesToDense", ignores=["min_observation", "max_mismatched_ratio", "max_empty_ratio"])
def gather_ranges_to_dense(
    op: OpContext, values: Value, ranges: Value, keys: Value | None = None, *, lengths: Sequence[int]
) -> Sequence[Value]:
    if len(lengths) != op.output_count or min(lengths) < 1:
        raise op.error("its 'lengths' must hold a positive number for each output. Correct the net.")
    g, results = op.g, []
    for feature, length in enumerate(lengths):
        start, found = (ranges.cast(np.int64).gather(feature, 1).gather([column], 1) for column in (0, 1))
        slots = g.where(found.equal(length), start + np.arange(length), -1)
        if keys is not None:
            _, order = g.ops("TopK", segments.gather_or_fill(keys, slots), [length], outputs=2, largest=0)
            slots = g.op("GatherElements", slots, order, axis=1)
        results.append(segments.gather_or_fill(values, slots))
    return results


@rule("BooleanMask")
def masked_rows(op: OpContext, rows: Value, mask: Value) -> tuple[Value, Value]:
    kept = places_where(mask)
    return rows.gather(kept), kept


@rule("BooleanMaskLengths")
def masked_lengths(op: OpContext, lengths: Value, mask: Value) -> Value:
    ids = segments.segment_ids(lengths, mask.dim(0))
    return segments.combine_segments(mask.cast(lengths.dtype), ids, lengths.dim(0))


@rule("BooleanUnmask")
def unmask(op: OpContext, *pairs: Value) -> Value:
    """Each position takes the next value of the first mask that is true there."""
    if not pairs or len(pairs) % 2:
        raise op.error("its inputs must be pairs of a mask and values. Correct the net.")
    g, size = op.g, pairs[0].dim(0)
    masks = g.concat([mask.unsqueeze(0) for mask in pairs[::2]])
    is_first = masks & g.op("CumSum", masks.cast(np.int32), 0).equal(1)
    positions = g.op("NonZero", is_first).gather(1)
    values = g.concat(pairs[1::2])
    places = g.op("ScatterElements", g.full([size], -1, np.int64), positions, g.range(positions.dim(0)))
    return values.gather(checked_indices(places, values.dim(0), "each position has a true mask and a value"))


def _flat_places(lengths: Value, columns: Value, width: Size) -> Value:
    """Where each segment's columns lie in a flattened matrix that has a row for each segment."""
    columns = checked_indices(columns, width, "each index lies within the dense row")
    return segments.segment_ids(lengths, columns.dim(0)) * width + columns


def _last_writes(places: Value, count: Size) -> Value:
    """For each of `count` places, its last position in `places`, or -1."""
    return segments.combine_segments(places.g.range(places.dim(0)), places, count, "max", -1)


def _positions_in(listed: Sequence[int], ids: Value) -> Value:
    """The position of each id in the list, or else the list's length. It is a binary search."""
    g, depth = ids.g, (len(listed) - 1).bit_length()
    order = np.pad(np.argsort(listed), (0, 2**depth - len(listed)), mode="edge")
    ascending = g.constant(np.array(listed, np.int64)[order])
    found = g.full(ids.dims, 0, np.int64)
    for level in reversed(range(depth)):
        further = found + 2**level
        found = g.where(ascending.gather(further) <= ids, further, found)
    return g.where(ascending.gather(found).equal(ids), g.constant(order, np.int64).gather(found), len(listed))
