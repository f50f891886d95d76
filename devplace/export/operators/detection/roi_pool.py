"""Pooling of regions whose bins are whole pixels."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.detection.boxes import UPRIGHT, check_columns, image_indices
from devplace.export.operators.detection.layers import CUDA_ONLY, require_channels_first
from devplace.export.rules import rule
from devplace.graph import Size, Value
from devplace.graph.control import loop

_SMALLEST_SIDE = 0.1


@rule("RoIPoolF", note=CUDA_ONLY)
@rule("RoIPool", ignores=["is_test"])
def max_pool_regions(
    op: OpContext, x: Value, rois: Value, *, pooled_h: int = 1, pooled_w: int = 1, spatial_scale: float = 1.0
) -> Sequence[Value]:
    require_channels_first(op)
    check_columns(op, rois, UPRIGHT + 1)
    y = op.g.op("MaxRoiPool", x, rois, pooled_shape=[pooled_h, pooled_w], spatial_scale=spatial_scale)
    if not op.wants(1):
        return [y]
    x1, y1, x2, y2 = (_rounded(rois.gather([column], 1) * spatial_scale) for column in range(1, 5))
    rows, columns = _members(y1, y2, pooled_h, x.dim(2)), _members(x1, x2, pooled_w, x.dim(3))
    return y, _places_of_maxima(x, image_indices(rois, UPRIGHT), rows, columns).ravel().reshape_like(y)


@rule("PSRoIPool", note=CUDA_ONLY)
def position_sensitive_pool(
    op: OpContext, x: Value, rois: Value, *, group_size: int = 1, output_dim: int = 1, spatial_scale: float = 1.0
) -> Sequence[Value]:
    """Each bin averages its own channel, read off a table of sums."""
    g, (images, _, height, width) = op.g, x.dims
    check_columns(op, rois, UPRIGHT + 1)
    bins = group_size * group_size
    if isinstance(x.shape[1], int) and x.shape[1] < output_dim * bins:
        raise op.error(f"it needs {output_dim * bins} channels, but its input is {x.spec}. Check `inputs=`.")
    x1, y1, x2, y2 = ((_rounded(rois.gather([c], 1)) + int(c > 2)) * spatial_scale for c in range(1, 5))
    top, bottom = (edge.unsqueeze(2) for edge in _edges(y1, y2, group_size, height))
    left, right = (edge.unsqueeze(1) for edge in _edges(x1, x2, group_size, width))

    # In float32, differences of large sums would lose the small ones.
    maps = x.slice(1, 0, output_dim * bins).cast(np.float64).reshape([images, output_dim, bins, height, width])
    maps = g.op("Pad", maps.move_axis(1, -1), [0, 0, 1, 1, 0, 0, 0, 0, 0, 0])
    sums = g.op("CumSum", g.op("CumSum", maps, 2), 3).flatten(4)
    own_map = image_indices(rois, UPRIGHT).with_rank(3) * bins + g.range(bins).reshape([group_size, group_size])

    def up_to(row: Value, column: Value) -> Value:
        return sums.gather((own_map * (height + 1) + row) * (width + 1) + column)

    totals = (up_to(bottom, right) - up_to(top, right)) - (up_to(bottom, left) - up_to(top, left))
    areas = g.op("Max", (bottom - top) * (right - left), 1).cast(np.float64).unsqueeze(3)
    y = (totals / areas).cast(np.float32).move_axis(-1, 1)
    return y, g.range(output_dim * bins, np.int32).reshape([1, output_dim, group_size, group_size]).expand(y.dims)


def _rounded(x: Value) -> Value:
    """Halves go away from zero, as in C."""
    g = x.g
    return g.op("Sign", x) * g.op("Floor", g.op("Abs", x).cast(np.float64) + 0.5).cast(np.float32)


def _edges(start: Value, end: Value, bins: int, size: Size) -> tuple[Value, Value]:
    """The first pixel of each bin of each region, and the one after its last."""
    g = start.g
    marks = g.range(bins + 1, np.float32) * (g.op("Max", end - start, _SMALLEST_SIDE) / bins) + start
    first, after = g.op("Floor", marks.slice(1, 0, -1)), g.op("Ceil", marks.slice(1, 1))
    return g.op("Clip", first.cast(np.int64), 0, g.scalar(size)), g.op("Clip", after.cast(np.int64), 0, g.scalar(size))


def _members(first: Value, last: Value, bins: int, size: Size) -> Value:
    """Regions by bins by pixels: whether the pixel is in the bin."""
    g = first.g
    marks = g.range(bins + 1, np.float32) * (g.op("Max", last - first + 1, 1) / bins)
    start, stop = g.op("Floor", marks.slice(1, 0, -1)) + first, g.op("Ceil", marks.slice(1, 1)) + first
    pixels = g.range(size, np.float32)
    return (pixels >= start.unsqueeze(2)) & (pixels < stop.unsqueeze(2))


def _places_of_maxima(x: Value, images: Value, rows: Value, columns: Value) -> Value:
    """The first maximum of each bin, counted through its map; -1 for an empty bin."""
    g = x.g

    def of_region(index: Value, _: list[Value]) -> tuple[None, list[Value], list[Value]]:
        across = g.where(columns.gather(index).unsqueeze(1), x.gather(images.gather(index)).unsqueeze(1), -np.inf)
        down = g.where(rows.gather(index), across.reduce("Max", [3]).unsqueeze(2), -np.inf)
        row = g.op("ArgMax", down, axis=3, keepdims=0)
        column = g.op("GatherElements", g.op("ArgMax", across, axis=3, keepdims=0), row, axis=2)
        places = g.where(down.reduce("Max", [3]) > -np.inf, row * x.dim(3) + column, -1)
        return None, [], [places.cast(np.int32).transpose(0, 2, 1)]

    return loop(g, of_region, [], count=images.dim(0))[0]
