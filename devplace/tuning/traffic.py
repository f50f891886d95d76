"""Less memory, and fewer passes over it, in a graph that has its gradients."""

import onnx_ir as ir

from devplace.graph.nodes import operator_of
from devplace.kernels import DOMAIN
from devplace.tuning.kernel_nodes import take_addend

_OF_WEIGHTS = 1 << 1


def spare_memory(model: ir.Model) -> ir.Model:
    """Changes `model` in place."""
    _add_in_kernels(model.graph)
    _recompute_gates(model.graph)
    return model


def _add_in_kernels(graph: ir.Graph) -> None:
    """Where a value has two readers, the gradient from the later kernel starts from that of the earlier one."""
    places: dict[ir.Node | None, int] = {node: place for place, node in enumerate(graph)}
    for node in list(graph):
        if operator_of(node) != "Add" or node.outputs[0].is_graph_output():
            continue
        other, last = sorted(filter(None, node.inputs), key=lambda value: places.get(value.producer(), -1))
        is_alike = last.shape is not None and last.shape == other.shape and None not in map(_size, last.shape)
        kernel = last.producer()
        if (
            kernel is None
            or kernel is other.producer()
            or last.index()
            or len(last.uses()) > 1
            or last.is_graph_output()
        ):
            continue
        if is_alike and kernel.op_type.endswith("Gradient") and take_addend(kernel, other):
            node.outputs[0].replace_all_uses_with(last)
            graph.remove(node, safe=True)


def _recompute_gates(graph: ir.Graph) -> None:
    """A gate's input is kept for its own gradient, so its output need not be kept for that of the next layer."""
    for node in list(graph):
        if operator_of(node) not in (f"{DOMAIN}.ConvolutionGradient", f"{DOMAIN}.LinearGradient"):
            continue
        dy, x = node.inputs[:2]
        if x is None or (gate := x.producer()) is None or operator_of(gate) != f"{DOMAIN}.Gate":
            continue
        # With frozen weights, the gradient reads only the shape.
        same_shape = gate.inputs[0]
        if node.attributes.get_int("wanted", -1) & _OF_WEIGHTS:
            same_shape = ir.Value(name=f"{x.name}/again for {node.name}", type=x.type, shape=x.shape)
            again = ir.Node(DOMAIN, "Gate", [gate.inputs[0], dy], gate.attributes.values(), outputs=[same_shape])
            again.metadata_props.update(gate.metadata_props)
            graph.insert_before(node, again)
        node.replace_input_with(1, same_shape)


def _size(size: int | ir.SymbolicDim) -> int | str | None:
    return size if isinstance(size, int) else size.value
