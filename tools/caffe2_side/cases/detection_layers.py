"""Pooling of regions, and the small layers of detection nets."""

import numpy as np

from cases import cases, single
from cases.detection import in_images
from cases.windows import in_order


def regions(draw, image_count, rotated=False, needs_index=False):
    """Regions of images 16 pixels across. Some reach outside."""
    count = draw.int(0, 4)
    origins, sizes = draw.floats([count, 2], -4, 15), draw.floats([count, 2], 0.2, 14)
    rois = np.hstack([origins, sizes, draw.floats([count, 1], -200, 200)] if rotated else [origins, origins + sizes])
    return in_images(draw, rois, image_count) if needs_index or draw.flag() else rois


def pooled_arguments(draw):
    sizes = {name: draw.pick(None, 2, 3) for name in ("pooled_h", "pooled_w")}
    return {"spatial_scale": draw.pick(None, 0.5, 0.3), **sizes}


def aligned_arguments(draw):
    ratio = draw.pick(None, 0, 1, 2, 3)
    return {"sampling_ratio": ratio, "aligned": draw.maybe(draw.flag()), **pooled_arguments(draw)}


@cases("RoIAlign", "RoIAlignRotated")
def align(draw, op_type):
    x, order = draw.floats([*draw.ints(2, 1, 2), *draw.ints(2, 1, 8)]), draw.pick(None, "NCHW", "NHWC")
    rois = regions(draw, len(x), rotated=op_type == "RoIAlignRotated")
    return single(op_type, [in_order(order, x), rois], order=order, **aligned_arguments(draw))


@cases("RoIPool")
def max_pool(draw, op_type):
    x, is_test = draw.integers([*draw.ints(2, 1, 2), *draw.ints(2, 1, 8)], -5, 5, np.float32), draw.flag()
    rois = regions(draw, len(x), needs_index=True)
    return single(op_type, [x, draw.pick(rois, rois.round())], 2 - is_test, is_test=is_test, **pooled_arguments(draw))


@cases("AffineChannel")
def affine(draw, op_type):
    x, order = draw.floats(draw.shape(2, 5, 3)), draw.pick(None, "NCHW", "NHWC")
    factors = list(draw.floats([2, x.shape[1]]))
    return single(op_type, [in_order(order, x), *factors], order=order, is_learnable=draw.maybe(1))


@cases("AliasWithName")
def alias(draw, op_type):
    case = single(op_type, [draw.array(draw.shape(), draw.any_type())], is_backward=draw.maybe(1))
    # `name` as a keyword would name the operator.
    case.ops[0].arg.add(name="name", s=b"boxes")
    return case


@cases("BatchPermutation")
def permutation(draw, op_type):
    x = draw.floats([draw.int(0, 5), *draw.shape(1, 3, 3)])
    return single(op_type, [x, draw.rng.permutation(len(x)).astype(np.int32)])


@cases("UpsampleNearest")
def upsample(draw, op_type):
    return single(op_type, [draw.floats(draw.shape(3, 4, 3))], scale=draw.pick(None, 1, 3))
