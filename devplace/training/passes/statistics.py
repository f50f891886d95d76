"""The running means and variances of batch norm, updated inside the training graph."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from devplace.graph import Builder, Value
from devplace.graph.nodes import lineage
from devplace.graph.splicing import Splicer
from devplace.training.passes.nesting import carry, inner_nodes
from devplace.training.passes.shapes import declared_count
from devplace.tuning import BatchStatistics

_ONNX_MOMENTUM = 0.9


def updated(running: str) -> str:
    """The output that holds a running statistic after the batch."""
    return f"training/next {running}"


def update_statistics(model: ir.Model, norms: Sequence[BatchStatistics]) -> ir.Model:
    """The running statistics are inputs of `model`. Outputs of their next values replace those of the batch's."""
    if not norms:
        return model
    graph, splicer = model.graph, Splicer(model)  # A builder would infer the whole graph again.
    values = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for norm in norms:
        for running, name in ((norm.running_mean, norm.mean), (norm.running_variance, norm.variance)):
            moment, start = values[name], values[running]
            graph.outputs.remove(moment)
            # A layer that is used several times updates its statistics once for each use, in order.
            if (old := values.get(updated(running), start)) is not start:
                graph.outputs.remove(old)
                old.name = splicer.fresh(f"{running}/earlier")
            source = moment.producer()
            graph.append(end := ir.node("Identity", [None], metadata_props=lineage(source) if source else None))
            result = values[updated(running)] = end.outputs[0]
            result.name, result.type, result.shape = updated(running), start.type, start.shape
            moment = moment if moment.dtype == start.dtype else splicer.before(end, "CastLike", moment, start)
            change = splicer.before(end, "Mul", splicer.before(end, "Sub", moment, old), np.float32(1 - norm.momentum))
            end.replace_input_with(0, splicer.before(end, "Add", old, change))
            graph.outputs.append(result)
    return model


def train_nested_norms(g: Builder, batch_norms: Collection[str]) -> None:
    """Make those of these batch norms that lie in branches and loops use the batch, and update their statistics.

    Each call updates them, so a loop does in each turn, and a branch only where it is taken.
    """
    main = g.model.graph
    nested = [node for node in main.all_nodes() if node.graph is not main and node.outputs[0].name in batch_norms]
    updates: dict[ir.Value, dict[ir.Node, Value]] = {}
    for node in nested:
        x, *_, running_mean, running_variance = (value for value in node.inputs if value is not None)
        assert node.graph is not None
        with g.inside(node.graph), g.annotated(lineage(node)):
            rows = g.op("Reshape", g.wrap(x), [0, 0, -1])
            mean = rows.reduce("Mean", [0, 2])
            centred = rows - mean.unsqueeze(1)
            variance, count = (
                (centred * centred).reduce("Mean", [0, 2]),
                g.scalar(rows.dim(0) * rows.dim(2), rows.dtype),
            )
            unbiased = variance * (count / g.op("Max", count - 1, 1))
        node.replace_input_with(3, mean.ir)
        node.replace_input_with(4, variance.ir)
        updates.setdefault(running_mean, {})[node] = mean
        updates.setdefault(running_variance, {})[node] = unbiased
    for running, moments in updates.items():
        g.output(updated(running.name or ""), _carried(g, moments, main, g.wrap(running)))
    if nested:
        main.sort()


def _carried(g: Builder, moments: Mapping[ir.Node, Value], graph: ir.Graph, running: Value) -> Value:
    for node in list(graph):
        if node in moments:
            running += (moments[node] - running) * (1 - node.attributes.get_float("momentum", _ONNX_MOMENTUM))
        elif not moments.keys().isdisjoint(inner_nodes(node)):
            running = carry(g, node, running, partial(_carried, g, moments))
    return running


def lone_value_norms(g: Builder, batch_norms: Collection[str]) -> frozenset[str]:
    """Those of these batch norms to which one sample gives one value for each channel, and so no variance."""
    batch = declared_count(g)
    shapes = {name: g[name].known_shape for name in batch_norms}
    return frozenset(name for name, shape in shapes.items() if shape and shape[0] == batch and set(shape[2:]) <= {1})
