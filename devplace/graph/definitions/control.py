"""Scan as a Loop, and the branches and sequences whose course is known before the graph runs."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from devplace.graph.control import loop
from devplace.graph.copying import Replay
from devplace.graph.definitions.table import Outputs, definition, opaque
from devplace.graph.value import Value


@definition("If")
def settled_branch(condition: Value, *, then_branch: ir.Graph, else_branch: ir.Graph) -> Outputs:
    if condition.constant is None:
        return None
    return Replay(condition.g, then_branch if condition.constant.item() else else_branch, []).outputs


@definition("Scan")
def scan(
    *inputs: Value,
    body: ir.Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Outputs:
    g, first = inputs[0].g, len(inputs) - num_scan_inputs
    sequences = [
        _in_direction(x.move_axis(_at(scan_input_axes, at), 0), _at(scan_input_directions, at))
        for at, x in enumerate(inputs[first:])
    ]

    def turn(index: Value, states: list[Value]) -> tuple[None, list[Value], list[Value]]:
        results = Replay(g, body, [*states, *(x.gather(index) for x in sequences)]).outputs
        return None, [g.refine(new, old.shape) for old, new in zip(states, results, strict=False)], results[first:]

    results = loop(g, turn, inputs[:first], count=sequences[0].dim(0))
    return results[:first] + [
        _in_direction(y, _at(scan_output_directions, at)).move_axis(0, _at(scan_output_axes, at))
        for at, y in enumerate(results[first:])
    ]


@definition("SequenceAt")
def item_of_known_sequence(sequence: Value, position: Value) -> Outputs:
    if position.constant is not None and (items := _items(sequence)) is not None:
        index = int(position.constant.item())
        return [items[index]] if -len(items) <= index < len(items) else None
    node = sequence.ir.producer()
    if node is None or node.op_type != "SplitToSequence" or any(node.inputs[1:]) or node.inputs[0] is None:
        return None
    x, axis = opaque(sequence.g.wrap(node.inputs[0])), node.attributes.get_int("axis", 0)
    return [x.gather(position.reshape([1] if node.attributes.get_int("keepdims", 1) else []), axis)]


@definition("ConcatFromSequence")
def concat_known_sequence(sequence: Value, *, axis: int, new_axis: int = 0) -> Outputs:
    if not (items := _items(sequence)):
        return None
    return [sequence.g.concat([item.unsqueeze(axis) if new_axis else item for item in items], axis)]


def _items(sequence: Value) -> list[Value] | None:
    """The tensors of a sequence, if their number is known."""
    g, node, edits = sequence.g, sequence.ir.producer(), []
    while node is not None and node.op_type in ("SequenceInsert", "SequenceErase", "Identity") and node.inputs[0]:
        edits.append(node)
        node = node.inputs[0].producer()
    if node is None or node.op_type not in ("SequenceEmpty", "SequenceConstruct", "SplitToSequence"):
        return None
    inputs = [g.wrap(value) for value in node.inputs if value is not None]
    items = _pieces(node, *inputs) if node.op_type == "SplitToSequence" else list(map(opaque, inputs))
    for edit in reversed(edits):
        given = [g.wrap(value) for value in edit.inputs[1:] if value is not None]
        item = opaque(given.pop(0)) if edit.op_type == "SequenceInsert" else None
        if items is None or any(position.constant is None for position in given):
            return None
        index = [int(position.constant.item()) for position in given if position.constant is not None]
        if item is not None:
            items.insert(index[0] if index else len(items), item)
        elif edit.op_type == "SequenceErase":
            items.pop(*index)
    return items


def _pieces(node: ir.Node, x: Value, split: Value | None = None) -> list[Value] | None:
    """By one Split, which all the readers of the sequence share."""
    g, axis = x.g, node.attributes.get_int("axis", 0)
    size = x.shape[axis]
    if split is not None and split.known_shape and isinstance(count := split.shape[0], int):
        return g.ops("Split", x, split.cast(np.int64), axis=axis, outputs=count)
    step = 1 if split is None else None if split.constant is None else int(split.constant.item())
    if not isinstance(size, int) or not size or step is None:
        return None
    lengths = [min(step, size - start) for start in range(0, size, step)]
    pieces = g.ops("Split", x, lengths, axis=axis, outputs=len(lengths))
    is_squeezed = split is None and not node.attributes.get_int("keepdims", 1)
    return [piece.squeeze(axis) for piece in pieces] if is_squeezed else pieces


def _at(settings: Sequence[int], position: int) -> int:
    return settings[position] if settings else 0


def _in_direction(x: Value, is_reversed: int) -> Value:
    return x.slice(0, -1, None, -1) if is_reversed else x
