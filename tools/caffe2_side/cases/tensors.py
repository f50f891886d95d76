"""Sizes, scatters, statistics and computed fills."""

import numpy as np

from cases import Case, cases, operator, single
from cases.windows import in_order


def maybe_empty(draw, fewest=0):
    return draw.array(draw.ints(draw.int(fewest, 3), 0, 3), draw.any_type())


def in_place(op_type, inputs, **args):
    """The case of an operator that must overwrite its first input."""
    feeds = {f"in{index}": np.asarray(array) for index, array in enumerate(inputs)}
    ops = [operator("Copy", ["in0"], ["out"]), operator(op_type, ["out", *list(feeds)[1:]], ["out"], **args)]
    return Case(ops, feeds, ["out"])


@cases("Size", "IsEmpty", "HasElements")
def size(draw, op_type):
    return single(op_type, [maybe_empty(draw) for _ in range(draw.int(1, 2) if op_type == "HasElements" else 1)])


@cases("PrependDim")
def split_first_axis(draw, op_type):
    parts = draw.int(1, 3)
    return single(op_type, [np.repeat(maybe_empty(draw, 1), parts, 0)], dim_size=parts)


@cases("MergeDim")
def merge_first_axes(draw, op_type):
    return single(op_type, [maybe_empty(draw, 2)])


@cases("NumpyTile")
def tile(draw, op_type):
    x = draw.array(draw.shape(1, 3), draw.any_type())
    return single(op_type, [x, draw.integers([x.ndim], 0, 3, np.int64)])


@cases("RemoveDataBlocks")
def without_rows(draw, op_type):
    x = draw.array(draw.shape(), draw.any_type())
    return single(op_type, [x, draw.integers([draw.int(0, 4)], 0, len(x) - 1, draw.pick(np.int32, np.int64))])


@cases("Scatter")
def scatter(draw, op_type):
    x = draw.array(draw.shape(2, 3), draw.pick(np.float32, np.int32))
    axis = draw.int(-x.ndim, x.ndim - 1)
    indices = draw.floats(x.shape).argsort(axis).take(range(draw.int(1, x.shape[axis])), axis)
    return in_place(op_type, [x, indices, draw.array(indices.shape, x.dtype)], axis=axis)


@cases("ScatterAssign", "CopyRowsToTensor")
def assign_rows(draw, op_type):
    is_one_row, dtype = op_type == "CopyRowsToTensor", draw.pick(draw.number_type(), np.float16)
    x = draw.array(draw.shape(2, 2) if is_one_row else draw.shape(1, 3), dtype)
    indices = draw.integers([draw.int(0, 5)], 0, len(x) - 1, draw.pick(np.int32, np.int64))
    return in_place(op_type, [x, indices, draw.array([len(indices), *x.shape[1:]][is_one_row:], dtype)])


@cases("ScatterWeightedSum")
def add_to_rows(draw, op_type):
    x = draw.array(draw.shape(1, 3), draw.pick(np.float32, np.float64))
    indices = draw.integers(draw.shape(1, 2), 0, len(x) - 1, draw.pick(np.int32, np.int64))
    inputs = [x, np.float32([draw.pick(1, 0.7)]), indices]
    for _ in range(draw.int(1, 2)):
        inputs += [draw.array(indices.shape + x.shape[1:], x.dtype), draw.floats([1])]
    return in_place(op_type, inputs)


@cases("FlexibleTopK")
def top_k_by_row(draw, op_type):
    x = np.round(draw.floats(draw.shape(1, 3)))
    return single(op_type, [x, draw.integers([*x.shape[:-1], 1], 1, x.shape[-1], np.int64)], 2)


@cases("SumSqrElements", "LpNorm")
def sum_powers(draw, op_type):
    args = {"average": draw.flag(), "p": draw.maybe(1) if op_type == "LpNorm" else None}
    return single(op_type, [draw.floats(draw.shape())], **args)


@cases("SumElementsInt")
def sum_integers(draw, op_type):
    return single(op_type, [draw.array(draw.shape(), np.int32)])


@cases("ReduceTailSum", "RowwiseMax", "ColwiseMax")
def reduce_rows(draw, op_type):
    return single(op_type, [draw.floats(draw.shape(3 if "Max" in op_type else 1, 3))])


@cases("Moments")
def moments(draw, op_type):
    x = draw.floats(draw.shape())
    axes = [axis for axis in range(x.ndim) if draw.flag()]
    return single(op_type, [x], 2, axes=axes or None, keepdims=draw.maybe(0))


@cases("ChannelStats", "BatchMoments")
def channel_statistics(draw, op_type):
    order = draw.pick(None, "NCHW", "NHWC")
    return single(op_type, [in_order(order, draw.floats(draw.shape(2, 5, 3)))], 2, order=order)


def samples(draw, fewest=1):
    """A few tensors of one type, with many equal elements or with none."""
    dtype, digits = draw.pick(np.float32, np.float64), draw.pick(0, 6)
    return [draw.floats([draw.int(fewest, 9)], -3, 5).round(digits).astype(dtype) for _ in range(draw.int(1, 3))]


@cases("Histogram")
def histogram(draw, op_type):
    return single(op_type, samples(draw, 0), bin_edges=sorted({-2.0, *map(float, draw.ints(3, -1, 4))}))


@cases("SelfBinningHistogram")
def self_binning_histogram(draw, op_type):
    args = {"bin_spacing": draw.maybe("logarithmic"), "logspace_start": draw.maybe(0.3), "abs": draw.flag()}
    return single(op_type, samples(draw, 0), 2, num_bins=draw.int(1, 7), **args)


@cases("Quantile")
def quantile(draw, op_type):
    share = draw.pick(0.0, 1.0, *[draw.float(0, 1)] * 6)
    return single(op_type, samples(draw), quantile=share, abs=draw.maybe(0), tol=draw.maybe(0.1))


@cases("RangeFill", "DiagonalFill")
def computed_fill(draw, op_type):
    shape, args = draw.pick(draw.shape(2, 2, 6), [draw.int(1, 3)] * 3), {}
    if op_type == "DiagonalFill":
        args = draw.pick({}, {"value": 1.5}, {"value": 3}, {"value": 3, "dtype": 2}, {"value": 1, "dtype": 5})
    return draw.pick(
        single(op_type, [], shape=shape, **args),
        single(op_type, [draw.floats(shape[:-1])], extra_shape=shape[-1:], **args),
        single(op_type, [np.array(shape, np.int64)], input_as_shape=1, **args),
    )
