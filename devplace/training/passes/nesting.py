"""Carrying a value into, through and out of the bodies of If, Loop and Scan."""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from devplace.graph import Builder, Value
from devplace.graph.cleanup import subgraphs

Step = Callable[[ir.Graph, Value], Value]
"""Called inside a body with the value as it enters, and gives it as it leaves."""


def inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    return (inner for graph in subgraphs(node) for inner in graph.all_nodes())


def carry(g: Builder, node: ir.Node, start: Value, step: Step) -> Value:
    """`start` after the branch that is taken, or after every turn of the loop. `node` is replaced by a new one."""
    inputs, outputs = list(node.inputs), list(node.outputs)
    name = f"{outputs[0].name}/carried {len(outputs)}"
    for index, body in enumerate(subgraphs(node)):
        with g.inside(body):
            state = start
            if node.op_type != "If":
                inner = ir.val(f"{name} in", ir.DataType.from_numpy(start.dtype), start.shape)
                body.inputs.insert(_first_state(node), inner)
                inputs.insert(_first_state(node), start.ir)
                state = g.wrap(inner)
            leaving = g.output("", step(body, state)).ir
            leaving.name = f"{name} out {index}"
            body.outputs.insert(_first_state(node) // 2, body.outputs.pop())
    result = ir.val(name, ir.DataType.from_numpy(start.dtype), start.shape)
    copies = [ir.Value(name=value.name, type=value.type, shape=value.shape) for value in outputs]
    new = ir.Node(
        node.domain, node.op_type, inputs, node.attributes.values(), outputs=[result, *copies], name=node.name
    )
    new.metadata_props.update(node.metadata_props)
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], [new], outputs, copies)
    return g.wrap(result)


def _first_state(node: ir.Node) -> int:
    """Among the inputs. A Loop has its count and its condition first, and of those its body gives only the second."""
    return 2 if node.op_type == "Loop" else 0
