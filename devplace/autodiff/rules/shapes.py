"""Operators that rearrange, repeat, cut or join."""

from typing import Any

import numpy as np

from devplace.autodiff.rules.common import constant_integers, filled_like, rule, sum_to_shape
from devplace.autodiff.rules.indexing import undo_gather, undo_rearranging
from devplace.graph import Size, Value
from devplace.graph.derivatives import Gradients, Step


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(step: Step, x: Value, target: Value | None = None, **settings: Any) -> Gradients:
    return [step.dy.reshape_like(x)]


@rule("Transpose")
def transpose(step: Step, x: Value, *, perm: tuple[int, ...] = ()) -> Gradients:
    return [step.g.op("Transpose", step.dy, perm=[*map(perm.index, range(len(perm)))] or None)]


@rule("Expand")
def expand(step: Step, x: Value, shape: Value) -> Gradients:
    return [sum_to_shape(step.dy, x)]


@rule("Tile")
def tile(step: Step, x: Value, repeats: Value) -> Gradients:
    dims = [size for axis in range(x.rank) for size in (_element(repeats, axis), x.dim(axis))]
    return [step.dy.reshape(dims).sum(range(0, 2 * x.rank, 2))]


@rule("Range")
def arange(step: Step, start: Value, limit: Value, delta: Value) -> Gradients:
    return [step.dy.sum(), None, (step.dy * step.g.range(step.y.dim(0), delta.dtype)).sum()]


@rule("Concat")
def concat(step: Step, *parts: Value, axis: int) -> Gradients:
    sizes = step.g.sizes([part.dim(axis) for part in parts])
    return step.g.ops("Split", step.dy, sizes, axis=axis, outputs=len(parts))


@rule("Split")
def split(step: Step, x: Value, sizes: Value | None = None, *, axis: int = 0, num_outputs: int = 0) -> Gradients:
    pairs = zip(step.node.outputs, step.gradients, strict=True)
    return [step.g.concat([filled_like(step.g.wrap(y), 0) if dy is None else dy for y, dy in pairs], axis)]


@rule("Slice")
def slice_(
    step: Step, x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None
) -> Gradients:
    g, dx = step.g, step.dy
    if x.known_shape is None or (axes is not None and axes.constant is None):
        return [undo_rearranging(dx, x, lambda places: g.op("Slice", places, starts, ends, axes, steps))]
    if axes is None and not isinstance(starts.shape[0], int):
        # It is not known how many axes are cut, so the others get bounds that leave them whole.
        ends = _completed(ends, np.iinfo(np.int64).max, x.rank)
        starts, steps = _completed(starts, 0, x.rank), None if steps is None else _completed(steps, 1, x.rank)
    cut = range(int(starts.shape[0])) if axes is None else map(x.axis, constant_integers(axes, "axes"))
    pads: list[Size] = [0] * (2 * x.rank)
    for position, axis in enumerate(cut):
        start, size = _element(starts, position), x.dim(axis)
        stride = 1 if steps is None else _element(steps, position)
        if stride == 1 and start == 0 and x.shape[axis] == step.y.shape[axis]:
            continue
        if stride == -1 and x.shape[axis] == step.y.shape[axis]:
            dx = dx.slice(axis, -1, None, -1)
        elif stride == 1:
            pads[axis] = _clamped_index(x, axis, start)
            pads[x.rank + axis] = size - pads[axis] - step.y.dim(axis)
        else:
            bounds = (g.sizes([bound]) for bound in (start, _element(ends, position), 0, stride))
            dx = undo_gather(dx, g.op("Slice", g.range(size), *bounds), axis, size)
    return [g.op("Pad", dx, g.sizes(pads)) if any(amount != 0 for amount in pads) else dx]


@rule("Pad")
def pad(
    step: Step, x: Value, pads: Value, fill: Value | None = None, axes: Value | None = None, *, mode: str = "constant"
) -> Gradients:
    g, dx = step.g, step.dy
    if mode == "constant":
        dx = g.op("Pad", dx, -pads, None, axes)
        return [dx, None, None if fill is None else (step.dy.sum() - dx.sum()).reshape_like(fill)]
    if axes is not None and axes.constant is None:
        return [undo_rearranging(dx, x, lambda places: g.op("Pad", places, pads, None, axes, mode=mode))]
    padded = list(range(x.rank) if axes is None else map(x.axis, constant_integers(axes, "axes")))
    for position, axis in enumerate(padded):
        amounts = [_element(pads, position), _element(pads, len(padded) + position)]
        if amounts != [0, 0]:
            sources = g.op("Pad", g.range(x.dim(axis)), g.sizes(amounts), mode=mode)
            dx = undo_gather(dx, sources, axis, x.dim(axis))
    return [dx]


@rule("ReverseSequence")
def reverse_sequences(step: Step, x: Value, lengths: Value, **axes: int) -> Gradients:
    return [step.g.op("ReverseSequence", step.dy, lengths, **axes)]


@rule("Trilu")
def triangle(step: Step, x: Value, diagonal: Value | None = None, *, upper: int = 1) -> Gradients:
    return [step.g.op("Trilu", step.dy, diagonal, upper=upper)]


@rule("SpaceToDepth")
def space_to_depth(step: Step, x: Value, *, blocksize: int) -> Gradients:
    return [step.g.op("DepthToSpace", step.dy, blocksize=blocksize)]


@rule("DepthToSpace")
def depth_to_space(step: Step, x: Value, *, blocksize: int, mode: str = "DCR") -> Gradients:
    blocks = step.dy.reshape([x.dim(0), step.y.dim(1), x.dim(2), blocksize, x.dim(3), blocksize])
    return [blocks.transpose(*((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))).reshape_like(x)]


def _element(vector: Value, position: int) -> Size:
    known = vector.elements[position] if vector.elements else None
    return known if isinstance(known, int) else vector.g.sizes([vector.gather([position])])


def _completed(vector: Value, filler: int, length: int) -> Value:
    return vector.g.concat([vector.cast(np.int64), np.full(length, filler)]).gather(np.arange(length))


def _clamped_index(x: Value, axis: int, index: Size) -> Size:
    """Where a slice that starts at `index` really starts."""
    size = x.dim(axis)
    if index == 0:
        return 0
    if isinstance(index, int) and isinstance(size, int):
        return slice(index, None).indices(size)[0]
    g = x.g
    given, limit = g.sizes([index]), g.sizes([size])
    return g.op("Min", g.op("Max", g.where(given < 0, given + limit, given), 0), limit)
