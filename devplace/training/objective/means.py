"""Taking a loss apart into means, each with the number of things that it is a mean over.

Ranks and accumulated batches weigh each mean by its share of that number, so that together they give the loss of one
large batch. A quotient by a sum over the data, such as the labels that count or a mask, is such a mean. Any other
term is taken for a mean over the samples.
"""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from devplace.graph import Value, metadata
from devplace.graph.nodes import lineage, values_read

_SAME_NUMBER = ("Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "ReduceMean", "ReduceSum")
# What keeps a count from being 0, or scales it.
_GUARDS = ("Max", "Clip", "Add", "Mul", "Div")


class Mean(NamedTuple):
    value: Value
    """With its factor in the loss."""
    over: Value | None
    """How many things. None for the number of samples."""


def ratio(total: Value, count: Value) -> Value:
    """0 where nothing counts."""
    return total / total.g.op("Max", count, np.finfo(count.dtype).tiny)


def means_of(loss: Value, weights: Collection[str], *, sizes_vary: bool) -> list[Mean]:
    """The terms that add up to `loss`, a scalar. With `sizes_vary`, an array's size is not in step with its samples."""
    known = _known_ahead(loss.g.model.graph, weights)
    counted, others = [], []
    for factor, term in _terms(loss, 1.0):
        total, divisor = _quotient(term)
        count = (
            None if divisor is None else _count_behind(divisor, ("ReduceSum", "Size") if sizes_vary else ("ReduceSum",))
        )
        if total is None or divisor is None or count is None or count.ir not in known:
            others.append(_scalar(term) * factor)
            continue
        node = term.ir.producer()
        with loss.g.annotated(lineage(node) if node else {}):
            counted.append(Mean(ratio(_scalar(total), _scalar(divisor)) * factor, count))
    if not counted:
        return [Mean(loss, None)]
    return counted + ([Mean(loss.g.op("Sum", *others), None)] if others else [])


def _known_ahead(graph: ir.Graph, weights: Collection[str]) -> set[ir.Value | None]:
    """The values that follow from this rank's samples alone."""
    learned: set[ir.Value | None] = {value for name, value in graph.initializers.items() if name in weights}
    fed: set[ir.Value | None] = set(graph.inputs)
    gathered: set[ir.Value | None] = set()
    for node in graph:
        read = values_read(node)
        if node.op_type != "Shape" and not learned.isdisjoint(read):
            learned.update(node.outputs)
        if metadata.GLOBAL_SUM in node.metadata_props or not gathered.isdisjoint(read):
            gathered.update(node.outputs)
        if not fed.isdisjoint(read):
            fed.update(node.outputs)
    return fed - learned - gathered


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


def _quotient(term: Value) -> tuple[Value, Value] | tuple[None, None]:
    op_type, operands = _scalar_operation(term)
    if op_type == "Div":
        return operands[0], operands[1]
    for total, other in (operands, operands[::-1]) if op_type == "Mul" else ():
        if (inverse := _scalar_operation(other))[0] == "Reciprocal":
            return total, inverse[1][0]
    return None, None


def _count_behind(divisor: Value, counting: Collection[str]) -> Value | None:
    op_type, operands = _scalar_operation(divisor)
    varying = [operand for operand in operands if operand.constant is None]
    if op_type in _SAME_NUMBER or (op_type in _GUARDS and len(varying) == 1):
        return _count_behind(varying[0], counting) if varying else None
    node = divisor.ir.producer()
    return divisor if node is not None and node.op_type in counting else None


def _scalar_operation(value: Value) -> tuple[str, list[Value]]:
    """The operator that makes `value` from single numbers, and those. No operator where it is made otherwise."""
    node = value.ir.producer()
    if node is None or node.domain or not {metadata.STOP_GRADIENT, metadata.GLOBAL_SUM}.isdisjoint(node.metadata_props):
        return "", []
    read = [each for each in node.inputs[: 1 if node.op_type in _SAME_NUMBER else None] if each is not None]
    if not read or not all(each.shape is not None and all(size == 1 for size in each.shape) for each in read):
        return "", []
    return node.op_type, [value.g.wrap(each) for each in read]


def _scalar(value: Value) -> Value:
    return value.g.scalar(value, np.float32)
