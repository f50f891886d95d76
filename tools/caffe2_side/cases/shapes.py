"""Rearranging, indexing, reducing and filling."""

import numpy as np

from cases import cases, single


def tensor(draw, fewest=1):
    return draw.array(draw.shape(fewest), draw.any_type())


def some_axes(draw, rank):
    return draw.rng.permutation(rank)[: draw.int(1, rank)].tolist()


@cases("Shape", "Transpose", "Flatten", "FlattenToVec", "ExpandDims")
def rearranged(draw, op_type):
    x = draw.array(draw.shape(), draw.number_type())
    args = {
        "Shape": {"axes": draw.maybe(some_axes(draw, x.ndim))},
        "Transpose": {"axes": draw.maybe(draw.rng.permutation(x.ndim).tolist())},
        "Flatten": {"axis": draw.maybe(draw.int(0, x.ndim))},
        "ExpandDims": {"dims": draw.ints(2, 0, x.ndim)},
    }
    return single(op_type, [x], **args.get(op_type, {}))


@cases("Squeeze")
def squeeze(draw, op_type):
    shape = draw.shape()
    dims = some_axes(draw, len(shape))
    return single(op_type, [draw.floats([1 if axis in dims else n for axis, n in enumerate(shape)])], dims=dims)


@cases("Reshape")
def reshape(draw, op_type):
    x = tensor(draw, 2)
    shape = draw.pick([0, -1], [-1], [-1, x.shape[-1]], [0, 1, *x.shape[1:]], list(x.shape[::-1]))
    if draw.flag():
        return single(op_type, [x, np.array(shape, draw.pick(np.int32, np.int64))], 2)
    return single(op_type, [x], 2, shape=shape)


@cases("ResizeLike")
def resize_like(draw, op_type):
    x = tensor(draw)
    return single(op_type, [x, draw.floats(x.shape[::-1])])


@cases("Expand")
def expand(draw, op_type):
    shape = draw.shape()
    x = draw.floats([draw.pick(size, 1) for size in shape[draw.int(0, len(shape) - 1) :]])
    return single(op_type, [x, np.array([draw.pick(size, size, -1) for size in shape], np.int64)])


@cases("Tile")
def tile(draw, op_type):
    x = draw.array(draw.shape(), draw.number_type())
    tiles, axis, given = draw.int(1, 3), draw.int(-x.ndim, x.ndim - 1), draw.int(0, 2)
    inputs = [x, np.array([tiles], np.int32), np.array([axis], np.int32)][: 1 + given]
    return single(op_type, inputs, tiles=None if given else tiles, axis=None if given == 2 else axis)


def joined_parts(draw):
    """The arguments of a Concat or Split, the axis that they mean, and parts that fit."""
    shape = draw.ints(4, 1, 3)
    args = draw.pick({}, {"order": "NHWC"}, {"add_axis": 1}, {"axis": draw.int(-4, 3), "add_axis": draw.flag()})
    axis, dtype = args.get("axis", 3 if "order" in args else 1), draw.number_type()
    is_stacked = "axis" in args and args["add_axis"]
    sizes = [1] * draw.int(1, 3) if is_stacked else draw.ints(draw.int(1, 3), 1, 3)
    parts = [draw.array([size if index == axis % 4 else n for index, n in enumerate(shape)], dtype) for size in sizes]
    return args, axis, parts


@cases("Concat", "DepthConcat")
def concat(draw, op_type):
    args, _, parts = joined_parts(draw)
    return single(op_type, parts, 2, **args)


@cases("Split", "DepthSplit")
def split(draw, op_type):
    args, axis, parts = joined_parts(draw)
    sizes, whole = [part.shape[axis] for part in parts], np.concatenate(parts, axis)
    if len(set(sizes)) == 1:
        return single(op_type, [whole], len(sizes), **args)
    if draw.flag():
        return single(op_type, [whole, np.array(sizes, np.int32)], len(sizes), **args)
    return single(op_type, [whole], len(sizes), split=sizes, **args)


@cases("Slice")
def sliced(draw, op_type):
    x = tensor(draw)
    axis = draw.int(0, x.ndim - 1)
    starts, ends = [0] * x.ndim, [-1] * x.ndim
    bounds = sorted(draw.ints(2, 0, x.shape[axis]))
    starts[axis], ends[axis] = (draw.pick(bound, bound - x.shape[axis] - 1) for bound in bounds)
    if draw.flag():
        dtype = draw.pick(np.int32, np.int64)
        return single(op_type, [x, np.array(starts, dtype), np.array(ends, dtype)])
    return single(op_type, [x], starts=starts, ends=ends)


@cases("Gather", "BatchGather")
def gather(draw, op_type):
    x, matches = tensor(draw, 2), draw.flag()
    axis = draw.int(0, x.ndim - 1) if op_type == "Gather" else 1
    shape = [*x.shape[: axis * matches], *draw.shape(matches, 2, 3)]
    indices = draw.integers(shape, 0, x.shape[axis] - 1, draw.pick(np.int32, np.int64))
    return single(op_type, [x, indices], axis=axis if op_type == "Gather" else None, match_outer=matches)


@cases("ArgMax", "ArgMin")
def extreme(draw, op_type):
    x = draw.array(draw.shape(), draw.number_type())
    return single(op_type, [x], axis=draw.maybe(draw.int(0, x.ndim - 1)), keepdims=draw.maybe(0))


@cases("TopK")
def top_k(draw, op_type):
    x = np.round(draw.floats(draw.shape(1, 3)))
    k, axis, outputs = draw.int(1, 5), draw.maybe(draw.int(0, x.ndim - 1)), draw.int(2, 3)
    if draw.flag():
        return single(op_type, [x, np.array([k], np.int64)], outputs, axis=axis)
    return single(op_type, [x], outputs, k=k, axis=axis)


@cases("TopK")
def top_k_given_twice(draw, op_type):
    return single(op_type, [draw.floats([2, 5]), draw.integers([1], 3, 4, np.int64)], 2, k=draw.int(1, 2))


@cases("ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2")
def reduce_axes(draw, op_type):
    x = draw.array(draw.shape(), draw.number_type() if op_type[6:] in ("Sum", "Max", "Min") else np.float32)
    axes = [axis - x.ndim * draw.flag() for axis in some_axes(draw, x.ndim)]
    return single(op_type, [x], axes=draw.maybe(axes), keepdims=draw.maybe(0))


@cases(*(f"Reduce{end}{how}" for end in ("Front", "Back") for how in ("Sum", "Mean", "Max")))
def reduce_end(draw, op_type):
    x = draw.floats(draw.shape(2))
    if draw.flag():
        return single(op_type, [x], num_reduce_dim=draw.maybe(draw.int(0, x.ndim)))
    length = x.shape[0 if "Front" in op_type else -1]
    return single(op_type, [x, draw.integers([x.size // length], int("Mean" in op_type), length)])


@cases("SumElements", "AveragedLoss")
def reduce_all(draw, op_type):
    return single(op_type, [draw.floats(draw.shape())], average=draw.flag() if op_type == "SumElements" else None)


GIVEN_TYPES = {
    "": np.float32,
    "Bool": bool,
    "Double": np.float32,
    "Int": np.int32,
    "Int16": np.int32,
    "Int64": np.int64,
}


@cases(*(f"GivenTensor{kind}Fill" for kind in GIVEN_TYPES))
def given(draw, op_type):
    x = draw.array(draw.shape(), GIVEN_TYPES[op_type[11:-4]])
    return single(op_type, [], shape=x.shape, values=x.ravel().tolist())


@cases("GivenTensorByteStringToUInt8Fill")
def given_bytes(draw, op_type):
    x = draw.integers(draw.shape(), 0, 255, np.uint8)
    return single(op_type, [], shape=x.shape, values=[x.tobytes()])


@cases("ConstantFill")
def constant(draw, op_type):
    args = draw.pick({}, {"value": 1.5}, {"value": 3}, {"value": 3, "dtype": 2}, {"value": 1, "dtype": 5})
    return draw.pick(
        single(op_type, [], shape=draw.shape(0), **args),
        single(op_type, [tensor(draw)], extra_shape=draw.maybe([2]), **args),
        single(op_type, [np.array(draw.shape(), np.int64)], input_as_shape=1, extra_shape=draw.maybe([2]), **args),
        single(op_type, [tensor(draw), draw.floats([1])]),
    )


@cases("Float16ConstantFill")
def half_constant(draw, op_type):
    return single(op_type, [], shape=draw.shape(), value=draw.float(-2, 2))


@cases("Range")
def counted(draw, op_type):
    dtype, step = draw.number_type(), draw.pick(1, 2, -3)
    bounds = draw.pick([draw.int(0, 6)], [draw.int(-3, 3), draw.int(0, 6)], [draw.int(-3, 3), draw.int(-6, 9), step])
    return single(op_type, [np.array(bound, dtype) for bound in bounds])
