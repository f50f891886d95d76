"""Reductions along axes."""

from typing import Any

from devplace.autodiff.rules.common import constant_integers, count, expand_like, rule, spread_over_extremes
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step


class _Reduced:
    """A reduction's axes, and its output and that output's gradient in shapes that broadcast against the input."""

    def __init__(self, step: Step, x: Value, axes: Value | None, keepdims: int = 1, noop_with_empty_axes: int = 0):
        chosen = [] if axes is None else constant_integers(axes, "axes")
        self.axes = sorted({*map(x.axis, chosen)}) if chosen or noop_with_empty_axes else list(range(x.rank))
        are_leading = self.axes == list(range(len(self.axes)))
        restored = () if keepdims or are_leading else self.axes
        self.y, self.dy = step.y.unsqueeze(*restored), step.dy.unsqueeze(*restored)


@rule("ReduceSum")
def reduce_sum(step: Step, x: Value, axes: Value | None = None, *, keepdims: int = 1, **settings: Any) -> Gradients:
    if keepdims or axes is None:
        return [expand_like(step.dy, x)]
    return [expand_like(_Reduced(step, x, axes, keepdims, **settings).dy, x)]


@rule("ReduceMean")
def reduce_mean(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    return [expand_like(reduced.dy / count(x, reduced.axes), x)]


@rule("ReduceMax", "ReduceMin")
def reduce_extreme(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    return [spread_over_extremes(step, x.equal(reduced.y), reduced.dy, reduced.axes)]


@rule("ReduceSumSquare")
def reduce_sum_square(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    return [x * (_Reduced(step, x, axes, **settings).dy * 2)]


@rule("ReduceL1")
def reduce_l1(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    return [step.g.op("Sign", x) * _Reduced(step, x, axes, **settings).dy]


@rule("ReduceL2")
def reduce_l2(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    return [x * (reduced.dy / _zeros_to_ones(reduced.y))]


@rule("ReduceLogSum")
def reduce_log_sum(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    return [expand_like(reduced.dy * step.g.op("Exp", -reduced.y), x)]


@rule("ReduceLogSumExp")
def reduce_log_sum_exp(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    return [reduced.dy * step.g.op("Exp", x - reduced.y)]


@rule("ReduceProd")
def reduce_product(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    nonzero, is_zero = _zeros_to_ones(x), x.equal(0).cast(x.dtype)
    no_other_is_zero = is_zero.sum(reduced.axes, keepdims=True).equal(is_zero).cast(x.dtype)
    return [reduced.dy * no_other_is_zero * nonzero.reduce("Prod", reduced.axes, keepdims=True) / nonzero]


@rule("CumSum")
def cumulative_sum(step: Step, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Gradients:
    return [step.g.op("CumSum", step.dy, axis, exclusive=exclusive, reverse=1 - reverse)]


@rule("LpNormalization")
def lp_normalization(step: Step, x: Value, *, axis: int = -1, p: int = 2) -> Gradients:
    norm = _zeros_to_ones(x.reduce(f"L{p}", [axis], keepdims=True))
    norm_slope = step.y if p == 2 else step.g.op("Sign", x)
    return [(step.dy - norm_slope * (step.dy * step.y).sum([axis], keepdims=True)) / norm]


def _zeros_to_ones(x: Value) -> Value:
    return x + x.equal(0).cast(x.dtype)
