"""Bilinear pooling of regions."""

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.layout import channels_first, in_own_order
from devplace.export.rules import rule
from devplace.graph import Value


@rule("RoIAlign")
def roi_align(
    op: OpContext,
    x: Value,
    rois: Value,
    *,
    spatial_scale: float = 1.0,
    pooled_h: int = 1,
    pooled_w: int = 1,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Value:
    g = op.g
    images = g.full([rois.dim(0)], 0, np.int64) if rois.shape[1] == 4 else rois.gather(0, 1).cast(np.int64)
    y = g.op(
        "RoiAlign",
        channels_first(op, x),
        rois.slice(1, -4),
        images,
        output_height=pooled_h,
        output_width=pooled_w,
        sampling_ratio=max(sampling_ratio, 0),
        spatial_scale=spatial_scale,
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
    )
    return in_own_order(op, y)
