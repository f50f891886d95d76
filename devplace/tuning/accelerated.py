"""Batch norm for accelerators, in few kernels and with one saved copy of the batch.

ONNX Runtime's CUDA provider refuses BatchNormalization in training mode from opset 14 on. So the moments are computed
apart, and the inference operator, which is one pass of cuDNN, serves as the affine map of each channel in both ways.
"""

import numpy as np

from devplace.graph import Value, metadata
from devplace.graph.derivatives import Gradients, Step, attach_rule


def suits_cudnn(x: Value) -> bool:
    """Its batch norm takes up to three spatial axes. With none, there may be more rows than it can launch."""
    return x.dtype == np.float32 and x.known_shape is not None and 3 <= x.rank <= 5 and isinstance(x.shape[1], int)


def batch_norm(x: Value, scale: Value, bias: Value, epsilon: float) -> tuple[Value, Value, Value]:
    """The result, the mean and the unbiased variance."""
    g, count = x.g, _count(x)
    with g.annotated({metadata.FULL_PRECISION: "1"}):
        mean = _over_batch(_by_plane(x, "Sum"), 1 / count)
        centred = x - _stopped(mean).with_rank(x.rank - 1)
        variance = _over_batch(_by_plane(centred, "SumSquare"), 1 / count)
        y = _affine(centred, scale.cast(x.dtype), bias.cast(x.dtype), _stopped(variance), epsilon)
        return attach_rule(y, _gradient), mean, variance * (count / g.op("Max", count - 1, 1))


def _gradient(
    step: Step, centred: Value, scale: Value, bias: Value, zeros: Value, variance: Value, *, epsilon: float
) -> Gradients:
    """The first is that of the input itself, with the ways through its mean and its variance."""
    g, dy, share = step.g, step.dy, 1 / _count(centred)
    with g.annotated({metadata.FULL_PRECISION: "1"}):
        one = g.constant(1, dy.dtype)
        of_bias = _over_batch(_by_plane(dy, "Sum"), one)
        products = _over_batch(_by_plane(dy * centred, "Sum"), one).unsqueeze(0, 2)
        of_scale = _affine(products, zeros + 1, zeros, variance, epsilon).ravel()
        explained = _affine(centred, of_scale * share, of_bias * share, variance, epsilon)
        return [_affine(dy - explained, scale, zeros, variance, epsilon), of_scale, of_bias]


def _affine(x: Value, scale: Value, bias: Value, variance: Value, epsilon: float) -> Value:
    """`x * scale / sqrt(variance + epsilon) + bias`, for each channel."""
    zeros = x.g.constant(np.zeros(int(x.shape[1]), x.dtype))
    return x.g.op("BatchNormalization", x, scale, bias, zeros, variance, epsilon=epsilon)


def _by_plane(x: Value, how: str) -> Value:
    """ONNX Runtime has fast kernels for trailing axes, and leaves a sum that keeps only the channels to a slow one."""
    return x.reduce(how, range(2, x.rank))


def _over_batch(planes: Value, weight: Value) -> Value:
    """As a product, which also scales, and adds in a fixed order."""
    return (weight.expand([1, planes.dim(0)]) @ planes).ravel()


def _count(x: Value) -> Value:
    return x.g.scalar(x.dim(0) * x.size(2), x.dtype)


def _stopped(x: Value) -> Value:
    with x.g.annotated({metadata.STOP_GRADIENT: "1"}):
        return x.g.op("Identity", x)
