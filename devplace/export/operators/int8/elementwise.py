"""Int8 sums and activations."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from devplace.export.context import OpContext, Quantized
from devplace.export.operators.int8.rounding import round_once
from devplace.export.operators.int8.scales import HIGHEST, Int8Target, at_least, is_qdq, real_values, rearranged
from devplace.export.rules import rule
from devplace.graph import Value
from devplace.tensors import Array

_SUM_FACTOR_BITS = 22
_PROBABILITY_STEPS = 256


@rule("Int8Add", "Int8AddRelu", "Int8Sum", "Int8SumRelu")
def add(op: OpContext, a: Quantized, b: Quantized) -> Quantized:
    target = Int8Target.of(op)
    op.g.refine(a.integers, [size if isinstance(size, int) else None for size in b.integers.shape])

    def combine(a: Quantized, b: Quantized) -> Value:
        if is_qdq(op):
            return target.quantize(real_values(a) + real_values(b))
        ratios = [float(np.float32(x.scale) / np.float32(target.scale)) for x in (a, b)]
        last_bit = 2.0 ** (math.frexp(max(ratios))[1] - _SUM_FACTOR_BITS)
        first, second = (round(ratio / last_bit) * last_bit for ratio in ratios)
        steps = a.integers.cast(np.float64) * first + b.integers.cast(np.float64) * second
        return round_once(steps - (a.zero_point * first + b.zero_point * second), target)

    return target.holding(_between_convolutions(combine, a, b))


@rule("Int8Relu")
def relu(op: OpContext, x: Quantized) -> Quantized:
    return rearranged(op, x, at_least(x.integers, x.zero_point))


@rule("Int8LeakyRelu")
def leaky_relu(op: OpContext, x: Quantized, *, alpha: float = 0.01) -> Quantized:
    target = Int8Target.of(op)
    if is_qdq(op):
        return target.holding(target.quantize(op.g.op("LeakyRelu", real_values(x), alpha=alpha)))
    steps = _levels(x) * (np.float32(x.scale) / np.float32(target.scale))
    return _look_up(x, np.where(steps < 0, steps * np.float32(alpha), steps), target)


@rule("Int8Sigmoid")
def sigmoid(op: OpContext, x: Quantized) -> Quantized:
    target = _probability_target(op)
    if is_qdq(op):
        return target.holding(target.quantize(op.g.op("Sigmoid", real_values(x))))
    with np.errstate(over="ignore"):
        odds = np.exp(-_levels(x) * np.float32(x.scale), dtype=np.float64).astype(np.float32)
    return _look_up(x, _PROBABILITY_STEPS / (1 + odds), target)


@rule("Int8Softmax", note="is exact in the qdq form too")
def softmax(op: OpContext, x: Quantized, *, axis: int = 1) -> Quantized:
    g, target, rows = op.g, _probability_target(op), x.integers.flatten()
    if axis % max(x.integers.rank, 2) != 1:
        op.warn("its axis is ignored, as Caffe2 ignores it: each sample has one softmax.")
    # Whole-number exponentials, as large as a row's sum and QNNPACK's 32 bits allow.
    unit = g.op("Min", (2.0**32 - 1) / g.scalar(rows.dim(1), np.float64), 2.0**23 - 1)
    table = g.op("Round", unit * np.exp(-np.arange(HIGHEST + 1) * float(np.float32(x.scale))))
    levels = rows.cast(np.int32)
    powers = table.gather(levels.reduce("Max", [1], keepdims=True) - levels)
    total = powers.sum([1], keepdims=True)
    steps = (powers * _PROBABILITY_STEPS + g.op("Floor", total * 0.5)) / total
    return target.holding(g.op("Min", steps, HIGHEST).cast(np.uint8).reshape_like(x.integers))


def _between_convolutions(combine: Callable[..., Value], *inputs: Quantized) -> Value:
    """Images are combined with their channels first, so that the transposes around them cancel."""
    if inputs[0].integers.rank != 4:
        return combine(*inputs)
    return combine(*(replace(x, integers=x.integers.move_axis(-1, 1)) for x in inputs)).move_axis(1, -1)


def _probability_target(op: OpContext) -> Int8Target:
    target = Int8Target.of(op)
    if (target.scale, target.zero_point) != (1 / _PROBABILITY_STEPS, 0):
        raise op.error("Caffe2 needs its Y_scale to be 1/256 and its Y_zero_point 0. Correct the net.")
    return target


def _levels(x: Quantized) -> Array:
    return np.arange(HIGHEST + 1, dtype=np.float32) - np.float32(x.zero_point)


def _look_up(x: Quantized, steps: Array, target: Int8Target) -> Quantized:
    table = np.clip(np.rint(steps) + target.zero_point, 0, HIGHEST).astype(np.uint8)
    return target.holding(x.integers.g.constant(table).gather(x.integers.cast(np.int32)))
