"""Removing what no output depends on."""

from collections.abc import Iterator

import onnx_ir as ir


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()


def remove_unused(graph: ir.Graph) -> dict[ir.Value, None]:
    """Remove the nodes and initializers that the outputs do not need. Returns the values in use, in a fixed order."""
    used: dict[ir.Value, None] = dict.fromkeys(graph.outputs)
    for node in reversed(graph):
        if any(output in used for output in node.outputs):
            used.update((value, None) for value in reversed(node.inputs) if value is not None)
            for subgraph in subgraphs(node):
                used.update(remove_unused(subgraph))
        else:
            disconnect(node)
            graph.remove(node)
    for name, value in list(graph.initializers.items()):
        if value not in used and not value.is_graph_input():
            del graph.initializers[name]
    return used


def disconnect(node: ir.Node) -> None:
    """Make `node`, and the nodes inside it, stop counting as users of any value."""
    for position in range(len(node.inputs)):
        node.replace_input_with(position, None)
    for subgraph in subgraphs(node):
        for inner in subgraph:
            disconnect(inner)
