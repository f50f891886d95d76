"""Transforms of dense features: buckets, one-hot codes, percentiles and calibration."""

import math
from collections.abc import Sequence

import numpy as np

from devplace.export.context import REQUIRED, OpContext
from devplace.export.operators.common.lists import places_where
from devplace.export.operators.common.searching import bisect, entries_at, last_places
from devplace.export.operators.common.segments import segment_ids, starts_of
from devplace.export.rules import rule
from devplace.graph import Value


@rule("BatchBoxCox", ignores=["min_block_size"])
def box_cox(op: OpContext, x: Value, exponents: Value, shifts: Value) -> Value:
    g, exponents = op.g, exponents.ravel()
    shifted = g.op("Max", x.flatten() + shifts.ravel(), 1e-6)
    is_zero = exponents.equal(0)
    powers = (g.op("Pow", shifted, exponents) - 1) / g.where(is_zero, 1, exponents)
    return g.where(is_zero, g.op("Log", shifted), powers).reshape_like(x)


@rule("StumpFunc")
def stump(op: OpContext, x: Value, *, threshold: float = 0.0, low_value: float = 0.0, high_value: float = 0.0) -> Value:
    return op.g.where(x <= threshold, low_value, high_value)


@rule("Bucketize")
def bucketize(op: OpContext, x: Value, *, boundaries: Sequence[float] = ()) -> Value:
    # C++ compares an integer with a float32 as a float32.
    x = x if x.dtype.kind == "f" else x.cast(np.float32)
    table = op.g.constant(boundaries, np.float32).cast(x.dtype)
    return bisect(x, table, lambda boundary: boundary < x).cast(np.int32)


@rule("BatchBucketize")
def bucketize_columns(op: OpContext, x: Value, columns: Value, boundaries: Value, lengths: Value) -> Value:
    chosen = x.gather(columns, 1)
    places = bisect(chosen, boundaries, lambda boundary: ~(chosen <= boundary), lengths)
    return (places - starts_of(lengths)).cast(np.int32)


@rule("OneHot")
def one_hot(op: OpContext, indices: Value, width: Value) -> Value:
    return indices.unsqueeze(1).equal(op.g.range(width, indices.dtype)).cast(np.float32)


@rule("BatchOneHot")
def one_hot_columns(op: OpContext, x: Value, lengths: Value, values: Value) -> Value:
    values = values.ravel()
    return x.flatten().gather(segment_ids(lengths.ravel(), values.dim(0)), 1).equal(values).cast(x.dtype)


@rule("BatchBucketOneHot")
def one_hot_buckets(op: OpContext, x: Value, lengths: Value, boundaries: Value) -> Value:
    g, x, lengths, boundaries = op.g, x.flatten(), lengths.ravel(), boundaries.ravel()
    first = bisect(x, boundaries, lambda boundary: boundary < x, lengths)
    last = bisect(x, boundaries, lambda boundary: ~(x < boundary), lengths)
    # A number that equals repeated boundaries goes to the bucket in their middle.
    buckets = (first + last) // 2 + g.range(x.dim(1))
    zeros = g.full([x.dim(0), boundaries.dim(0) + x.dim(1)], 0, np.float32)
    return g.op("ScatterElements", zeros, buckets, g.full(x.dims, 1, np.float32), axis=1)


@rule("Percentile")
def percentile(op: OpContext, x: Value, pairs: Value, lengths: Value) -> Value:
    g, lengths = op.g, lengths.ravel()
    samples, ranks, starts = pairs.gather(0, 1), pairs.gather(1, 1), starts_of(lengths)
    places = bisect(x, samples, lambda sample: sample < x, lengths)
    low, high = entries_at(samples, places - 1), entries_at(samples, places)
    low_rank, high_rank = entries_at(ranks, places - 1), entries_at(ranks, places)
    between = g.where(places.equal(starts), 0, low_rank + (x - low) / (high - low) * (high_rank - low_rank))
    return g.where(places.equal(starts + lengths.cast(np.int64)), 1, g.where(x.equal(high), high_rank, between))


@rule("BisectPercentile")
def bisect_percentile(op: OpContext, x: Value, *, lengths: Sequence[int]) -> Value:
    g, names = op.g, ("raw", "mapping", "lower", "upper")
    tables = [np.array(op.args(f"percentile_{name}", float, REQUIRED), np.float32) for name in names]
    if min(lengths) < 1 or {len(table) for table in tables} != {sum(lengths)}:
        raise op.error("its 'lengths' must be positive, and add up to the length of each table. Correct the net.")
    runs = np.split(tables[0], np.cumsum(lengths)[:-1])
    if any(np.any(np.diff(run) < 0) for run in runs):
        raise op.error("'percentile_raw' is out of order within a feature. Sort it.")
    samples, exact, lower, upper = map(g.constant, tables)
    after = bisect(x, samples, lambda sample: sample <= x, g.sizes(lengths))
    low = entries_at(samples, after - 1)
    share = (x - low) / (entries_at(samples, after) - low + 1e-10)
    between = (1 - share) * entries_at(upper, after - 1) + share * entries_at(lower, after)
    inside = g.where(x.equal(low), entries_at(exact, after - 1), between)
    smallest, largest = (np.array([run[end] for run in runs]) for end in (0, -1))
    return g.where(x < smallest, 0, g.where(x > largest, 1, inside))


@rule("PiecewiseLinearTransform", ignores=["pieces"])
def piecewise_linear(op: OpContext, x: Value, *tables: Value, binary: bool = False) -> Value:
    g, names = op.g, ("bounds", "slopes", "intercepts")
    given = tables or [g.constant(op.args(name, float, REQUIRED), np.float32) for name in names]
    bounds, slopes, intercepts = (table.ravel() for table in given)
    if not binary:
        return _on_pieces(x, bounds, slopes, intercepts)
    # Only the last column is transformed. One before it becomes the complement.
    columns = x.flatten()
    positive = _on_pieces(columns.slice(1, -1), bounds, slopes, intercepts)
    return g.concat([1 - positive, positive], 1).slice(1, 2 - columns.dim(1)).reshape_like(x)


def _on_pieces(x: Value, bounds: Value, slopes: Value, intercepts: Value) -> Value:
    """Each column of `x` has its own function, which is constant beyond its bounds."""
    g, count = x.g, bounds.dim(0) - slopes.dim(0)
    pieces, columns = g.scalar(slopes.dim(0) // count), g.range(count)
    starts = columns * (pieces + 1)
    lowest, highest = bounds.gather(starts), bounds.gather(starts + pieces)
    passed = bisect(x, bounds, lambda bound: bound < x, (pieces + 1).expand([count])) - starts
    piece = g.where(x <= lowest, 0, g.where(x >= highest, pieces - 1, g.op("Max", passed - 1, 0))) + columns * pieces
    return slopes.gather(piece) * g.op("Min", g.op("Max", x, lowest), highest) + intercepts.gather(piece)


@rule("NGramFromCategorical")
def ngram(
    op: OpContext, x: Value, *, col_ids: Sequence[int], categorical_limits: Sequence[int], vals: Sequence[int]
) -> Value:
    if sum(categorical_limits) != len(vals):
        raise op.error("its 'categorical_limits' must add up to the number of 'vals'. Correct the net.")
    g, chosen = op.g, x.flatten().gather(list(col_ids), 1)
    # Halves round away from zero. In float64 the sum is exact.
    categories = (chosen.cast(np.float64) + g.op("Sign", chosen).cast(np.float64) * 0.5).cast(np.int64)
    limits = np.array(categorical_limits, np.int64)
    # One table serves all columns, with the column in the upper half of each key.
    tags = np.arange(len(limits), dtype=np.int64) << 33
    places = last_places(g.constant(np.repeat(tags, limits) + vals), categories + tags)
    codes = [np.arange(limit) * math.prod(categorical_limits[:column]) for column, limit in enumerate(limits)]
    return entries_at(g.constant(np.concatenate(codes).astype(np.int32)), places).cast(np.int64).sum([1])


@rule("DenseVectorToIdList")
def nonzero_columns(op: OpContext, x: Value) -> Sequence[Value]:
    is_set = (x >= 0.5) | (x <= -1.5)  # Caffe2 adds a half and truncates.
    columns = op.g.range(x.dim(1), np.int32).expand(x.dims).ravel()
    return is_set.cast(np.int32).sum([1]), columns.gather(places_where(is_set.ravel()))


@rule("SinusoidPositionEncoding", note="a position below 1 gives the formula's values, where Caffe2 gives NaN")
def position_encoding(
    op: OpContext, positions: Value, *, embedding_size: int = 100, alpha: float = 10000.0, amplitude: float = 1.0
) -> Value:
    steps = np.arange(embedding_size)
    frequencies, phases = alpha ** (-steps / embedding_size), steps % 2 * (np.pi / 2)
    # Caffe2 takes the first position of each row for the whole row.
    firsts = positions.slice(1, 0, 1).unsqueeze(2).cast(np.float32)
    waves = op.g.op("Sin", firsts * frequencies.astype(np.float32) + phases.astype(np.float32)) * amplitude
    return waves.expand([*positions.dims, embedding_size])
