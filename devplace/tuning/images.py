"""The tuned layout of a batch of images: pixels, then the batch, then channels.

One pixel of the whole batch is a long row, so that moving pixels about is a plain copy, and mixing pixels or channels
is a matrix product. The pixels may come in any order, which spares each layer putting its results back in place.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np
import onnx_ir as ir

from devplace.graph import Value
from devplace.graph.windows import Window
from devplace.tensors import Array

OUTSIDE = -1
"""The row of a pixel that lies in the padding."""

_ASSUMED_BATCH = 32


@dataclass(frozen=True)
class Image:
    value: Value
    """Shaped [pixels, batch, channels]."""
    rows: Array
    """Shaped [height, width]: where along the first axis of `value` each pixel is."""

    @classmethod
    def of(cls, x: Value) -> "Image":
        """From the plain layout."""
        channels, height, width = fixed_sizes(x)
        matrix = x.reshape([x.size(0, 2), height * width]).transpose()
        value = matrix.reshape([height * width, x.dim(0), channels])
        return cls(value, np.arange(height * width).reshape(height, width))

    @property
    def channels(self) -> int:
        return cast(int, self.value.shape[2])

    def plain(self) -> Value:
        """Shaped [batch, channels, height, width]."""
        matrix = take_rows(self.value, self.rows.ravel()).flatten().transpose()
        return matrix.reshape([self.value.dim(1), self.channels, *self.rows.shape])

    def arranged(self, rows: Array) -> Value:
        """The value with each pixel in the given row."""
        return take_rows(self.value, in_row_order(self.rows, rows))

    def with_value(self, value: Value) -> "Image":
        return Image(value, self.rows)

    def spread(self, per_channel: Value) -> Value:
        """As one whole row. ONNX Runtime broadcasts a row several times faster than a few channels."""
        return per_channel.expand(self.value.dims[1:])


def is_image(x: Value) -> bool:
    """Whether the tuned layout can hold `x`."""
    sizes = x.known_shape or ()
    is_fixed = len(sizes) == 4 and all(isinstance(size, int) and size > 0 for size in sizes[1:])
    return is_fixed and x.dtype in (np.float32, np.float64)


def fixed_sizes(x: Value) -> tuple[int, int, int]:
    """Channels, height and width."""
    return cast(tuple[int, int, int], x.shape[1:])


def compacted(rows: Array) -> Array:
    """In the same order, without gaps."""
    return np.argsort(np.argsort(rows, axis=None)).reshape(rows.shape)


def in_row_order(per_pixel: Array, rows: Array) -> Array:
    """What `per_pixel` holds along its first two axes, along one axis in the order of `rows`."""
    return per_pixel.reshape(rows.size, *per_pixel.shape[2:])[np.argsort(rows, axis=None)]


def rows_at(rows: Array, down: Array, across: Array) -> Array:
    """The rows at coordinates given as [position, tap], shaped [down, across, tap down, tap across]."""
    framed = np.pad(rows, 1, constant_values=OUTSIDE)
    down, across = (np.clip(at, -1, size) + 1 for at, size in zip((down, across), rows.shape, strict=True))
    return cast(Array, framed[down[:, None, :, None], across[None, :, None, :]])


def tap_positions(window: Window, outputs: int) -> Array:
    """Shaped [outputs, taps]: the coordinate that each tap reads."""
    return np.arange(outputs)[:, None] * window.stride + np.arange(window.taps) * window.dilation - window.before


def window_rows(source: Array, windows: Sequence[Window], result: Array) -> Array:
    """Shaped [pixels, taps]: the rows of a source that the window reads, for each row of a result."""
    taps = rows_at(source, *map(tap_positions, windows, result.shape))
    return in_row_order(taps, result).reshape(result.size, -1)


def take_rows(value: Value, rows: Array, fill: float = 0) -> Value:
    """Gather along the first axis, with `fill` where a row is OUTSIDE."""
    g, count, outside = value.g, cast(int, value.shape[0]), rows == OUTSIDE
    if np.array_equal(rows.ravel(), np.arange(count)):
        return value.reshape([*rows.shape, *value.dims[1:]])
    if padding := int(outside.sum()):
        # A row of its own for each, so that no row has many readers and the gradient is a Gather too.
        value = g.op("Pad", value, [0] * value.rank + [padding] + [0] * (value.rank - 1), fill)
        rows = rows.copy()
        rows[outside] = count + np.arange(padding)
    return value.gather(rows.astype(np.int64))


def mix_pixels(x: Value, down: Value | Array, across: Value | Array, *, between: int = 1) -> Value:
    """Multiply along both spatial axes of `x`, read as [lines, `between`, columns, the rest] whatever its shape."""
    first, second = (m if isinstance(m, Value) else x.g.constant(m, x.dtype) for m in (down, across))
    return second @ (first @ x.reshape([first.dim(1), -1])).reshape([first.dim(0) * between, second.dim(1), -1])


@dataclass(frozen=True)
class Layer:
    """The node being rewritten."""

    node: ir.Node
    y: Value
    images: dict[ir.Value, Image]
    """The values that exist in the tuned layout so far."""
    threads: int

    @property
    def size(self) -> tuple[int, int]:
        """The output's height and width."""
        return fixed_sizes(self.y)[1:]

    @property
    def batch(self) -> int:
        """The size to tune for. The results are right for any other."""
        batch = self.y.shape[0]
        return max(batch, 1) if isinstance(batch, int) else _ASSUMED_BATCH

    def tuned(self, x: Value) -> Image | None:
        return self.images.get(x.ir)

    def image(self, x: Value) -> Image:
        """`x` in the tuned layout, transposed if need be."""
        return self.tuned(x) or Image.of(x)
