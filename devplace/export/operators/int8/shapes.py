"""Operators that only move the integers of Int8 tensors."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext, Quantized
from devplace.export.operators import images, indexing, shapes
from devplace.export.operators.common.windows import PAD_ARGUMENTS, WINDOW_ARGUMENTS
from devplace.export.operators.int8.scales import planar, rearranged
from devplace.export.rules import rule
from devplace.graph import Value


@rule("Int8Concat", ignores=["add_axis"])
def concat(op: OpContext, first: Quantized, *rest: Quantized, order: str = "", axis: int | None = None) -> Quantized:
    if any((part.scale, part.zero_point) != (first.scale, first.zero_point) for part in rest):
        op.warn("its inputs have different scales. As in Caffe2, their integers are read with the first one's.")
    axis = {"NHWC": 3, "NCHW": 1}.get(order, 0) if axis is None else axis
    return rearranged(op, first, op.g.concat([part.integers for part in (first, *rest)], axis))


@rule("Int8ChannelShuffle", ignores=[*WINDOW_ARGUMENTS, *PAD_ARGUMENTS])
def channel_shuffle(op: OpContext, x: Quantized, *, group: int = 1) -> Quantized:
    planes = planar(op, x).integers
    count, channels, height, width = planes.dims
    swapped = planes.reshape([count, group, channels // group, height, width]).transpose(0, 2, 1, 3, 4)
    return rearranged(op, x, swapped.reshape_like(planes).move_axis(1, -1))


@rule("Int8Flatten")
def flatten(op: OpContext, x: Quantized, *, axis: int = 1) -> Quantized:
    return rearranged(op, x, x.integers.flatten(axis))


@rule("Int8Reshape")
def reshape(op: OpContext, x: Quantized, new_shape: Value | None = None) -> tuple[Quantized, Value]:
    integers, old_shape = shapes.reshape(op, x.integers, new_shape)
    return rearranged(op, x, integers), old_shape


@rule("Int8Transpose")
def transpose(op: OpContext, x: Quantized, *, axes: Sequence[int] = ()) -> Quantized:
    return rearranged(op, x, x.integers.transpose(*axes))


@rule("Int8Slice")
def sliced(op: OpContext, x: Quantized, *bounds: Value) -> Quantized:
    if sum(map(op.has, ("dim", "start_idx", "end_idx"))) == 3 and not bounds:
        op.handled.update(("starts", "ends"))
        starts, ends = [0] * x.integers.rank, [-1] * x.integers.rank
        axis = x.integers.axis(op.arg("dim", int))
        starts[axis], ends[axis] = op.arg("start_idx", int), op.arg("end_idx", int)
        bounds = op.g.sizes(starts), op.g.sizes(ends)
    return rearranged(op, x, indexing.sliced(op, x.integers, *bounds))


@rule("Int8ResizeNearest")
def resize_nearest(
    op: OpContext, x: Quantized, *, height_scale: float = 1.0, width_scale: float = 1.0, output_size: Sequence[int] = ()
) -> Quantized:
    g, planes = op.g, planar(op, x).integers
    factors = g.constant([height_scale, width_scale])
    if output_size:
        # Caffe2 rounds each factor down, so it meets the size only if that is a multiple of the input's.
        factors = (g.sizes(output_size) // g.sizes(planes.dims[2:])).cast(np.float32)
    return rearranged(op, x, images.nearest(planes, factors).move_axis(1, -1))
