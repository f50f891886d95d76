"""The table of rules, and the steps that several rules share."""

from collections.abc import Callable, Iterator

import numpy as np

from devplace.errors import GraphError
from devplace.graph import Builder, Size, Value
from devplace.graph.derivatives import Rule, Step, may_be_infinite, shares_ties
from devplace.registry import Registry

FOR_ACCELERATOR = "devplace.for_accelerator"
"""The key, in a model's `meta`, of whether its gradients take the forms that suit a GPU."""


class GradientRules(Registry[Rule]):
    """A user's rule takes the place of our own, so that a program goes on working when we add the rule that it has."""

    def __init__(self) -> None:
        super().__init__("gradient rule", "devplace.gradient_rules")
        self.built_in: Registry[Rule] = Registry("gradient rule")

    def get(self, name: str) -> Rule | None:
        return super().get(name) or self.built_in.get(name)

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in self.built_in

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*super().__iter__(), *self.built_in}))


GRADIENT_RULES = GradientRules()
"""By operator type. One of another domain is named `domain.Type`."""

rule = GRADIENT_RULES.built_in.register


def is_for_accelerator(g: Builder) -> bool:
    return bool(g.model.meta.get(FOR_ACCELERATOR))


def sum_to_shape(gradient: Value, x: Value) -> Value:
    """Undo broadcasting.

    Args:
        gradient: The gradient of a result in which `x` was repeated along some axes.
        x: The value that was broadcast.

    Returns:
        `gradient` summed over those axes, in the shape of `x`. A dynamic size may turn out to be 1 and broadcast.
    """
    g = x.g
    if gradient.known_shape is None or x.known_shape is None:
        shape = g.op("Shape", x)
        added = g.op("Shape", g.op("Shape", gradient)) - g.op("Shape", shape)
        return _sum_where_one(gradient, g.concat([g.full(added, 1, np.int64), shape])).reshape_like(x)
    extra = gradient.rank - x.rank
    pairs = list(zip(x.shape, gradient.shape[extra:], strict=True))
    stretched = [extra + axis for axis, (own, full) in enumerate(pairs) if own == 1 and full != 1]
    if stretched:
        gradient = gradient.sum([*range(extra), *stretched], keepdims=True).squeeze(*range(extra))
    else:
        gradient = gradient.sum(range(extra))
    if any(isinstance(own, str) and own != full for own, full in pairs):
        return g.refine(_sum_where_one(gradient, g.sizes(x.dims)), x.shape)
    return gradient


def _sum_where_one(gradient: Value, shape: Value) -> Value:
    axes = shape.g.op("NonZero", shape.equal(1)).ravel()
    return shape.g.op("ReduceSum", gradient, axes, noop_with_empty_axes=1)


def combine(op_type: str, a: Value, b: Value) -> Value:
    """An elementwise node that broadcasts a repeated operand itself, which saves writing that operand out."""
    return a.g.op(op_type, compact(a, b), b) if compact(b, a) is b else a.g.op(op_type, a, compact(b, a))


def compact(value: Value, partner: Value) -> Value:
    """What `value` is an expansion of, if broadcasting with `partner` restores its shape; else `value`."""
    node = value.ir.producer()
    if node is None or node.op_type != "Expand" or node.inputs[0] is None:
        return value
    is_restored = value.known_shape is not None and value.known_shape == partner.known_shape
    return value.g.wrap(node.inputs[0]) if is_restored else value


def expand_like(value: Value, x: Value) -> Value:
    return x.g.op("Expand", value, x.g.op("Shape", x)) if x.known_shape is None else value.expand(x.dims)


def filled_like(x: Value, fill: float) -> Value:
    return x.g.full(x.g.op("Shape", x) if x.known_shape is None else x.dims, fill, x.dtype)


def masked(gradient: Value, condition: Value) -> Value:
    """Zero where the condition fails. Where is one kernel on a GPU, but several times slower on the CPU."""
    g = gradient.g
    return g.where(condition, gradient, 0) if is_for_accelerator(g) else gradient * condition.cast(gradient.dtype)


def gated(step: Step, gradient: Value, condition: Value) -> Value:
    """`masked`, also where the gradient of the node's output is infinite, as in `sqrt(relu(x))`."""
    return (
        step.g.where(condition, gradient, 0) if may_be_infinite(step.node.outputs[0]) else masked(gradient, condition)
    )


def zeros_to_ones(x: Value) -> Value:
    return x + x.equal(0).cast(x.dtype)


def count(x: Value, axes: list[int]) -> Value:
    """How many elements `x` has along these axes, in its own type."""
    total: Size = 1
    for axis in axes:
        total = x.dim(axis) * total
    return x.g.scalar(total).cast(x.dtype)


def constant_integers(value: Value, what: str) -> list[int]:
    if value.constant is None:
        raise GraphError(f"its {what} are only known at run time. Make them constant")
    return [int(item) for item in value.constant.reshape(-1)]


def spread_over_extremes(step: Step, is_extreme: Value, dy: Value, total: Callable[[Value], Value]) -> Value:
    """`dy` handed to the elements that were the maximum or minimum of those that `total` would add up."""
    mask = is_extreme.cast(dy.dtype)
    return mask * (dy / total(mask) if shares_ties(step) else dy)
