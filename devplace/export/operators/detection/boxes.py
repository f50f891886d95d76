"""Box arithmetic. The last axis is x1, y1, x2, y2, or for a rotated box its centre, size and angle in degrees."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from devplace.export.context import OpContext
from devplace.graph import Value

UPRIGHT, ROTATED = 4, 5
RADIANS_PER_DEGREE = math.pi / 180

_LARGEST_LOG_GROWTH = math.log(1000 / 16)


def legacy_one(op: OpContext) -> int:
    """What is added to x2 - x1 to get a width."""
    return int(op.arg("legacy_plus_one", bool, True))


def halves(boxes: Value) -> tuple[Value, Value]:
    """The two corners, or the centre and the size."""
    return boxes.slice(-1, 0, 2), boxes.slice(-1, 2, 4)


def product(pairs: Value) -> Value:
    return pairs.gather(0, -1) * pairs.gather(1, -1)


def image_indices(rois: Value, box_size: int) -> Value:
    """The image of each region: its first column, or 0 if it has only the box."""
    has_column = rois.dim(1) - box_size
    return rois.gather(0, 1).cast(np.int64) * (has_column if isinstance(has_column, int) else rois.g.scalar(has_column))


def check_columns(op: OpContext, rois: Value, *allowed: int) -> None:
    if rois.rank != 2 or (isinstance(rois.shape[1], int) and rois.shape[1] not in allowed):
        columns = " or ".join(map(str, allowed))
        raise op.error(f"its boxes are {rois.spec}, but must be a matrix of {columns} columns. Check `inputs=`.")


@dataclass(frozen=True)
class BoxCoder:
    """How an operator turns regression deltas into boxes inside an image."""

    box_size: int
    one: int
    angle_bounds: tuple[int, int] | None
    upright_within: float

    @classmethod
    def of(cls, op: OpContext, box_size: int) -> "BoxCoder":
        if not op.arg("correct_transform_coords", bool, True):
            op.warn("correct_transform_coords=0 is ignored, as Caffe2 ignores it. Its early releases did not.")
        low, high = op.arg("angle_bound_lo", int, -90), op.arg("angle_bound_hi", int, 90)
        is_bounded = op.arg("angle_bound_on", bool, True) and box_size == ROTATED
        if is_bounded and (high <= low or (high - low) % 180):
            raise op.error(f"its angle bounds, {low} and {high}, must be a multiple of 180 apart. Correct the net.")
        bounds = (low, high) if is_bounded else None
        return cls(box_size, legacy_one(op), bounds, op.arg("clip_angle_thresh", float, 1.0))

    def centre_and_size(self, boxes: Value) -> tuple[Value, Value]:
        first, second = halves(boxes)
        if self.box_size == ROTATED:
            return first, second
        size = second - first + self.one
        return first + size * 0.5, size

    def decode(self, boxes: Value, deltas: Value, extent: Value, weights: Sequence[float] = ()) -> Value:
        """`boxes` moved by `deltas`, and clipped to an image of this width and height. All three broadcast."""
        g = boxes.g
        shift, growth = halves(deltas)
        if weights:
            shift, growth = shift / list(weights[:2]), growth / list(weights[2:])
        centre, size = self.centre_and_size(boxes)
        centre = shift * size + centre
        size = g.op("Exp", g.op("Min", growth, _LARGEST_LOG_GROWTH)) * size

        def inside(point: Value) -> Value:
            return g.op("Max", g.op("Min", point, extent - self.one), 0)

        if self.box_size == UPRIGHT:
            return g.concat([inside(centre - size * 0.5), inside(centre + size * 0.5 - self.one)], -1)
        angle = self._bounded(deltas.slice(-1, 4) * 180 / math.pi + boxes.slice(-1, 4))
        low, high = inside(centre - (size - self.one) * 0.5), inside(centre + (size - self.one) * 0.5)
        is_upright = g.op("Abs", angle) <= self.upright_within
        centre, size = g.where(is_upright, (low + high) * 0.5, centre), g.where(is_upright, high - low + self.one, size)
        return g.concat([centre, size, angle], -1)

    def _bounded(self, angle: Value) -> Value:
        if self.angle_bounds is None:
            return angle
        g, (low, high) = angle.g, self.angle_bounds
        return g.where(angle < low, angle + (high - low), g.where(angle > high, angle - (high - low), angle))
