"""Operators that read their input at computed places, as one Gather and a weighted sum."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from devplace.errors import GraphError
from devplace.graph.definitions.table import Outputs, definition
from devplace.graph.value import Value
from devplace.graph.windows import sliding_windows

_CUBIC_SLOPE = -0.75


class _Taps(NamedTuple):
    """The pixels that each point reads and their weights, both shaped [images, points, taps]."""

    pixels: Value
    weights: Value


@definition("GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Outputs:
    points, taps = grid.cast(x.dtype).reshape([x.dim(0), grid.size(1, -1), x.rank - 2]), []
    for axis in range(2, x.rank):
        size, share = x.g.scalar(x.dim(axis), x.dtype), points.gather([x.rank - 1 - axis], 2) + 1
        place = share * ((size - 1) / 2) if align_corners else (share * size - 1) / 2
        taps.append(_inside(_around(place, mode), x.g.scalar(x.dim(axis)), padding_mode, align_corners))
    return [_sampled(x, taps).transpose(0, 2, 1).reshape([*x.dims[:2], *grid.dims[1:-1]])]


@definition("DeformConv")
def deformable_convolution(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Outputs:
    g, windows = x.g, sliding_windows(x.shape[2:], kernel_shape or w.shape[2:], **geometry)
    axes, kernel = len(windows), [window.taps for window in windows]
    images, area, outputs = x.dim(0) * offset_group, math.prod(kernel), offsets.size(2)
    shifts, taps = offsets.reshape([images, area, axes, *offsets.dims[2:]]), []
    for axis, (window, tap) in enumerate(zip(windows, np.indices(kernel).reshape(axes, -1), strict=True)):
        starts = (g.range(offsets.dim(2 + axis)) * window.stride - window.before).with_rank(axes - axis)
        place = shifts.gather(axis, 2) + (starts + (tap * window.dilation).reshape(-1, *[1] * axes)).cast(x.dtype)
        around = _around(place.reshape([images, area * outputs, 1]), "linear")
        taps.append(_inside(around, g.scalar(x.dim(2 + axis)), "zeros"))
    columns = _sampled(x.reshape([images, x.dim(1) // offset_group, *x.dims[2:]]), taps)
    columns = columns if mask is None else columns * mask.reshape([images, area * outputs, 1])
    columns = columns.transpose(0, 2, 1).reshape([x.dim(0), group, w.size(1), outputs])
    y = (w.reshape([group, w.dim(0) // group, w.size(1)]) @ columns).reshape([x.dim(0), w.dim(0), *offsets.dims[2:]])
    return [y if bias is None else y + bias.with_rank(x.rank - 1)]


@definition("STFT")
def short_time_fourier_transform(
    signal: Value, hop: Value, window: Value | None = None, length: Value | None = None, *, onesided: int = 1
) -> Outputs:
    g = signal.g
    if window is None and length is None:
        raise GraphError("it has neither a window nor a frame length")
    size = g.scalar(length if length is not None else window.dim(0))  # type: ignore[union-attr]
    starts = g.op("Range", 0, g.scalar(signal.dim(1)) - size + 1, g.scalar(hop))
    frames = (signal if signal.rank == 3 else signal.unsqueeze(2)).gather(starts.unsqueeze(1) + g.range(size), 1)
    return [g.op("DFT", frames if window is None else frames * window.unsqueeze(1), None, 2, onesided=onesided)]


def _around(place: Value, mode: str) -> _Taps:
    """Along one axis, for places in pixels."""
    g = place.g
    if mode == "nearest":
        return _Taps(g.op("Round", place).cast(np.int64), g.full(place.dims, 1, place.dtype))
    first = g.op("Floor", place)
    part = place - first
    if mode == "linear":
        return _Taps(first.cast(np.int64) + np.arange(2), g.concat([1 - part, part], 2))
    near, far = g.concat([part, 1 - part], 2), g.concat([part + 1, 2 - part], 2)
    near = (near * (_CUBIC_SLOPE + 2) - (_CUBIC_SLOPE + 3)) * near * near + 1
    far = (((far - 5) * far + 8) * far - 4) * _CUBIC_SLOPE
    return _Taps(first.cast(np.int64) + np.array([0, 1, -1, 2]), g.concat([near, far], 2))


def _inside(taps: _Taps, size: Value, padding: str, align_corners: int = 0) -> _Taps:
    g, pixels = size.g, taps.pixels
    if padding == "reflection":
        period = g.op("Max", (size - align_corners) * 2, 1)
        pixels = pixels % period
        return _Taps(g.op("Min", pixels, period - pixels - (1 - align_corners)), taps.weights)
    nearest = g.op("Min", g.op("Max", pixels, 0), size - 1)
    is_kept = nearest.equal(pixels).cast(taps.weights.dtype)
    return _Taps(nearest, taps.weights * is_kept if padding == "zeros" else taps.weights)


def _sampled(x: Value, by_axis: Sequence[_Taps]) -> Value:
    """Shaped [images, points, channels]."""
    g = x.g

    def joined(earlier: _Taps, axis: int) -> _Taps:
        later = by_axis[axis - 2]
        pixels = earlier.pixels.unsqueeze(3) * g.scalar(x.dim(axis)) + later.pixels.unsqueeze(2)
        weights = earlier.weights.unsqueeze(3) * later.weights.unsqueeze(2)
        return _Taps(*(part.reshape([*part.dims[:2], part.size(2)]) for part in (pixels, weights)))

    pixels, weights = functools.reduce(joined, range(3, x.rank), by_axis[0])
    rows = x.move_axis(1, -1).flatten(-1).gather(pixels + (g.range(x.dim(0)) * x.size(2)).with_rank(3))
    return (rows * weights.unsqueeze(3)).sum([2])
