"""Whole models with their gradients added."""

import warnings
from collections.abc import Collection, Mapping, Sequence

import onnx
import onnx_ir as ir

from devplace.autodiff.reach import between, is_real, is_setting, rule_of
from devplace.autodiff.rules.common import FOR_ACCELERATOR, filled_like
from devplace.autodiff.rules.recurrent import is_small_lstm, lstm
from devplace.autodiff.walk import backpropagate
from devplace.errors import DevplaceWarning, GraphError, UsageError, suggestion
from devplace.graph import Builder, Value
from devplace.graph.empty_axes import keep_empty_axes
from devplace.graph.files import to_proto
from devplace.graph.nodes import describe, operator_of, values_read
from devplace.graph.opsets import to_current_opset


def vjp(proto: onnx.ModelProto, *, output: str, wrt: Sequence[str]) -> onnx.ModelProto:
    """Add a vector-Jacobian product to a model.

    Args:
        proto: The model. It is left as it is.
        output: The name of the floating-point value to differentiate.
        wrt: The names of the inputs, initializers or intermediate values to differentiate by.

    Returns:
        A copy in opset 21, with the input `<output>_grad` and, for each name in `wrt`, the output `<name>_grad`.

    Raises:
        UsageError: An argument has the wrong type.
        GraphError: A name is unknown or taken, or an operator between `wrt` and `output` has no gradient.
    """
    if not isinstance(proto, onnx.ModelProto):
        raise UsageError(f"vjp takes an onnx.ModelProto, not a {type(proto).__name__}. Get one from devplace.to_onnx.")
    if isinstance(wrt, str):
        raise UsageError(f"wrt is a list of names. Write wrt=[{wrt!r}].")
    # The in-memory model shares its tensors with the proto, and renames them in place.
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    names = {name: f"{name}_grad" for name in wrt}
    return to_proto(differentiate(ir.from_proto(copy), output, names, seed=f"{output}_grad"))


def differentiate(
    model: ir.Model, output: str, wrt: Mapping[str, str], *, seed: str | None = None, for_accelerator: bool = False
) -> ir.Model:
    """Add gradients to a model in memory, without copying its weights.

    Gradient nodes carry the source and the pin of their forward node.

    Args:
        model: The model. It is consumed: use only the result.
        output: The name of the floating-point value to differentiate.
        wrt: For each value to differentiate by, the name of the new output that holds its gradient. A value that
            `output` does not depend on gets zeros.
        seed: The name of a new input, shaped like `output`, that holds the gradient of `output` itself. Without
            one, the sum of `output` is differentiated.
        for_accelerator: Whether the gradients take the forms that are fastest on a GPU. Their values are the same.

    Returns:
        The model in opset 21, with the new outputs.

    Raises:
        GraphError: A name is unknown or taken, or an operator between `wrt` and `output` has no gradient.
    """
    model = to_current_opset(model)
    model.meta[FOR_ACCELERATOR] = for_accelerator
    _require_free_names(model.graph, [*wrt.values(), *filter(None, [seed])])
    g = _with_differentiable_nodes(model, output, wrt)
    result, *variables = (_real_value(g, name) for name in (output, *wrt))
    start = filled_like(result, 1) if seed is None else g.input(seed, result.dtype, result.known_shape)
    totals = backpropagate(g, [(result, start)], variables)
    for name, variable in zip(wrt.values(), variables, strict=True):
        _warn_if_held_constant(variable.ir)
        g.output(name, totals[variable.ir] if variable.ir in totals else filled_like(variable, 0))
    return keep_empty_axes(g.finish()) if for_accelerator else g.finish()


def _with_differentiable_nodes(model: ir.Model, output: str, wrt: Collection[str]) -> Builder:
    """On the gradient's way, a node that has no rule gives way to its definition in simpler operators."""
    values = ir.convenience.create_value_mapping(model.graph)
    variables = [values[name] for name in wrt if name in values]
    for variable in variables:
        if variable.graph is not None and variable.graph is not model.graph:
            _move_to_main_graph(variable, model.graph)
    candidates = list(filter(_needs_definition, model.graph.all_nodes()))
    varying = between(variables, [values[output]] if output in values and candidates else [])
    aside = {node for node in candidates if varying.isdisjoint(node.outputs) or varying.isdisjoint(values_read(node))}
    return Builder.from_model(model, inline=lambda node: node not in aside and _needs_definition(node))


def _needs_definition(node: ir.Node) -> bool:
    """Some have a rule too. Their definition declines where it does no better."""
    if operator_of(node) in ("AveragePool", "Conv", "MaxPool"):
        return node.attributes.get_string("auto_pad", "").startswith("SAME")
    if rule_of(node) is lstm:
        return not is_small_lstm(node)
    return rule_of(node) is None or operator_of(node) in ("ConcatFromSequence", "If", "SequenceAt")


def _warn_if_held_constant(variable: ir.Value) -> None:
    for node, position in variable.uses():
        if is_setting(node, position) and node.op_type != "CastLike":
            message = f"{variable.name!r} counts as a constant in {describe(node)}, and gets no gradient from there."
            warnings.warn(message, DevplaceWarning, stacklevel=3)


def _move_to_main_graph(value: ir.Value, main: ir.Graph) -> None:
    if value.graph is None or not value.is_initializer():
        raise GraphError(f"{value.name!r} is computed inside a branch or a loop. Name a value of the main graph.")
    main.register_initializer(value.graph.initializers.pop(value.name or ""))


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
    if value.items is not None:
        raise GraphError(f"{name!r} is a sequence. Name one of the tensors in it.")
    if not is_real(value.ir):
        raise GraphError(f"{name!r} is {value.spec}, and only floating-point values have gradients. Leave it out.")
    return value
