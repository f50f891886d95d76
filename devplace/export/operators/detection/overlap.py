"""Intersection over union of one box with many. It is NaN where neither has an area, as in Caffe2."""

from devplace.export.operators.detection.boxes import RADIANS_PER_DEGREE, UPRIGHT, halves, product
from devplace.graph import Value

# A rectangle's corners in half sizes, in order around it, with the first one repeated.
_CORNERS_X = (-0.5, 0.5, 0.5, -0.5, -0.5)
_CORNERS_Y = (-0.5, -0.5, 0.5, 0.5, -0.5)
_ROUNDING_NOISE = 1e-6


def overlap(box: Value, others: Value, one: int) -> Value:
    """`box` is a matrix of one row. `one` is the legacy one of upright boxes."""
    g = box.g
    (first, second), (firsts, seconds) = halves(box), halves(others)
    if box.shape[1] == UPRIGHT:
        areas = product(second - first + one) + product(seconds - firsts + one)
        shared = product(g.op("Max", g.op("Min", second, seconds) - g.op("Max", first, firsts) + one, 0))
    else:
        areas = product(second) + product(seconds)
        shared = _rotated_intersection(box, others)
        shared = g.where(shared > areas * _ROUNDING_NOISE, shared, 0)
    return shared / (areas - shared)


def _rotated_intersection(box: Value, others: Value) -> Value:
    """In the frame of `box`, the area inside the others' outlines once each point of them is clamped to it.

    That integral of y dx is continuous, so shared edges and corners are no special case.
    """
    g = box.g
    x, y, width, height, angle = (box.slice(1, column, column + 1) for column in range(5))
    xs, ys, widths, heights, angles = (others.slice(1, column, column + 1) for column in range(5))
    centre_x, centre_y = _turned(xs - x, ys - y, angle)
    corner_x, corner_y = _turned(widths * _CORNERS_X, heights * _CORNERS_Y, angle - angles)
    (x0, x1), (y0, y1) = ((p.slice(1, 0, 4), p.slice(1, 1)) for p in (centre_x + corner_x, centre_y + corner_y))

    left, right, enters, leaves = _clamped(x0, x1, width * 0.5)
    low, high, rises, settles = _clamped(y0 + enters * (y1 - y0), y0 + leaves * (y1 - y0), height * 0.5)
    mean_height = high + (low - high) * (rises + settles) * 0.5
    return g.op("Abs", ((right - left) * mean_height).sum([1]))


def _turned(x: Value, y: Value, degrees: Value) -> tuple[Value, Value]:
    cosine, sine = (x.g.op(function, degrees * RADIANS_PER_DEGREE) for function in ("Cos", "Sin"))
    return x * cosine - y * sine, x * sine + y * cosine


def _clamped(start: Value, end: Value, reach: Value) -> tuple[Value, Value, Value, Value]:
    """Both ends of a stretch within ±reach, and how far along it each then lies, from 0 to 1."""
    g = start.g
    length = g.where(start.equal(end), 1, end - start)
    first, last = (g.op("Min", g.op("Max", point, -reach), reach) for point in (start, end))
    return first, last, g.op("Clip", (first - start) / length, 0, 1), g.op("Clip", (last - start) / length, 0, 1)
