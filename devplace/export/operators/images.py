"""Resizing, padding and reordering images."""

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.layout import channel_axis, channels_first, in_own_order, is_channels_last
from devplace.export.operators.common.windows import WINDOW_ARGUMENTS, spatial_argument
from devplace.export.rules import rule
from devplace.graph import Value


@rule("NCHW2NHWC")
def to_channels_last(op: OpContext, x: Value) -> Value:
    return x.move_axis(1, -1)


@rule("NHWC2NCHW")
def to_channels_first(op: OpContext, x: Value) -> Value:
    return x.move_axis(-1, 1)


@rule("ChannelShuffle", ignores=["kernel"])
def channel_shuffle(op: OpContext, x: Value, *, group: int = 1) -> Value:
    axis = channel_axis(op, x)
    channels = x.dim(axis)
    order = op.g.range(channels).reshape([group, channels // group]).transpose().ravel()
    return op.g.refine(x.gather(order, axis), x.shape)


@rule("ResizeNearest")
def resize_nearest(
    op: OpContext, x: Value, scales: Value | None = None, *, height_scale: float = 1.0, width_scale: float = 1.0
) -> Value:
    factors = op.g.constant([height_scale, width_scale]) if scales is None else scales
    return in_own_order(op, nearest(channels_first(op, x), factors))


@rule("ResizeNearest3D")
def resize_volume(op: OpContext, x: Value) -> Value:
    if is_channels_last(op):
        raise op.error("Caffe2 resizes volumes only in the order NCHW. Correct the net.")
    factors = [op.arg(f"{axis}_scale", float, 1.0) for axis in ("temporal", "height", "width")]
    return nearest(x, op.g.constant(factors))


def nearest(x: Value, factors: Value) -> Value:
    """Channels-first `x`, with each spatial axis scaled by its float32 factor as Caffe2 does it."""
    g = x.g
    if factors.constant is not None and not np.any(factors.constant % 1):
        scales = g.concat([[1, 1], factors])
        return g.op(
            "Resize", x, None, scales, mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric"
        )
    # With a fractional factor, ONNX Runtime's Resize skips an axis whose size happens to stay the same.
    for axis in range(2, x.rank):
        factor, size = factors.gather(axis - 2), g.scalar(x.dim(axis))
        count = (size.cast(np.float32) * factor).cast(np.int64)
        sources = (g.range(count, np.float32) / factor).cast(np.int64)
        x = x.gather(g.op("Min", sources, size - 1), axis)
    return x


@rule("UpsampleBilinear")
def upsample_bilinear(
    op: OpContext, x: Value, scales: Value | None = None, *, height_scale: float = 1.0, width_scale: float = 1.0
) -> Value:
    factors = op.g.concat([np.ones(2, np.float32), [height_scale, width_scale] if scales is None else scales])
    y = op.g.op("Resize", x, None, factors, mode="linear", coordinate_transformation_mode="align_corners")
    return op.g.refine(y, [*x.shape[:2], None, None])


@rule("PadImage", ignores=[*WINDOW_ARGUMENTS, "group"])
def pad_image(op: OpContext, x: Value, *, mode: str = "constant", value: float = 0.0, legacy_pad: int = 0) -> Value:
    if legacy_pad or mode not in ("constant", "reflect", "edge"):
        raise op.error("it takes explicit pads, and the mode constant, reflect or edge. Correct the net.")
    top, left, bottom, right = spatial_argument(op, "pad", "tlbr") or [0] * 4
    y = channels_first(op, x)
    pads = [max(pad, 0) for pad in (0, 0, top, left, 0, 0, bottom, right)]
    if any(pads):
        y = op.g.op("Pad", y, pads, value if value and mode == "constant" else None, mode=mode)
    # Caffe2 reflects the whole image, so cropping comes second.
    for axis, head, tail in ((2, top, bottom), (3, left, right)):
        if min(head, tail) < 0:
            y = y.slice(axis, max(-head, 0), tail if tail < 0 else None)
    return in_own_order(op, y)


@rule("IntegralImage")
def integral_image(op: OpContext, x: Value) -> Value:
    return op.g.op("CumSum", op.g.op("CumSum", op.g.op("Pad", x, [0, 0, 1, 1, 0, 0, 0, 0]), 3), 2)
