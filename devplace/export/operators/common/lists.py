"""Sorting, counting and joining lists whose length is only known at run time, and may be zero."""

from collections.abc import Callable, Sequence

import numpy as np

from devplace.graph import Size, Value
from devplace.graph.control import loop


def highest(scores: Value, limit: int) -> list[Value]:
    """The `limit` highest along the last axis (all, unless it is positive), and their places. Ties keep their order."""
    count = scores.dim(-1)
    if limit > 0:
        count = min(count, limit) if isinstance(count, int) else scores.g.op("Min", count, limit)
    return _top(scores, count, largest=True)


def sorting_order(keys: Value) -> Value:
    """The places of a vector's elements, lowest first. Ties keep their order."""
    return _top(keys, keys.dim(0), largest=False)[1]


def places_where(mask: Value) -> Value:
    return mask.g.op("NonZero", mask).gather(0)


def join_images(count: Size, compute: Callable[[Value], Sequence[Value]], empties: Sequence[Value]) -> list[Value]:
    """The lists that `compute(index)` gives for each image, one after the other. `empties` are those of no image."""
    g = empties[0].g
    if isinstance(count, int) and count == 1:
        return list(compute(g.scalar(0)))

    def extend(index: Value, lists: list[Value]) -> tuple[None, list[Value], list[Value]]:
        return None, [g.concat(pair) for pair in zip(lists, compute(index), strict=True)], []

    return loop(g, extend, empties, count=count)


def _top(keys: Value, count: Size, *, largest: bool) -> list[Value]:
    g = keys.g
    if keys.shape[-1] == 0:
        return [keys, keys.cast(np.int64)]  # ONNX's checker takes no constant count of 0.
    wanted = g.sizes([count])
    results = g.ops("TopK", keys, wanted, outputs=2, axis=keys.rank - 1, largest=largest)
    return [g.refine(result, (*keys.shape[:-1], *(wanted.elements or [None]))) for result in results]
