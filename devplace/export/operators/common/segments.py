"""What operators over segments share. A segment is a run of rows, given by its length or by an id on each row."""

import numpy as np

from devplace.graph import Size, Value
from devplace.graph.guards import checked


def segment_ids(lengths: Value, total: Size) -> Value:
    """The int64 segment of each of `total` rows, in time linear in both."""
    g = lengths.g
    ends = g.op("CumSum", lengths.cast(np.int64), 0)
    ones = g.full(ends.dims, 1, np.int64)
    endings = g.op("ScatterElements", g.full([total + 1], 0, np.int64), ends, ones, reduction="add")
    return g.refine(g.op("CumSum", endings.slice(0, 0, -1), 0), g.sizes([total]).elements or [None])


def combine_segments(rows: Value, ids: Value, count: Size, how: str = "add", start: float = 0) -> Value:
    """For each of `count` segments, `start` combined with its rows by `add`, `max`, `min` or `mul`."""
    g = rows.g
    totals = g.full([count, *rows.dims[1:]], start, rows.dtype)
    if 0 in rows.shape:
        return totals
    # ONNX Runtime's ScatterND would need no expanded indices, but its threads race on repeated ones.
    places = ids.with_rank(rows.rank).expand(rows.dims)
    return g.op("ScatterElements", totals, places, rows, reduction=how)


def reduce_by_lengths(rows: Value, lengths: Value, weights: Value | None = None, *, mean: bool = False) -> Value:
    """The sum or mean of each segment's weighted rows; 0 for an empty one."""
    rows = rows if weights is None else rows * weights.with_rank(rows.rank)
    sums = combine_segments(rows, segment_ids(lengths, rows.dim(0)), lengths.dim(0))
    return per_row(sums, lengths) if mean else sums


def per_row(sums: Value, lengths: Value) -> Value:
    """Each segment's mean, given its sum."""
    return sums / sums.g.op("Max", lengths, 1).cast(sums.dtype).with_rank(sums.rank)


def starts_of(lengths: Value) -> Value:
    """The int64 row at which each segment starts."""
    return lengths.g.op("CumSum", lengths.cast(np.int64), 0, exclusive=1)


def total_of(lengths: Value) -> Value:
    """The sum of the lengths, as a size."""
    return lengths.cast(np.int64).sum(keepdims=True)


def largest_of(counts: Value) -> Value:
    """The largest element of a vector, as a size; 0 if it has none that is positive."""
    return counts.g.concat([counts.cast(np.int64), [0]]).reduce("Max", keepdims=True)


def lengths_of(ids: Value, count: Size) -> Value:
    """How many rows each of `count` segments has, as int32."""
    return combine_segments(ids.g.full(ids.dims, 1, np.int32), ids, count)


def positions_of(lengths: Value, ids: Value) -> Value:
    """Each row's position within its segment, given `segment_ids`."""
    return ids.g.range(ids.dim(0)) - starts_of(lengths).gather(ids)


def rows_of_ranges(starts: Value, lengths: Value) -> Value:
    """The rows `start` to before `start + length` of each range in turn."""
    ids = segment_ids(lengths, total_of(lengths))
    return ids.g.range(ids.dim(0)) + (starts.cast(np.int64) - starts_of(lengths)).gather(ids)


def rows_of_segments(lengths: Value, chosen: Value) -> Value:
    """The rows of each chosen segment in turn."""
    return rows_of_ranges(starts_of(lengths).gather(chosen), lengths.gather(chosen))


def slots_of(lengths: Value, width: Size) -> Value:
    """A matrix with the first `width` rows of each segment, and -1 after its end."""
    positions = lengths.g.range(width)
    is_present = positions < lengths.cast(np.int64).unsqueeze(1)
    return lengths.g.where(is_present, starts_of(lengths).unsqueeze(1) + positions, -1)


def checked_lengths(lengths: Value, total: Size) -> Value:
    """The lengths. As in Caffe2, the run fails unless they add up to `total`."""
    return checked(lengths, total_of(lengths).equal(total), "the lengths add up to the number of rows")


def gather_or_fill(rows: Value, slots: Value, fill: float = 0) -> Value:
    """The rows at `slots`, where -1 stands for a row of `fill`."""
    return rows.g.concat([rows, rows.g.full([1, *rows.dims[1:]], fill, rows.dtype)]).gather(slots)
