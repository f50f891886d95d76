"""Pooling."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from devplace.autodiff.rules.common import count, expand_like, rule, spread_over_extremes
from devplace.autodiff.rules.convolution import spread_windows
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step
from devplace.graph.windows import Window, sliding_windows


@rule("GlobalAveragePool")
def global_average_pool(step: Step, x: Value) -> Gradients:
    return [expand_like(step.dy / count(x, list(range(2, x.rank))), x)]


@rule("GlobalMaxPool")
def global_max_pool(step: Step, x: Value) -> Gradients:
    return [spread_over_extremes(step, x.equal(step.y), step.dy, list(range(2, x.rank)))]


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
    divisor = g.constant(1, x.dtype)
    for axis, window in enumerate(windows, 2):
        starts = g.range(step.y.dim(axis)) * window.stride - window.before
        taps = starts.unsqueeze(1) + np.arange(window.taps) * window.dilation
        low, high = (-window.before, x.dim(axis) + window.after) if count_include_pad else (0, x.dim(axis))
        counted = ((taps >= low) & (taps < high)).cast(x.dtype).sum([1])
        divisor = counted.with_rank(x.rank - axis) * divisor
    shares = _planes(step.dy / g.op("Max", divisor, 1))
    kernel = g.constant(np.ones((1, 1, *kernel_shape), x.dtype))
    return [spread_windows(shares, kernel, windows, x.dims[2:]).reshape_like(x)]


@rule("MaxPool")
def max_pool(
    step: Step, x: Value, *, kernel_shape: Sequence[int], ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> Gradients:
    """By comparison and not by the operator's indices, which know nothing of ties."""
    windows, taps = sliding_windows(x.shape[2:], kernel_shape, **geometry), math.prod(kernel_shape)
    y, dy = _planes(step.y), _planes(step.dy)
    shares = spread_over_extremes(step, _taps_as_channels(_planes(x), y, windows).equal(y), dy, [1])
    kernel = step.g.constant(np.eye(taps, dtype=x.dtype).reshape(taps, 1, *kernel_shape))
    return [spread_windows(shares, kernel, windows, x.dims[2:]).reshape_like(x)]


def _planes(x: Value) -> Value:
    """Each channel of each image as an image of its own."""
    return x.reshape([x.size(0, 2), 1, *x.dims[2:]])


def _taps_as_channels(x: Value, y: Value, windows: Sequence[Window]) -> Value:
    """What each tap of the window sees, at each position of `y`."""
    g = x.g
    reach = [window.covered(outputs) for window, outputs in zip(windows, y.dims[2:], strict=True)]
    missing = [
        max(length - window.before - size, 0)
        if isinstance(length, int) and isinstance(size, int)
        else window.after + window.stride - 1
        for window, length, size in zip(windows, reach, x.dims[2:], strict=True)
    ]
    pads = [0, 0, *(window.before for window in windows), 0, 0, *missing]
    x = g.op("Pad", x, pads, -np.inf) if any(pads) else x
    for axis, window in reversed(list(enumerate(windows, 2))):
        length = (y.dim(axis) - 1) * window.stride + 1
        starts = range(0, window.span, window.dilation)
        x = g.concat([x.slice(axis, start, length + start, window.stride) for start in starts], 1)
    return x
