"""The table of rules, and the steps that several rules share."""

import numpy as np

from devplace.errors import GraphError
from devplace.graph import Value, metadata
from devplace.graph.derivatives import Rule, Step
from devplace.registry import Registry

GRADIENT_RULES: Registry[Rule] = Registry("gradient rule", "devplace.gradient_rules")
"""By operator type. One of another domain is named `domain.Type`."""

rule = GRADIENT_RULES.register


def sum_to_shape(gradient: Value, x: Value) -> Value:
    """Undo broadcasting: sum `gradient` over the axes along which `x` was repeated."""
    if gradient.known_shape is None or x.known_shape is None:
        return _sum_to_shape_at_run_time(gradient, x)
    added = gradient.rank - x.rank
    pairs = list(zip(x.shape, gradient.shape[added:], strict=True))
    if any(isinstance(own, str) and own != full for own, full in pairs):
        return _sum_to_shape_at_run_time(gradient, x)
    stretched = [added + axis for axis, (own, full) in enumerate(pairs) if own == 1 and full != 1]
    if not stretched:
        return gradient.sum(range(added))
    return gradient.sum([*range(added), *stretched], keepdims=True).squeeze(*range(added))


def _sum_to_shape_at_run_time(gradient: Value, x: Value) -> Value:
    """A free size may turn out to be 1."""
    g = x.g
    shape = g.op("Shape", x)
    added = g.op("Shape", g.op("Shape", gradient)) - g.op("Shape", shape)
    aligned = g.concat([g.full(added, 1, np.int64), shape])
    axes = g.op("NonZero", aligned.equal(1)).ravel()
    return g.op("ReduceSum", gradient, axes, noop_with_empty_axes=1).reshape_like(x)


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
    return x.g.full(x.g.op("Shape", x), fill, x.dtype)


def masked(gradient: Value, condition: Value) -> Value:
    """Zero where the condition fails. ONNX Runtime's Where is several times slower than this."""
    return gradient * condition.cast(gradient.dtype)


def count(x: Value, axes: list[int]) -> Value:
    """How many elements `x` has along these axes, in its own type."""
    total = x.g.sizes([x.dim(axis) for axis in axes]).reduce("Prod")
    return total.cast(x.dtype)


def constant_integers(value: Value, what: str) -> list[int]:
    if value.constant is None:
        raise GraphError(f"its {what} are only known at run time. Make them constant")
    return [int(item) for item in value.constant.reshape(-1)]


def shares_ties(step: Step) -> bool:
    """Whether equal maxima divide a gradient. In a converted net each gets all of it, as where the net came from."""
    return step.g.model.producer_name != "devplace" or metadata.SOURCE_TYPE not in step.node.metadata_props


def spread_over_extremes(step: Step, is_extreme: Value, dy: Value, axes: list[int]) -> Value:
    """`dy`, whose `axes` have size 1, handed to the elements that were the maximum or minimum along them."""
    mask = is_extreme.cast(dy.dtype)
    return mask * (dy / mask.sum(axes, keepdims=True) if shares_ties(step) else dy)
