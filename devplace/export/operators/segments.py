"""What operators over segments share. A segment is a run of rows, given by its length or by an id on each row."""

import numpy as np

from devplace.graph import Size, Value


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
    # ONNX Runtime's ScatterND would need no expanded indices, but its threads race on repeated ones.
    places = ids.with_rank(rows.rank).expand(rows.dims)
    return g.op("ScatterElements", g.full([count, *rows.dims[1:]], start, rows.dtype), places, rows, reduction=how)


def reduce_by_lengths(rows: Value, lengths: Value, weights: Value | None = None, *, mean: bool = False) -> Value:
    """The sum or mean of each segment's weighted rows; 0 for an empty one."""
    rows = rows if weights is None else rows * weights.with_rank(rows.rank)
    sums = combine_segments(rows, segment_ids(lengths, rows.dim(0)), lengths.dim(0))
    return sums / rows.g.op("Max", lengths, 1).cast(rows.dtype).with_rank(rows.rank) if mean else sums
