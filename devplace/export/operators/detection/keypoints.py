"""From heat maps to keypoints."""

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.detection.boxes import halves
from devplace.export.rules import rule
from devplace.graph import Value

_FLAT_DETERMINANT = 1e-4
_LONGEST_STEP = 1.5


@rule("HeatmapMaxKeypoint")
def peaks(op: OpContext, heatmaps: Value, boxes: Value, *, should_output_softmax: bool = False) -> Value:
    """For each box, the rows x, y, score and probability. The peak is that of a quadratic around the highest cell."""
    g, (count, keypoints, height, width) = op.g, heatmaps.dims
    if isinstance(height, int) and isinstance(width, int) and (height != width or width < 2):
        raise op.error(f"its heat maps, {heatmaps.spec}, must be square and at least 2x2. Check `inputs=`.")
    cells = heatmaps.reshape([count, keypoints, height * width])
    best = g.op("ArgMax", cells, axis=2, keepdims=1)
    row, column, last = best // width, best % width, width - 1

    def mirrored(place: Value) -> Value:
        return last - g.op("Abs", last - g.op("Abs", place))

    rows, columns = np.mgrid[-1:2, -1:2].reshape(2, 9).astype(np.int64)
    patch = g.op("GatherElements", cells, mirrored(row + rows) * width + mirrored(column + columns), axis=2)
    step_x, step_y, score = _quadratic_peak(*(patch.gather(place, 2) for place in range(9)))

    low, high = halves(boxes)
    cell_size = g.op("Max", high - low, 1) / g.scalar(width, np.float32)
    x, y = (
        low.gather([axis], 1) + (place.squeeze(2).cast(np.float32) + 0.5 + step) * cell_size.gather([axis], 1)
        for axis, (place, step) in enumerate([(column, step_x), (row, step_y)])
    )
    probability = g.full([count, keypoints], 0, np.float32)
    if should_output_softmax:
        probability = g.op("GatherElements", g.op("Softmax", cells, axis=2), best, axis=2).squeeze(2)
    return g.concat([part.unsqueeze(1) for part in (x, y, score, probability)], 1)


def _quadratic_peak(*patch: Value) -> tuple[Value, Value, Value]:
    """One Newton step from the middle of a 3x3 patch, and the value there."""
    up_left, up, up_right, left, middle, right, down_left, down, down_right = patch
    g = middle.g
    slope_x, slope_y = (right - left) * 0.5, (down - up) * 0.5
    xx, yy = left - middle * 2 + right, up - middle * 2 + down
    xy = (down_right - down_left - up_right + up_left) * 0.25
    determinant = xx * yy - xy * xy
    is_flat = g.op("Abs", determinant) < _FLAT_DETERMINANT
    x = g.where(is_flat, 0, (xy * slope_y - yy * slope_x) / determinant)
    y = g.where(is_flat, 0, (xy * slope_x - xx * slope_y) / determinant)
    excess = g.op("Max", g.op("Abs", x), g.op("Abs", y), _LONGEST_STEP) / _LONGEST_STEP
    x, y = x / excess, y / excess
    return x, y, middle + slope_x * x + slope_y * y + (xx * x * x + yy * y * y) * 0.5 + xy * x * y
