"""Convolutions. The input's gradient is a convolution too, and the kernel's is a few matrix products."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from devplace.autodiff.rules.common import rule
from devplace.errors import GraphError
from devplace.graph import Size, Value
from devplace.graph.derivatives import Gradients, Step
from devplace.graph.windows import Window, sliding_windows

# The patches of one product are at most this many times the size of the input.
_MOST_COPIES = 4


@rule("Conv")
def convolution(
    step: Step,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Gradients:
    dy, windows = step.dy, sliding_windows(x.shape[2:], kernel_shape or w.shape[2:], **geometry)
    return [
        spread_windows(dy, w, windows, x.dims[2:], group) if step.needed[0] else None,
        _correlate(x, dy, w, windows, group) if step.needed[1] else None,
        dy.sum([0, *range(2, dy.rank)]),
    ]


@rule("ConvTranspose")
def transposed_convolution(
    step: Step,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    auto_pad: str = "NOTSET",
    **geometry: Any,
) -> Gradients:
    dy, windows = step.dy, sliding_windows(x.shape[2:], kernel_shape or w.shape[2:], **geometry)
    for axis, window in enumerate(windows if output_shape or auto_pad.startswith("SAME") else ()):
        total = window.span - window.stride + (output_padding[axis] if output_padding else 0)
        if output_shape:
            if not isinstance(size := x.shape[2 + axis], int):
                raise GraphError("its padding follows from a dynamic size. Export it with explicit pads")
            total += size * window.stride - output_shape[axis - len(windows)]
        total = max(total, 0)
        before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        windows[axis] = replace(window, before=before, after=total - before)
    dx = step.g.refine(step.g.op("Conv", dy, w, group=group, **_attributes(windows)), [None] * x.rank)
    return [
        _cropped(dx, x.dims[2:], [0] * len(windows)),
        _correlate(dy, x, w, windows, group),
        dy.sum([0, *range(2, dy.rank)]),
    ]


def spread_windows(dy: Value, w: Value, windows: Sequence[Window], sizes: Sequence[Size], group: int = 1) -> Value:
    """The gradient of a convolution's input, whose spatial sizes are `sizes`.

    The pads are the same at both ends, because ONNX Runtime's CUDA provider hands any others to the CPU.
    """
    g, even, extra, exact = dy.g, [], [], []
    for window, outputs, size in zip(windows, dy.dims[2:], sizes, strict=True):
        # How far the windows reach beyond the input. Up to a stride less than the padding, where sizes are dynamic.
        beyond = window.after + 1 - window.stride
        if isinstance(outputs, int) and isinstance(size, int):
            beyond = (outputs - 1) * window.stride + window.span - window.before - size
        pad = min(window.before, beyond + window.stride - 1)
        even.append(replace(window, before=pad, after=pad))
        extra.append(max(pad - beyond, 0))
        is_exact = window.stride == 1 and window.before == window.after
        exact.append((g.sizes([size]).elements or [None])[0] if is_exact else None)
    dx = g.op("ConvTranspose", dy, w, group=group, output_padding=extra, **_attributes(even))
    starts = [window.before - used.before for window, used in zip(windows, even, strict=True)]
    return _cropped(g.refine(dx, [None, None, *exact]), sizes, starts)


def _correlate(x: Value, dy: Value, w: Value, windows: Sequence[Window], group: int) -> Value:
    """The gradient of the kernel: the product of `dy` with the pixels of `x` that each tap sees."""
    g, kernel, rows = x.g, [window.taps for window in windows], dy.dim(0) * dy.size(2)
    pads = [window.before for window in windows] + [window.after for window in windows]
    x = x.move_axis(1, -1)
    x = g.op("Pad", x, pads, None, list(range(1, x.rank - 1))) if any(pads) else x
    # The first pixel of each window, and the distance from there to each tap.
    corners, steps = g.constant([0]), g.constant([0])
    for axis, window in enumerate(windows, 1):
        size = g.scalar(x.dim(axis))
        corners = (corners.unsqueeze(1) * size + g.range(dy.dim(axis + 1)) * window.stride).ravel()
        steps = (steps.unsqueeze(1) * size + np.arange(window.taps) * window.dilation).ravel()
    pixels, dy = x.reshape([x.dim(0), x.size(1, -1), x.dim(-1)]), dy.move_axis(1, -1).flatten(-1)
    area, strides = math.prod(kernel), math.prod(window.stride for window in windows)
    parts = []
    for taps in np.array_split(np.arange(area), math.ceil(area / (_MOST_COPIES * strides))):
        patches = pixels if area == strides == 1 else pixels.gather(corners.unsqueeze(1) + steps.gather(taps), 1)
        parts.append(_of_taps(patches.reshape([rows, len(taps), group, w.dim(1)]), dy, group))
    return g.concat(parts, 1).transpose(0, 2, 1).reshape_like(w)


def _of_taps(patches: Value, dy: Value, group: int) -> Value:
    """From [rows, taps, groups, inputs] and [rows, outputs] to [outputs, taps, inputs]."""
    (rows, taps, _, inputs), outputs = patches.dims, dy.dim(1)
    if group == 1:
        product = dy.g.op("Gemm", dy, patches.flatten(1), transA=1)
    elif inputs == 1 and outputs == group:
        product = (patches.squeeze(3) * dy.unsqueeze(1)).sum([0]).transpose()
    else:
        by_group = patches.transpose(2, 0, 1, 3).reshape([group, rows, taps * inputs])
        product = dy.transpose().reshape([group, outputs // group, rows]) @ by_group
    return product.reshape([outputs, taps, inputs])


def _attributes(windows: Sequence[Window]) -> dict[str, list[int]]:
    return {
        "strides": [window.stride for window in windows],
        "dilations": [window.dilation for window in windows],
        "pads": [window.before for window in windows] + [window.after for window in windows],
    }


def _cropped(x: Value, sizes: Sequence[Size], starts: Sequence[int]) -> Value:
    for axis, (size, start) in enumerate(zip(sizes, starts, strict=True), 2):
        if x.shape[axis : axis + 1] != x.g.sizes([size]).elements:
            x = x.slice(axis, start, size + start)
    return x
