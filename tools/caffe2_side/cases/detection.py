"""Proposals, detections, feature pyramids and keypoints."""

import numpy as np

from cases import cases, operator, single


def boxes(draw, count, rotated=False, extent=60):
    """Boxes that overlap often, with now and then one that has no area."""
    centres, sizes = draw.floats([count, 2], 0, extent), draw.floats([count, 2], extent / 10, extent)
    if rotated:
        angles = draw.floats([count, 1], -180, 180) * draw.integers([count, 1], 0, 1) + draw.floats([count, 1])
        return np.hstack([centres, sizes, angles]).astype(np.float32)
    sizes *= draw.integers([count, 2], 0, 15) > 0
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def in_images(draw, rows, image_count, ordered=False):
    images = draw.integers([len(rows), 1], 0, image_count - 1, np.float32)
    return np.hstack([np.sort(images, 0) if ordered else images, rows])


def distinct_scores(draw, shape):
    """Caffe2's sorts leave the order of equal scores open."""
    count = int(np.prod(shape))
    return ((draw.rng.permutation(count) + draw.floats([count], 0.1, 0.9)) / max(count, 1)).astype("f").reshape(shape)


def image_info(draw, count):
    return np.hstack([draw.floats([count, 2], 30, 70), draw.floats([count, 1], 0.5, 2)])


def coder_arguments(draw):
    low = draw.pick(-90, -45, -180)
    bounds = draw.pick({}, {"angle_bound_lo": low, "angle_bound_hi": low + draw.pick(180, 360)})
    flags = {name: draw.maybe(draw.flag()) for name in ("angle_bound_on", "legacy_plus_one")}
    return {"clip_angle_thresh": draw.pick(None, -1.0, 40.0), **bounds, **flags}


@cases("GenerateProposals", "GenerateProposalsCPP")
def proposals(draw, op_type):
    images, kinds, rotated = draw.int(1, 3), draw.int(1, 3), draw.int(0, 2) == 0
    anchors, grid = boxes(draw, kinds, rotated, 24), draw.ints(2, 1, 5)
    deltas = draw.floats([images, kinds * anchors.shape[1], *grid]) * draw.pick(0.2, 1, 3)
    case = single(
        op_type,
        [distinct_scores(draw, [images, kinds, *grid]) - draw.flag(), deltas, image_info(draw, images), anchors],
        outputs=2,
        spatial_scale=draw.pick(None, 0.125, 0.3),
        pre_nms_topN=draw.pick(None, -1, draw.int(1, 30)),
        post_nms_topN=draw.pick(None, 0, draw.int(1, 10)),
        nms_thresh=draw.pick(None, draw.float(0.1, 0.8), draw.float(0.1, 0.8), 1.5),
        min_size=draw.pick(None, 0.5 if rotated else 0.0, 0.5 if rotated else 0.0, 3.0, 500.0),
        **coder_arguments(draw),
    )
    del case.inputs["in3"]
    fill = operator("GivenTensorFill", [], ["in3"], shape=anchors.shape, values=anchors)
    return case._replace(init_ops=[fill], atol=1e-3)


@cases("BBoxTransform")
def transform(draw, op_type):
    images, count, rotated = draw.int(1, 3), draw.int(0, 6), draw.flag()
    rois = boxes(draw, count, rotated)
    rois = rois if images == 1 and draw.flag() else in_images(draw, rois, images, draw.flag())
    return single(
        op_type,
        [rois, draw.floats([count, draw.int(1, 3) * (4 + rotated)]) * draw.pick(1, 3), image_info(draw, images)],
        outputs=draw.int(1, 2),
        weights=draw.maybe([10.0, 8.0, 5.0, 4.0]),
        apply_scale=draw.maybe(draw.flag()),
        rotated=rotated,
        **coder_arguments(draw),
    )._replace(atol=1e-3)


def detections(draw, op_type, rotated, soft, splits, scores_of=distinct_scores, limit=None):
    count, classes, agnostic, with_background = sum(splits), draw.int(2, 4), draw.flag(), draw.flag()
    per_row = 1 if agnostic else classes - 1 + with_background
    tensors = [scores_of(draw, [count, classes]), boxes(draw, count * per_row, rotated, 30)]
    tensors[1] = tensors[1].reshape(count, per_row * (4 + rotated))
    if draw.int(0, 4) == 0:
        tensors = [tensor[..., None, None] for tensor in tensors]
    if len(splits) > 1 or draw.flag():
        tensors.append(np.array(splits, draw.pick(np.float32, np.int32)))
    return single(
        op_type,
        tensors,
        outputs=draw.pick(3, 4, 6),
        score_thresh=draw.pick(None, -1.0, 0.4, 0.4, 2.0),
        nms=draw.pick(None, 0.0, draw.float(0.05, 0.7), draw.float(0.05, 0.7)),
        detections_per_im=limit or draw.pick(None, -1, draw.int(1, 8)),
        soft_nms_enabled=soft,
        soft_nms_method=draw.pick(None, "linear", "gaussian"),
        soft_nms_sigma=draw.maybe(draw.float(0.1, 1)),
        soft_nms_min_score_thres=draw.pick(None, 0.2),
        rotated=rotated,
        cls_agnostic_bbox_reg=agnostic,
        input_boxes_include_bg_cls=with_background,
        output_classes_include_bg_cls=draw.maybe(draw.flag()),
        legacy_plus_one=draw.maybe(draw.flag()),
    )


def rows_per_image(draw):
    return draw.ints(draw.int(1, 3), 0, 9)


@cases("BoxWithNMSLimit")
def hard(draw, op_type):
    return detections(draw, op_type, 0, 0, rows_per_image(draw))


@cases("BoxWithNMSLimit")
def soft(draw, op_type):
    return detections(draw, op_type, 0, 1, rows_per_image(draw))


@cases("BoxWithNMSLimit")
def rotated(draw, op_type):
    return detections(draw, op_type, 1, draw.flag(), rows_per_image(draw))


@cases("BoxWithNMSLimit")
def tied(draw, op_type):
    """As Int8 nets give them. Caffe2's sort is stable up to 16 elements."""

    def few_levels(draw, shape):
        return draw.integers(shape, 1, 4, np.float32) / 4

    return detections(draw, op_type, 0, draw.flag(), [draw.int(4, 16)], few_levels, limit=-1)


@cases("CollectRpnProposals", "DistributeFpnProposals", "CollectAndDistributeFpnRpnProposals")
def pyramid(draw, op_type):
    args, outputs = {}, 0
    if "Collect" in op_type:
        lowest, counts = draw.int(1, 3), draw.ints(draw.int(1, 4), 0, 6)
        tensors = [in_images(draw, boxes(draw, count), 2) for count in counts]
        tensors += [draw.integers([count], 0, 9, np.float32) for count in counts]
        args.update(rpn_min_level=lowest, rpn_max_level=lowest + len(counts) - 1)
        args["rpn_post_nms_topN"], outputs = draw.pick(None, 0, draw.int(1, 10)), 1
    else:
        rois = boxes(draw, draw.int(0, 12))
        tensors = [draw.pick(rois, in_images(draw, rois, 2))]
    if "Distribute" in op_type:
        lowest, levels = draw.int(1, 3), draw.int(1, 4)
        args.update(roi_min_level=lowest, roi_max_level=lowest + levels - 1, legacy_plus_one=draw.maybe(draw.flag()))
        args.update(roi_canonical_scale=draw.pick(None, 20, 45), roi_canonical_level=draw.maybe(3))
        outputs += levels + 1
    return single(op_type, tensors, outputs, **args)


@cases("HeatmapMaxKeypoint")
def keypoints(draw, op_type):
    count, size = draw.int(0, 3), draw.int(2, 6)
    heatmaps = draw.floats([count, draw.int(1, 3), size, size]) * draw.pick(1, 1, 1, 1e-3)
    case = single(op_type, [heatmaps, boxes(draw, count)], should_output_softmax=draw.maybe(draw.flag()))
    return case._replace(atol=1e-3)
