"""The running means and variances of batch norm, updated inside the training graph."""

from collections.abc import Collection, Sequence

import numpy as np
import onnx_ir as ir

from devplace.graph import Builder, Value
from devplace.graph.nodes import lineage
from devplace.tuning import BatchStatistics


def updated(running: str) -> str:
    """The output that holds a running statistic after the batch."""
    return f"training/next {running}"


def update_statistics(model: ir.Model, norms: Sequence[BatchStatistics]) -> ir.Model:
    """The running statistics are inputs of `model`. Outputs of their next values replace those of the batch's."""
    if not norms:
        return model
    g = Builder.from_model(model)
    latest: dict[str, Value] = {}
    for norm in norms:
        for running, moment in ((norm.running_mean, g[norm.mean]), (norm.running_variance, g[norm.variance])):
            model.graph.outputs.remove(moment.ir)
            # A layer that is used several times updates its statistics once for each use, in order.
            old, node = latest[running] if running in latest else g[running], moment.ir.producer()
            with g.annotated(lineage(node) if node else {}):
                latest[running] = old + (moment.cast(np.float32) - old) * (1 - norm.momentum)
    for running, value in latest.items():
        g.output(updated(running), value)
    return g.finish()


def lone_value_norms(g: Builder, batch_norms: Collection[str]) -> frozenset[str]:
    """Those of these batch norms to which one sample gives one value for each channel, and so no variance."""
    batch = g.wrap(g.model.graph.inputs[0]).shape[0]
    shapes = {name: g[name].known_shape for name in batch_norms}
    return frozenset(name for name, shape in shapes.items() if shape and shape[0] == batch and set(shape[2:]) <= {1})
