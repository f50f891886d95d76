"""Planning a device for each ONNX node, in the metadata that ONNX Runtime obeys."""

from collections.abc import Iterable, Iterator, Sequence

import onnx
import onnx_ir as ir

from devplace.devices import CPU, Device, FallbackList, KernelTable, backend_of
from devplace.graph import metadata
from devplace.graph.nodes import values_read

# ONNX Runtime turns these into a weight and a Cast before it looks for kernels.
_REPLACED_ON_LOADING = ("Constant", "CastLike")
_REASON = "devplace.fallback"
_PINNED = "pinned in the model"
_NO_KERNEL = "no kernel"
_TRAINS = "the kernel has no training mode"
_MEASURES = "its sizes are read by a node on the CPU"
_MEASURING = ("Shape", "Size", "SequenceLength")


def pin_nodes(model: ir.Model, device: str | Device, fallback: Iterable[str] | FallbackList = ()) -> dict[ir.Node, str]:
    """Plan every node of `model`, in place, for `device` or for the CPU. Gives the reason for each CPU node.

    A node stays on the CPU if the fallback list matches it or its source operator, if the model already pins it there
    and no `!` entry frees it, if the backend has no kernel for it, or if it lies inside such a node.
    """
    device = Device.parse(device)
    nodes = list(model.graph.all_nodes())
    listed = fallback if isinstance(fallback, FallbackList) else FallbackList(fallback, device)
    kernels = backend_of(device).kernels
    # In a model that was planned for the CPU as a whole, no node was singled out.
    was_split = any(node.metadata_props.get(metadata.DEVICE) != str(CPU) for node in nodes)
    reasons: dict[ir.Node, str] = {}

    def reason_for(node: ir.Node) -> str | None:
        labels = (node.op_type, _own_name(node), *source_operator(node))
        if reason := listed.reason(*labels):
            return reason
        if was_split and _is_pinned_by_choice(node) and not listed.frees(*labels):
            return _PINNED
        if kernels is not None and node.op_type == "BatchNormalization" and node.attributes.get_int("training_mode"):
            return _TRAINS
        return None if kernels is None else _missing_kernel(node, model, kernels)

    # Outer nodes come first.
    for node in nodes if device.kind != CPU.kind else ():
        own_reason = reason_for(node)
        if node not in reasons and own_reason:
            reasons[node] = own_reason
            reasons.update(dict.fromkeys(_inner_nodes(node), f"inside a {node.op_type} that is on the CPU"))
    spared = _part_from_sizes(nodes, reasons) if device.kind == "cuda" else []
    for node in nodes:
        if node in reasons:
            pin(node, node.metadata_props.get(_REASON, _PINNED) if reasons[node] == _PINNED else reasons[node])
        else:
            node.metadata_props[metadata.DEVICE] = str(device)
            node.metadata_props.pop(metadata.LAYER_ANNOTATION, None)
            node.metadata_props.pop(_REASON, None)
    for node in spared:
        del node.metadata_props[metadata.LAYER_ANNOTATION]
    return reasons


def _part_from_sizes(nodes: Sequence[ir.Node], reasons: dict[ir.Node, str]) -> list[ir.Node]:
    """ONNX Runtime's CUDA provider follows the arithmetic on shapes, and crashes where that leads to a pinned node.

    A node with no kernel comes to the CPU without a pin: those are given back. For any other, the nodes that take the
    shapes are added to `reasons`, together with their twins, which ONNX Runtime may merge them with.
    """
    measured: dict[ir.Value | None, set[ir.Value | None]] = {}
    spared, on_host = [], set()
    for node in nodes:
        read = [value for value in values_read(node) if value is not None and value.graph is node.graph]
        tensors = {tensor for value in read for tensor in measured.get(value, ())}
        if node not in reasons and node.op_type in _MEASURING:
            measured[node.outputs[0]] = {node.inputs[0], *tensors}
        elif node not in reasons and all(value in measured or _is_given(value) for value in read):
            measured.update(dict.fromkeys(node.outputs, tensors))
        elif node in reasons and tensors and reasons[node].startswith(_NO_KERNEL):
            spared.append(node)
        elif node in reasons:
            on_host |= tensors
    for node in nodes:
        if node.op_type in _MEASURING and node.inputs[0] in on_host:
            reasons.setdefault(node, _MEASURES)
    return spared


def _is_given(value: ir.Value) -> bool:
    return (node := value.producer()) is None or node.op_type == "Constant"


def pin(node: ir.Node, reason: str) -> None:
    """The reason travels with the node, so that a saved model still explains itself."""
    node.metadata_props.update({metadata.DEVICE: str(CPU), metadata.LAYER_ANNOTATION: str(CPU), _REASON: reason})


def device_of(node: ir.Node) -> Device:
    """The CPU where nothing was planned."""
    return CPU if is_pinned(node) else Device.parse(node.metadata_props.get(metadata.DEVICE) or CPU)


def reason_of(node: ir.Node) -> str | None:
    return node.metadata_props.get(_REASON, _PINNED if is_pinned(node) else None)


def _is_pinned_by_choice(node: ir.Node) -> bool:
    """A kernel that was missing may exist on another device, or once the node has another opset or type."""
    return is_pinned(node) and not node.metadata_props.get(_REASON, "").startswith(
        (_NO_KERNEL, "inside a", _MEASURES, _TRAINS)
    )


def is_pinned(node: ir.Node) -> bool:
    """Whether the node must stay off the accelerator."""
    return node.metadata_props.get(metadata.LAYER_ANNOTATION) == str(CPU)


def source_operator(node: ir.Node) -> tuple[str, str]:
    """The type of the operator that the node came from, and its name or else its first output; or the node's own."""
    props = node.metadata_props
    name = props.get(metadata.SOURCE_NAME) or props.get(metadata.SOURCE_OUTPUT) or _own_name(node)
    return props.get(metadata.SOURCE_TYPE, node.op_type), name


def _own_name(node: ir.Node) -> str:
    return node.name or next((value.name for value in node.outputs if value.name), "")


def _inner_nodes(node: ir.Node) -> Iterator[ir.Node]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()
        elif attribute.type == ir.AttributeType.GRAPHS:
            for graph in attribute.as_graphs():
                yield from graph.all_nodes()


def _missing_kernel(node: ir.Node, model: ir.Model, kernels: KernelTable) -> str | None:
    try:
        schema = onnx.defs.get_schema(node.op_type, model.opset_imports.get(node.domain, 0), node.domain)
    except onnx.defs.SchemaError:
        return None  # A function of the model, or an operator of ONNX Runtime's own: the provider decides.
    if node.op_type in _REPLACED_ON_LOADING:
        return None
    types: dict[str, str] = {}
    for formals, values in ((schema.inputs, node.inputs), (schema.outputs, node.outputs)):
        for formal, value in zip(formals, values, strict=False):
            if value is not None and isinstance(value.type, ir.TensorType):
                types.setdefault(formal.type_str, value.type.dtype.name.lower())
    return kernels.missing(node.op_type, schema.since_version, types, node.domain)
