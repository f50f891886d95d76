"""Transforms of dense features and of integer keys."""

import numpy as np

from cases import cases, single


def halves(draw, shape, reach=3):
    """Numbers on a coarse grid, so that they often hit a boundary."""
    return np.round(draw.floats(shape, -reach, reach) * 2) / 2


def tables(draw, count, shortest=1):
    """The lengths of some sorted tables, and the tables end to end."""
    lengths = draw.integers([count], shortest, 6)
    return lengths, np.concatenate([np.sort(halves(draw, [length], 2)) for length in lengths])


def keys(draw, shape, dtype=None):
    return draw.integers(shape, -5, 5, dtype or draw.pick(np.int32, np.int64))


@cases("BatchBoxCox")
def box_cox(draw, op_type):
    shape, dtype = [draw.int(0, 3), *draw.shape(1, 2)], draw.pick(np.float32, np.float64)
    inputs = [draw.floats(shape), halves(draw, shape[1:], 1).ravel(), draw.floats(shape[1:]).ravel()]
    return single(op_type, [array.astype(dtype) for array in inputs], min_block_size=draw.maybe(2))


@cases("Bucketize")
def bucketize(draw, op_type):
    x = halves(draw, draw.shape()).astype(draw.number_type())
    return single(op_type, [x], boundaries=tables(draw, 1)[1].tolist())


@cases("BatchBucketize")
def bucketize_columns(draw, op_type):
    x = halves(draw, draw.ints(2, 1, 4))
    x[x == 3] = np.nan
    columns = draw.integers([draw.int(1, 3)], 0, x.shape[1] - 1)
    lengths, boundaries = tables(draw, len(columns), 0)
    return single(op_type, [x, columns, boundaries, lengths])


@cases("OneHot")
def one_hot(draw, op_type):
    width = draw.int(1, 5)
    return single(op_type, [draw.integers([draw.int(0, 4)], 0, width - 1, np.int64), np.int64(width)])


@cases("BatchOneHot", "BatchBucketOneHot")
def one_hot_columns(draw, op_type):
    x = halves(draw, [draw.int(0, 4), *draw.shape(0, 2, 2)])
    lengths, values = tables(draw, int(np.prod(x.shape[1:])))
    dtype = draw.pick(np.int32, np.int64) if op_type == "BatchOneHot" else np.float32
    return single(op_type, [x.astype(dtype), lengths, values.astype(dtype)])


@cases("Percentile")
def percentile(draw, op_type):
    x = halves(draw, draw.ints(2, 1, 4))
    lengths, samples = tables(draw, x.shape[1], 0)
    return single(op_type, [x, np.stack([samples, draw.floats(samples.shape, 0, 1)], 1), lengths])


@cases("BisectPercentile")
def bisect_percentile(draw, op_type):
    x = halves(draw, draw.ints(2, 1, 4))
    runs = [tables(draw, 1)[1] for _ in range(x.shape[1])]
    raw = np.concatenate(runs)
    args = {f"percentile_{name}": draw.floats(raw.shape, 0, 1) for name in ("mapping", "lower", "upper")}
    return single(op_type, [x], percentile_raw=raw, lengths=[len(run) for run in runs], **args)


@cases("PiecewiseLinearTransform")
def piecewise_linear(draw, op_type):
    binary, pieces = draw.flag(), draw.int(1, 5)
    x = halves(draw, [4, *(draw.shape(0, 1, 2) if binary else draw.shape(1, 1))])
    count = 1 if binary else x.shape[1]
    args = {name: draw.floats([count * pieces]) for name in ("slopes", "intercepts")}
    args = {"bounds": np.sort(halves(draw, [count, pieces + 1], 2)).ravel(), **args}
    return draw.pick(single(op_type, [x], binary=binary, **args), single(op_type, [x, *args.values()], binary=binary))


@cases("NGramFromCategorical")
def ngram(draw, op_type):
    limits = draw.shape(1, 3)
    args = {"col_ids": draw.ints(len(limits), 0, 3), "vals": draw.ints(sum(limits), -2, 2)}
    return single(op_type, [halves(draw, [draw.int(0, 5), 4])], categorical_limits=limits, **args)


@cases("DenseVectorToIdList")
def nonzero_columns(draw, op_type):
    return single(op_type, [halves(draw, draw.ints(2, 0, 5), 2)], 2)


@cases("SinusoidPositionEncoding")
def position_encoding(draw, op_type):
    positions = draw.integers(draw.ints(2, 1, 3), 1, 9, draw.pick(np.int32, np.int64))
    args = {"embedding_size": draw.int(1, 7), "alpha": draw.maybe(50.0), "amplitude": draw.maybe(0.6)}
    return single(op_type, [positions], **args)


@cases("IndexHash")
def hashed(draw, op_type):
    limits = np.iinfo(draw.pick(np.int32, np.int64))
    ids = draw.rng.integers(limits.min, limits.max, draw.shape(), limits.dtype)
    return single(op_type, [ids], seed=draw.maybe(draw.int(-99, 10**12)), modulo=draw.pick(100, limits.max))


@cases("Unique")
def unique(draw, op_type):
    return single(op_type, [keys(draw, [draw.int(0, 9)])], draw.int(1, 2))


@cases("Find")
def find(draw, op_type):
    index = keys(draw, [draw.int(0, 9)])
    return single(op_type, [index, keys(draw, draw.ints(2, 0, 5), index.dtype)], missing_value=draw.maybe(77))


@cases("IsMemberOf")
def is_member(draw, op_type):
    x = draw.pick(keys(draw, draw.shape()), draw.array([3], bool))
    return single(op_type, [x], value=[draw.flag()] if x.dtype == bool else draw.ints(draw.int(1, 6), -5, 5))


@cases("KeySplit")
def places_of_each_key(draw, op_type):
    limit = draw.int(1, 4)
    return single(op_type, [draw.integers([draw.int(0, 9)], 0, limit - 1, np.int64)], limit, categorical_limit=limit)


@cases("Partition")
def partition(draw, op_type):
    shape = draw.ints(draw.int(1, 2), 0, 4)
    others = [draw.array(shape + draw.shape(0, 1), draw.any_type()) for _ in range(draw.int(0, 2))]
    outputs = draw.int(1, 3) * (1 + len(others))
    return single(op_type, [keys(draw, shape), *others], outputs, pack_first_input=draw.flag())


@cases("GatherByKey")
def undo_partition(draw, op_type):
    ids, count, row, dtype = keys(draw, [draw.int(0, 8)]), draw.int(1, 3), draw.shape(0, 1), draw.any_type()
    return single(op_type, [ids, *(draw.array([np.sum(ids % count == shard), *row], dtype) for shard in range(count))])
