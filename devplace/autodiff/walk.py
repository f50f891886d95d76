"""The reverse walk."""

from collections.abc import Collection, Iterable, Sequence
from inspect import signature

import onnx_ir as ir

from devplace.autodiff.accelerated import FORMS
from devplace.autodiff.reach import between, rule_of
from devplace.autodiff.rules.common import combine, is_for_accelerator
from devplace.errors import GraphError
from devplace.graph import Builder, Value, inference
from devplace.graph.builder import OPSET
from devplace.graph.derivatives import Gradients, Step
from devplace.graph.nodes import attributes_of, describe, lineage, operator_of, values_read

Totals = dict[ir.Value, Value]


def backpropagate(
    g: Builder,
    seeds: Iterable[tuple[Value, Value]],
    variables: Iterable[Value],
    *,
    leaves: Collection[ir.Value] = (),
    deferred: Collection[tuple[ir.Node, int]] = (),
) -> Totals:
    """The gradients of all values between `variables` and the results in `seeds`, in the builder's current graph.

    `seeds` pairs each result with its own gradient. The walk ends at `leaves`, and the caller sees to the inputs in
    `deferred` itself. A value without a path to a result has no entry.
    """
    totals: Totals = {}
    for result, seed in seeds:
        _add(totals, result, seed)
    varying = between([variable.ir for variable in variables], totals, leaves=leaves)
    for node in reversed(list(g.graph)):
        if not any(output in totals and output in varying and output not in leaves for output in node.outputs):
            continue
        inputs = values_read(node)
        needed = [value in varying and (node, position) not in deferred for position, value in enumerate(inputs)]
        if not any(needed):
            continue
        step = Step(g, node, [totals.get(output) for output in node.outputs], needed)
        with g.annotated(lineage(node)):
            for value, gradient, is_needed in zip(inputs, _apply_rule(step, inputs), needed, strict=False):
                if is_needed and value is not None and gradient is not None:
                    _add(totals, g.wrap(value), gradient)
    return totals


def _add(totals: Totals, value: Value, gradient: Value) -> None:
    # A gradient has its value's shape. Saying so spares later rules the checks for broadcasting at run time.
    if value.known_shape is not None:
        value.g.refine(gradient, value.known_shape)
    totals[value.ir] = combine("Add", totals[value.ir], gradient) if value.ir in totals else gradient


def _require_declared(node: ir.Node, attributes: Iterable[str]) -> None:
    """In an older opset, what is now an input may have been an attribute."""
    if inference.has_schema(operator_of(node), OPSET):
        for name in set(attributes).difference(inference.attribute_types(node.op_type, OPSET)):
            raise GraphError(f"it has no attribute {name!r} in the opset that the model declares. Export it again")


def _apply_rule(step: Step, inputs: Sequence[ir.Value | None]) -> Gradients:
    node = step.node
    if (rule := rule_of(node)) is None:
        raise GraphError(
            f"there is no gradient rule for {describe(node)}. Freeze the weights before it with `freeze=`, or add a "
            "rule to devplace.autodiff.GRADIENT_RULES. In a Caffe2 net, a StopGradient behind it helps too."
        )
    try:
        arguments = (step, *(None if value is None else step.g.wrap(value) for value in inputs))
        attributes = attributes_of(node)
        _require_declared(node, attributes)
        try:
            signature(rule).bind(*arguments, **attributes)
        except TypeError as error:
            raise GraphError(f"its rule does not cover this form of the operator ({error})") from None
        form = FORMS.get(rule) if is_for_accelerator(step.g) else None
        gradients = form(*arguments, **attributes) if form else None
        return rule(*arguments, **attributes) if gradients is None else gradients
    except GraphError as error:
        raise GraphError(f"cannot differentiate {describe(node)}: {str(error).rstrip('.')}.") from None
