"""Inputs that take pixels as bytes, and normalize them on the device as the loader would have on the host."""

from collections.abc import Mapping

import numpy as np

from devplace.data.pixels import Normalization
from devplace.graph import Builder


def take_bytes(g: Builder, inputs: Mapping[str, Normalization]) -> Builder:
    """A builder on the same model, whose inputs keep their names, shapes and order."""
    if not inputs:
        return g
    graph = g.model.graph
    for name, (mean, scale) in inputs.items():
        old, pixels = g[name].ir, g.input(f"training/bytes of {name}", np.uint8, g[name].shape)
        floats = pixels.cast(np.float32)
        floats = floats - g.constant(mean) if mean.any() else floats
        floats = floats * g.constant(scale) if (scale != 1).any() else floats
        old.replace_all_uses_with(floats.ir)
        graph.inputs.remove(pixels.ir)
        graph.inputs[graph.inputs.index(old)] = pixels.ir
        pixels.ir.name = name
        pixels.ir.metadata_props.update(old.metadata_props)
    graph.sort()
    return Builder.from_model(g.finish())
