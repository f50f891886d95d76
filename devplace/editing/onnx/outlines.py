"""An ONNX graph in the terms in which nets are listed and compared. Nothing can run this form."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping

import onnx_ir as ir

from devplace.graph import metadata
from devplace.graph.nodes import operator_of
from devplace.graph.user_models import fed_inputs, spec_of
from devplace.net import Argument, Net, Op
from devplace.tensors import Array

_SHORT_TENSOR = 8
_SHOWN_METADATA = {metadata.DEVICE: "device", metadata.LAYER_ANNOTATION: "pin", metadata.STOP_GRADIENT: "stop_gradient"}


def graph_outline(graph: ir.Graph) -> tuple[Net, list[str], list[str], Mapping[str, Array]]:
    return net_of(graph), _declared(fed_inputs(graph)), _declared(graph.outputs), _Initializers(graph)


def net_of(graph: ir.Graph) -> Net:
    return Net(tuple(map(op_of, graph)), external_inputs=_names(graph.inputs), external_outputs=_names(graph.outputs))


def op_of(node: ir.Node) -> Op:
    arguments = [_argument(attribute) for attribute in node.attributes.values()]
    notes = node.metadata_props
    arguments += [Argument.of(name, notes[key]) for key, name in _SHOWN_METADATA.items() if notes.get(key)]
    return Op(operator_of(node), _names(node.inputs), _names(node.outputs), tuple(arguments), node.name or "")


def facts_of(model: ir.Model) -> dict[str, str]:
    """What a model says of itself."""
    facts = {f"opset {domain}".strip(): str(version) for domain, version in model.opset_imports.items()}
    facts["IR version"] = str(model.ir_version)
    facts["producer"] = f"{model.producer_name or ''} {model.producer_version or ''}".strip()
    return {name: text for name, text in facts.items() if text}


def _argument(attribute: ir.Attr) -> Argument:
    name, value = attribute.name, attribute.value
    if attribute.is_ref():
        return Argument.of(name, f"@{attribute.ref_attr_name}")
    if attribute.type == ir.AttributeType.GRAPH:
        graph = attribute.as_graph()
        # A subgraph's own weights are compared as the constants that they are.
        weights = [
            Op.make("Initializer", (), weight, value=_tensor_text(held.const_value))
            for weight, held in graph.initializers.items()
            if held.const_value is not None
        ]
        inner = net_of(graph)
        return Argument(name, n=Net((*weights, *inner.ops), "", inner.external_inputs, inner.external_outputs))
    if attribute.type == ir.AttributeType.TENSOR:
        return Argument.of(name, _tensor_text(attribute.as_tensor()))
    is_plain = all(
        isinstance(item, int | float | str | bytes) for item in (value if isinstance(value, tuple) else [value])
    )
    return Argument.of(name, value if is_plain else str(value))


def _tensor_text(tensor: ir.TensorProtocol) -> str:
    array = tensor.numpy()
    kind = f"{array.dtype.name}{list(array.shape)}"
    if array.size <= _SHORT_TENSOR or tensor.dtype == ir.DataType.STRING:
        return f"{kind} {array.tolist()}"
    return f"{kind} with the checksum {hashlib.sha256(tensor.tobytes()).hexdigest()[:16]}"


def _names(values: Iterable[ir.Value | None]) -> tuple[str, ...]:
    return tuple((value and (value.name or "")) or "" for value in values)


def _declared(values: Iterable[ir.Value]) -> list[str]:
    return [f"{value.name} {spec_of(value) or ''}".strip() for value in values]


class _Initializers(Mapping[str, Array]):
    def __init__(self, graph: ir.Graph) -> None:
        held = {name: value.const_value for name, value in graph.initializers.items()}
        self._tensors = {name: tensor for name, tensor in held.items() if tensor is not None}

    def __getitem__(self, name: str) -> Array:
        return self._tensors[name].numpy()

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
