"""Training decides the modes of Dropout and batch norm itself, and its result is for inference."""

import onnx_ir as ir

from devplace.errors import UsageError
from devplace.graph.nodes import describe, operator_of
from devplace.graph.splicing import Splicer


def set_inference_mode(model: ir.Model, *, always: bool = False) -> None:
    """In place, in any opset. Unless `always`, a batch norm that keeps no statistics stays as it is."""
    bodies = (model.graph, *(function.graph for function in model.functions.values()))
    for node in [node for body in bodies for node in body.all_nodes()]:
        if operator_of(node) == "Dropout" and len(node.inputs) > 2:
            switch = node.inputs[2]
            node.resize_inputs(2)
            if switch and switch.graph and switch.is_initializer() and not (switch.uses() or switch.is_graph_input()):
                del switch.graph.initializers[switch.name or ""]
        elif _is_training_batch_norm(node) and (always or _keeps_statistics(node)):
            _drop_statistics(node)


def spell_out_batch_statistics(model: ir.Model) -> None:
    """Make each batch norm that is still in training mode one in inference mode, fed with the batch's statistics."""
    nodes = list(filter(_is_training_batch_norm, model.graph.all_nodes()))
    splicer = Splicer(model)
    for node in nodes:
        x = node.inputs[0]
        assert x is not None
        _drop_statistics(node)
        rows = splicer.before(node, "Reshape", x, [0, 0, -1])
        mean = splicer.before(node, "ReduceMean", rows, [0, 2])
        centred = splicer.before(node, "Sub", rows, mean)
        squares = splicer.before(node, "Mul", centred, centred)
        node.replace_input_with(3, splicer.before(node, "Squeeze", mean, [0, 2]))
        node.replace_input_with(4, splicer.before(node, "ReduceMean", squares, [0, 2], keepdims=0))


def _is_training_batch_norm(node: ir.Node) -> bool:
    """Before opset 14, further outputs alone said so."""
    is_training = node.attributes.get_int("training_mode") or any(value.name for value in node.outputs[1:])
    return operator_of(node) == "BatchNormalization" and bool(is_training)


def _keeps_statistics(node: ir.Node) -> bool:
    def is_stored(value: ir.Value | None) -> bool:
        producer = None if value is None else value.producer()
        return producer is None or (producer.op_type == "Identity" and is_stored(producer.inputs[0]))

    momentum = node.attributes.get("momentum")
    return (momentum is None or momentum.value != 1) and all(map(is_stored, node.inputs[3:]))


def _drop_statistics(node: ir.Node) -> None:
    if any(value.uses() for value in node.outputs[1:]):
        raise UsageError(f"other nodes read the statistics of {describe(node)}. Export the model for inference.")
    for value in node.outputs[1:]:
        if value.is_graph_output() and node.graph is not None:
            node.graph.outputs.remove(value)
    node.attributes.pop("training_mode", None)
    node.resize_outputs(1)
