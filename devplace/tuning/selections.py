"""Computing only the position that is read. A transformer's classifier reads one token of its last layer."""

import onnx_ir as ir

from devplace.graph import Builder, Value, metadata
from devplace.graph.derivatives import attached_rule
from devplace.graph.nodes import attributes_of, lineage, operator_of
from devplace.tuning.elementwise import ELEMENTWISE_OPERATORS

_BROADCASTING = frozenset({*ELEMENTWISE_OPERATORS, "Cast", "Where"})
# An operand that broadcasts along the axis has these positions too, whatever its size turns out to be.
_ENDS = (0, -1)


def select_early(g: Builder) -> bool:
    """Move each Gather of a first or last position before the layers that treat all positions alike. True if any."""
    places, moved = {node: place for place, node in enumerate(g.model.graph)}, False
    for node in reversed(places):
        if operator_of(node) != "Gather" or not all(map(_is_tensor, node.inputs)):
            continue
        x, index = (g.wrap(each) for each in node.inputs if each is not None)
        if index.constant is None or index.constant.size != 1 or index.constant.item() not in _ENDS:
            continue
        axis = x.axis(node.attributes.get_int("axis", 0)) - x.rank
        layers = _layers_before(g, node, axis, places)
        if any(layer.op_type == "MatMul" for layer in layers):
            node.replace_input_with(0, _rebuilt(g, layers, axis, index.constant.item()).ir)
            moved = True
    return moved


def _layers_before(g: Builder, gather: ir.Node, axis: int, places: dict[ir.Node, int]) -> list[ir.Node]:
    """In the graph's order, the nodes of which nothing else is read. `axis` counts from the end."""
    layers, waiting = {gather: None}, {gather.inputs[0]}
    while producers := [node for x in waiting if x is not None and (node := x.producer()) in places]:
        node = max(producers, key=places.__getitem__)  # So all its readers have been decided.
        y, *others = node.outputs
        waiting.difference_update(node.outputs)
        is_read_elsewhere = any(x.is_graph_output() for x in node.outputs) or any(x.uses() for x in others)
        if is_read_elsewhere or not _keeps_apart(g, node, axis):
            continue
        if all(reader in layers and _varies(g.wrap(y), reader, axis) for reader in y.consumers()):
            layers[node] = None
            waiting.update(x for x in node.inputs if x is not None and _varies(g.wrap(x), node, axis))
    return list(layers)[:0:-1]


def _keeps_apart(g: Builder, node: ir.Node, axis: int) -> bool:
    """Whether each position of its result depends only on that of its operands."""
    if not all(x is None or _is_tensor(x) for x in (*node.inputs, node.outputs[0])):
        return False
    if attached_rule(node) or metadata.GLOBAL_SUM in node.metadata_props:
        return False
    y, inputs = g.wrap(node.outputs[0]), [g.wrap(x) for x in node.inputs if x is not None]
    match operator_of(node):
        case "MatMul":
            return axis < -1 and inputs[0].rank >= -axis and inputs[1].rank == 2 and inputs[0].ir is not inputs[1].ir
        case "LayerNormalization":
            return y.axis(node.attributes.get_int("axis", -1)) - y.rank > axis
        case "ReduceMean" if len(inputs) == 2 and inputs[0].rank == y.rank:
            axes = inputs[1].constant
            return axes is not None and axes.size > 0 and bool((axes % y.rank - y.rank > axis).all())
        case operator:
            return operator in _BROADCASTING


def _varies(x: Value, reader: ir.Node, axis: int) -> bool:
    is_matrix = reader.op_type == "MatMul" and x.ir is reader.inputs[1]
    return not is_matrix and x.rank >= -axis and x.shape[axis] != 1


def _rebuilt(g: Builder, layers: list[ir.Node], axis: int, position: int) -> Value:
    """The last layer's result at one position, which keeps its axis."""
    selected: dict[ir.Value, Value] = {}

    def operand(value: ir.Value, reader: ir.Node) -> Value:
        if not _varies(x := g.wrap(value), reader, axis):
            return x
        if value not in selected:
            selected[value] = x.gather([position], x.rank + axis)
        return selected[value]

    for node in layers:
        with g.before(node):
            with g.annotated(lineage(node)):
                operands = [None if x is None else operand(x, node) for x in node.inputs]
            with g.annotated(node.metadata_props):  # Which may stop the gradient.
                y = selected[node.outputs[0]] = g.op(node.op_type, *operands, **attributes_of(node))
    return y


def _is_tensor(value: ir.Value | None) -> bool:
    return value is not None and isinstance(value.type, ir.TensorType) and value.shape is not None
