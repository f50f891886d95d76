"""Elementwise arithmetic and mathematical functions."""

import functools
import math
import operator
from typing import Any

from devplace.autodiff.rules.common import combine, compact, gated, masked, rule, sum_to_shape
from devplace.graph import Value, metadata
from devplace.graph.derivatives import Gradients, Step, shares_ties
from devplace.graph.nodes import is_quantized


@rule("Identity")
def identity(step: Step, x: Value) -> Gradients:
    if not step.node.metadata_props.get(metadata.GLOBAL_SUM):
        return [step.dy]
    # Every rank's result depends on this rank's term.
    with step.g.annotated({metadata.GLOBAL_SUM: "1"}):
        return [step.g.op("Identity", step.dy)]


@rule("Cast", "CastLike")
def cast(step: Step, x: Value, like: Value | None = None, **target: Any) -> Gradients:
    return [step.dy if is_quantized(x.ir) else step.dy.cast(x.dtype)] if step.needed[0] else []


@rule("Add", "Sum")
def add(step: Step, *terms: Value) -> Gradients:
    return [sum_to_shape(step.dy, term) if needed else None for term, needed in zip(terms, step.needed, strict=True)]


@rule("Mean")
def mean(step: Step, *terms: Value) -> Gradients:
    return [sum_to_shape(step.dy / len(terms), term) for term in terms]


@rule("Sub")
def subtract(step: Step, a: Value, b: Value) -> Gradients:
    return [sum_to_shape(step.dy, a), -sum_to_shape(step.dy, b) if step.needed[1] else None]


@rule("Mul")
def multiply(step: Step, a: Value, b: Value) -> Gradients:
    if a is b:
        return [a * (compact(step.dy, a) * 2)]
    return [
        sum_to_shape(combine("Mul", step.dy, other), factor) if needed else None
        for factor, other, needed in zip((a, b), (b, a), step.needed, strict=True)
    ]


@rule("Div")
def divide(step: Step, a: Value, b: Value) -> Gradients:
    return [sum_to_shape(step.dy / b, a), -sum_to_shape(step.dy * step.y, b) / b if step.needed[1] else None]


@rule("Mod")
def modulo(step: Step, a: Value, b: Value, *, fmod: int = 0) -> Gradients:
    return [sum_to_shape(step.dy, a), sum_to_shape(step.dy * step.g.op("Round", (step.y - a) / b), b)]


@rule("Pow")
def power(step: Step, base: Value, exponent: Value) -> Gradients:
    g, dy = step.g, step.dy
    x, p = base.cast(dy.dtype), exponent.cast(dy.dtype)
    if not step.needed[1] and p.constant is not None and p.constant.size == 1 and p.constant.item() in (2, 3):
        # ONNX Runtime's Pow is slow for most exponents, 1 among them.
        return [sum_to_shape(dy * (x if p.constant.item() == 2 else x * x) * p, base)]
    # The ones that are added keep 0 ** 0 and log(0) from making NaN out of gradients that are 0.
    lowered = p - 1 + p.equal(0).cast(dy.dtype)
    by_exponent = dy * step.y * g.op("Log", x + x.equal(0).cast(dy.dtype))
    return [sum_to_shape(dy * p * g.op("Pow", x, lowered), base), sum_to_shape(by_exponent, p).cast(exponent.dtype)]


@rule("Max", "Min")
def extreme(step: Step, *candidates: Value) -> Gradients:
    chosen, share = [candidate.equal(step.y) for candidate in candidates], step.dy
    if shares_ties(step):
        share = share / functools.reduce(operator.add, (mask.cast(share.dtype) for mask in chosen))
    return [sum_to_shape(gated(step, share, mask), x) for x, mask in zip(candidates, chosen, strict=True)]


@rule("Where")
def where(step: Step, condition: Value, chosen: Value, otherwise: Value) -> Gradients:
    g, dy = step.g, step.dy
    return [None, sum_to_shape(g.where(condition, dy, 0), chosen), sum_to_shape(g.where(condition, 0, dy), otherwise)]


@rule("Clip")
def clip(step: Step, x: Value, low: Value | None = None, high: Value | None = None) -> Gradients:
    dx, bounds = step.dy, []
    if high is not None:
        bounds.append(sum_to_shape(masked(dx, step.y >= high), high))
        dx = gated(step, dx, step.y < high)
    if low is None:
        return [dx, None, *bounds]
    return [gated(step, dx, x > low), sum_to_shape(masked(dx, x <= low), low), *bounds]


@rule("Neg")
def negate(step: Step, x: Value) -> Gradients:
    return [-step.dy]


@rule("Abs")
def absolute(step: Step, x: Value) -> Gradients:
    return [step.dy * step.g.op("Sign", x)]


@rule("Reciprocal")
def reciprocal(step: Step, x: Value) -> Gradients:
    return [-step.dy * step.y * step.y]


@rule("Sqrt")
def square_root(step: Step, x: Value) -> Gradients:
    return [_over(step.dy * 0.5, step.y, x)]


@rule("Exp")
def exponential(step: Step, x: Value) -> Gradients:
    return [step.dy * step.y]


@rule("Log")
def logarithm(step: Step, x: Value) -> Gradients:
    return [_over(step.dy, x, x)]


@rule("Erf")
def error_function(step: Step, x: Value) -> Gradients:
    return [step.dy * step.g.op("Exp", -(x * x)) * (2 / math.sqrt(math.pi))]


@rule("Sin")
def sine(step: Step, x: Value) -> Gradients:
    return [step.dy * step.g.op("Cos", x)]


@rule("Cos")
def cosine(step: Step, x: Value) -> Gradients:
    return [-step.dy * step.g.op("Sin", x)]


@rule("Tan")
def tangent(step: Step, x: Value) -> Gradients:
    return [step.dy * (step.y * step.y + 1)]


@rule("Asin")
def arcsine(step: Step, x: Value) -> Gradients:
    return [step.dy / step.g.op("Sqrt", 1 - x * x)]


@rule("Acos")
def arccosine(step: Step, x: Value) -> Gradients:
    return [-step.dy / step.g.op("Sqrt", 1 - x * x)]


@rule("Atan")
def arctangent(step: Step, x: Value) -> Gradients:
    return [step.dy / (x * x + 1)]


@rule("Sinh")
def hyperbolic_sine(step: Step, x: Value) -> Gradients:
    return [step.dy * step.g.op("Cosh", x)]


@rule("Cosh")
def hyperbolic_cosine(step: Step, x: Value) -> Gradients:
    return [step.dy * step.g.op("Sinh", x)]


@rule("Asinh")
def inverse_hyperbolic_sine(step: Step, x: Value) -> Gradients:
    return [step.dy / step.g.op("Sqrt", x * x + 1)]


@rule("Acosh")
def inverse_hyperbolic_cosine(step: Step, x: Value) -> Gradients:
    return [step.dy / step.g.op("Sqrt", x * x - 1)]


@rule("Atanh")
def inverse_hyperbolic_tangent(step: Step, x: Value) -> Gradients:
    return [step.dy / (1 - x * x)]


def _over(dy: Value, divisor: Value, x: Value) -> Value:
    """`dy / divisor`, which is never negative. An element that does not count gets 0, even where the divisor is 0."""
    node = x.ir.producer()
    epsilon = x.g.wrap(node.inputs[1]).constant if node and node.op_type == "Add" and node.inputs[1] else None
    if epsilon is not None and epsilon.size == 1 and epsilon.item() > 0:
        return dy / divisor  # The author has seen to it.
    return dy / (divisor + dy.equal(0).cast(dy.dtype))
