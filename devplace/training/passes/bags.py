"""Faster forms on the CPU for the sum of each bag of rows and for its gradient, once the graph is differentiated.

ONNX Runtime scatters and gathers elements one at a time, which takes about ten times as long as these.
"""

import numpy as np
import onnx_ir as ir

from devplace import kernels
from devplace.graph import Builder, Value, metadata
from devplace.graph.nodes import lineage
from devplace.tuning.kernel_nodes import kernel, suits_kernels


def sum_bags_by_rows(model: ir.Model) -> ir.Model:
    g = Builder.from_model(model)
    for node in list(model.graph):
        with g.annotated(lineage(node)):
            if (result := _faster(g, node)) is None:
                continue
        # The node keeps its output, which may be one of the graph's.
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, result.ir)
    model.graph.sort()
    return g.finish()


def _faster(g: Builder, node: ir.Node) -> Value | None:
    if node.op_type == "Gather" and _is_of_bags(node) and not node.attributes.get_int("axis", 0):
        table, ids = (g.wrap(value) for value in node.inputs if value is not None)
        return _rows(table, ids) if _has_kernels(table) and len(ids.known_shape or ()) == 1 else None
    if node.op_type not in ("ScatterElements", "GatherElements") or (bags := _bags_of(node)) is None:
        return None
    first, _, *rows = (g.wrap(value) for value in node.inputs if value is not None)
    if not rows:
        return (_rows if _has_kernels(first) else Value.gather)(first, g.wrap(bags))
    return first + _sums(rows[0], g.wrap(bags), first) if node.attributes.get_string("reduction") == "add" else None


def _is_of_bags(node: ir.Node) -> bool:
    return node.metadata_props.get(metadata.SOURCE_TYPE, "").startswith(("SparseLengths", "Lengths"))


def _has_kernels(matrix: Value) -> bool:
    if kernels.library() is None or not suits_kernels(matrix) or matrix.rank != 2:
        return False
    return isinstance(width := matrix.shape[1], int) and width > 0


def _rows(table: Value, ids: Value) -> Value:
    return kernel("Lookup", [table, ids.cast(np.int64)], [(*ids.shape, table.shape[1])])[0]


def _bags_of(node: ir.Node) -> ir.Value | None:
    """The bag of each row, if the node's indices only repeat that. It never falls, as it counts the bags that end."""
    value = node.inputs[1]
    for op_type in ("Expand", "Unsqueeze"):
        producer = None if value is None else value.producer()
        value = producer.inputs[0] if producer is not None and producer.op_type == op_type else None
    if value is None or (producer := value.producer()) is None or producer.op_type != "CumSum":
        return None
    is_plain = node.outputs[0].dtype == ir.DataType.FLOAT and node.attributes.get_int("axis", 0) == 0
    return value if _is_of_bags(producer) and is_plain else None


def _sums(rows: Value, bags: Value, like: Value) -> Value:
    if _has_kernels(like):
        return kernel("LookupGradient", [rows, like, bags.cast(np.int64)], [like.shape])[0]
    g = rows.g  # Differences of a running total, which double precision keeps exact to a float.
    ones, zeros = g.full(bags.dims, 1, np.int64), g.full([like.dim(0) + 1], 0, np.int64)
    ends = g.op("CumSum", g.op("ScatterElements", zeros, bags + 1, ones, reduction="add"), 0)
    padded = g.concat([g.full([1, *rows.dims[1:]], 0, np.float32), rows])
    totals = g.op("CumSum", padded.cast(np.float64), 0).gather(ends)
    return (totals.slice(0, 1, np.iinfo(np.int64).max) - totals.slice(0, 0, -1)).cast(np.float32)
