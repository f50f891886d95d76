"""The gradient of a convolution's kernel as large matrix products, since ONNX cannot ask cuDNN for it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from devplace.autodiff.accelerated.table import form_of
from devplace.autodiff.rules import convolution as plain
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step
from devplace.graph.windows import Window, sliding_windows
from devplace.tensors import Array

# Of one sample in one product. Those of a 3x3 layer of ResNet-50 fit, and a larger layer takes its taps in turns.
_MOST_PATCH_VALUES = 1 << 21
# The work of multiplying whole rows grows with their length.
_LONGEST_ROW = 128


@form_of(plain.convolution)
def convolution(
    step: Step,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Gradients | None:
    dy = step.dy
    if not (w.is_static and has_fixed_image(x) and has_fixed_image(dy)):
        return None
    windows = sliding_windows(x.shape[2:], kernel_shape or w.shape[2:], **geometry)
    is_depthwise = w.shape[:2] == (group, 1) and group > 1
    by_rows = is_depthwise and len(windows) == 2 and int(x.shape[3]) <= _LONGEST_ROW
    dw = None
    if step.needed[1]:
        dw = (_by_rows(x, dy, windows) if by_rows else _by_patches(x, dy, windows, group)).reshape_like(w)
    dx = plain.spread_windows(dy, w, windows, x.dims[2:], group) if step.needed[0] else None
    return [dx, dw, dy.sum(range(2, dy.rank)).sum([0])]


def has_fixed_image(x: Value) -> bool:
    """Whether only the batch is dynamic, so that tables of pixels are constants."""
    return x.known_shape is not None and all(isinstance(size, int) and size > 0 for size in x.shape[1:])


def image_of(x: Value) -> list[int]:
    return [int(size) for size in x.shape[2:]]


def pixels_seen(windows: Sequence[Window], sizes: Sequence[int], outputs: Sequence[int]) -> Array:
    """For each tap and each output, the pixel of the flattened image. The padding is one pixel behind the last."""
    pixels, is_inside = np.zeros((1, 1), np.int64), np.ones((1, 1), bool)
    for window, size, count in zip(windows, sizes, outputs, strict=True):
        along = np.arange(window.taps)[:, None] * window.dilation + np.arange(count) * window.stride - window.before
        shape = (len(pixels) * window.taps, -1)
        pixels = (pixels[:, None, :, None] * size + along[:, None]).reshape(shape)
        is_inside = (is_inside[:, None, :, None] & ((along >= 0) & (along < size))[:, None]).reshape(shape)
    return np.where(is_inside, pixels, math.prod(sizes))


def read(x: Value, axis: int, table: Array, fill: float = 0) -> Value:
    """The entries along `axis` that `table` names. The one behind the last is `fill`."""
    size = int(x.shape[axis])
    if np.array_equal(table.ravel(), np.arange(size)):
        return x.reshape([*x.dims[:axis], *table.shape, *x.dims[axis + 1 :]])
    if table.max() == size:
        x = x.g.op("Pad", x, [int(position == x.rank + axis) for position in range(2 * x.rank)], fill)
    return x.gather(table.astype(np.int32), axis)


def _by_patches(x: Value, dy: Value, windows: Sequence[Window], group: int) -> Value:
    """The product of `dy` with what each tap sees, as [groups, outputs, inputs, taps]."""
    table = pixels_seen(windows, image_of(x), image_of(dy))
    (taps, positions), batch = table.shape, x.dim(0)
    inputs, outputs = int(x.shape[1]) // group, int(dy.shape[1]) // group
    # A product for each sample needs no transposes, but writes a whole kernel for each.
    is_by_sample = outputs * inputs * taps <= (outputs + inputs) * positions
    if is_by_sample:
        x, dy = x.reshape([batch, group, inputs, x.size(2)]), dy.reshape([batch, group, outputs, positions])
    else:
        x = x.flatten().transpose().reshape([group, inputs, x.size(2), batch])
        dy = dy.flatten().transpose().reshape([group, outputs, batch * positions])
    parts = []
    for part in np.array_split(table, min(math.ceil(group * inputs * table.size / _MOST_PATCH_VALUES), taps)):
        patches = read(x, 3 if is_by_sample else 2, part).reshape([*dy.dims[:-2], inputs * len(part), dy.dim(-1)])
        product = dy @ patches.move_axis(-1, -2)
        parts.append((product.sum([0]) if is_by_sample else product).reshape([group, outputs, inputs, len(part)]))
    return x.g.concat(parts, 3)


def _by_rows(x: Value, dy: Value, windows: Sequence[Window]) -> Value:
    """For one kernel on each channel, where patches would give only products with vectors.

    Each column of `dy` is multiplied with each column of the rows that it sees. A tap is one diagonal of the result.
    """
    (height, width), (rows, columns), (vertical, horizontal) = image_of(x), image_of(dy), windows
    channels, depth, seen = x.dim(1), x.dim(0) * rows, vertical.taps * width
    bands = read(x.move_axis(1, 0), 2, pixels_seen([vertical], [height], [rows]).T).reshape([channels, depth, seen])
    pairs = dy.move_axis(1, 0).reshape([channels, depth, columns]).move_axis(-1, -2) @ bands
    across = pixels_seen([horizontal], [width], [columns])
    diagonals = np.arange(columns) * seen + np.arange(vertical.taps)[:, None, None] * width + across
    return read(pairs.flatten(), 1, np.where(across < width, diagonals, columns * seen)).sum([3])
