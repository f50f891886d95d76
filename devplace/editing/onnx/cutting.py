"""Keeping the part of an ONNX graph between chosen values."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from devplace.errors import GraphError
from devplace.graph.cleanup import remove_unused
from devplace.graph.nodes import values_read
from devplace.graph.user_models import declare, find_value, narrow_inputs, spec_of, values_by_name, with_shapes
from devplace.tensors import InputSpecs, TensorSpec


def cut(model: ir.Model, inputs: InputSpecs, outputs: Sequence[str]) -> None:
    graph, values = model.graph, values_by_name(model.graph)
    fed = {find_value(graph, name, values): spec for name, spec in inputs.items()}
    wanted = list(dict.fromkeys(find_value(graph, name, values) for name in outputs)) or list(graph.outputs)
    own = {value for value in fed if value.is_graph_input() and not value.is_initializer()}
    narrow_inputs(model, {value.name or "": fed[value] for value in own})
    known = values_by_name(with_shapes(model).graph)
    new_outputs = [value for value in wanted if not value.is_graph_output()]
    graph.outputs.clear()
    graph.outputs.extend(wanted)
    points = [*own, *(_feed(graph, value, known[value.name or ""], fed[value]) for value in fed if value not in own)]
    used = prune(graph)
    for value in points:
        if value not in used:
            raise GraphError(
                f"the outputs do not depend on {value.name!r}, so it cannot be their input. Check the order."
            )
    if len(points) > len(own):
        known = values_by_name(with_shapes(model).graph)
    for value in new_outputs:
        inferred = known.get(value.name or "", value)
        if (spec := spec_of(inferred)) is not None:
            declare(value, spec)
        else:
            value.type = inferred.type


def prune(graph: ir.Graph) -> dict[ir.Value, None]:
    """Drop the nodes, weights and inputs that the outputs do not need. Gives the values that they do."""
    used = remove_unused(graph)
    for value in [value for value in graph.inputs if value not in used]:
        graph.inputs.remove(value)
        graph.initializers.pop(value.name or "", None)
    return used


def _feed(graph: ir.Graph, value: ir.Value, inferred: ir.Value, given: tuple[object, object]) -> ir.Value:
    """A new input that takes the place, and the name, of a weight or of a computed value."""
    name, known = value.name or "", spec_of(inferred)
    dtype, shape = given
    if dtype is None and known is None:
        raise GraphError(f"the model does not tell the type of {name!r}. Give its dtype and its shape in `inputs=`.")
    fed = ir.val(name)
    sizes = tuple(shape) if isinstance(shape, Sequence) else known and known.shape
    declare(fed, TensorSpec(known.dtype if dtype is None and known else np.dtype(dtype), sizes))  # type: ignore[call-overload]
    if value.is_graph_input():
        graph.inputs.remove(value)
    if value.is_initializer():
        del graph.initializers[name]
    value.name = f"{name}/replaced"  # Its node stays if another of its outputs is needed.
    value.replace_all_uses_with(fed, replace_graph_outputs=True)
    graph.inputs.append(fed)
    if known is None or known.shape != sizes:
        forget_shapes(fed)
    return fed


def ancestors(value: ir.Value) -> set[ir.Node]:
    found: set[ir.Node] = set()
    pending: list[ir.Value | None] = [value]
    while pending:
        if (read := pending.pop()) is not None and (node := read.producer()) is not None and node not in found:
            found.add(node)
            pending += values_read(node)
    return found


def downstream(value: ir.Value) -> dict[ir.Node, None]:
    """The nodes that depend on `value`, those of subgraphs too."""
    found: dict[ir.Node, None] = {}
    pending = [value]
    while pending:
        for node in pending.pop().consumers():
            if node not in found:
                found[node] = None
                pending += node.outputs
    return found


def forget_shapes(value: ir.Value) -> None:
    """What the exporter noted of the sizes that follow from `value` no longer holds."""
    for node in downstream(value):
        for output in node.outputs:
            keeps_rank = output.shape is not None and output.is_graph_output()
            output.shape = ir.Shape([None] * len(output.shape or ())) if keeps_rank else None
