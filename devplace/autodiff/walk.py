"""The reverse walk."""

from collections.abc import Sequence
from inspect import signature

import onnx_ir as ir

from devplace.autodiff.rules import GRADIENT_RULES, no_gradient
from devplace.autodiff.rules.common import combine
from devplace.errors import GraphError
from devplace.graph import Builder, Value, metadata
from devplace.graph.derivatives import Gradients, Rule, Step, attached_rule
from devplace.graph.nodes import attributes_of, describe, lineage, operator_of, values_read


def backpropagate(result: Value, seed: Value, variables: Sequence[Value]) -> Gradients:
    """The gradient of `result` by each variable; None where there is no path between them."""
    g = result.g
    varying = {variable.ir for variable in variables}
    path = []
    for node in g.model.graph:
        if not varying.isdisjoint(values_read(node)) and _rule_of(node) is not no_gradient:
            varying.update(filter(is_real, node.outputs))
            path.append(node)

    totals = {result.ir: seed}
    for node in reversed(path):
        if not any(output in totals for output in node.outputs):
            continue
        inputs = values_read(node)
        step = Step(g, node, [totals.get(output) for output in node.outputs], [value in varying for value in inputs])
        with g.annotated(lineage(node)):
            for value, gradient in zip(inputs, _apply_rule(step, inputs), strict=False):
                if value in varying and gradient is not None:
                    _take_shape(g, gradient, value)
                    totals[value] = combine("Add", totals[value], gradient) if value in totals else gradient
    return [totals.get(variable.ir) for variable in variables]


def is_real(value: ir.Value) -> bool:
    """A value of unknown type counts, so that no path is dropped in silence."""
    return value.dtype is None or value.dtype.is_floating_point()


def _rule_of(node: ir.Node) -> Rule | None:
    if node.metadata_props.get(metadata.STOP_GRADIENT):
        return no_gradient
    return attached_rule(node) or GRADIENT_RULES.get(operator_of(node))


def _apply_rule(step: Step, inputs: Sequence[ir.Value | None]) -> Gradients:
    node = step.node
    if (rule := _rule_of(node)) is None:
        raise GraphError(
            f"there is no gradient rule for {describe(node)}. Freeze the weights before it, put a StopGradient "
            "behind it, or add a rule to devplace.autodiff.GRADIENT_RULES."
        )
    try:
        arguments = (step, *(None if value is None else step.g.wrap(value) for value in inputs))
        attributes = attributes_of(node)
        try:
            signature(rule).bind(*arguments, **attributes)
        except TypeError as error:
            raise GraphError(f"its rule does not cover this form of the operator ({error})") from None
        return rule(*arguments, **attributes)
    except GraphError as error:
        raise GraphError(f"cannot differentiate {describe(node)}: {str(error).rstrip('.')}.") from None


def _take_shape(g: Builder, gradient: Value, value: ir.Value) -> None:
    """A gradient has its value's shape. Saying so spares later rules the checks for broadcasting at run time."""
    if (shape := g.wrap(value).known_shape) is not None:
        g.refine(gradient, shape)
