"""Which values a gradient passes through, also inside branches and loops."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

import onnx_ir as ir

from devplace.autodiff.rules import GRADIENT_RULES, no_gradient
from devplace.graph import metadata
from devplace.graph.cleanup import subgraphs
from devplace.graph.derivatives import Rule, attached_rule
from devplace.graph.nodes import is_quantized, operator_of, values_read

_SETTINGS = {"CastLike": (1,), "Dropout": (1,), "Resize": (1, 2), "RoiAlign": (1,), "MaxRoiPool": (1,)}

InputFilter = Callable[[ir.Node, int], bool]


def reached_from(results: Iterable[ir.Value], *, skip: InputFilter = lambda node, position: False) -> set[ir.Value]:
    """The values that the gradient of `results` reaches, but for the way through the inputs that `skip` accepts.

    An operator that has no rule counts as passing it on, so that `differentiate` names it and no weight is dropped.
    """
    return set(_readers(results, skip, ()))


def between(
    variables: Iterable[ir.Value], results: Iterable[ir.Value], *, leaves: Collection[ir.Value] = ()
) -> set[ir.Value]:
    """The values on the way from `variables` to `results`. What lies before `leaves` is not looked at."""
    readers = _readers(results, lambda node, position: False, leaves)
    found: set[ir.Value] = set()
    pending = [variable for variable in variables if variable in readers]
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += readers[value]
    return found


def is_real(value: ir.Value) -> bool:
    """A value of unknown type counts, so that no path is dropped in silence."""
    return value.dtype is None or value.dtype.is_floating_point()


def is_setting(node: ir.Node, position: int) -> bool:
    """Whether this input counts as a constant, though it may be floating-point."""
    return position in _SETTINGS.get(operator_of(node), ())


def rule_of(node: ir.Node) -> Rule | None:
    if node.metadata_props.get(metadata.STOP_GRADIENT):
        return no_gradient
    return attached_rule(node) or GRADIENT_RULES.get(operator_of(node))


def _readers(
    results: Iterable[ir.Value], skip: InputFilter, leaves: Collection[ir.Value]
) -> dict[ir.Value, list[ir.Value]]:
    """For each value that is reached, those from which it gets a gradient."""
    readers: dict[ir.Value, list[ir.Value]] = {value: [] for value in results if _carries_gradient(value)}
    feeds: defaultdict[ir.Value, list[ir.Value | None]] = defaultdict(list)
    pending = list(readers)
    while pending:
        if (value := pending.pop()) in leaves:
            continue
        node = value.producer()
        for source in feeds[value] if node is None else _sources(node, value, skip, feeds):
            if source is not None and _carries_gradient(source):
                if source not in readers:
                    pending.append(source)
                readers.setdefault(source, []).append(value)
    return readers


def _sources(
    node: ir.Node, output: ir.Value, skip: InputFilter, feeds: dict[ir.Value, list[ir.Value | None]]
) -> Iterator[ir.Value | None]:
    """What `output` is computed from. For a loop, `feeds` learns the same of its body's inputs."""
    operator, index = operator_of(node), output.index() or 0
    if rule_of(node) is no_gradient:
        return
    if operator == "If":
        yield from (graph.outputs[index] for graph in subgraphs(node))
    elif operator in ("Loop", "Scan"):
        [body] = subgraphs(node)
        first = 2 if operator == "Loop" else 0
        states = len(body.inputs) - first - node.attributes.get_int("num_scan_inputs", 0)
        outputs = body.outputs[first // 2 :]
        for position, (inner, outer) in enumerate(zip(body.inputs[first:], node.inputs[first:], strict=True)):
            feeds[inner] = [outer, outputs[position]] if position < states else [outer]
        yield body.inputs[first + index] if index < states else outputs[index]
    else:
        for position, value in enumerate(values_read(node)):
            if not is_setting(node, position) and not skip(node, position):
                yield value


def _carries_gradient(value: ir.Value) -> bool:
    return is_real(value) or is_quantized(value)
