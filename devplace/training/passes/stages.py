"""Cutting a training graph into stages, between which the ranks can talk."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from devplace.graph import metadata
from devplace.graph.nodes import lineage, values_read
from devplace.graph.splicing import Splicer


@dataclass(frozen=True)
class Stage:
    model: ir.Model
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
    """One stage for each group of outputs, in order. The outputs that are in no group come with the first.

    No stage reads a group's outputs, so they may be overwritten as soon as their own has ended.
    """
    if len(groups) == 1:
        return [Stage(model)]
    outputs = {value.name: value for value in model.graph.outputs}
    splicer = Splicer(model)
    goals = [[_unread(outputs.pop(name), splicer) for name in group] for group in groups]
    goals[0] += outputs.values()
    return [Stage(part) for part in _cut(model, goals)]


def _unread(output: ir.Value, splicer: Splicer) -> ir.Value:
    """The output, or a copy that takes its name, if nodes read it."""
    if not output.uses() or (node := output.producer()) is None:
        return output
    name, output.name = output.name or "", splicer.fresh(f"{output.name}/inner")
    copy = ir.val(name, type=output.type, shape=output.shape)
    node.append(ir.node("Identity", [output], outputs=[copy], metadata_props=lineage(node)))
    return copy


def _cut(model: ir.Model, goals: Sequence[Sequence[ir.Value]]) -> list[ir.Model]:
    """Each node runs in the first stage whose goals need it."""
    stage_of: dict[ir.Node | None, int] = {}
    taken: list[dict[ir.Value, None]] = [{} for _ in goals]
    given = [dict.fromkeys(wanted) for wanted in goals]
    for stage, wanted in enumerate(goals):
        pending = list(wanted)
        while pending:
            node = (value := pending.pop()).producer()
            if node is not None and node not in stage_of:
                stage_of[node] = stage
                pending += _reads(node)
            elif stage_of.get(node) != stage and not value.is_initializer():
                taken[stage][value] = None
                if node is not None:
                    given[stage_of[node]][value] = None
    return [part_of(model, inputs, outputs) for inputs, outputs in zip(taken, given, strict=True)]


def part_of(model: ir.Model, inputs: Iterable[ir.Value], outputs: Iterable[ir.Value]) -> ir.Model:
    return ir.Model(ir.convenience.extract(model.graph, list(inputs), list(outputs)), ir_version=model.ir_version)


def _reads(node: ir.Node) -> list[ir.Value]:
    return [value for value in values_read(node) if value is not None]
