"""Making an ONNX model ready for ONNX Runtime. Imported on demand, as importing onnx takes a second."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir

from devplace.devices import CPU, Device, FallbackList
from devplace.graph import metadata
from devplace.graph.files import from_proto, save_onnx
from devplace.graph.pins import pin_nodes, source_operator
from devplace.graph.row_tracking import infer_shapes
from devplace.runtime.ort.plan import ModelPlan, NodePlan
from devplace.tensors import TensorSpec

# A session keeps the bytes that it was given, so larger models go through a file.
_IN_MEMORY_BYTES = 16 << 20


def prepare(model: ir.Model | onnx.ModelProto, device: Device, fallback: Iterable[str]) -> tuple[ir.Model, ModelPlan]:
    """A copy of `model` that shares its weights, in which every node has a pin and a name of its own."""
    model = model.clone() if isinstance(model, ir.Model) else from_proto(model)
    if device != CPU and any(value.type is None for node in model.graph for value in node.outputs if value.name):
        infer_shapes(model)  # Kernels are chosen by element type.
    listed = FallbackList(fallback, device)
    reasons = pin_nodes(model, device, listed)
    taken = {node.name for node in model.graph.all_nodes()}
    nodes: dict[str, NodePlan] = {}
    for node in model.graph.all_nodes():
        source = source_operator(node)
        if not node.name or node.name in nodes:
            node.name = f"{node.op_type}_{len(nodes)}"
            while node.name in taken:
                node.name += "_"
        ends = (_first_name(node.inputs), _first_name(node.outputs))
        placement = (node.metadata_props[metadata.DEVICE], reasons.get(node, ""))
        nodes[node.name] = NodePlan(node.name, node.op_type, *ends, *source, *placement)
    inputs = _specs(value for value in model.graph.inputs if value.name not in model.graph.initializers)
    unmatched = [] if device == CPU else listed.unmatched
    return model, ModelPlan(inputs, _specs(model.graph.outputs), list(nodes.values()), unmatched)


@contextlib.contextmanager
def serialized(model: ir.Model) -> Iterator[bytes | Path]:
    """The model as ONNX Runtime loads it."""
    tensors = [value.const_value for graph in model.graphs() for value in graph.initializers.values()]
    external = any(isinstance(tensor, ir.ExternalTensor) for tensor in tensors)
    if not external and sum(tensor.nbytes for tensor in tensors if tensor is not None) <= _IN_MEMORY_BYTES:
        yield ir.to_proto(model).SerializeToString()
        return
    with tempfile.TemporaryDirectory(prefix="devplace-", ignore_cleanup_errors=True) as folder:
        save_onnx(model, Path(folder, "model.onnx"))
        yield Path(folder, "model.onnx")


def _first_name(values: Sequence[ir.Value | None]) -> str:
    return (values[0].name or "") if values and values[0] is not None else ""


def _specs(values: Iterable[ir.Value]) -> dict[str, TensorSpec]:
    return {value.name or "": spec_of(value) for value in values}


def spec_of(value: ir.Value) -> TensorSpec:
    if not isinstance(value.type, ir.TensorType) or value.type.dtype == ir.DataType.UNDEFINED:
        return TensorSpec(np.dtype(object), None)
    if value.shape is None:
        return TensorSpec(value.type.dtype.numpy(), None)
    # Some exporters write -1 for a free size.
    shape = tuple((dim if dim >= 0 else None) if isinstance(dim, int) else dim.value for dim in value.shape)
    return TensorSpec(value.type.dtype.numpy(), shape)
