"""Keeping parameters in the order of axes in which the tuned graph reads them."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from devplace.tensors import Array


@dataclass(frozen=True)
class Layout:
    """The order in which the tuned graph wants a parameter's axes. Its gradient comes in the same order."""

    axes: tuple[int, ...]

    def to_tuned(self, stored: Array) -> Array:
        return np.ascontiguousarray(stored.transpose(self.axes))

    def to_stored(self, tuned: Array) -> Array:
        return np.ascontiguousarray(tuned.transpose(np.argsort(self.axes)))


def absorb_transposes(graph: ir.Graph, parameters: Collection[str]) -> dict[str, Layout]:
    """Take each parameter that only one Transpose reads in its transposed form, and drop that Transpose."""
    layouts = {}
    for value in graph.inputs:
        readers = value.consumers()
        if value.name not in parameters or value.is_graph_output() or value.is_initializer() or len(readers) != 1:
            continue
        [node] = readers
        if node.op_type == "Transpose" and "perm" in node.attributes and node.outputs[0].shape is not None:
            layouts[value.name or ""] = Layout(tuple(node.attributes.pop("perm").as_ints()))
            node.op_type, value.shape = "Identity", node.outputs[0].shape.copy()
    return layouts
