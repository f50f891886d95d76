"""Resampling. These operators are linear along each axis, so resampling an identity matrix shows their weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from devplace.autodiff.rules.common import masked, rule
from devplace.autodiff.rules.indexing import undo_gather
from devplace.errors import GraphError
from devplace.graph import Value, loop
from devplace.graph.derivatives import Gradients, Step


@rule("Resize")
def resize(
    step: Step,
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    axes: tuple[int, ...] = (),
    keep_aspect_ratio_policy: str = "stretch",
    **sampling: Any,
) -> Gradients:
    g, dx, resized = step.g, step.dy, [x.axis(axis) for axis in axes or range(x.rank)]
    crops = sampling.get("coordinate_transformation_mode") == "tf_crop_and_resize" and roi is not None
    sampling["extrapolation_value"] = 0.0
    for position, axis in enumerate(resized):
        if sizes is not None or scales is None:
            is_unchanged = x.shape[axis] == step.y.shape[axis]
            target = [None, g.sizes([x.dim(axis), 1, 2, step.y.dim(axis)])]
        else:
            is_unchanged = scales.constant is not None and scales.constant[position] == 1
            target = [g.concat([np.array([1, 1, 2], np.float32), scales.gather([position])])]
        if keep_aspect_ratio_policy != "stretch":
            # The scale depends on every axis, so the identity is repeated along the others.
            others = [1 + at for at in range(len(resized)) if at != position]
            probe = _identity(x, axis).unsqueeze(*others).expand([1, *(x.dim(at) for at in resized)])
            settings = {"axes": range(1, probe.rank), "keep_aspect_ratio_policy": keep_aspect_ratio_policy}
            weights = g.op("Resize", probe, None, None, sizes, **settings, **sampling).reduce("Mean", others)
        elif is_unchanged and not crops:
            continue
        else:
            ends = [roi.gather([at]) for at in (position, len(resized) + position)] if crops and roi is not None else []
            region = g.concat([[0, 0, 0], ends[0], [1, 1, 1], ends[1]]) if ends else None
            # A spare axis is doubled, because ONNX Runtime ignores the scales where they leave the shape as it is.
            weights = g.op("Resize", _identity(x, axis).unsqueeze(1, 2), region, *target, **sampling)
            weights = weights.gather(0, 2).squeeze(1)
        dx = (dx.move_axis(axis, -1) @ weights.transpose()).move_axis(-1, axis)
    return [dx]


@rule("AffineGrid")
def affine_grid(step: Step, theta: Value, size: Value, *, align_corners: int = 0) -> Gradients:
    g, axes = step.g, theta.dim(1)
    if not isinstance(axes, int):
        raise GraphError("its number of axes is only known at run time. Give the matrices a fixed size")
    identity = np.eye(axes, axes + 1, dtype=np.float32)[None]
    points = g.op("AffineGrid", identity, g.concat([[1], size.slice(0, 1)]), align_corners=align_corners)
    points = g.op("Pad", points.reshape([-1, axes]).cast(theta.dtype), [0, 0, 0, 1], 1)
    return [step.dy.reshape([theta.dim(0), points.dim(0), axes]).transpose(0, 2, 1) @ points]


@rule("RoiAlign")
def roi_align(
    step: Step,
    x: Value,
    boxes: Value,
    images: Value,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    spatial_scale: float = 1.0,
    **sampling: Any,
) -> Gradients:
    """The boxes get no gradient, here as in Caffe2 and torchvision."""
    if mode != "avg":
        raise GraphError(f"the mode {mode!r} has no gradient. Use 'avg'")
    g, (batch, channels, height, width) = step.g, x.dims

    def weights(axis: int, ends: list[int], bins: int) -> Value:
        """Boxes by pixels by bins, from an image that is one pixel wide and has a channel for each pixel."""
        strips = boxes.gather([0, ends[0], 0, ends[1]], 1) * [0, 1, 0, 1] + [0, 0, 1 / spatial_scale, 0]
        probe = _identity(x, axis).unsqueeze(0, 3)
        return g.op(
            "RoiAlign", probe, strips, images * 0, output_height=bins, spatial_scale=spatial_scale, **sampling
        ).squeeze(3)

    rows = boxes.dim(0) * output_height
    by_column = step.dy.transpose(0, 2, 1, 3).reshape([boxes.dim(0), channels * output_height, output_width])
    by_column = (by_column @ weights(3, [0, 2], output_width).transpose(0, 2, 1)).reshape([rows, channels * width])
    in_image = g.range(batch).with_rank(4).equal(images.unsqueeze(1)).cast(x.dtype)
    by_row = (in_image * weights(2, [1, 3], output_height).transpose(1, 0, 2)).reshape([batch * height, rows])
    return [(by_row @ by_column).reshape([batch, height, channels, width]).transpose(0, 2, 1, 3)]


@rule("MaxRoiPool")
def max_roi_pool(
    step: Step, x: Value, boxes: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0
) -> Gradients:
    """The first of the largest pixels in each bin gets its gradient, as in Caffe2. The boxes get none."""
    g, scaled = step.g, boxes.slice(1, 1) * spatial_scale
    corners = g.op("Sign", scaled) * g.op("Floor", g.op("Abs", scaled) + 0.5)

    def bins(axis: int, count: int) -> list[Value]:
        """The first pixel of each bin of each box, and the one behind the last."""
        first, last = (corners.gather([at], 1) for at in (3 - axis, 5 - axis))
        edges = g.op("Max", last - first + 1, 1) / count * np.arange(count + 1, dtype=x.dtype)
        ends = (g.op("Floor", edges.slice(1, 0, -1)), g.op("Ceil", edges.slice(1, 1)))
        return [g.op("Clip", (end + first).cast(np.int64), 0, g.scalar(x.dim(axis))) for end in ends]

    rows, columns, images = bins(2, pooled_shape[0]), bins(3, pooled_shape[1]), boxes.gather(0, 1).cast(np.int64)

    def largest(index: Value, states: list[Value]) -> tuple[None, list[Value], list[Value]]:
        part, firsts, masks = x.slice(0, images.gather(index), images.gather(index) + 1), [], []
        for axis, bounds in ((2, rows), (3, columns)):
            starts, stops = (bound.gather(index).unsqueeze(1) for bound in bounds)
            first = g.op("Min", starts.reduce("Min"), g.scalar(x.dim(axis)) - 1)
            pixels = g.op("Range", first, g.op("Max", stops.reduce("Max"), first + 1), 1)
            part = part.gather(pixels, axis)
            firsts.append(first)
            masks.append((pixels >= starts) & (pixels < stops))
        by_column = g.where(masks[1], part.squeeze(0).unsqueeze(2), -np.inf)
        by_row = g.where(masks[0].unsqueeze(2), by_column.reduce("Max", [3]).unsqueeze(1), -np.inf)
        row = g.op("ArgMax", by_row, axis=2, keepdims=0)
        column = g.op("GatherElements", g.op("ArgMax", by_column, axis=3, keepdims=0), row, axis=1)
        return None, [], [(row + firsts[0]) * x.dim(3) + column + firsts[1]]

    places = loop(g, largest, [], count=boxes.dim(0))[0].ravel()
    planes = (images.with_rank(4) * x.dim(1) + g.range(x.dim(1)).with_rank(3)) * x.size(2)
    is_filled = (rows[0] < rows[1]).unsqueeze(1, 3) & (columns[0] < columns[1]).unsqueeze(1, 2)
    places = places + planes.expand(step.dy.dims).ravel()
    return [undo_gather(masked(step.dy, is_filled).ravel(), places, 0, x.size()).reshape_like(x)]


def _identity(x: Value, axis: int) -> Value:
    positions = x.g.range(x.dim(axis))
    return positions.unsqueeze(1).equal(positions).cast(x.dtype)
