"""Reading the nodes of an existing graph."""

from collections.abc import Iterator
from typing import Any

import onnx_ir as ir

from devplace.graph import metadata
from devplace.graph.cleanup import subgraphs

_INHERITED_KEYS = (metadata.SOURCE_TYPE, metadata.SOURCE_NAME, metadata.SOURCE_OUTPUT, *metadata.PIN_KEYS)
_QUANTIZERS = ("QuantizeLinear", "DynamicQuantizeLinear")
_QUANTIZED_ARITHMETIC = ("MatMulInteger", "ConvInteger", "QLinear", "QGemm")
_KEEPING_QUANTIZATION = frozenset(
    """Add Clip Concat DepthToSpace Expand Flatten Gather Identity MaxPool Pad Relu Reshape Resize Slice Split
    Squeeze Transpose Unsqueeze""".split()
)


def operator_of(node: ir.Node) -> str:
    """`Conv` for a standard operator, and `domain.Type` for any other."""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def values_read(node: ir.Node) -> list[ir.Value | None]:
    """The node's inputs, then the outer values that its subgraphs read, in the order of their first use."""
    return [*node.inputs, *dict.fromkeys(value for graph in subgraphs(node) for value in _outer_values(graph))]


def lineage(node: ir.Node) -> dict[str, str]:
    """The metadata that nodes derived from this one inherit: its source and its pin."""
    return {key: node.metadata_props[key] for key in _INHERITED_KEYS if key in node.metadata_props}


def describe(node: ir.Node) -> str:
    """The node in words, with the operator that it was converted from."""
    facts = node.metadata_props
    if source := facts.get(metadata.SOURCE_TYPE):
        name = facts.get(metadata.SOURCE_NAME) or facts.get(metadata.SOURCE_OUTPUT, "")
        return f"ONNX's {operator_of(node)}, from the {source} operator {name!r}"
    return f"the {operator_of(node)} node {node.name or node.outputs[0].name!r}"


def is_random(op_type: str) -> bool:
    return op_type.startswith(("Random", "Bernoulli", "Multinomial", "Dropout"))


def is_quantized(value: ir.Value | None) -> bool:
    """Whether its integers stand for real numbers that the graph computed."""
    while value is not None and (node := value.producer()) is not None:
        if node.op_type in _QUANTIZERS or node.op_type.startswith(_QUANTIZED_ARITHMETIC):
            return value.index() == 0
        value = node.inputs[0] if node.op_type in _KEEPING_QUANTIZATION else None
    return False


def _outer_values(graph: ir.Graph) -> Iterator[ir.Value]:
    own = {*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)}
    read = (*(value for node in graph for value in values_read(node)), *graph.outputs)
    return (value for value in read if value is not None and value not in own)
