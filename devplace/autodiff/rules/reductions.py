"""Reductions along axes."""

import math
from typing import Any

from devplace.autodiff.rules.common import count, expand_like, rule, spread_over_extremes, zeros_to_ones
from devplace.graph import Value
from devplace.graph.derivatives import Gradients, Step


class _Reduced:
    """A reduction's axes, and its output and that output's gradient in shapes that broadcast against the input."""

    def __init__(self, step: Step, x: Value, axes: Value | None, keepdims: int = 1, noop_with_empty_axes: int = 0):
        self._x, self._axes, self._keeps_all = x, axes, noop_with_empty_axes
        self.y, self.dy = step.y, step.dy
        if axes is None or axes.constant is not None or axes.known_shape == (0,):
            chosen = [] if axes is None or axes.constant is None else axes.constant.ravel().tolist()
            self._axes = None
            self._known = None if not chosen and not noop_with_empty_axes else chosen
            if self._known and not keepdims and sorted(self._known) != list(range(len(self._known))):
                restored = self._known if x.known_shape is None else sorted({*map(x.axis, self._known)})
                self.y, self.dy = self.y.unsqueeze(*restored), self.dy.unsqueeze(*restored)
        elif not keepdims:
            self.y, self.dy = (value.reshape_like(self.over("Sum", x)) for value in (self.y, self.dy))

    def over(self, how: str, value: Value) -> Value:
        """Another reduction of a value like the input, over the same axes."""
        if self._axes is None:
            return value.reduce(how, self._known, keepdims=True)
        result = value.g.op(f"Reduce{how}", value, self._axes, noop_with_empty_axes=self._keeps_all)
        return result if value.known_shape is None else value.g.refine(result, [None] * value.rank)

    def count(self) -> Value:
        """Of the elements that make one result."""
        x = self._x
        if self._axes is None and x.known_shape is not None:
            return count(x, list(range(x.rank)) if self._known is None else sorted({*map(x.axis, self._known)}))
        return (x.g.op("Size", x) // x.g.op("Max", x.g.op("Size", self.y), 1)).cast(x.dtype)


@rule("ReduceSum")
def reduce_sum(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    return [expand_like(_Reduced(step, x, axes, **settings).dy, x)]


@rule("ReduceMean")
def reduce_mean(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    return [expand_like(reduced.dy / reduced.count(), x)]


@rule("ReduceMax", "ReduceMin")
def reduce_extreme(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    return [spread_over_extremes(step, x.equal(reduced.y), reduced.dy, lambda mask: reduced.over("Sum", mask))]


@rule("ReduceSumSquare")
def reduce_sum_square(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    return [x * (_Reduced(step, x, axes, **settings).dy * 2)]


@rule("ReduceL1")
def reduce_l1(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    return [step.g.op("Sign", x) * _Reduced(step, x, axes, **settings).dy]


@rule("ReduceL2")
def reduce_l2(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    return [x * (reduced.dy / zeros_to_ones(reduced.y))]


@rule("ReduceLogSum")
def reduce_log_sum(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    return [expand_like(reduced.dy * step.g.op("Exp", -reduced.y), x)]


@rule("ReduceLogSumExp")
def reduce_log_sum_exp(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    # Where all are -inf, their difference would be NaN.
    return [reduced.dy * step.g.op("Exp", x - step.g.where(reduced.y.equal(-math.inf), 0, reduced.y))]


@rule("ReduceProd")
def reduce_product(step: Step, x: Value, axes: Value | None = None, **settings: Any) -> Gradients:
    reduced = _Reduced(step, x, axes, **settings)
    nonzero, is_zero = zeros_to_ones(x), x.equal(0).cast(x.dtype)
    no_other_is_zero = reduced.over("Sum", is_zero).equal(is_zero).cast(x.dtype)
    return [reduced.dy * no_other_is_zero * reduced.over("Prod", nonzero) / nonzero]


@rule("CumSum")
def cumulative_sum(step: Step, x: Value, axis: Value, *, exclusive: int = 0, reverse: int = 0) -> Gradients:
    return [step.g.op("CumSum", step.dy, axis, exclusive=exclusive, reverse=1 - reverse)]


@rule("LpNormalization")
def lp_normalization(step: Step, x: Value, *, axis: int = -1, p: int = 2) -> Gradients:
    norm = zeros_to_ones(x.reduce(f"L{p}", [axis], keepdims=True))
    norm_slope = step.y if p == 2 else step.g.op("Sign", x)
    return [(step.dy - norm_slope * (step.dy * step.y).sum([axis], keepdims=True)) / norm]
