"""Operators that rearrange, join or split tensors, or tell their shapes."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import REQUIRED, OpContext
from devplace.export.operators.common.layout import is_channels_last
from devplace.export.rules import rule
from devplace.graph import Value


@rule("Shape")
def shape_of(op: OpContext, x: Value, *, axes: Sequence[int] = ()) -> Value:
    shape = op.g.op("Shape", x)
    return shape.gather(list(axes)) if axes else shape


@rule("Size")
def element_count(op: OpContext, x: Value) -> Value:
    return op.g.op("Size", x)


@rule("IsEmpty")
def is_empty(op: OpContext, x: Value) -> Value:
    return op.g.op("Size", x).equal(0)


@rule("HasElements")
def has_elements(op: OpContext, first: Value, *rest: Value) -> Value:
    return sum((op.g.op("Size", x) for x in rest), op.g.op("Size", first)) > 0


@rule("Reshape")
def reshape(op: OpContext, x: Value, new_shape: Value | None = None) -> Sequence[Value]:
    g = op.g
    given = g.sizes(op.args("shape", int, REQUIRED)) if new_shape is None else new_shape
    target = given.cast(np.int64)
    if 0 in (x.known_shape or ()):
        # For an empty input, Caffe2 takes a 0 as a size and makes the -1 a 0 too.
        y = g.op("Reshape", x, g.op("Max", target, 0), allowzero=1)
    elif target.elements == (0, -1):
        y = x.flatten()
    else:
        y = g.op("Reshape", x, target)
    if None not in (x.spec.nbytes, y.spec.nbytes) and x.spec.nbytes != y.spec.nbytes:
        raise op.error(f"{x.spec} cannot become {y.spec}. Check the size given with `inputs=`.")
    return y, g.op("Shape", x).cast(given.dtype)


@rule("ResizeLike")
def resize_like(op: OpContext, x: Value, other: Value) -> Value:
    return x.reshape_like(other)


@rule("Flatten")
def flatten(op: OpContext, x: Value, *, axis: int = 1) -> Value:
    return x.flatten(axis)


@rule("FlattenToVec")
def flatten_to_vector(op: OpContext, x: Value) -> Value:
    return x.ravel()


@rule("PrependDim")
def split_first_axis(op: OpContext, x: Value, *, dim_size: int) -> Value:
    if isinstance(length := x.dim(0), int) and length % dim_size:
        raise op.error(f"axis 0 of {x.spec} does not divide into {dim_size} parts. Check `inputs=`.")
    return x.reshape([dim_size, length // dim_size, *x.dims[1:]])


@rule("MergeDim")
def merge_first_axes(op: OpContext, x: Value) -> Value:
    return x.reshape([x.dim(0) * x.dim(1), *x.dims[2:]])


@rule("Squeeze")
def squeeze(op: OpContext, x: Value, *, dims: Sequence[int]) -> Value:
    return x.squeeze(*sorted(set(dims)))


@rule("ExpandDims")
def expand_dims(op: OpContext, x: Value, *, dims: Sequence[int]) -> Value:
    return x.unsqueeze(*sorted(set(dims)))


@rule("Transpose")
def transpose(op: OpContext, x: Value, *, axes: Sequence[int] = ()) -> Value:
    if axes and sorted(axes) != list(range(x.rank)):
        raise op.error(f"its axes, {list(axes)}, are no order of those of {x.spec}. Check `inputs=`.")
    return x.transpose(*axes)


@rule("Expand")
def expand(op: OpContext, x: Value, shape: Value) -> Value:
    # Caffe2 keeps an axis for any size that is not positive.
    return op.g.op("Expand", x, op.g.op("Max", shape.cast(np.int64), 1))


@rule("Tile")
def tile(op: OpContext, x: Value, *given: Value, tiles: int = 1, axis: int = 0) -> Value:
    g = op.g
    count = g.scalar(given[0] if given else tiles)
    along = g.scalar(given[1] if len(given) > 1 else x.axis(axis)) % x.rank
    y = g.op("Tile", x, g.where(g.range(x.rank).equal(along), count, 1))
    if along.constant is None:
        return y
    return g.refine(y, [None if index == along.constant else size for index, size in enumerate(x.shape)])


@rule("NumpyTile")
def tile_every_axis(op: OpContext, x: Value, repeats: Value) -> Value:
    return op.g.op("Tile", x, repeats)


@rule("Concat")
def concat(op: OpContext, first: Value, *rest: Value) -> Sequence[Value]:
    axis, is_new = _joining_axis(op)
    parts = [part.unsqueeze(axis) if is_new else part for part in (first, *rest)]
    sizes = op.g.sizes([part.dim(axis) for part in parts]).cast(np.int32)
    return op.g.concat(parts, axis), sizes


@rule("Split")
def split(op: OpContext, x: Value, sizes: Value | None = None, *, split: Sequence[int] = ()) -> Sequence[Value]:
    axis, is_removed = _joining_axis(op)
    count = op.output_count
    if sizes is None and not split:
        if isinstance(length := x.dim(axis), int) and length % count:
            raise op.error(f"axis {axis} of {x.spec} does not divide into {count} parts. Check `inputs=`.")
        parts = op.g.ops("Split", x, outputs=count, axis=axis, num_outputs=count)
    else:
        parts = op.g.ops("Split", x, list(split) if sizes is None else sizes.cast(np.int64), outputs=count, axis=axis)
        others = [None if index == x.axis(axis) else size for index, size in enumerate(x.shape)]
        parts = [op.g.refine(part, others) for part in parts]
    return [part.squeeze(x.axis(axis)) for part in parts] if is_removed else parts


def _joining_axis(op: OpContext) -> tuple[int, bool]:
    """Caffe2 reads `add_axis` only beside `axis`."""
    add_axis = op.arg("add_axis", bool, False)
    return (op.arg("axis", int), add_axis) if op.has("axis") else (3 if is_channels_last(op) else 1, False)
