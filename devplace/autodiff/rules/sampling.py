"""Resampling. These operators are linear along each axis, so resampling an identity matrix shows their weights."""

from typing import Any

import numpy as np

from devplace.autodiff.rules.common import rule
from devplace.errors import GraphError
from devplace.graph import Value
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
    if keep_aspect_ratio_policy != "stretch" or sampling.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        raise GraphError("cropping and keeping the aspect ratio have no gradient. Give it plain sizes or scales")
    g, dx = step.g, step.dy
    for position, axis in enumerate(map(x.axis, axes or range(x.rank))):
        if sizes is not None or scales is None:
            is_unchanged = x.shape[axis] == step.y.shape[axis]
            target = [None, g.sizes([x.dim(axis), 1, 2, step.y.dim(axis)])]
        else:
            is_unchanged = scales.constant is not None and scales.constant[position] == 1
            target = [g.concat([np.array([1, 1, 2], np.float32), scales.gather([position])])]
        if not is_unchanged:
            # A spare axis is doubled, because ONNX Runtime ignores the scales where they leave the shape as it is.
            weights = g.op("Resize", _identity(x, axis).unsqueeze(1, 2), None, *target, **sampling)
            weights = weights.gather(0, 2).squeeze(1)
            dx = (dx.move_axis(axis, -1) @ weights.transpose()).move_axis(-1, axis)
    return [dx]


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


def _identity(x: Value, axis: int) -> Value:
    positions = x.g.range(x.dim(axis))
    return positions.unsqueeze(1).equal(positions).cast(x.dtype)
