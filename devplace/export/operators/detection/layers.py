"""The small layers that detection nets add to the core ones."""

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.common.layout import channel_axis, is_channels_last, per_channel
from devplace.export.operators.common.lists import places_where
from devplace.export.operators.images import nearest
from devplace.export.rules import rule
from devplace.graph import Value

CUDA_ONLY = "Caffe2 has only a CUDA kernel; tested against a formula"


def require_channels_first(op: OpContext) -> None:
    if is_channels_last(op):
        raise op.error("Caffe2 has it only in NCHW order. Put an NHWC2NCHW before it.")


@rule("AffineChannel", ignores=["is_learnable"])
def affine_channel(op: OpContext, x: Value, scale: Value, bias: Value) -> Value:
    axis = channel_axis(op, x)
    return x * per_channel(scale, x, axis) + per_channel(bias, x, axis)


@rule("AliasWithName", ignores=["name", "is_backward"])
def alias(op: OpContext, x: Value) -> Value:
    return x


@rule("BatchPermutation")
def permute_batch(op: OpContext, x: Value, indices: Value) -> Value:
    return x.gather(indices)


@rule("UpsampleNearest")
def upsample_nearest(op: OpContext, x: Value, *, scale: int = 2) -> Value:
    factors = op.g.constant([float(scale)] * 2)
    return nearest(x.unsqueeze(0), factors).squeeze(0) if x.rank == 3 else nearest(x, factors)


@rule("SpatialNarrowAs", note=CUDA_ONLY)
def narrow_as(op: OpContext, x: Value, like: Value) -> Value:
    for axis in (-2, -1):
        if isinstance(own := x.dim(axis), int) and isinstance(size := like.dim(axis), int) and own < size:
            raise op.error(f"{x.spec} is smaller than {like.spec}, which it is to be cut to. Check `inputs=`.")
    return op.g.refine(x.slice(2, 0, like.dim(-2)).slice(3, 0, like.dim(-1)), [None, None, *like.shape[-2:]])


@rule("GroupSpatialSoftmax", note=CUDA_ONLY)
def group_softmax(op: OpContext, x: Value, *, num_classes: int = 81) -> Value:
    require_channels_first(op)
    if isinstance(x.shape[1], int) and x.shape[1] % num_classes:
        raise op.error(f"the channels of {x.spec} are not groups of {num_classes} classes. Check num_classes.")
    groups = x.reshape([x.dim(0), x.dim(1) // num_classes, num_classes, x.size(2)])
    return op.g.op("Softmax", groups, axis=2).reshape_like(x)


@rule("SampleAs", note=CUDA_ONLY)
def sample_as(op: OpContext, x: Value, labels: Value) -> Value:
    return x.gather(places_where(labels.ravel() > 0))


@rule("SmoothL1Loss", note=CUDA_ONLY)
def smooth_l1_loss(
    op: OpContext, x: Value, target: Value, inner: Value, outer: Value, *, beta: float = 1.0, scale: float = 1.0
) -> Value:
    g = op.g
    error = g.op("Abs", (x.ravel() - target.ravel()) * inner.ravel())
    losses = g.where(error < beta, error * error * (0.5 / beta), error - 0.5 * beta) * outer.ravel()
    return losses.sum() * scale / g.scalar(target.dim(0), np.float32)
