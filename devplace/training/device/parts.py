"""Inputs and outputs of a graph that lie side by side in flat tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from devplace.graph import Builder, Value
from devplace.training.packing import Packing

ALIGNMENT = 64
"""Each part begins at a multiple of so many values. Kernels assume the 256 bytes by which CUDA aligns its memory."""


class Parts(NamedTuple):
    flat: str
    packing: Packing
    name_of: Callable[[str], str] = str
    """What the graph calls each array of the packing."""

    @property
    def names(self) -> list[str]:
        return [self.flat, *map(self.name_of, self.packing.slices)]


def with_flat_ends(model: ir.Model, inputs: Iterable[Parts], outputs: Iterable[Parts]) -> ir.Model:
    """For a device that has no views: the graph slices its flat inputs, and joins its outputs."""
    g, graph = Builder.from_model(model), model.graph
    present = {value.name: value for value in graph.inputs}
    for flat, packing, name_of in inputs:
        whole = g[flat] if flat in present else g.input(flat, np.float32, [packing.size])
        for name, where in packing.slices.items():
            if (old := present.get(name_of(name))) is not None:
                part = whole.slice(0, where.start, where.stop).reshape(packing.shapes[name])
                old.replace_all_uses_with(part.ir)
                graph.inputs.remove(old)
    for flat, packing, name_of in outputs:
        parts = {name: g[name_of(name)] for name in packing.slices}
        for part in parts.values():
            graph.outputs.remove(part.ir)
        if parts:
            g.output(flat, joined(g, packing, parts))
    graph.sort()
    return g.finish()


def joined(g: Builder, packing: Packing, parts: Mapping[str, Value]) -> Value:
    """The flat tensor with these parts, and zeros everywhere else."""

    def gap(size: int) -> list[Value]:
        return [g.constant(np.zeros(size, np.float32))] if size else []

    pieces, end = list[Value](), 0
    for name, where in packing.slices.items():
        if name in parts:
            pieces += [*gap(where.start - end), parts[name].ravel()]
            end = where.stop
    return g.concat([*pieces, *gap(packing.size - end)])
