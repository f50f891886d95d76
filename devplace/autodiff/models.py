"""Whole models with their gradients added."""

from collections.abc import Mapping, Sequence

import onnx
import onnx_ir as ir

from devplace.autodiff.rules.common import filled_like
from devplace.autodiff.walk import backpropagate, is_real
from devplace.errors import GraphError, UsageError, suggestion
from devplace.graph import Builder, Value
from devplace.graph.files import to_proto
from devplace.graph.opsets import to_current_opset


def vjp(proto: onnx.ModelProto, *, output: str, wrt: Sequence[str]) -> onnx.ModelProto:
    """A copy of `proto` with the input `<output>_grad` and, for each name in `wrt`, the output `<name>_grad`."""
    if not isinstance(proto, onnx.ModelProto):
        raise UsageError(f"vjp takes an onnx.ModelProto, not a {type(proto).__name__}. Get one from devplace.to_onnx.")
    if isinstance(wrt, str):
        raise UsageError(f"wrt is a list of names. Write wrt=[{wrt!r}].")
    # The in-memory model shares its tensors with the proto, and renames them in place.
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    names = {name: f"{name}_grad" for name in wrt}
    return to_proto(differentiate(ir.from_proto(copy), output, names, seed=f"{output}_grad"))


def differentiate(model: ir.Model, output: str, wrt: Mapping[str, str], *, seed: str | None = None) -> ir.Model:
    """`model` with more outputs: for each `name: gradient_name` of `wrt`, the gradient of `output` by `name`.

    `seed` names a new input, shaped like `output`, that holds the gradient of `output` itself. Without one it is 1.
    A value that `output` does not depend on gets zeros. Gradient nodes carry the source and the pin of their forward
    node. The model is consumed: use only the result.
    """
    model = to_current_opset(model)
    _require_free_names(model.graph, [*wrt.values(), *filter(None, [seed])])
    g = Builder.from_model(model)
    result, *variables = (_real_value(g, name) for name in (output, *wrt))
    start = filled_like(result, 1) if seed is None else g.input(seed, result.dtype, result.known_shape)
    gradients = backpropagate(result, start, variables)
    for name, variable, gradient in zip(wrt.values(), variables, gradients, strict=True):
        g.output(name, filled_like(variable, 0) if gradient is None else gradient)
    return g.finish()


def _require_free_names(graph: ir.Graph, names: Sequence[str]) -> None:
    taken = {value.name for value in (*graph.inputs, *graph.outputs, *graph.initializers.values())}
    for name in names:
        if name in taken:
            raise GraphError(f"a gradient is to be called {name!r}, but the graph has that name. Rename one of them.")
        taken.add(name)


def _real_value(g: Builder, name: str) -> Value:
    try:
        value = g[name]
    except GraphError as error:
        graph = g.model.graph
        known = (value.name or "" for value in (*graph.inputs, *graph.outputs, *graph.initializers.values()))
        raise GraphError(f"{error}{suggestion(name, known)}") from None
    if not is_real(value.ir):
        raise GraphError(f"{name!r} is {value.spec}, and only floating-point values have gradients. Leave it out.")
    return value
