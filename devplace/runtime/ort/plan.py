"""What is kept of a graph once ONNX Runtime has it: the signature, and each node's origin and planned device."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from devplace.devices import CPU, Device, backend_of
from devplace.errors import RunError
from devplace.runtime.ort.engine import failing_node, plain_message
from devplace.tensors import TensorSpec

_LONGEST_FUSION = 5


class NodePlan(NamedTuple):
    """One ONNX node. For a node that came from no Caffe2 operator, the source is the node itself."""

    name: str
    op_type: str
    first_input: str
    first_output: str
    source_type: str
    source_name: str
    """The operator's name, or else its first output."""
    device: str
    reason: str
    """Why it stays on the CPU while the model runs elsewhere."""

    @property
    def source(self) -> str:
        return f"{self.source_type} {self.source_name!r}"


@dataclass(frozen=True)
class ModelPlan:
    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    nodes: Sequence[NodePlan]
    unmatched: Sequence[str] = ()
    """The fallback entries that match no node."""

    def origin(self, name: str, kernel: str = "") -> NodePlan | None:
        """The node behind one that ONNX Runtime names. Its optimisers add to the name of a node or of its output."""
        name = name.removeprefix("fused ")
        ends = [len(name), *reversed([match.start() for match in re.finditer("[_/ ]", name)])]
        named = node = next((self._by_name[name[:end]] for end in ends if end and name[:end] in self._by_name), None)
        if name in self._by_name and name not in self._by_output:
            return named
        # A fused chain may be named after its end, while the work is that of its start.
        for _ in range(_LONGEST_FUSION):
            if node is None or node.op_type == kernel.removeprefix("Fused"):
                return node or named
            node = self._by_output.get(node.first_input)
        return named

    def culprit(self, error: Exception) -> str:
        """What an error of ONNX Runtime blames, in the terms of the source net."""
        name, kernel = failing_node(error)
        node = self.origin(name, kernel)
        return f"the operator {node.source}" if node else f"the node {name!r}" if name else "the model"

    def failure(self, error: Exception, device: Device) -> RunError:
        """An error of a run, with a remedy."""
        message, remedy = plain_message(error), "Check the inputs' shapes and values."
        if claim := failing_node(error)[0].partition(" checks that ")[2]:
            message = f"it requires that {claim}"
        elif "Failed to allocate" in message or "bad_alloc" in message:
            remedy = "Use a smaller input or batch."
        elif "requires f16" in message:
            remedy = 'This device has no float16: use `precision="float32"`.'
        elif device != CPU and "NOT_IMPLEMENTED" in str(error):
            remedy = f"Keep it on the CPU with `fallback=`. {backend_of(device).remedy}".strip()
        return RunError(f"{self.culprit(error)} failed: {message}. {remedy}")

    @cached_property
    def _by_output(self) -> dict[str, NodePlan]:
        return {node.first_output: node for node in self.nodes if node.first_output}

    @cached_property
    def _by_name(self) -> dict[str, NodePlan]:
        return self._by_output | {node.name: node for node in self.nodes}

    def to_json(self) -> dict[str, Any]:
        def specs(named: Mapping[str, TensorSpec]) -> dict[str, Any]:
            return {name: (spec.dtype.name, spec.shape) for name, spec in named.items()}

        signature = {"inputs": specs(self.inputs), "outputs": specs(self.outputs)}
        return {**signature, "nodes": self.nodes, "unmatched": self.unmatched}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "ModelPlan":
        def specs(named: Mapping[str, Any]) -> dict[str, TensorSpec]:
            return {
                name: TensorSpec(np.dtype(dtype), None if shape is None else tuple(shape))
                for name, (dtype, shape) in named.items()
            }

        nodes = [NodePlan(*node) for node in data["nodes"]]
        return cls(specs(data["inputs"]), specs(data["outputs"]), nodes, data["unmatched"])


class NodeAssignment(NamedTuple):
    """Where a node was meant to run, and where it does: None if ONNX Runtime folded it away or fused it."""

    name: str
    op_type: str
    source: str
    planned: str
    actual: str | None
    reason: str


@dataclass(frozen=True)
class Assignment:
    """The plan beside the assignment that ONNX Runtime reports."""

    device: str
    nodes: Sequence[NodeAssignment]

    @classmethod
    def compare(cls, plan: ModelPlan, device: str, actual: Mapping[str, str]) -> "Assignment":
        """Internal to devplace: `actual` maps the names of ONNX Runtime's nodes to devices."""
        found = {node.name: where for name, where in actual.items() if (node := plan.origin(name))} | dict(actual)
        nodes = []
        for node in plan.nodes:
            where, reason = found.get(node.name), node.reason
            if where not in (None, node.device) and not reason:
                reason = "ONNX Runtime's choice: the provider has no kernel for it, or it only computes shapes"
            nodes.append(NodeAssignment(node.name, node.op_type, node.source, node.device, where, reason))
        return cls(device, nodes)

    @property
    def differences(self) -> list[NodeAssignment]:
        """The nodes that run elsewhere than planned."""
        return [node for node in self.nodes if node.actual not in (None, node.planned)]

    @property
    def counts(self) -> dict[str, int]:
        """How many nodes each device really runs."""
        return dict(Counter(node.actual for node in self.nodes if node.actual is not None))

    def to_json(self) -> dict[str, Any]:
        """The assignment as plain data.

        Returns:
            The `device`, the `planned` and `actual` counts for each device, the names of the `differences`, and all
            `nodes`.
        """
        return {
            "device": self.device,
            "planned": dict(Counter(node.planned for node in self.nodes)),
            "actual": self.counts,
            "differences": [node.name for node in self.differences],
            "nodes": [node._asdict() for node in self.nodes],
        }
