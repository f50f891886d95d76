"""The table of definitions, and the choice between one of ours and ONNX's own function."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from inspect import signature
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph import inference
from devplace.graph.copying import Replay
from devplace.graph.nodes import attributes_of, operator_of, values_read
from devplace.graph.value import Value
from devplace.registry import Registry

if TYPE_CHECKING:
    from devplace.graph.builder import Builder

Outputs = Sequence[Value | None] | None
"""One for each output of a node, or None to leave the node as it is."""

DEFINITIONS: Registry[Callable[..., Outputs]] = Registry("definition")
"""Each is called as `definition(*inputs, **attributes)`."""

OWN_OPSET = "devplace.opset"
"""The key, in a node's `meta`, of its opset where that is newer than its model's."""

definition = DEFINITIONS.register


def define(g: Builder, node: ir.Node) -> Outputs:
    """Build what the node computes from simpler operators. None if there is no way to."""
    own, schema = DEFINITIONS.get(operator_of(node)), _schema_with_function(g, node)
    if own is None and schema is None:
        return None
    inputs = [None if value is None else opaque(g.wrap(value)) for value in node.inputs]
    if own is None:
        return _function_body(g, node, schema, inputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    attributes = attributes_of(node)
    try:
        signature(own).bind(*inputs, **attributes)
    except TypeError as error:
        raise GraphError(f"this form of the operator is not covered ({error})") from None
    return own(*inputs, **attributes)


def has_function(operator: str, opset: int) -> bool:
    domain, _, op_type = operator.rpartition(".")
    schema: Any = onnx.defs.get_schema(op_type, opset, domain) if onnx.defs.has(op_type, opset, domain) else None
    return schema is not None and bool(schema.has_function or schema.has_context_dependent_function)


def refuse(**forms: object) -> None:
    """Raise for the first of these that holds."""
    for form, holds in forms.items():
        if holds:
            raise GraphError(f"this form of the operator is not covered ({form})")


def opaque(value: Value) -> Value:
    """A weight must stay what the new nodes read, and not be folded into another constant."""
    is_setting = value.dtype.kind in "bi" and value.constant is not None and value.constant.size <= 64
    return value if is_setting or value.items is not None else value.g.copy(value)


def _schema_with_function(g: Builder, node: ir.Node) -> Any:
    domain = operator_of(node).rpartition(".")[0]
    opset = _opset_of(g, node)
    return onnx.defs.get_schema(node.op_type, opset, domain) if has_function(operator_of(node), opset) else None


def _opset_of(g: Builder, node: ir.Node) -> int:
    if operator_of(node) != node.op_type:
        return g.model.opset_imports.get(node.domain, 1)
    return int(node.meta.get(OWN_OPSET, g.model.opset_imports[""]))


def _function_body(g: Builder, node: ir.Node, schema: Any, inputs: Sequence[Value | None]) -> Outputs:
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((each for each in versions if each <= _opset_of(g, node)), default=min(versions))
    if schema.has_context_dependent_function:
        types = [(onnx.TypeProto() if v is None else inference.type_proto(v)).SerializeToString() for v in inputs]
        call = ir.serde.serialize_node(node).SerializeToString()
        text = schema.get_context_dependent_function_with_opset_version(version, call, types)
    else:
        text = schema.get_function_with_opset_version(version)
    if not text:
        raise GraphError("ONNX has no function for these types and attributes")
    proto = onnx.FunctionProto.FromString(text)
    # A function lists the outputs that it was not asked for, and does not compute them.
    wanted = {output: name for output, name in zip(node.outputs, proto.output, strict=False) if output.name}
    proto.output[:] = wanted.values()
    # It holds the node's subgraphs, and so reads their outer values by name.
    outer = [g.wrap(value) for value in values_read(node)[len(node.inputs) :] if value is not None]
    proto.input[:] = [*(value.ir.name or "" for value in outer), *proto.input]
    function = ir.serde.deserialize_function(proto)
    for inner in function.graph.all_nodes():
        inner.meta[OWN_OPSET] = max(function.opset_imports.get("", 0), g.model.opset_imports[""])
    defaults = {
        name: ir.serde.deserialize_attribute(declared.default_value)
        for name, declared in schema.attributes.items()
        if declared.default_value.name
    }
    results = Replay(g, function.graph, [*outer, *inputs], {**defaults, **node.attributes}).outputs
    return list(map(dict(zip(wanted, results, strict=True)).get, node.outputs))
