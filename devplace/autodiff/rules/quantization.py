"""Quantization. The gradient passes straight through rounding, so a quantized value has a floating-point gradient."""

from typing import Any

import ml_dtypes
import numpy as np

from devplace.autodiff.rules.common import masked, rule, sum_to_shape
from devplace.autodiff.rules.convolution import convolution
from devplace.autodiff.rules.indexing import undo_gather
from devplace.autodiff.rules.linear import matmul
from devplace.errors import GraphError
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step


@rule("QuantizeLinear")
def quantize(
    step: Step, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, **types: Any
) -> Gradients:
    """A value that was clipped gets no gradient. The scale gets that of learned step size quantization."""
    along = _Along(x, scale, axis, block_size)
    size, dtype = along.spread(scale.cast(x.dtype)), step.y.dtype
    steps = x / size
    level = steps if zero is None else steps + along.spread(zero.cast(x.dtype))
    is_whole = "int" in dtype.name
    limits_of: Any = ml_dtypes.iinfo if is_whole else ml_dtypes.finfo
    limits = limits_of(dtype)
    level = step.g.op("Round", level) if is_whole else level
    dx = masked(step.dy.cast(x.dtype), (level >= float(limits.min)) & (level <= float(limits.max))) / size
    return [dx, along.collect(-dx * steps).cast(scale.dtype) if step.needed[1] else None]


@rule("DequantizeLinear")
def dequantize(
    step: Step, x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0
) -> Gradients:
    g, along = step.g, _Along(x, scale, axis, block_size)
    of_scale = None
    if step.needed[1]:
        steps = g.op("DequantizeLinear", x, scale * 0 + 1, zero, axis=axis, block_size=block_size or None)
        of_scale = along.collect(step.dy * steps)
    return [step.dy * along.spread(scale), of_scale]


@rule("DynamicQuantizeLinear")
def quantize_dynamically(step: Step, x: Value) -> Gradients:
    g, (of_levels, of_scale, *_) = step.g, [*step.gradients, None]
    scale = g.wrap(step.node.outputs[1])
    dx = x * 0 if of_levels is None else of_levels.cast(x.dtype) / scale
    # The scale is a 255th of the range, which includes 0.
    of_range = ((dx * x).sum() / -scale + (0 if of_scale is None else of_scale)) / 255
    highest, lowest = (x.equal(g.op(how, x.reduce(how), 0)).cast(x.dtype) for how in ("Max", "Min"))
    return [dx + of_range * (highest / g.op("Max", highest.sum(), 1) - lowest / g.op("Max", lowest.sum(), 1))]


@rule("MatMulInteger")
def integer_product(
    step: Step, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Gradients:
    left, right = _centred(step, a, a_zero, 2), _centred(step, b, b_zero, 1)
    return matmul(Step(step.g, step.node, step.gradients, step.needed[:2]), left, right)


@rule("ConvInteger")
def integer_convolution(
    step: Step, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **geometry: Any
) -> Gradients:
    return convolution(step, _centred(step, x, x_zero, 1), _centred(step, w, w_zero, w.rank), **geometry)[:2]


@rule("com.microsoft.MatMulNBits")
def packed_product(
    step: Step,
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    **layout: int,
) -> Gradients:
    """The weights are unpacked at each step, and only for as long as this one product takes."""
    from devplace.graph.definitions.quantized import unpacked_weights

    if any(step.needed[1:5]):
        raise GraphError("its quantized weights and their scales have no gradient. Freeze them")
    dy, groups = step.dy, None if groups is None else _once_needed(groups, step.dy)
    dx = dy @ unpacked_weights(_once_needed(packed, dy), scales, zeros, groups, **layout)
    return [dx, None, None, None, None, None if bias is None else sum_to_shape(dy, bias)]


def _centred(step: Step, levels: Value, zero: Value | None, rank: int) -> Value:
    """A vector of zero points lies along the axis that is `rank` from the end."""
    x = _once_needed(levels, step.dy).cast(step.dy.dtype)
    return x if zero is None else x - (zero.with_rank(rank) if zero.rank == 1 else zero).cast(x.dtype)


def _once_needed(x: Value, gradient: Value) -> Value:
    """`x`, as a result of `gradient`. What is made from a constant would else be made once, and kept for good."""
    nothing = gradient.ravel().slice(0, 0, 0).cast(np.float32).sum().cast(np.int64)
    return x.gather(x.g.range(x.dim(0)) + nothing)


class _Along:
    """How a scale for the whole tensor, for each index along an axis or for each block lines up with the values."""

    def __init__(self, x: Value, scale: Value, axis: int, block_size: int) -> None:
        self._x, self._scale = x, scale
        self._axis = x.axis(axis) if block_size or (scale.rank and scale.shape != (1,)) else None
        self._blocks = x.g.range(x.dim(axis)) // block_size if block_size else None

    def spread(self, parameter: Value) -> Value:
        if self._axis is None:
            return parameter.reshape([])
        if self._blocks is None:
            return parameter.with_rank(self._x.rank - self._axis)
        return parameter.gather(self._blocks, self._axis)

    def collect(self, gradient: Value) -> Value:
        if self._axis is not None and self._blocks is not None:
            return undo_gather(gradient, self._blocks, self._axis, self._scale.dim(self._axis))
        return gradient.sum([axis for axis in range(gradient.rank) if axis != self._axis]).reshape_like(self._scale)
