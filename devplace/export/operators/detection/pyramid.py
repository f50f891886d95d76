"""Collecting proposals from the levels of a feature pyramid, and distributing regions over them."""

import math
from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.lists import highest, places_where, sorting_order
from devplace.export.operators.detection.boxes import UPRIGHT, check_columns, halves, image_indices, legacy_one, product
from devplace.export.rules import rule
from devplace.graph import Value


@rule("CollectRpnProposals")
def collect(op: OpContext, *rois_then_scores: Value) -> Value:
    count = op.arg("rpn_max_level", int, 6) - op.arg("rpn_min_level", int, 2) + 1
    if len(rois_then_scores) != 2 * count:
        raise op.error(f"its {count} levels need {2 * count} inputs, not {len(rois_then_scores)}. Correct the net.")
    for rois in rois_then_scores[:count]:
        check_columns(op, rois, UPRIGHT + 1)
    scores = op.g.concat([level.ravel() for level in rois_then_scores[count:]])
    _, best = highest(scores, op.arg("rpn_post_nms_topN", int, 2000))
    return op.g.concat(rois_then_scores[:count]).gather(best)


@rule("DistributeFpnProposals")
def distribute(op: OpContext, rois: Value) -> Sequence[Value]:
    check_columns(op, rois, UPRIGHT, UPRIGHT + 1)
    if rois.shape[1] != UPRIGHT + 1:
        images = image_indices(rois, UPRIGHT).cast(np.float32).unsqueeze(1)
        rois = op.g.refine(op.g.concat([images, rois.slice(1, -UPRIGHT)], 1), [None, UPRIGHT + 1])
    return _by_level(op, rois, op.output_count - 1)


@rule("CollectAndDistributeFpnRpnProposals")
def collect_and_distribute(op: OpContext, *rois_then_scores: Value) -> Sequence[Value]:
    rois = collect(op, *rois_then_scores)
    return rois, *_by_level(op, rois, op.output_count - 2)


def _by_level(op: OpContext, rois: Value, level_count: int) -> Sequence[Value]:
    """Each level's regions, and then the order that undoes the distribution."""
    g = op.g
    lowest, top = op.arg("roi_min_level", int, 2), op.arg("roi_max_level", int, 5)
    if level_count != top - lowest + 1:
        raise op.error(f"it has outputs for {level_count} levels, not for {lowest} to {top}. Correct the net.")
    low, high = halves(rois.slice(1, 1))
    size = g.op("Sqrt", product(high - low + legacy_one(op))) / op.arg("roi_canonical_scale", int, 224)
    level = g.op("Log", size + 1e-6) / math.log(2) + op.arg("roi_canonical_level", int, 4)
    level = g.op("Clip", g.op("Floor", level), lowest, top).cast(np.int64)
    members = [places_where(level.equal(number)) for number in range(lowest, top + 1)]
    restoring = g.refine(sorting_order(g.concat(members)), rois.shape[:1])
    return *(rois.gather(places) for places in members), restoring.cast(np.int32)
