"""Proving from a graph that its rows are independent, so that calls can be joined along the first axis.

The walk follows the batch axis from the inputs to the outputs. Whatever it cannot prove counts as mixing the rows.
"""

import contextlib

import onnx_ir as ir

from devplace.graph.pins import source_operator
from devplace.graph.row_rules import RULES
from devplace.graph.row_tracking import Rows, Unproved, follow_sizes, infer_shapes

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
)


def row_dependence(model: ir.Model) -> str:
    """Why calls cannot be joined, or the empty string if they can. Fills in the model's shapes where it needs them."""
    graph = model.graph
    inputs = [value for value in graph.inputs if value.name not in graph.initializers]
    if not inputs:
        return "it has no input"
    for value in inputs:
        if not isinstance(value.type, ir.TensorType) or not value.shape or not value.shape.dims:
            return f"the input {value.name!r} has no batch axis"
        if isinstance(value.shape[0], int) and value.shape[0] >= 0:
            return f"the input {value.name!r} has a fixed batch of {value.shape[0]}"
    for node in graph:
        has_graphs = any(attribute.type == ir.AttributeType.GRAPH for attribute in node.attributes.values())
        if node.domain not in ("", "ai.onnx") or has_graphs or draws_random_numbers(node):
            return _blame(node)
    if any(value.shape is None for node in graph for value in node.outputs if value.name):
        infer_shapes(model)
    rows = Rows(model.opset_imports.get("", 0), dict.fromkeys(inputs, 0))
    for node in graph:
        if any(value in rows.axes or value in rows.sizes for value in node.inputs):
            try:
                _follow(rows, node)
            except (Unproved, IndexError, TypeError, ValueError):  # A malformed node is ONNX Runtime's to report.
                return _blame(node)
    for value in graph.outputs:
        if rows.axes.get(value) != 0:
            return f"the output {value.name!r} does not have one row for each row of the input"
    return ""


def draws_random_numbers(node: ir.Node) -> bool:
    if node.op_type == "Dropout" and len(node.inputs) > 2 and (training := node.inputs[2]) is not None:
        flag = ir.convenience.get_const_tensor(training)
        return flag is None or bool(flag.numpy())
    return node.op_type in RANDOM_OPERATORS


def _follow(rows: Rows, node: ir.Node) -> None:
    if all(rows.is_fixed(value) for value in node.inputs):
        # It cannot mix rows, but may pass on sizes that a later Reshape needs to have known.
        with contextlib.suppress(Unproved):
            follow_sizes(rows, node)
    elif not follow_sizes(rows, node):
        if (rule := RULES.get(node.op_type)) is None:
            raise Unproved
        rows.axes.update(dict.fromkeys(node.outputs, rule(rows, node)))


def _blame(node: ir.Node) -> str:
    op_type, name = source_operator(node)
    return f"the operator {op_type} {name!r} may mix rows"
