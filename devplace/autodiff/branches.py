"""The gradient of If: a second If, whose branches compute again what their gradients need."""

from collections.abc import Iterable

import onnx_ir as ir

from devplace.autodiff.rules.common import rule
from devplace.autodiff.rules.sequences import zero_gradient
from devplace.autodiff.walk import backpropagate
from devplace.errors import GraphError
from devplace.graph import Builder, Value, branch
from devplace.graph.cleanup import subgraphs
from devplace.graph.copying import Replay
from devplace.graph.derivatives import Gradients, Step
from devplace.graph.nodes import describe, is_random, values_read


@rule("If")
def conditional(step: Step, condition: Value, *outer: Value, then_branch: ir.Graph, else_branch: ir.Graph) -> Gradients:
    g, variables = step.g, [value for value, needed in zip(outer, step.needed[1:], strict=True) if needed]

    def backward(graph: ir.Graph) -> list[Value]:
        results = Replay(g, graph, [], keeps_size=lambda size: True).outputs
        # Copies, because what holds for a shape in one branch need not hold in the other.
        seeds = [(y, g.copy(dy)) for y, dy in zip(results, step.gradients, strict=False) if dy is not None]
        totals = backpropagate(g, seeds, variables, leaves={value.ir for value in outer})
        gradients = [totals[x.ir] if x.ir in totals else zero_gradient(x) for x in variables]
        refuse_new_draws(g, nodes_before(gradients, g.graph))
        return gradients

    found = iter(branch(condition, lambda: backward(then_branch), lambda: backward(else_branch)))
    return [next(found) if needed else None for needed in step.needed]


def nodes_before(results: Iterable[Value], graph: ir.Graph, known: Iterable[ir.Value] = ()) -> list[ir.Node]:
    """The nodes of `graph` that must run to give `results`, where the `known` values need not be computed."""
    wanted: set[ir.Value | None] = {result.ir for result in results}
    given, nodes = set(known), []
    for node in reversed(graph):
        if any(output in wanted and output not in given for output in node.outputs):
            wanted.update(values_read(node))
            nodes.append(node)
    return nodes


def refuse_new_draws(g: Builder, nodes: Iterable[ir.Node]) -> None:
    """A node that runs again for the gradient must give what it gave before."""
    for node in nodes:
        mode = node.inputs[2] if len(node.inputs) > 2 else None
        is_off = node.op_type == "Dropout" and (mode is None or g.wrap(mode).constant == 0)
        if is_random(node.op_type) and not is_off:
            raise GraphError(f"{describe(node)} would draw other numbers on the way back. Feed them as an input")
        for graph in subgraphs(node):
            refuse_new_draws(g, graph)
