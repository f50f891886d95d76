"""From a box head's scores and deltas to detections."""

import json
from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.lists import highest, join_images, places_where, sorting_order
from devplace.export.operators.common.segments import lengths_of, segment_ids
from devplace.export.operators.detection.boxes import (
    ROTATED,
    UPRIGHT,
    BoxCoder,
    check_columns,
    image_indices,
    legacy_one,
)
from devplace.export.operators.detection.suppression import Decay, Suppression, suppress_in_turns, suppress_natively
from devplace.export.rules import rule
from devplace.graph import Value, metadata


@rule("BBoxTransform")
def transform_boxes(
    op: OpContext,
    rois: Value,
    deltas: Value,
    im_info: Value,
    *,
    weights: Sequence[float] = (1.0, 1.0, 1.0, 1.0),
    apply_scale: bool = True,
    rotated: bool = False,
) -> Sequence[Value]:
    g, box_size = op.g, ROTATED if rotated else UPRIGHT
    check_columns(op, rois, box_size, box_size + 1)
    check_columns(op, im_info, 3)
    if len(weights) != 4:
        raise op.error(f"it has {len(weights)} weights, but takes 4. Correct the net.")
    counts = lengths_of(image_indices(rois, box_size), im_info.dim(0))
    # Caffe2 only counts the image indices, and takes the regions to be in order.
    info = im_info if im_info.shape[0] == 1 else im_info.gather(segment_ids(counts, rois.dim(0)))
    scale = info.gather([[2]], 1)
    extent = g.op("Floor", info.gather([[1, 0]], 1) / scale + 0.5)
    scales = g.where(np.arange(box_size) < UPRIGHT, scale, 1) if rotated else scale
    boxes = rois.slice(1, -box_size).reshape([rois.dim(0), 1, box_size]) / scales
    moved = BoxCoder.of(op, box_size).decode(boxes, _by_class(op, deltas, box_size), extent, weights)
    return g.refine((moved * scales if apply_scale else moved).flatten(), deltas.shape), counts.cast(np.float32)


@rule("BoxWithNMSLimit")
def select_detections(
    op: OpContext,
    scores: Value,
    boxes: Value,
    splits: Value | None = None,
    *,
    score_thresh: float = 0.05,
    nms: float = 0.3,
    detections_per_im: int = 100,
    rotated: bool = False,
    cls_agnostic_bbox_reg: bool = False,
    input_boxes_include_bg_cls: bool = True,
    output_classes_include_bg_cls: bool = True,
) -> Sequence[Value]:
    g, box_size = op.g, ROTATED if rotated else UPRIGHT
    how = Suppression(nms, legacy_one(op), detections_per_im, _decay(op))
    scores, boxes = scores.flatten(), _by_class(op, boxes, box_size)
    class_count = scores.dim(1)
    if isinstance(class_count, int):
        head = {"version": 1, "classes": class_count - 1, "first_class": int(output_classes_include_bg_cls)}
        g.model.metadata_props[metadata.DETECTOR] = json.dumps(head)
    needed = 1 if cls_agnostic_bbox_reg else class_count - (not input_boxes_include_bg_cls)
    if isinstance(needed, int) and isinstance(boxes.shape[1], int) and boxes.shape[1] != needed:
        raise op.error(f"its scores need {needed} boxes in a row, but there are {boxes.shape[1]}. Check `inputs=`.")
    # The background is the first class, or where the boxes lack it, the last.
    scores = (scores.slice(1, 1) if input_boxes_include_bg_cls else scores.slice(1, 0, -1)).transpose()
    boxes = boxes.slice(1, 1) if input_boxes_include_bg_cls and not cls_agnostic_bbox_reg else boxes
    boxes = g.refine(boxes.transpose(1, 0, 2).expand([*scores.dims, box_size]), [*scores.shape, box_size])

    def of_image(image: Value) -> Sequence[Value]:
        own_scores, own_boxes = scores, boxes
        if splits is not None and splits.shape[0] != 1:
            lengths = splits.cast(np.int64)
            stop = g.op("CumSum", lengths, 0).gather(image)
            own_scores, own_boxes = (both.slice(1, stop - lengths.gather(image), stop) for both in (scores, boxes))
        places, kept_scores = _detect(own_boxes, own_scores, score_thresh, how)
        row_count = g.op("Max", g.scalar(own_scores.dim(1)), 1)
        classes = places // row_count + 1
        return (
            kept_scores,
            own_boxes.flatten(2).gather(places),
            (classes - int(not output_classes_include_bg_cls)).cast(np.float32),
            g.sizes(places.dims).cast(np.float32),
            (places % row_count).cast(np.int32),
            lengths_of(classes, class_count).unsqueeze(0),
        )

    empties = [
        *(g.full(shape, 0, np.float32) for shape in ([0], [0, box_size], [0], [0])),
        *(g.full(shape, 0, np.int32) for shape in ([0], [0, class_count])),
    ][: op.output_count]
    image_count = 1 if splits is None else splits.dim(0)
    results = join_images(image_count, lambda image: of_image(image)[: op.output_count], empties)
    if splits is not None and len(results) > 3:
        g.refine(results[3], splits.shape)
    return results


def _decay(op: OpContext) -> Decay | None:
    method, sigma = op.arg("soft_nms_method", str, "linear"), op.arg("soft_nms_sigma", float, 0.5)
    if method not in ("linear", "gaussian"):
        raise op.error(f"its soft_nms_method is {method!r}. Make it linear or gaussian.")
    decay = Decay(sigma if method == "gaussian" else None, op.arg("soft_nms_min_score_thres", float, 0.001))
    return decay if op.arg("soft_nms_enabled", bool, False) else None


def _by_class(op: OpContext, boxes: Value, box_size: int) -> Value:
    """Rows of boxes, as rows by classes by one box."""
    width = boxes.size(1)
    if isinstance(width, int) and width % box_size:
        raise op.error(f"{boxes.spec} is not rows of boxes of {box_size} numbers. Check `inputs=`, and 'rotated'.")
    return boxes.reshape([boxes.dim(0), width // box_size, box_size])


def _detect(boxes: Value, scores: Value, above: float, how: Suppression) -> tuple[Value, Value]:
    """The flat places in classes-by-rows `scores` of one image's detections, and their scores; by class, then score."""
    g, row_count = scores.g, scores.dim(1)
    if how.is_native(int(boxes.shape[2])):
        classes, rows = suppress_natively(boxes, scores, above, how)
        places = classes * row_count + rows
        kept_scores = scores.ravel().gather(places)
    else:
        candidates = places_where(scores.ravel() > above)
        classes = candidates // g.op("Max", g.scalar(row_count), 1)
        # Decay raises a negative score, so the first picks need not be the best.
        may_rise = how.decay is not None and above < 0 and how.decay.lowest_score <= 0
        picks, kept_scores = suppress_in_turns(
            boxes.flatten(2).gather(candidates),
            scores.ravel().gather(candidates),
            classes,
            how._replace(limit=0) if may_rise else how,
        )
        classes, places = classes.gather(picks), candidates.gather(picks)
    if how.limit <= 0:
        order = sorting_order(classes)
    else:
        _, best = highest(kept_scores, how.limit)
        best = g.where(g.op("Size", kept_scores) > how.limit, best, g.range(best.dim(0)))
        order = best.gather(sorting_order(classes.gather(best)))
    return places.gather(order), kept_scores.gather(order)
