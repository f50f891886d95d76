"""Cutting a training graph into stages, between which the ranks can talk."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from devplace.graph import metadata
from devplace.graph.nodes import values_read


@dataclass(frozen=True)
class Stage:
    model: ir.Model | onnx.ModelProto
    sums: tuple[str, ...] = ()
    """The outputs that must be replaced by their sums over the ranks before later stages read them."""


def cut_at_sums(model: ir.Model) -> list[Stage]:
    """As few stages as the graph's sums over all ranks allow. Sums that do not depend on each other travel together."""
    depths: dict[ir.Value, int] = {}
    sums: dict[int, list[ir.Value]] = {}
    for node in model.graph:
        depth = max((depths.get(value, 0) for value in _reads(node)), default=0)
        if metadata.GLOBAL_SUM in node.metadata_props:
            sums.setdefault(depth, []).append(node.outputs[0])
            depth += 1
        depths.update(dict.fromkeys(node.outputs, depth))
    if not sums:
        return [Stage(model)]
    goals = [list(sums.get(depth, ())) for depth in range(len(sums) + 1)]
    for output in model.graph.outputs:
        goals[depths.get(output, 0)].append(output)
    return [
        Stage(part, tuple(value.name or "" for value in sums.get(depth, ())))
        for depth, part in enumerate(_cut(model, goals))
    ]


def cut_after(model: ir.Model, groups: Sequence[Sequence[str]]) -> list[Stage]:
    """One stage for each group of outputs, in order. The outputs that are in no group come with the first."""
    if len(groups) == 1:
        return [Stage(model)]
    outputs = {value.name: value for value in model.graph.outputs}
    goals = [[outputs.pop(name) for name in group] for group in groups]
    goals[0] += outputs.values()
    return [Stage(part) for part in _cut(model, goals)]


def _cut(model: ir.Model, goals: Sequence[Sequence[ir.Value]]) -> list[onnx.ModelProto]:
    """Each node runs in the first stage whose goals need it."""
    stage_of: dict[ir.Node, int] = {}
    for stage, wanted in enumerate(goals):
        pending = list(wanted)
        while pending:
            if (node := pending.pop().producer()) is not None and node not in stage_of:
                stage_of[node] = stage
                pending += _reads(node)
    nodes: list[list[ir.Node]] = [[] for _ in goals]
    taken: list[dict[ir.Value, None]] = [{} for _ in goals]
    given: list[dict[ir.Value, None]] = [{} for _ in goals]
    for node in filter(stage_of.__contains__, model.graph):
        nodes[stage_of[node]].append(node)
    for stage, wanted in enumerate(goals):
        for value in (*wanted, *(value for node in nodes[stage] for value in _reads(node))):
            producer = value.producer()
            origin = None if producer is None else stage_of.get(producer)
            if origin != stage:
                taken[stage][value] = None
            if origin is not None and (origin != stage or value in wanted):
                given[origin][value] = None
    return [_model_of(model, *parts) for parts in zip(nodes, taken, given, strict=True)]


def _model_of(
    whole: ir.Model, nodes: Sequence[ir.Node], taken: Iterable[ir.Value], given: Iterable[ir.Value]
) -> onnx.ModelProto:
    view = ir.GraphView(
        [value for value in taken if not value.is_initializer()],
        list(given),
        nodes=nodes,
        initializers=[value for value in taken if value.is_initializer()],
        name="stage",
    )
    opsets = [onnx.helper.make_opsetid(domain, version) for domain, version in whole.opset_imports.items()]
    graph = ir.serde.serialize_graph(view)  # type: ignore[arg-type]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=whole.ir_version)


def _reads(node: ir.Node) -> list[ir.Value]:
    return [value for value in values_read(node) if value is not None]
