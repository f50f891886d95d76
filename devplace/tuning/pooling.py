"""Pooling in the tuned layout. It never starts that layout: on its own it would not repay the transposes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from devplace.graph import Value
from devplace.graph.nodes import operator_of
from devplace.graph.windows import Window, sliding_windows
from devplace.tensors import Array
from devplace.tuning.elementwise import ELEMENTWISE_OPERATORS
from devplace.tuning.images import (
    Image,
    Layer,
    fixed_sizes,
    in_row_order,
    is_image,
    take_rows,
    tap_positions,
    window_rows,
)
from devplace.tuning.tiles import likely_rows


def max_pool(
    layer: Layer, x: Value, *, kernel_shape: Sequence[int], ceil_mode: int = 0, storage_order: int = 0, **geometry: Any
) -> Image | None:
    if (image := layer.tuned(x)) is None:
        return None
    windows = sliding_windows(x.shape[2:], kernel_shape, **geometry)
    if _ends_outside(layer, image, windows):
        return None
    taps, rows = _gather_taps(layer, image, windows, -np.inf)
    return Image(taps.reduce("Max", [1]), rows)


def average_pool(
    layer: Layer,
    x: Value,
    *,
    kernel_shape: Sequence[int],
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    **geometry: Any,
) -> Image | None:
    if (image := layer.tuned(x)) is None:
        return None
    windows = sliding_windows(x.shape[2:], kernel_shape, **geometry)
    if _ends_outside(layer, image, windows):
        return None
    taps, rows = _gather_taps(layer, image, windows, 0)
    counts = []
    for window, size, outputs in zip(windows, image.rows.shape, rows.shape, strict=True):
        low, high = (-window.before, size + window.after) if count_include_pad else (0, size)
        positions = tap_positions(window, outputs)
        counts.append(np.count_nonzero((positions >= low) & (positions < high), axis=1))
    shares = 1 / np.maximum(in_row_order(np.outer(*counts), rows), 1)
    return Image(taps.sum([1]) * shares.astype(x.dtype).reshape(-1, 1, 1), rows)


def global_average_pool(layer: Layer, x: Value) -> Image | None:
    if (image := layer.tuned(x)) is None:
        return None
    return Image(image.value.sum([0], keepdims=True) / image.rows.size, np.zeros((1, 1), np.int64))


def reduce_mean(layer: Layer, x: Value, axes: Value | None = None, **settings: Any) -> Image | None:
    """PyTorch writes global average pooling this way."""
    is_spatial = axes is not None and axes.constant is not None and set(axes.constant % 4) == {2, 3}
    return global_average_pool(layer, x) if is_spatial else None


def rows_by_pool_window(layer: Layer) -> Array | None:
    """An order for the layer's pixels in which the pool behind it gathers nothing, if its windows tile the image."""
    node = layer.node
    while node is layer.node or operator_of(node) in ("BatchNormalization", *ELEMENTWISE_OPERATORS):
        if len(readers := node.outputs[0].consumers()) != 1:
            return None
        [node] = readers
    if operator_of(node) not in ("MaxPool", "AveragePool") or node.outputs[0].type is None:
        return None
    pool, taps = replace(layer, node=node, y=layer.y.g.wrap(node.outputs[0])), node.attributes.get_ints("kernel_shape")
    if not is_image(pool.y) or taps != node.attributes.get_ints("strides"):
        return None
    if taps is None or tuple(np.multiply(pool.size, taps)) != layer.size:
        return None
    within = np.arange(np.prod(taps)).reshape(taps)
    first_rows = likely_rows(pool, fixed_sizes(pool.y)[0]) * within.size
    return np.kron(first_rows, np.ones_like(within)) + np.tile(within, pool.size)


def _ends_outside(layer: Layer, x: Image, windows: Sequence[Window]) -> bool:
    """Whether the last window starts beyond the image. With `ceil_mode`, ONNX counts it and ONNX Runtime does not."""
    axes = zip(windows, x.rows.shape, layer.size, strict=True)
    return any(tap_positions(window, outputs)[-1, 0] >= size for window, size, outputs in axes)


def _gather_taps(layer: Layer, x: Image, windows: Sequence[Window], fill: float) -> tuple[Value, Array]:
    """Shaped [pixels, taps, batch, channels], and the rows of the result."""
    rows = likely_rows(layer, x.channels)
    return take_rows(x.value, window_rows(x.rows, windows, rows), fill), rows
