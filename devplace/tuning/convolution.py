"""Choosing a convolution's form by its shapes, and the two forms that are one matrix product."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from devplace.graph import Value
from devplace.graph.windows import Window, sliding_windows
from devplace.tuning import banded, tiles
from devplace.tuning.images import OUTSIDE, Image, Layer, fixed_sizes, is_image, take_rows, window_rows
from devplace.tuning.pooling import rows_by_pool_window
from devplace.tuning.winograd import largest_tile, schemes_for

_FEW_CHANNELS = 4
_LONGEST_BAND = 16


def convolution(
    layer: Layer,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Image | None:
    if not is_image(x) or w.known_shape is None or not all(isinstance(size, int) for size in w.shape):
        return None
    inputs, outputs = fixed_sizes(x)[0], fixed_sizes(layer.y)[0]
    windows = sliding_windows(x.shape[2:], w.shape[2:], **geometry)
    kernel = w.transpose(2, 3, 1, 0)
    if group == 1 and all(window.taps == 1 for window in windows):
        y = _pointwise(layer, layer.image(x), kernel, windows)
    elif group == 1 and inputs <= _FEW_CHANNELS:
        return _from_patches(layer, x, kernel, bias, windows)
    elif (group == 1 or group == inputs == outputs) and min(map(largest_tile, windows)) > 1:
        y = _by_winograd(layer, layer.image(x), kernel, windows, depthwise=group > 1)
    else:
        return None
    return y if bias is None else y.with_value(y.value + y.spread(bias))


def _by_winograd(layer: Layer, x: Image, w: Value, windows: Sequence[Window], *, depthwise: bool) -> Image:
    down, across = schemes_for(windows, layer.size, layer.batch)
    transform = w.g.constant(np.kron(down.kernel, across.kernel), w.dtype)
    kernel = (transform @ w.flatten(2)).reshape([transform.dim(0), *w.dims[2:]])
    # Without padding, a small image has far more tiles than its result, and `tiles` would go back over all of them.
    shrinks = any(window.stride == 1 and window.before + window.after < window.taps - 1 for window in windows)
    if shrinks and not depthwise and max(x.rows.shape) <= _LONGEST_BAND:
        return banded.convolve(x, kernel, down.forward, across.forward, layer.size)
    return tiles.convolve(layer, x, kernel, down, across, depthwise=depthwise)


def _pointwise(layer: Layer, x: Image, kernel: Value, windows: Sequence[Window]) -> Image:
    if any((window.stride, window.before, window.after) != (1, 0, 0) for window in windows):
        rows = tiles.likely_rows(layer, fixed_sizes(kernel)[2])
        x = Image(take_rows(x.value, window_rows(x.rows, windows, rows).ravel()), rows)
    return x.with_value(x.value @ kernel.flatten(3))


def _from_patches(layer: Layer, x: Value, kernel: Value, bias: Value | None, windows: Sequence[Window]) -> Image:
    """im2col. With so few channels, the rows that are gathered hold the batch alone."""
    g, (channels, height, width), outputs = x.g, fixed_sizes(x), fixed_sizes(kernel)[2]
    rows = rows_by_pool_window(layer)
    if rows is None:
        rows = tiles.likely_rows(layer, outputs)
    pixels = window_rows(np.arange(height * width).reshape(height, width), windows, rows).T[:, None]
    planes = np.arange(channels)[:, None] * height * width
    reads = np.where(pixels == OUTSIDE, OUTSIDE, pixels + planes).reshape(-1, rows.size)
    source, weights = x.flatten().transpose(), kernel.flatten(3)
    if bias is not None:
        # As the weight of one more tap, which reads ones, the bias costs no pass over the result in either direction.
        reads = np.vstack([reads, np.full(rows.size, channels * height * width)])
        source, weights = g.op("Pad", source, [0, 0, 1, 0], 1), g.concat([weights, bias.unsqueeze(0)])
    y = g.op("Gemm", take_rows(source, reads).flatten(), weights, transA=1)
    return Image(y.reshape([rows.size, x.dim(0), outputs]), rows)
