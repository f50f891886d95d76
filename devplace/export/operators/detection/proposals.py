"""From a region proposal network's maps to regions."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.lists import highest, join_images, places_where
from devplace.export.operators.detection.boxes import ROTATED, UPRIGHT, BoxCoder, check_columns
from devplace.export.operators.detection.suppression import Suppression, suppress_in_turns, suppress_natively
from devplace.export.rules import rule
from devplace.graph import Value


@rule("GenerateProposals", "GenerateProposalsCPP")
def generate_proposals(
    op: OpContext,
    scores: Value,
    deltas: Value,
    im_info: Value,
    anchors: Value,
    *,
    spatial_scale: float = 1 / 16,
    pre_nms_topN: int = 6000,
    post_nms_topN: int = 300,
    nms_thresh: float = 0.7,
    min_size: float = 16.0,
) -> Sequence[Value]:
    g = op.g
    check_columns(op, anchors, UPRIGHT, ROTATED)
    check_columns(op, im_info, 3)
    coder = BoxCoder.of(op, op.known(anchors.shape[1], "the shape of its anchors"))
    g.refine(scores, [_if_known(im_info.shape[0]), _if_known(anchors.shape[0]), None, None])
    if isinstance(count := scores.dim(1), int):
        g.refine(deltas, [None, count * coder.box_size, None, None])

    best_scores, places = highest(scores.flatten(), pre_nms_topN)
    placed, moves = _anchors_and_deltas(anchors, deltas, places, coder.box_size, 1 / spatial_scale)
    extent, scale = im_info.gather([[1, 0]], 1), im_info.gather([[2]], 1)
    boxes = coder.decode(placed, moves, g.op("Floor", extent))
    centre, size = coder.centre_and_size(boxes)
    fits = (size >= scale * min_size) & (centre < extent)

    how = Suppression(nms_thresh, coder.one, post_nms_topN)
    images, rows = _suppress(boxes, fits.gather(0, 2) & fits.gather(1, 2), how)
    kept = images * places.dim(1) + rows
    rois = g.concat([images.cast(np.float32).unsqueeze(1), boxes.flatten(2).gather(kept)], 1)
    return rois, best_scores.ravel().gather(kept)


def _if_known(size: int | str) -> int | None:
    return size if isinstance(size, int) else None


def _anchors_and_deltas(
    anchors: Value, deltas: Value, places: Value, box_size: int, stride: float
) -> tuple[Value, Value]:
    """Those at each image's `places`, which count through anchors, rows and columns."""
    g, width, cells = anchors.g, deltas.dim(3), deltas.size(2)
    kind, cell = places // cells, places % cells
    shift = g.concat([(cell % width).unsqueeze(2), (cell // width).unsqueeze(2)], 2).cast(np.float32) * stride
    shift = g.concat([shift, shift], 2) if box_size == UPRIGHT else g.op("Pad", shift, [0, 0, 0, 0, 0, 3])
    sources = (kind.unsqueeze(2) * box_size + g.range(box_size)) * cells + cell.unsqueeze(2)
    moves = g.op("GatherElements", deltas.flatten(), sources.flatten(), axis=1)
    return anchors.gather(kind) + shift, moves.reshape([*places.dims, box_size])


def _suppress(boxes: Value, is_usable: Value, how: Suppression) -> Sequence[Value]:
    """The image and the row of each box that stays. Each image's boxes come best first."""
    g, count = boxes.g, boxes.dim(1)
    ranks = (count - g.range(count)).cast(np.float32)
    if how.is_native(int(boxes.shape[2])):
        return suppress_natively(boxes, g.where(is_usable, ranks, 0), 0, how)

    def of_image(image: Value) -> Sequence[Value]:
        usable = places_where(is_usable.gather(image))
        rows, _ = suppress_in_turns(boxes.gather(image).gather(usable), ranks.gather(usable), None, how)
        return image.expand(rows.dims), usable.gather(rows)

    return join_images(boxes.dim(0), of_image, [g.constant([], np.int64)] * 2)
