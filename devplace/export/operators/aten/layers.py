"""PyTorch's layers."""

from collections.abc import Sequence

import numpy as np

from devplace.export.context import OpContext
from devplace.export.operators.aten.calls import aten, called
from devplace.export.operators.common.layout import per_channel
from devplace.export.operators.common.segments import combine_segments, per_row, segment_ids
from devplace.export.operators.normalization import normalize_groups
from devplace.graph import Value

_SUM, _MEAN, _MAX = range(3)
_SAMPLING_MODES = ("linear", "nearest", "cubic")
_PADDING_MODES = ("zeros", "border", "reflection")


@aten("layer_norm", ignores=["cudnn_enable"])
def layer_norm(op: OpContext, x: Value, *affine: Value, normalized_shape: Sequence[int], eps: float = 1e-5) -> Value:
    parameters = affine or [op.g.full(normalized_shape, 1, x.dtype)]
    return op.g.op("LayerNormalization", x, *parameters, axis=x.rank - len(normalized_shape), epsilon=eps)


@aten("group_norm", ignores=["cudnn_enabled"])
def group_norm(
    op: OpContext,
    x: Value,
    scale: Value | None = None,
    bias: Value | None = None,
    *,
    num_groups: int,
    eps: float = 1e-5,
) -> Value:
    y = normalize_groups(x, num_groups, eps)
    y = y if scale is None else y * per_channel(scale, x, 1)
    return y if bias is None else y + per_channel(bias, x, 1)


@aten("_weight_norm")
def weight_norm(op: OpContext, direction: Value, length: Value, *, dim: int = 0) -> Value:
    others = [axis for axis in range(direction.rank) if dim == -1 or axis != direction.axis(dim)]
    return direction * (length / direction.reduce("L2", others, keepdims=True))


@aten("cosine_similarity")
def cosine_similarity(op: OpContext, a: Value, b: Value, *, dim: int = 1, eps: float = 1e-8) -> Value:
    a, b = a.expand(b.dims), b.expand(a.dims)
    squares = (a * a).sum([dim]) * (b * b).sum([dim])
    return (a * b).sum([dim]) / op.g.op("Sqrt", op.g.op("Max", squares, eps * eps))


@aten("softmax", "log_softmax")
def softmax(op: OpContext, x: Value, *, dim: int) -> Value:
    return op.g.op("Softmax" if called(op) == "softmax" else "LogSoftmax", x, axis=dim)


@aten("matmul", "mm", "bmm")
def matrix_product(op: OpContext, a: Value, b: Value) -> Value:
    return a @ b


@aten("conv_tbc")
def time_first_convolution(op: OpContext, x: Value, w: Value, b: Value, *, pad: int = 0) -> Value:
    y = op.g.op("Conv", x.transpose(1, 2, 0), w.transpose(), b, pads=[pad, pad])
    return op.g.refine(y, [None] * 3).transpose(2, 0, 1)


@aten("embedding", ignores=["padding_idx", "scale_grad_by_freq", "sparse"])
def embedding(op: OpContext, table: Value, indices: Value) -> Value:
    return table.gather(indices)


@aten("embedding_bag", ignores=["scale_grad_by_freq", "sparse"])
def embedding_bag(
    op: OpContext,
    table: Value,
    indices: Value,
    offsets: Value,
    weights: Value | None = None,
    *,
    mode: int = _SUM,
    include_last_offset: bool = False,
) -> Value:
    g, bounds = op.g, offsets.cast(np.int64)
    bounds = bounds if include_last_offset else g.concat([bounds, g.sizes([indices.dim(0)])])
    lengths = bounds.slice(0, 1) - bounds.slice(0, 0, -1)
    rows, bags = table.gather(indices), segment_ids(lengths, indices.dim(0))
    if mode == _MAX:
        return g.where(lengths.unsqueeze(1) > 0, combine_segments(rows, bags, lengths.dim(0), "max", -np.inf), 0)
    sums = combine_segments(rows if weights is None else rows * weights.unsqueeze(1), bags, lengths.dim(0))
    return per_row(sums, lengths) if mode == _MEAN else sums


@aten("adaptive_avg_pool2d")
def adaptive_average(op: OpContext, x: Value, *, output_size: Sequence[int]) -> Value:
    """Each axis is averaged by a matrix, whose rows are windows that may overlap."""
    g = op.g
    for count in reversed(output_size):
        size, bins = g.scalar(x.dim(-1)), g.range(count)
        places = g.range(x.dim(-1)).unsqueeze(1)
        windows = ((places >= bins * size // count) & (places * count < (bins + 1) * size)).cast(x.dtype)
        x = (x @ (windows / windows.sum([0]))).move_axis(-1, -2)
    return x


@aten("upsample_bilinear2d")
def bilinear(op: OpContext, x: Value, *, output_size: Sequence[int], align_corners: bool) -> Value:
    sizes = op.g.sizes([*x.dims[:2], *output_size])
    mode = "align_corners" if align_corners else "half_pixel"
    y = op.g.op("Resize", x, None, None, sizes, mode="linear", coordinate_transformation_mode=mode)
    return op.g.refine(y, [*x.shape[:2], *output_size])


@aten("grid_sampler")
def sample_grid(
    op: OpContext, x: Value, grid: Value, *, interpolation_mode: int, padding_mode: int, align_corners: bool = True
) -> Value:
    """Before PyTorch 1.3 there was no `align_corners`, and corners were aligned."""
    mode, padding = _SAMPLING_MODES[interpolation_mode], _PADDING_MODES[padding_mode]
    return op.g.op("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=align_corners)


@aten("pixel_shuffle")
def pixel_shuffle(op: OpContext, x: Value, *, upscale_factor: int) -> Value:
    return op.g.op("DepthToSpace", x, blocksize=upscale_factor, mode="CRD")
