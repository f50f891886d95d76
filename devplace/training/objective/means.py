"""Taking a loss apart into means, each with the number of things that it is a mean over.

Ranks and accumulated batches weigh each mean by its share of that number, so that together they give the loss of one
large batch. A quotient by a sum over the data, such as the labels that count, is such a mean, and so is the mean of
what a mask selects. Any other term is taken for a mean over the samples.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from devplace.graph import Builder, Value, metadata
from devplace.graph.nodes import lineage, values_read

_SAME_NUMBER = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "ReduceMean", "ReduceSum")
# What keeps a count from being 0, or scales it.
_GUARDS = ("Max", "Clip", "Where", "Add", "Mul", "Div")
# A factor of these operators' first inputs, so many of them, is a factor of their output.
_LINEAR = dict.fromkeys((*_SAME_NUMBER, "Neg", "Transpose", "Div"), 1) | {"Mul": 2, "Where": 3}


class Mean(NamedTuple):
    value: Value
    """With its factor in the loss."""
    over: Value | None
    """How many things. None for the number of samples."""


def ratio(total: Value, count: Value) -> Value:
    """0 where nothing counts."""
    return total / _never_zero(count)


def means_of(loss: Value, weights: Collection[str], *, sizes_vary: bool) -> list[Mean]:
    """The terms that add up to `loss`, a scalar. With `sizes_vary`, an array's size is not in step with its samples."""
    counts = _Counts(loss.g, weights, sizes_vary)
    means = [Mean(_scalar(term) * factor, counts.of(term)) for factor, term in _terms(loss, 1.0)]
    counted, others = [mean for mean in means if mean.over is not None], [x for x, over in means if over is None]
    loss.g.model.graph.sort()
    if not counted:
        return [Mean(loss, None)]
    return counted + ([Mean(loss.g.op("Sum", *others), None)] if others else [])


class _Counts:
    """Finds what a term is a mean over. It must follow from this rank's samples, to be known before the step."""

    def __init__(self, g: Builder, weights: Collection[str], sizes_vary: bool) -> None:
        self._g, self._sizes_vary, graph = g, sizes_vary, g.model.graph
        learned: set[ir.Value | None] = {value for name, value in graph.initializers.items() if name in weights}
        fed: set[ir.Value | None] = set(graph.inputs)
        gathered: set[ir.Value | None] = set()
        self._selections: dict[ir.Value | None, ir.Node] = {}
        """For an array that a mask has cut to a size of its own, the node that did so."""
        usual = {str(size) for value in graph.inputs for size in value.shape or ()}
        for node in graph:
            read = values_read(node)
            if node.op_type != "Shape" and not learned.isdisjoint(read):
                learned.update(node.outputs)
            if metadata.GLOBAL_SUM in node.metadata_props or not gathered.isdisjoint(read):
                gathered.update(node.outputs)
            if not fed.isdisjoint(read):
                fed.update(node.outputs)
            is_selection = node.op_type in ("NonZero", "Compress")
            if selection := node if is_selection else next(filter(None, map(self._selections.get, read)), None):
                cut = (
                    x
                    for x in node.outputs
                    if any(not isinstance(n, int) and str(n) not in usual for n in x.shape or ())
                )
                self._selections.update(dict.fromkeys(cut, selection))
        self._known = fed - learned - gathered

    def of(self, term: Value) -> Value | None:
        """The one count that the term divides by. That division is made safe for a count of 0."""
        found: dict[ir.Node, Value] = {}
        pending, seen = [term.ir], set()
        while pending:
            node = pending.pop().producer()
            if node is None or node in seen or metadata.STOP_GRADIENT in node.metadata_props:
                continue
            seen.add(node)
            with self._g.annotated(lineage(node)):
                if (count := self._divided_by(node)) is not None:
                    found[node] = count
                else:
                    pending += filter(None, node.inputs[: _LINEAR.get(node.op_type, 0)])
        if len(found) != 1:
            return None
        [(node, count)] = found.items()
        if node.op_type != "ReduceMean" and (divisor := node.inputs[-1]) is not None:
            with self._g.annotated(lineage(node)):
                node.replace_input_with(len(node.inputs) - 1, _never_zero(self._g.wrap(divisor)).ir)
        return count

    def _divided_by(self, node: ir.Node) -> Value | None:
        last = node.inputs[-1] if node.inputs else None
        if node.op_type in ("Div", "Reciprocal") and last in self._known and last is not None and _is_single(last):
            return self._behind(self._g.wrap(last))
        selection = self._selections.get(node.inputs[0]) if node.op_type == "ReduceMean" else None
        if selection is None or not _is_single(node.outputs[0]) or (mask := selection.inputs[-1]) not in self._known:
            return None
        assert mask is not None
        return self._g.wrap(mask).cast(np.bool_).cast(np.float32).sum()

    def _behind(self, divisor: Value) -> Value | None:
        op_type, operands = _scalar_operation(divisor)
        varying = [operand for operand in operands[op_type == "Where" :] if operand.constant is None]
        if op_type in _SAME_NUMBER or (op_type in _GUARDS and len(varying) == 1):
            return self._behind(varying[0]) if varying else None
        if op_type in ("Add", "Sub"):
            return divisor if any(self._behind(operand) is not None for operand in varying) else None
        if (node := divisor.ir.producer()) is None or not node.inputs or node.inputs[0] is None:
            return None
        if node.op_type == "ReduceMean":
            return self._g.wrap(node.inputs[0]).sum()
        is_uneven = self._sizes_vary or node.inputs[0] in self._selections
        return divisor if node.op_type == "ReduceSum" or (node.op_type == "Size" and is_uneven) else None


def _never_zero(count: Value) -> Value:
    return count.g.where(count.equal(0), 1, count)


def _is_single(value: ir.Value) -> bool:
    return value.shape is not None and all(size == 1 for size in value.shape)


def _terms(value: Value, factor: float) -> Iterator[tuple[float, Value]]:
    op_type, operands = _scalar_operation(value)
    known = [None if each.constant is None else float(each.constant.item()) for each in operands]
    if op_type in _SAME_NUMBER and operands[0].dtype.kind == "f":
        yield from _terms(operands[0], factor)
    elif op_type in ("Add", "Sum", "Sub", "Neg"):
        signs = {"Sub": [1, -1], "Neg": [-1]}.get(op_type, [1] * len(operands))
        for sign, operand in zip(signs, operands, strict=True):
            yield from _terms(operand, sign * factor)
    elif op_type in ("Mul", "Div") and known[1]:
        yield from _terms(operands[0], factor * known[1] if op_type == "Mul" else factor / known[1])
    elif op_type == "Mul" and known[0]:
        yield from _terms(operands[1], factor * known[0])
    else:
        yield factor, value


def _scalar_operation(value: Value) -> tuple[str, list[Value]]:
    """The operator that makes `value` from single numbers, and those. No operator where it is made otherwise."""
    node = value.ir.producer()
    if node is None or node.domain or not {metadata.STOP_GRADIENT, metadata.GLOBAL_SUM}.isdisjoint(node.metadata_props):
        return "", []
    read = [each for each in node.inputs[: 1 if node.op_type in _SAME_NUMBER else None] if each is not None]
    if not read or not all(map(_is_single, read)):
        return "", []
    return node.op_type, [value.g.wrap(each) for each in read]


def _scalar(value: Value) -> Value:
    return value.g.scalar(value, np.float32)
