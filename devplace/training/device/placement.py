"""What ONNX Runtime made of a training graph: the nodes that it left on the CPU, and the bytes that cross in a step."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from devplace.devices import CPU
from devplace.graph.nodes import values_read
from devplace.tensors import Dim, TensorSpec
from devplace.training.device.pipeline import DevicePipeline
from devplace.training.losses import AROUND
from devplace.training.passes.dropout import PLACE
from devplace.training.programs import SEED

_CONTROL_FLOW = ("If", "Loop", "Scan")


def nodes_on_cpu(pipeline: DevicePipeline) -> tuple[list[dict[str, Any]], int]:
    """Those that compute, by the operator that they came from; and the number of those that only work out shapes."""
    from_shapes: set[str | None] = {SEED, PLACE, AROUND}  # The host knows these few numbers as well.
    found: dict[tuple[str, str, str], list[str]] = {}
    shape_nodes = 0
    for stage, program in zip(pipeline.stages, pipeline.programs, strict=True):
        from_shapes.update(name for graph in stage.model.graphs() for name in graph.initializers)
        for node, plan, placed in zip(
            stage.model.graph.all_nodes(), program.plan.nodes, program.assignment.nodes, strict=True
        ):
            reads = (value.name in from_shapes for value in values_read(node) if value is not None)
            if is_of_shapes := node.op_type in ("Shape", "Size") or (all(reads) and node.op_type not in _CONTROL_FLOW):
                from_shapes.update(value.name for value in node.outputs)
            if placed.actual == str(CPU) and is_of_shapes:
                shape_nodes += 1
            elif placed.actual == str(CPU):
                found.setdefault((plan.source_type, plan.source_name, placed.reason), []).append(node.op_type)
    listed = [
        {"type": kind, "output": name, "reason": why, "nodes": types} for (kind, name, why), types in found.items()
    ]
    return listed, shape_nodes


def copied_bytes(pipeline: DevicePipeline, shapes: Mapping[str, tuple[Dim, ...]]) -> dict[str, int]:
    """Up and down in a pass over inputs of these shapes, and how many more copies have sizes that only a run tells."""
    up, down, sizes = list(pipeline.uploaded.values()), list[TensorSpec](), dict[Dim, Dim]()
    for stage, program in zip(pipeline.stages, pipeline.programs, strict=True):
        for name in shapes.keys() & program.inputs.keys():
            sizes.update(zip(program.inputs[name].shape or (), shapes[name], strict=False))
        if (crossings := program.crossings) is None:
            continue
        up += [*crossings.uploads, *(program.outputs[name] for name in stage.sums)]
        up += [program.outputs[name] for name in crossings.host_outputs & pipeline.on_device]
        down += [*crossings.downloads, *(program.inputs[name] for name in crossings.host_inputs & pipeline.on_device)]
        leaving = program.outputs.keys() - crossings.host_outputs - pipeline.on_device
        down += [program.outputs[name] for name in leaving]

    def counted(specs: Iterable[TensorSpec]) -> list[int | None]:
        dims = ([size if isinstance(size, int) else size and sizes.get(size) for size in x.shape or ()] for x in specs)
        known: list[Any] = [each if all(isinstance(size, int) for size in each) else None for each in dims]
        return [
            None if each is None or spec.shape is None else spec.dtype.itemsize * math.prod(each)
            for spec, each in zip(specs, known, strict=True)
        ]

    ups, downs = counted(up), counted(down)
    return {"up": sum(filter(None, ups)), "down": sum(filter(None, downs)), "unsized": [*ups, *downs].count(None)}
