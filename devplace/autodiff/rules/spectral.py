"""The discrete Fourier transform."""

from devplace.autodiff.rules.common import rule
from devplace.graph import Size, Value
from devplace.graph.control import along_given_axis
from devplace.graph.derivatives import Gradients, Step


@rule("DFT")
def fourier_transform(
    step: Step, x: Value, length: Value | None = None, axis: Value | None = None, *, inverse: int = 0, onesided: int = 0
) -> Gradients:
    """The transform is linear, and its adjoint is the opposite transform with the other one's scale."""
    given = (step.g.constant(-2) if axis is None else axis) % x.rank
    return [along_given_axis(given, x.rank - 1, lambda along: _adjoint(step, x, length, along, inverse, onesided))]


def _adjoint(step: Step, x: Value, length: Value | None, along: int, inverse: int, onesided: int) -> Value:
    g = step.g
    points = step.y.dim(along) if inverse or not onesided else x.dim(along) if length is None else length.ravel()
    dy = _resized(_resized(step.dy, along, points), -1, 2)
    dx = g.refine(g.op("DFT", dy, None, along, inverse=1 - inverse), dy.shape)
    dx = dx / g.scalar(points, x.dtype) if inverse else dx * g.scalar(points, x.dtype)
    if inverse and onesided:
        # Each frequency also stands for its mirror image, unless it is its own.
        twice = g.range(points) * 2
        counts = (twice <= g.scalar(points)).cast(x.dtype) + ((twice > 0) & (twice < g.scalar(points))).cast(x.dtype)
        dx = dx * counts.with_rank(x.rank - along)
    return _resized(dx, along, x.dim(along)).slice(-1, 0, x.dim(-1))


def _resized(x: Value, axis: int, size: Size) -> Value:
    """Cut, or padded with zeros."""
    missing = x.g.sizes([0, size - x.dim(axis)])
    return x if missing.elements == (0, 0) else x.g.op("Pad", x, missing, None, [x.axis(axis)])
