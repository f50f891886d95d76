"""Normalization layers."""

from collections.abc import Sequence

from devplace.autodiff.rules.common import count, filled_like, rule, sum_to_shape
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step


@rule("BatchNormalization")
def batch_normalization(
    step: Step,
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Gradients:
    (dy, of_mean, of_variance), axes = _of_three_outputs(step), _all_but_channels(x)
    if training_mode:
        normal, dx = _standardize(x, dy * scale.with_rank(x.rank - 1), axes, epsilon)
        share = (1 - momentum) / count(x, axes)
        if of_mean is not None:
            dx = dx + (of_mean * share).with_rank(x.rank - 1)
        if of_variance is not None:
            dx = dx + (of_variance * share * 2).with_rank(x.rank - 1) * (x - x.reduce("Mean", axes, keepdims=True))
        of_running = [None if gradient is None else gradient * momentum for gradient in (of_mean, of_variance)]
        return [dx, (dy * normal).sum(axes), dy.sum(axes), *of_running]
    inverse = 1 / step.g.op("Sqrt", variance.cast(x.dtype) + epsilon)
    slope = scale.cast(x.dtype) * inverse
    of_bias = dy.sum(axes)
    of_scale = (dy * (x - mean.cast(x.dtype).with_rank(x.rank - 1))).sum(axes) * inverse
    return [
        dy * slope.with_rank(x.rank - 1),
        of_scale.cast(scale.dtype),
        of_bias.cast(bias.dtype),
        (-of_bias * slope).cast(mean.dtype),
        (of_scale * slope * inverse * -0.5).cast(variance.dtype),
    ]


@rule("InstanceNormalization")
def instance_normalization(step: Step, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Gradients:
    dy, axes = step.dy, _all_but_channels(x)
    normal, dx = _standardize(x, dy * scale.with_rank(x.rank - 1), range(2, x.rank), epsilon)
    return [dx, (dy * normal).sum(axes), dy.sum(axes)]


@rule("GroupNormalization")
def group_normalization(
    step: Step, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Gradients:
    dy, axes = step.dy, _all_but_channels(x)
    groups = [x.dim(0), num_groups, x.size(1) // num_groups]
    normal, dx = _standardize(x.reshape(groups), (dy * scale.with_rank(x.rank - 1)).reshape(groups), [2], epsilon)
    return [dx.reshape_like(x), (dy * normal.reshape_like(x)).sum(axes), dy.sum(axes)]


@rule("LayerNormalization")
def layer_normalization(
    step: Step,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Gradients:
    (dy, of_mean, of_inverse), axes = _of_three_outputs(step), list(range(axis, 0 if axis < 0 else x.rank))
    normal, dx = _standardize(x, dy * scale, axes, epsilon)
    if of_mean is not None:
        dx = dx + of_mean.cast(x.dtype) / count(x, axes)
    if of_inverse is not None:
        inverse = step.g.wrap(step.node.outputs[2])
        dx = dx - normal * ((of_inverse * inverse * inverse).cast(x.dtype) / count(x, axes))
    return [dx, sum_to_shape(dy * normal, scale), None if bias is None else sum_to_shape(dy, bias)]


@rule("LRN")
def local_response_normalization(
    step: Step, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Gradients:
    before, after = (size - 1) // 2, size // 2
    base = _sum_neighbouring_channels(x * x, before, after) * (alpha / size) + bias
    through_base = _sum_neighbouring_channels(step.dy * step.y / base, after, before)
    direct = step.dy * step.g.op("Pow", base, step.g.constant(-beta, x.dtype))
    return [direct - x * through_base * (2 * alpha * beta / size)]


def _standardize(x: Value, of_normal: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value]:
    """`x` with mean 0 and variance 1 along `axes`, and the gradient of `x` given that of this result."""

    def mean(value: Value) -> Value:
        return value.reduce("Mean", axes, keepdims=True)

    centred = x - mean(x)
    inverse = 1 / x.g.op("Sqrt", mean(centred * centred) + epsilon)
    normal = centred * inverse
    return normal, (of_normal - mean(of_normal) - normal * mean(of_normal * normal)) * inverse


def _of_three_outputs(step: Step) -> tuple[Value, Value | None, Value | None]:
    """The gradients of the result and of the two statistics behind it."""
    dy, first, second, *_ = [*step.gradients, None, None]
    return filled_like(step.y, 0) if dy is None else dy, first, second


def _all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


def _sum_neighbouring_channels(x: Value, before: int, after: int) -> Value:
    padded = x.g.op("Pad", x, [before, after], None, [1])
    return x.g.op("Sum", *(padded.slice(1, shift, x.dim(1) + shift) for shift in range(before + after + 1)))
