"""What the first release took for the weights of an ONNX model. Its checkpoints resume only with exactly those."""

import warnings
from collections.abc import Hashable, Mapping

import numpy as np
import onnx_ir as ir

from devplace.errors import DevplaceWarning
from devplace.training.model.weights import Weight, is_statistic, listed
from devplace.training.passes import pytorch

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "PRelu")
_NORMALISATIONS = ("BatchNormalization", "InstanceNormalization", "LayerNormalization", "GroupNormalization")
_MOST_MERGED_VALUES = 1024
REASON = "as when the run began"


def classify(value: ir.Value) -> Weight:
    return Weight((value.name or "",), "weight" if _is_weight(value) else "constant", REASON)


def warn_of_differences(then: Mapping[str, Weight], now: Mapping[str, Weight]) -> None:
    old, new = ({name for name, weight in each.items() if weight.kind == "weight"} for each in (then, now))
    changes = [f"would not train {listed(sorted(old - new))} as it stands"] if old - new else []
    changes += [f"would train {listed(sorted(new - old))}"] if new - old else []
    if changes:
        message = (
            "the checkpoint is from an earlier devplace, and the run goes on with the weights that it began with. "
            f"A new run {', and '.join(changes)}."
        )
        warnings.warn(message, DevplaceWarning, stacklevel=2)


def untie(graph: ir.Graph) -> None:
    for node in list(graph):
        source, alias = (node.inputs[0], node.outputs[0]) if node.op_type == "Identity" else (None, None)
        if source and alias and source.is_initializer() and not alias.is_graph_output() and _is_weight(source):
            name, alias.name = alias.name or "", None
            alias.replace_all_uses_with(_copy(graph, source, name))
            graph.remove(node, safe=True)
    taken = set(ir.convenience.create_value_mapping(graph))
    for name, value in list(graph.initializers.items()):
        for count, uses in enumerate(_layers(value)[1:] if len(value.uses()) > 1 and _is_weight(value) else [], 1):
            fresh = f"{name}_{count}"
            while fresh in taken:
                fresh += "_"
            copy = _copy(graph, value, fresh)
            for node, position in uses:
                node.replace_input_with(position, copy)


def _is_weight(value: ir.Value) -> bool:
    tensor = value.const_value
    if tensor is None or not tensor.dtype.is_floating_point():
        return False
    if is_statistic(value):
        return True
    if kind := value.metadata_props.get(pytorch.KIND):
        return kind == "PARAMETER"
    if tensor.size == 1:
        is_in_layer = any(node.op_type in _LAYERS + _NORMALISATIONS for node in value.consumers())
        return is_in_layer or "bias" in (value.name or "")
    return bool(np.isfinite(tensor.numpy()).all())


def _layers(weight: ir.Value) -> list[list[tuple[ir.Node, int]]]:
    assert weight.const_value is not None
    uses = [(node, position) for node, position in weight.uses() if node.op_type not in ("Shape", "CastLike")]
    if weight.const_value.size > _MOST_MERGED_VALUES:
        return []
    is_uniform = np.ptp(weight.const_value.numpy()) == 0
    if not is_uniform and len({(node.op_type, position) for node, position in uses}) > 1:
        return []
    layers: dict[Hashable, list[tuple[ir.Node, int]]] = {}
    for node, position in uses:
        module = node.metadata_props.get(pytorch.SCOPES, "").rpartition(",")[0] or (node if is_uniform else None)
        layers.setdefault((module, position), []).append((node, position))
    return list(layers.values())


def _copy(graph: ir.Graph, weight: ir.Value, name: str) -> ir.Value:
    assert weight.const_value is not None
    tensor = ir.Tensor(weight.const_value.numpy(), name=name)
    graph.register_initializer(copy := ir.val(name, tensor.dtype, tensor.shape, const_value=tensor))
    return copy
