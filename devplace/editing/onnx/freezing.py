"""Stopping the gradient wherever a value leaves the first part of an ONNX graph."""

import onnx_ir as ir

from devplace.editing.onnx.additions import Additions
from devplace.editing.onnx.cutting import ancestors
from devplace.errors import GraphError
from devplace.graph import metadata
from devplace.graph.cleanup import subgraphs
from devplace.graph.nodes import values_read
from devplace.graph.user_models import find_value, values_by_name, with_shapes


def freeze(model: ir.Model, up_to: str) -> None:
    graph = model.graph
    trunk = ancestors(find_value(graph, up_to))
    if not trunk:
        raise GraphError(f"nothing comes before {up_to!r}, so there is nothing to freeze. Name a later value.")
    trained = _carrying_gradients(model, trunk)
    additions = Additions(model)
    stopped: dict[ir.Value, ir.Value] = {}

    def stop(value: ir.Value, before: ir.Node | None) -> ir.Value:
        if value not in stopped:
            frozen = stopped[value] = additions.node("Identity", [value], f"{value.name}_frozen", before)
            frozen.type, frozen.shape = value.type, value.shape
            (frozen.producer() or before).metadata_props[metadata.STOP_GRADIENT] = "1"  # type: ignore[union-attr]
        return stopped[value]

    for node in [node for node in graph if node not in trunk and metadata.STOP_GRADIENT not in node.metadata_props]:
        for reader in (node, *(inner for body in subgraphs(node) for inner in body.all_nodes())):
            for position, value in enumerate(reader.inputs):
                if value is not None and value in trained:
                    reader.replace_input_with(position, stop(value, node))
    # A loss may be put on any output later.
    for position, value in enumerate(graph.outputs):
        if value in trained and not value.is_initializer():
            frozen = graph.outputs[position] = stop(value, None)
            name, other = value.name, frozen.name
            value.name, frozen.name = other, name


def _carrying_gradients(model: ir.Model, trunk: set[ir.Node]) -> set[ir.Value]:
    """The trunk's float weights, and the float values that it computes from them."""
    known = values_by_name(with_shapes(model).graph)

    def is_float(value: ir.Value) -> bool:
        dtype = known.get(value.name or "", value).dtype
        return dtype is None or dtype.is_floating_point()

    found: set[ir.Value] = set()
    for node in model.graph:
        if node not in trunk or metadata.STOP_GRADIENT in node.metadata_props:
            continue
        read = [value for value in values_read(node) if value is not None]
        found.update(value for value in read if value.is_initializer() and is_float(value) and not _is_setting(value))
        has_weights = any(value.is_initializer() for value in read) or any(subgraphs(node))
        if has_weights or not found.isdisjoint(read):
            found.update(value for value in node.outputs if value.name and is_float(value))
    return found


def _is_setting(value: ir.Value) -> bool:
    """Exporters share one constant among all the layers, and some operators need to see its value."""
    is_parameter = "PARAMETER" in value.metadata_props.values()
    is_small = value.const_value is not None and value.const_value.size <= 1
    return not is_parameter and (
        is_small or any(node.op_type in ("Resize", "Upsample") and at for node, at in value.uses())
    )
