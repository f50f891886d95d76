"""Lengths of segments: other ways to write them, and operators that move rows by them."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common import segments
from devplace.export.operators.common.lists import highest, places_where, sorting_order
from devplace.export.rules import rule
from devplace.graph import Value
from devplace.graph.guards import checked, checked_indices


@rule("LengthsToSegmentIds")
def to_segment_ids(op: OpContext, lengths: Value) -> Value:
    return _ids(lengths).cast(np.int32)


@rule("LengthsRangeFill")
def to_positions(op: OpContext, lengths: Value) -> Value:
    return segments.positions_of(lengths, _ids(lengths)).cast(np.int32)


@rule("LengthsToOffsets")
def to_offsets(op: OpContext, lengths: Value, *, include_last_offset: bool = False) -> Value:
    return segments.starts_of(op.g.concat([lengths, [0]]) if include_last_offset else lengths).cast(np.int32)


@rule("LengthsToRanges")
def to_ranges(op: OpContext, lengths: Value) -> Value:
    return op.g.concat([to_offsets(op, lengths).unsqueeze(1), lengths.unsqueeze(1)], 1)


@rule("LengthsToShape")
def to_shape(op: OpContext, lengths: Value) -> Value:
    first = lengths.gather([0])
    length = checked(first, lengths.equal(first), "all lengths are equal")
    return op.g.sizes([lengths.dim(0), length]).cast(np.int32)


@rule("LengthsToWeights")
def to_weights(op: OpContext, lengths: Value, *, power: float = 0.5) -> Value:
    return op.g.op("Pow", lengths.cast(np.float32), np.float32(-power)).gather(_ids(lengths))


@rule("SegmentIdsToLengths")
def from_segment_ids(op: OpContext, ids: Value, like: Value | None = None) -> Value:
    ids = ids.ravel()
    return segments.lengths_of(ids, segments.largest_of(ids + 1) if like is None else like.dim(0))


@rule("SegmentIdsToRanges")
def ranges_from_segment_ids(op: OpContext, ids: Value, like: Value | None = None) -> Value:
    ranges = to_ranges(op, from_segment_ids(op, ids, like))
    if like is None:
        return ranges
    # Caffe2 starts the segments after the last id at 0.
    return op.g.where(ranges.slice(1, 0, 1) < op.g.scalar(ids.dim(0), np.int32), ranges, 0)


@rule("LengthsSplit")
def split_evenly(op: OpContext, lengths: Value, given: Value | None = None, *, n_split: int = 0) -> Value:
    if given is None and n_split < 1:
        raise op.error("it needs a positive 'n_split', or a second input. Correct the net.")
    count, column = op.g.scalar(n_split if given is None else given, np.int32), lengths.unsqueeze(1)
    return (column // count + (op.g.range(count, np.int32) < column % count).cast(np.int32)).ravel()


@rule("LengthsTile")
def repeat_rows(op: OpContext, rows: Value, lengths: Value) -> Value:
    return rows.gather(_ids(lengths))


@rule("LengthsGather")
def gather_segments(op: OpContext, rows: Value, lengths: Value, indices: Value) -> Value:
    return rows.gather(segments.rows_of_segments(lengths, indices))


@rule("LengthsPad")
def pad_segments(op: OpContext, rows: Value, lengths: Value, *, target_length: int, padding_value: float = -1) -> Value:
    if target_length < 1:
        raise op.error("it needs a positive 'target_length'. Correct the net.")
    lengths = segments.checked_lengths(lengths, rows.dim(0))
    lengths = checked_indices(lengths, target_length + 1, "no length is above target_length")
    return segments.gather_or_fill(rows, segments.slots_of(lengths, target_length).ravel(), padding_value)


@rule("LengthsTopK")
def top_of_segments(op: OpContext, scores: Value, lengths: Value, *, k: int) -> tuple[Value, Value]:
    if k < 1:
        raise op.error("it needs a positive 'k'. Correct the net.")
    scores = scores.ravel()
    ids = segments.segment_ids(lengths, scores.dim(0))
    _, by_score = highest(scores, 0)
    order, slots = by_score.gather(sorting_order(ids.gather(by_score))), segments.slots_of(lengths, k)
    positions = segments.positions_of(lengths, ids).gather(order).cast(np.int32)
    return segments.gather_or_fill(scores.gather(order), slots), segments.gather_or_fill(positions, slots, -1)


@rule("LengthsPartition")
def partition(
    op: OpContext, lengths: Value, keys: Value, *others: Value, pack_first_input: bool = False
) -> Sequence[Value]:
    count, extra = divmod(op.output_count, len(op.source.inputs))
    if extra:
        raise op.error("its number of outputs is not a multiple of its number of inputs. Correct the net.")
    if count == 1:
        return [lengths, keys, *others]
    fields = [other.reshape([keys.size(), *other.dims[keys.rank :]]) for other in others]
    keys, lengths = keys.ravel(), lengths.ravel()
    ids, shards = segments.segment_ids(lengths, keys.dim(0)), keys % count
    fields.insert(0, (keys - shards) // count if pack_first_input else keys)
    results = []
    for shard in range(count):
        rows = places_where(shards.equal(shard))
        results += [segments.lengths_of(ids.gather(rows), lengths.dim(0)), *(field.gather(rows) for field in fields)]
    return results


@rule("SplitByLengths")
def split_by_lengths(
    op: OpContext,
    x: Value,
    lengths: Value,
    *,
    axis: int | None = None,
    order: str = "NCHW",
    use_scaling_lengths: bool = False,
) -> Sequence[Value]:
    g, count = op.g, op.output_count
    axis = x.axis((3 if order.upper() == "NHWC" else 1) if axis is None else axis)
    sizes = lengths.cast(np.int64).reshape([count, -1]).sum([1])
    if use_scaling_lengths:
        sizes = sizes * (x.dim(axis) // g.op("Max", segments.total_of(lengths), 1))
    others = [None if index == axis else size for index, size in enumerate(x.shape)]
    return [g.refine(part, others) for part in g.ops("Split", x, sizes, outputs=count, axis=axis)]


def _ids(lengths: Value) -> Value:
    return segments.segment_ids(lengths, segments.total_of(lengths))
