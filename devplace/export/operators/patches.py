"""Operators that take an image apart into windows or blocks, or put it together again."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.layout import channels_first, in_own_order, is_channels_last
from devplace.export.operators.common.windows import Caffe2Window, LegacyPad, read_window, resolve_padding
from devplace.export.rules import rule
from devplace.graph import Size, Value


@rule("Im2Col")
def image_to_columns(op: OpContext, x: Value) -> Value:
    return _columns(op, channels_first(op, x), _plane_window(op))


@rule("Col2Im")
def columns_to_image(op: OpContext, columns: Value, like: Value) -> Value:
    window, like = _plane_window(op), channels_first(op, like)
    (count, channels, *sizes), taps = like.dims, window.kernel[0] * window.kernel[1]
    height, width = _output_sizes(sizes, window)
    if is_channels_last(op):
        columns = columns.reshape([count, height * width, taps, channels]).transpose(0, 3, 2, 1)
    columns = columns.reshape([count, channels * taps, height * width])
    attributes = {"dilations": window.dilations, "pads": window.pads, "strides": window.strides}
    image = op.g.op("Col2Im", columns, op.g.sizes(sizes), window.kernel, **attributes)
    return in_own_order(op, op.g.refine(image, like.shape))


@rule("LC", "LC1D", "LC2D", "LC3D", note="one group only")
def locally_connected(op: OpContext, x: Value, w: Value, b: Value | None = None, *, group: int = 1) -> Value:
    if group != 1:
        raise op.error("with several groups, Caffe2 leaves part of the result unwritten. Use one layer for each.")
    x = channels_first(op, x)
    x, window = resolve_padding(op, x, read_window(op, x))
    if window.legacy == LegacyPad.SAME:
        raise op.error("its padding depends on the size of its input. Fix the sizes with `inputs=`.")
    axes, columns = x.rank - 2, _columns(op, x, window)
    columns = columns if is_channels_last(op) else columns.move_axis(1, -1)
    # Each place has its own matrix, which multiplies the whole batch.
    y = columns.move_axis(0, -1)
    y = w.reshape([*w.dims[: axes + 1], w.size(axes + 1)]) @ op.g.refine(y, [*w.shape[:axes], None, None])
    y = (y if b is None else y + b.unsqueeze(axes + 1)).move_axis(-1, 0)
    return y if is_channels_last(op) else y.move_axis(-1, 1)


@rule("SpaceToBatch")
def space_to_batch(op: OpContext, x: Value, *, block_size: int = 2) -> Value:
    top, pad = _block_pads(op)
    x = op.g.op("Pad", x, [0, 0, top, pad, 0, 0, pad, pad]) if top or pad else x
    return op.g.op("SpaceToDepth", x.transpose(1, 0, 2, 3), blocksize=block_size).transpose(1, 0, 2, 3)


@rule("BatchToSpace")
def batch_to_space(op: OpContext, x: Value, *, block_size: int = 2) -> Value:
    top, pad = _block_pads(op)
    y = op.g.op("DepthToSpace", x.transpose(1, 0, 2, 3), blocksize=block_size).transpose(1, 0, 2, 3)
    return y.slice(2, top, -pad or None).slice(3, pad, -pad or None) if top or pad else y


def _block_pads(op: OpContext) -> tuple[int, int]:
    """The pad at the top, and the one on the other sides, for which Caffe2 reads no argument of their own."""
    pad = op.arg("pad", int, 0)
    top = op.arg("pad_t", int, pad)
    if is_channels_last(op) or min(top, pad) < 0:
        raise op.error("it takes only the order NCHW, and no negative pad. Correct the net.")
    return top, pad


def _plane_window(op: OpContext) -> Caffe2Window:
    """Im2Col and Col2Im read their arguments otherwise than a convolution: each side counts alone."""
    kernel, strides, dilations = (
        [op.arg(f"{name}_{side}", int, op.arg(name, int, default)) for side in "hw"]
        for name, default in (("kernel", 0), ("stride", 1), ("dilation", 1))
    )
    pad = op.arg("pad", int, 0)
    if min(kernel + strides + dilations) < 1 or pad < 0:
        raise op.error("its kernel, strides and dilations must be positive, and its pad not negative. Correct it.")
    return Caffe2Window(kernel, strides, dilations, [pad] * 4)


def _output_sizes(sizes: Sequence[Size], window: Caffe2Window) -> list[Size]:
    return [
        (size + sum(window.pads[axis :: len(sizes)]) - window.dilations[axis] * (window.kernel[axis] - 1) - 1)
        // window.strides[axis]
        + 1
        for axis, size in enumerate(sizes)
    ]


def _columns(op: OpContext, x: Value, window: Caffe2Window) -> Value:
    """The windows of channels-first `x`, as an image in the operator's order with one channel for each element."""
    g, axes = op.g, len(window.kernel)
    count, channels, *sizes = x.dims
    outputs = _output_sizes(sizes, window)
    if any(window.pads):
        x = g.op("Pad", x, [0, 0, *window.pads[:axes], 0, 0, *window.pads[axes:]])
    for axis in reversed(range(axes)):
        offsets = np.arange(window.kernel[axis])[:, None] * window.dilations[axis]
        x = x.gather(g.range(outputs[axis]) * window.strides[axis] + offsets, 2 + axis)
    taps, places = range(2, x.rank, 2), range(3, x.rank, 2)
    depth = channels * int(np.prod(window.kernel))
    if is_channels_last(op):
        return x.transpose(0, *places, *taps, 1).reshape([count, *outputs, depth])
    return x.transpose(0, 1, *taps, *places).reshape([count, depth, *outputs])
