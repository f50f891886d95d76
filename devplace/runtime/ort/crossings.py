"""Where a loaded model passes between the host and its device, read from the graph that ONNX Runtime really runs."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from devplace.runtime.ort.preparation import spec_of
from devplace.tensors import TensorSpec

_CONTROL_FLOW = ("If", "Loop", "Scan")


class Crossings(NamedTuple):
    uploads: tuple[TensorSpec, ...]
    """What is copied to the device in the middle of a run."""
    downloads: tuple[TensorSpec, ...]
    host_inputs: frozenset[str]
    """The inputs that are read on the host."""
    host_outputs: frozenset[str]
    unread: frozenset[str]
    has_control_flow: bool

    @property
    def is_empty(self) -> bool:
        """Whether the host does nothing but launch kernels."""
        return not (self.uploads or self.downloads or self.host_inputs or self.host_outputs or self.has_control_flow)

    @classmethod
    def read(cls, optimized: Path, host_inputs: Collection[str], host_outputs: Collection[str]) -> "Crossings":
        graph = ir.load(optimized).graph
        nodes = list(graph.all_nodes())

        def copied(op_type: str) -> tuple[TensorSpec, ...]:
            ends = ([*node.inputs, *node.outputs] for node in nodes if node.op_type == op_type)
            # Only one end of a copy need have a shape.
            known = ([spec_of(value) for value in both if value is not None] for both in ends)
            return tuple(max(specs, key=lambda spec: spec.shape is not None) for specs in known)

        read = frozenset(host_inputs) & {value.name for value in graph.inputs if value.uses()}
        has_control_flow = any(node.op_type in _CONTROL_FLOW for node in nodes)
        copies = copied("MemcpyFromHost"), copied("MemcpyToHost")
        return cls(*copies, read, frozenset(host_outputs), frozenset(host_inputs) - read, has_control_flow)
