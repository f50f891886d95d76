"""Pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from devplace.autodiff.rules.common import (
    count,
    expand_like,
    rule,
    spread_over_extremes,
    zeros_to_ones,
)
from devplace.autodiff.rules.convolution import spread_windows
from devplace.graph import Size, Value
from devplace.graph.derivatives import Gradients, Step
from devplace.graph.windows import Window, sliding_windows


@rule("GlobalAveragePool")
def global_average_pool(step: Step, x: Value) -> Gradients:
    return [expand_like(step.dy / count(x, list(range(2, x.rank))), x)]


@rule("GlobalMaxPool")
def global_max_pool(step: Step, x: Value) -> Gradients:
    return [spread_over_extremes(step, x.equal(step.y), step.dy, lambda mask: mask.sum(range(2, x.rank), True))]


@rule("GlobalLpPool")
def global_norm_pool(step: Step, x: Value, *, p: int = 2) -> Gradients:
    return [_signed_power(x, p - 1) * (step.dy / _signed_power(zeros_to_ones(step.y), p - 1))]


@rule("LpPool")
def norm_pool(
    step: Step, x: Value, *, kernel_shape: Sequence[int], p: int = 2, ceil_mode: int = 0, **geometry: Any
) -> Gradients:
    windows = sliding_windows(x.shape[2:], kernel_shape, **geometry)
    shares = _planes(step.dy / _signed_power(zeros_to_ones(step.y), p - 1))
    kernel = step.g.constant(np.ones((1, 1, *kernel_shape), x.dtype))
    return [_signed_power(x, p - 1) * spread_windows(shares, kernel, windows, x.dims[2:]).reshape_like(x)]


@rule("MaxUnpool")
def max_unpool(step: Step, x: Value, indices: Value, shape: Value | None = None, **geometry: Any) -> Gradients:
    return [step.dy.ravel().gather(indices)]


@rule("Col2Im")
def columns_to_image(step: Step, x: Value, size: Value, block: Value, **geometry: Any) -> Gradients:
    g, axes = step.g, step.dy.rank - 2
    windows = sliding_windows(step.dy.shape[2:], [1] * axes, **geometry)
    columns = g.op("Pad", step.dy, [0, 0, *(w.before for w in windows), 0, 0, *(w.after for w in windows)])
    for axis, window in reversed(list(enumerate(windows, 2))):
        taps = block.gather([axis - 2])
        starts = g.range((columns.dim(axis) - (taps - 1) * window.dilation - 1) // window.stride + 1) * window.stride
        columns = columns.gather(g.range(taps).unsqueeze(1) * window.dilation + starts, axis)
    return [columns.transpose(0, 1, *range(2, columns.rank, 2), *range(3, columns.rank, 2)).reshape_like(x)]


@rule("AveragePool")
def average_pool(
    step: Step,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    count_include_pad: int = 0,
    ceil_mode: int = 0,
    **geometry: Any,
) -> Gradients:
    g, windows = step.g, sliding_windows(x.shape[2:], kernel_shape, **geometry)
    shares = _planes(step.dy / window_sizes(x, step.y, windows, count_include_pad))
    kernel = g.constant(np.ones((1, 1, *kernel_shape), x.dtype))
    return [spread_windows(shares, kernel, windows, x.dims[2:]).reshape_like(x)]


def window_sizes(x: Value, y: Value, windows: Sequence[Window], count_include_pad: int) -> Value:
    """What each sum of an average pool is divided by."""
    g, divisor = x.g, x.g.constant(1, x.dtype)
    for axis, window in enumerate(windows, 2):
        starts = g.range(y.dim(axis)) * window.stride - window.before
        taps = starts.unsqueeze(1) + np.arange(window.taps) * window.dilation
        low, high = (-window.before, x.dim(axis) + window.after) if count_include_pad else (0, x.dim(axis))
        counted = ((taps >= low) & (taps < high)).cast(x.dtype).sum([1])
        divisor = counted.with_rank(x.rank - axis) * divisor
    return g.op("Max", divisor, 1)


@rule("MaxPool")
def max_pool(
    step: Step, x: Value, *, kernel_shape: Sequence[int], ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> Gradients:
    """By comparison and not by the operator's indices, which know nothing of ties."""
    windows, taps = sliding_windows(x.shape[2:], kernel_shape, **geometry), math.prod(kernel_shape)
    y, dy = _planes(step.y), _planes(step.dy)
    is_largest = _taps_as_channels(_planes(x), y.dims[2:], windows).equal(y)
    shares = spread_over_extremes(step, is_largest, dy, lambda mask: mask.sum([1], keepdims=True))
    kernel = step.g.constant(np.eye(taps, dtype=x.dtype).reshape(taps, 1, *kernel_shape))
    return [spread_windows(shares, kernel, windows, x.dims[2:]).reshape_like(x)]


def _signed_power(x: Value, exponent: int) -> Value:
    return x if exponent == 1 else x.g.op("Sign", x) * x.g.op("Pow", x.g.op("Abs", x), x.g.constant(exponent, x.dtype))


def _planes(x: Value) -> Value:
    """Each channel of each image as an image of its own."""
    return x.reshape([x.size(0, 2), 1, *x.dims[2:]])


def _taps_as_channels(x: Value, counts: Sequence[Size], windows: Sequence[Window]) -> Value:
    """What each tap of the window sees, at so many positions along each axis."""
    g = x.g
    reach = [window.covered(outputs) for window, outputs in zip(windows, counts, strict=True)]
    missing = [
        max(length - window.before - size, 0)
        if isinstance(length, int) and isinstance(size, int)
        else window.after + window.stride - 1
        for window, length, size in zip(windows, reach, x.dims[2:], strict=True)
    ]
    pads = [0, 0, *(window.before for window in windows), 0, 0, *missing]
    x = g.op("Pad", x, pads, -np.inf) if any(pads) else x
    for axis, window in reversed(list(enumerate(windows, 2))):
        length = (counts[axis - 2] - 1) * window.stride + 1
        starts = range(0, window.span, window.dilation)
        x = g.concat([x.slice(axis, start, length + start, window.stride) for start in starts], 1)
    return x
