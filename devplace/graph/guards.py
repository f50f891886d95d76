"""Checks at run time that hold on every device.

An index out of range is none: the CPU's Gather raises, but a GPU's gives zeros or the nearest row. So a guard in a
graph is a Reshape that cannot be done, which every provider finds on the host, and fed indices are checked beforehand.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from devplace.graph.nodes import operator_of
from devplace.graph.value import Size, Value

GUARD_NAME = " checks that "
"""Stands in the name of a guard before its claim, which any runtime then shows in its error."""

_LOOKUPS = ("Gather", "GatherElements")
_KEEPING_ALL = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


class FedLookup(NamedTuple):
    """A node that takes its indices from an input of the graph."""

    node: ir.Node
    input: str
    rows: int


def checked(value: Value, holds: Value, claim: str) -> Value:
    """`value`; but the run fails unless all of `holds` is true, in a node that is named after this claim."""
    g = value.g
    if holds.constant is not None and holds.constant.all():
        return value
    # The zero in front spares a GPU the reduction of nothing.
    fails = g.concat([np.zeros(1, np.int32), (~holds).cast(np.int32).ravel()]).reduce("Max", keepdims=True)
    zero = g.op("Reshape", np.zeros(1, value.dtype), fails.cast(np.int64) + 1)
    if (node := zero.ir.producer()) is not None and GUARD_NAME not in (node.name or ""):
        node.name = f"{node.name}{GUARD_NAME}{claim}"
    return value + zero.gather(0)  # ONNX Runtime would merge a second Reshape with the first.


def checked_indices(indices: Value, count: Size, claim: str, *, from_end: bool = False) -> Value:
    """As int64. The run fails unless all are below `count`, and not negative unless they may count `from_end`."""
    indices, end = indices.cast(np.int64), indices.g.scalar(count)
    return checked(indices, (indices >= (-end if from_end else 0)) & (indices < end), claim)


def fed_lookups(graph: ir.Graph) -> Iterator[FedLookup]:
    """Those whose table has a fixed size."""
    for node in graph:
        table = node.inputs[0] if operator_of(node) in _LOOKUPS else None
        if table is not None and table.shape and (source := input_behind(node.inputs[1])) is not None:
            rows = table.shape[node.attributes.get_int("axis", 0)]
            if isinstance(rows, int) and rows >= 0:
                yield FedLookup(node, source.name or "", rows)


def input_behind(value: ir.Value | None) -> ir.Value | None:
    """The fed integers that this is a rearrangement of."""
    while value is not None and value.dtype in (ir.DataType.INT32, ir.DataType.INT64, None):
        if (node := value.producer()) is None:
            return value if value.is_graph_input() and not value.is_initializer() else None
        value = node.inputs[0] if operator_of(node) in _KEEPING_ALL else None
    return None
