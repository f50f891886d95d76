"""Non-maximum suppression: ONNX's own where that is exact, and else a loop that picks one box in each turn."""

from typing import NamedTuple

import numpy as np

from devplace.export.operators.common.lists import places_where
from devplace.export.operators.detection.boxes import UPRIGHT, halves, product
from devplace.export.operators.detection.overlap import overlap
from devplace.graph import Value
from devplace.graph.control import loop

_NO_LIMIT = 2**31 - 1
_OUTSIDE_EVERY_IMAGE = (-1e7, -1e7, -9e6, -9e6)


class Decay(NamedTuple):
    """Soft-NMS: linear, or Gaussian if there is a sigma."""

    sigma: float | None
    lowest_score: float


class Suppression(NamedTuple):
    threshold: float
    one: int
    """The legacy one."""
    limit: int
    """No limit unless it is positive."""
    decay: Decay | None = None

    def is_native(self, box_size: int) -> bool:
        return box_size == UPRIGHT and self.decay is None and 0 <= self.threshold < 1


def suppress_natively(boxes: Value, scores: Value, above: float, how: Suppression) -> tuple[Value, Value]:
    """The group and the row of each box that stays, by group and then score. Each group has its own limit.

    `boxes` are groups by rows by 4, and `scores` groups by rows.
    """
    g = boxes.g
    low, high = halves(boxes)
    high = high + how.one
    # In Caffe2, boxes of no area suppress each other wherever they lie, and inverted ones overlap nothing.
    has_no_area = product(high - low).equal(0).unsqueeze(2)
    corners = g.where(has_no_area, _OUTSIDE_EVERY_IMAGE, g.concat([low, g.op("Max", low, high)], 2))
    limit = how.limit if how.limit > 0 else _NO_LIMIT
    kept = g.op("NonMaxSuppression", corners, scores.unsqueeze(1), [limit], [float(how.threshold)], [float(above)])
    return kept.gather(0, 1), kept.gather(2, 1)


def suppress_in_turns(boxes: Value, scores: Value, groups: Value | None, how: Suppression) -> tuple[Value, Value]:
    """The row and the final score of each box that stays, best first. One limit holds for all groups together.

    `boxes` are a matrix, ordered by group. A box suppresses only those of its own group.
    """
    g = boxes.g

    def pick(_: Value, state: list[Value]) -> tuple[Value, list[Value], list[Value]]:
        pending, current = state
        best = g.op("ArgMax", current, axis=0, keepdims=0)
        row, score = pending.gather(best), current.gather(best)
        places = g.range(pending.dim(0))
        rivals = None if groups is None else groups.gather(pending).equal(groups.gather(row))
        vacated = best
        if how.decay is not None and rivals is not None:
            # Soft-NMS moves the first box of the group into the place of the pick, which decides later ties.
            vacated = g.op("ArgMax", rivals.cast(np.int32), axis=0, keepdims=0)
            moved = g.where(places.equal(best), vacated, places)
            pending, current = pending.gather(moved), current.gather(moved)
        overlaps = overlap(boxes.gather(row.unsqueeze(0)), boxes.gather(pending), how.one)
        lowered, stays = _after_overlap(current, overlaps, how)
        if rivals is not None:
            lowered, stays = g.where(rivals, lowered, current), stays | ~rivals
        rest = places_where(stays & ~places.equal(vacated))
        return g.op("Size", rest) > 0, [pending.gather(rest), lowered.gather(rest)], [row, score]

    start = [g.range(scores.dim(0)), scores]
    count = how.limit if how.limit > 0 else None
    *_, rows, final_scores = loop(g, pick, start, count=count, condition=g.op("Size", scores) > 0)
    return rows, g.refine(final_scores, rows.shape)


def _after_overlap(scores: Value, overlaps: Value, how: Suppression) -> tuple[Value, Value]:
    """The new scores, and which boxes stay."""
    g = scores.g
    if how.decay is None:
        return scores, overlaps <= how.threshold
    if how.decay.sigma is None:
        scores = scores * g.where(overlaps > how.threshold, 1 - overlaps, 1)
    else:
        scores = scores * g.op("Exp", overlaps * overlaps / -how.decay.sigma)
    return scores, scores >= how.decay.lowest_score
