"""Undoing what PyTorch's exporters do to weights that happen to be equal, as many of a new model's are."""

import warnings
from collections.abc import Callable, Hashable, Sequence

import numpy as np
import onnx_ir as ir

from devplace.errors import DevplaceWarning

_SCOPES = "pkg.torch.onnx.name_scopes"
_MOST_MERGED_VALUES = 1024

Use = tuple[ir.Node, int]


def untie(graph: ir.Graph, is_weight: Callable[[ir.Value], bool]) -> None:
    """Give each layer its own copy of a merged weight."""
    # The TorchScript exporter leaves an Identity under each lost weight's name.
    for node in list(graph):
        source, alias = (node.inputs[0], node.outputs[0]) if node.op_type == "Identity" else (None, None)
        if source and alias and source.is_initializer() and not alias.is_graph_output() and is_weight(source):
            name, alias.name = alias.name or "", None
            alias.replace_all_uses_with(_copy(graph, source, name))
            graph.remove(node, safe=True)

    untied: list[str] = []
    taken = set(ir.convenience.create_value_mapping(graph))
    for name, value in list(graph.initializers.items()):
        others = _layers(value)[1:] if len(value.uses()) > 1 and is_weight(value) else []
        untied += [repr(name)] if others else []
        for count, uses in enumerate(others, 1):
            fresh = f"{name}_{count}"
            while fresh in taken:
                fresh += "_"
            copy = _copy(graph, value, fresh)
            for node, position in uses:
                node.replace_input_with(position, copy)
    if untied:
        message = (
            f"PyTorch's exporter has merged weights that were equal into {', '.join(untied)}, so each layer gets a "
            "copy. Export with optimize=False to keep the model's own weights."
        )
        warnings.warn(message, DevplaceWarning, stacklevel=2)


def _layers(weight: ir.Value) -> list[Sequence[Use]]:
    """The weight's uses, by the weight that each had before the merge."""
    assert weight.const_value is not None
    uses = [(node, position) for node, position in weight.uses() if node.op_type not in ("Shape", "CastLike")]
    if weight.const_value.size > _MOST_MERGED_VALUES:
        return [uses]
    is_uniform = np.ptp(weight.const_value.numpy()) == 0
    # Other values are equal only in copies of one layer. An embedding that is also the head is tied on purpose.
    if not is_uniform and len({(node.op_type, position) for node, position in uses}) > 1:
        return [uses]
    layers: dict[Hashable, list[Use]] = {}
    for node, position in uses:
        # The last scope is the call, and the others are the module, which may be called several times.
        module = node.metadata_props.get(_SCOPES, "").rpartition(",")[0] or (node if is_uniform else None)
        layers.setdefault((module, position), []).append((node, position))
    return list(layers.values())


def _copy(graph: ir.Graph, weight: ir.Value, name: str) -> ir.Value:
    assert weight.const_value is not None
    tensor = ir.Tensor(weight.const_value.numpy(), name=name)
    copy = ir.val(name, tensor.dtype, tensor.shape, const_value=tensor)
    graph.register_initializer(copy)
    return copy
