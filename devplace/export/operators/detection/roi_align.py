"""Bilinear pooling of regions."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.layout import channels_first, in_own_order
from devplace.export.operators.detection.boxes import (
    RADIANS_PER_DEGREE,
    ROTATED,
    UPRIGHT,
    check_columns,
    halves,
    image_indices,
)
from devplace.export.rules import rule
from devplace.graph import Value
from devplace.graph.control import loop


class BinSamples(NamedTuple):
    """The four neighbours of each sample in each bin of one region."""

    weights: Value
    """Bins by 1 by neighbours."""
    pixels: Value
    """Bins by neighbours by channels."""
    per_bin: Value
    """The number of samples in a bin."""


@dataclass(frozen=True)
class Alignment:
    """The arguments that the RoIAlign operators share."""

    scale: float
    height: int
    width: int
    sampling_ratio: int
    """0 for one sample to a pixel."""
    aligned: bool

    @classmethod
    def of(cls, op: OpContext) -> "Alignment":
        height, width = op.arg("pooled_h", int, 1), op.arg("pooled_w", int, 1)
        scale, ratio = op.arg("spatial_scale", float, 1.0), max(op.arg("sampling_ratio", int, -1), 0)
        if min(height, width, scale) <= 0:
            raise op.error("its pooled_h, pooled_w and spatial_scale must be positive. Correct the net.")
        return cls(scale, height, width, ratio, op.arg("aligned", bool, False))

    def natively(self, x: Value, rois: Value) -> Value:
        """Upright regions of channels-first `x`."""
        return x.g.op(
            "RoiAlign",
            x,
            rois.slice(1, -UPRIGHT),
            image_indices(rois, UPRIGHT),
            output_height=self.height,
            output_width=self.width,
            sampling_ratio=self.sampling_ratio,
            spatial_scale=self.scale,
            coordinate_transformation_mode="half_pixel" if self.aligned else "output_half_pixel",
        )

    def in_turns(self, x: Value, rois: Value, box_size: int, combine: Callable[[BinSamples], Value]) -> Value:
        """Channels-last pooling, a region at a time, as each has its own number of samples."""
        g, (_, height, width, channels) = x.g, x.dims
        pixels = x.flatten(3)
        first_pixels = image_indices(rois, box_size) * (height * width)
        boxes = rois.slice(1, -box_size)
        first, second = (half * self.scale for half in halves(boxes))
        offset = 0.5 if self.aligned else 0.0
        origins = first - offset
        sizes = second if box_size == ROTATED else (second - offset) - origins
        sizes = sizes if self.aligned else g.op("Max", sizes, 1)
        starts = sizes * -0.5 if box_size == ROTATED else origins

        def pool(index: Value, _: list[Value]) -> tuple[None, list[Value], list[Value]]:
            xs, ys = self._points(starts.gather(index), sizes.gather(index))
            if box_size == ROTATED:
                angle, centre = boxes.gather(index).gather(4) * RADIANS_PER_DEGREE, origins.gather(index)
                cosine, sine = g.op("Cos", angle), g.op("Sin", angle)
                xs, ys = xs * cosine + ys * sine + centre.gather(0), ys * cosine - xs * sine + centre.gather(1)
            columns, column_weights = _neighbours(xs, g.scalar(width))
            rows, row_weights = _neighbours(ys, g.scalar(height))
            weights = (row_weights.unsqueeze(5) * column_weights.unsqueeze(4)).flatten(2)
            places = (rows.unsqueeze(5) * width + columns.unsqueeze(4)).flatten(2) + first_pixels.gather(index)
            samples = BinSamples(weights.unsqueeze(1), pixels.gather(places), g.scalar(weights.dim(1) // 4))
            return None, [], [combine(samples)]

        [pooled] = loop(g, pool, [], count=rois.dim(0))
        # After no turn at all, the free sizes of a stack are lost.
        return pooled.ravel().reshape([rois.dim(0), self.height, self.width, channels])

    def _points(self, start: Value, size: Value) -> tuple[Value, Value]:
        """The x and the y of a region's samples. They broadcast to bin rows, bin columns, rows and columns."""
        g = start.g
        points = []
        for axis, bins in enumerate((self.width, self.height)):
            step = size.gather(axis) / bins
            count = g.constant(float(self.sampling_ratio)) if self.sampling_ratio else g.op("Ceil", step)
            inside = (g.op("Range", 0, count, 1) + 0.5) * step / count
            points.append(start.gather(axis) + g.range(bins, np.float32).unsqueeze(1) * step + inside)
        return points[0].unsqueeze(0, 2), points[1].unsqueeze(1, 3)


def _neighbours(point: Value, size: Value) -> tuple[Value, Value]:
    """On a new last axis, the two pixels around each point and their weights: none beyond a pixel from the edge."""
    g, extent, point = point.g, size.cast(np.float32), point.unsqueeze(point.rank)
    is_near = (point >= -1) & (point <= extent)
    point = g.op("Clip", point, 0, extent - 1)
    before = g.op("Floor", point)
    weights = g.concat([1 - (point - before), point - before], -1) * is_near.cast(np.float32)
    return g.op("Min", before.cast(np.int64) + np.arange(2, dtype=np.int64), size - 1), weights


@rule("RoIAlign")
def roi_align(op: OpContext, x: Value, rois: Value) -> Value:
    check_columns(op, rois, UPRIGHT, UPRIGHT + 1)
    return in_own_order(op, Alignment.of(op).natively(channels_first(op, x), rois))


@rule("RoIAlignRotated")
def roi_align_rotated(op: OpContext, x: Value, rois: Value) -> Value:
    check_columns(op, rois, ROTATED, ROTATED + 1)

    def mean(samples: BinSamples) -> Value:
        return (samples.weights @ samples.pixels) / op.g.op("Max", samples.per_bin, 1).cast(np.float32)

    y = Alignment.of(op).in_turns(channels_first(op, x).move_axis(1, -1), rois, ROTATED, mean)
    return in_own_order(op, y.move_axis(-1, 1))
