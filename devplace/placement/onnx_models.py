"""Placing an ONNX model: pins on its nodes. ONNX Runtime adds the copies, so they are only foretold here."""

import warnings
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from devplace.devices import CPU, Device, FallbackList
from devplace.errors import DevplaceWarning, suggestion
from devplace.graph import metadata, pins
from devplace.graph.cleanup import subgraphs
from devplace.graph.nodes import operator_of, values_read
from devplace.graph.user_models import fed_inputs, spec_of, with_shapes
from devplace.net import Op
from devplace.placement import mincut
from devplace.placement.explanation import Explanation, PlacedOp, Transfer
from devplace.tensors import InputSpecs

_CHEAP = frozenset(
    """Abs Add And ArgMax ArgMin Cast Ceil Clip Concat ConstantOfShape Div Dropout Equal Exp Expand Flatten Floor Gather
    GatherElements GatherND Greater GreaterOrEqual Identity LeakyRelu Less LessOrEqual Log Max Mean Min Mul Neg Not Or
    Range Reciprocal ReduceMax ReduceMean ReduceMin ReduceSum Relu Reshape Sigmoid Sign Slice Softmax Split Sqrt Squeeze
    Sub Sum Tanh Tile Transpose Unsqueeze Where""".split()
)
# These make a tensor of any size from a shape.
_FROM_A_SHAPE = ("ConstantOfShape", "Expand", "Range", "Tile")


def place_onnx(
    model: ir.Model, device: Device, fallback: Sequence[str], inputs: InputSpecs, minimize_copies: bool
) -> None:
    """Only the metadata of the nodes changes."""
    shaped, listed = with_shapes(model, inputs), FallbackList(fallback, device)
    pins.pin_nodes(shaped, device, listed)
    for entry in listed.unmatched if device != CPU else ():
        labels = {label for node in model.graph.all_nodes() for label in (node.op_type, node.name or "")}
        message = f"the fallback entry {entry!r} matches no operator.{suggestion(entry, labels)}"
        warnings.warn(message, DevplaceWarning, stacklevel=4)
    if minimize_copies:
        _move_cheap_nodes(shaped.graph)
    for node, planned in zip(model.graph.all_nodes(), shaped.graph.all_nodes(), strict=True):
        node.metadata_props.clear()
        node.metadata_props.update(planned.metadata_props)


def explain_onnx(model: ir.Model, inputs: InputSpecs) -> Explanation:
    graph = with_shapes(model, inputs).graph
    copies = _Copies(graph)
    steps = [*copies.steps(graph, 0), *(step for value in graph.outputs for step in copies.bring(value, CPU, 0))]
    fed, outputs = ([value.name or "" for value in values] for values in (fed_inputs(graph), graph.outputs))
    return Explanation(graph.name or "", fed, outputs, [], steps)


class _Copies:
    """A value is copied once to each device that reads it."""

    def __init__(self, graph: ir.Graph) -> None:
        self._uncopied = _never_copied(graph)
        self._held: dict[ir.Value, list[Device]] = {value: [CPU] for value in fed_inputs(graph)}

    def steps(self, graph: ir.Graph, depth: int) -> Iterator[PlacedOp]:
        for node in graph:
            device = pins.device_of(node)
            for value in node.inputs if node.op_type not in ("Shape", "Size") else ():
                yield from self.bring(value, device, depth)
            op = Op(operator_of(node), _names(node.inputs), _names(node.outputs), name=node.name or "")
            yield PlacedOp(op, op.name or next(iter(op.outputs), ""), device, pins.reason_of(node), None, depth)
            for inner in subgraphs(node):
                self._held.update((value, [device]) for value in inner.inputs)
                outside = {value: list(self._held[value]) for value in values_read(node) if value in self._held}
                yield from self.steps(inner, depth + 1)
                yield from (step for value in inner.outputs for step in self.bring(value, device, depth + 1))
                self._held.update(outside)  # The branch may not run.
            self._held.update((value, [device]) for value in node.outputs)

    def bring(self, value: ir.Value | None, device: Device, depth: int) -> Iterator[PlacedOp]:
        if value is None or value in self._uncopied or device in (held := self._held.get(value, [device])):
            return
        name = value.name or ""
        copy = Op("MemcpyToHost" if device == CPU else "MemcpyFromHost", (name,), (name,))
        transfer = Transfer(held[0], device, spec_of(value))
        held.append(device)
        yield PlacedOp(copy, name, transfer.source if device == CPU else device, None, transfer, depth)


def _never_copied(graph: ir.Graph) -> set[ir.Value]:
    """Constants, which ONNX Runtime folds and puts where they are read, and shapes, which it keeps on the host."""
    constants: set[ir.Value] = set()
    shapes: set[ir.Value] = set()
    for node in graph.all_nodes():
        read = [value for value in values_read(node) if value is not None]
        unknown = [value for value in read if not (value.is_initializer() or value in constants)]
        if not unknown and not node.op_type.startswith("Random"):
            constants.update(node.outputs)
        elif node.op_type in ("Shape", "Size") or (
            unknown and shapes.issuperset(unknown) and node.op_type not in _FROM_A_SHAPE
        ):
            shapes.update(node.outputs)
    return constants | shapes


def _move_cheap_nodes(graph: ir.Graph) -> None:
    uncopied, nodes = _never_copied(graph), list(graph)
    ends: dict[ir.Value, set[int | str]] = {value: {mincut.HOST} for value in (*fed_inputs(graph), *graph.outputs)}
    for position, node in enumerate(nodes):
        is_movable = operator_of(node) in _CHEAP and metadata.GLOBAL_SUM not in node.metadata_props
        side = mincut.HOST if pins.device_of(node) == CPU else position if is_movable else mincut.DEVICE
        for value in (*values_read(node), *node.outputs) if node.op_type not in ("Shape", "Size") else ():
            if value is not None and value not in uncopied and not value.is_initializer():
                ends.setdefault(value, set()).add(side)
    for position in mincut.cheapest_on_host((spec_of(value), sides) for value, sides in ends.items()):
        pins.pin(nodes[position], mincut.REASON)


def _names(values: Sequence[ir.Value | None]) -> tuple[str, ...]:
    return tuple(value.name for value in values if value is not None and value.name)
