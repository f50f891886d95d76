"""Undoing what PyTorch's exporters do to weights that happen to be equal or zero, as many of a new model's are."""

from collections.abc import Callable, Hashable

import numpy as np
import onnx_ir as ir

from devplace.graph.splicing import Splicer
from devplace.training.passes import pytorch

_MOST_MERGED_VALUES = 1024
_ROLES = {"BatchNormalization": ("", "weight", "bias", "running_mean", "running_var"), "Add": ("bias", "bias")}
_LAYER_ROLES = ("", "weight", "bias")

Use = tuple[ir.Node, int]


def untie(model: ir.Model, is_weight: Callable[[ir.Value], bool]) -> list[str]:
    """Give each layer its own copy of a merged weight. Gives those of which it is a guess that they were merged."""
    graph, splicer = model.graph, Splicer(model)
    records = pytorch.Records(graph)
    if records.is_parameter and any(node.op_type == "Constant" for node in graph):
        return []  # The optimizer, which merges, would have made initializers of these.
    _part_aliases(graph, is_weight)
    order = {node: position for position, node in enumerate(graph.all_nodes())}
    shared = [value for value in graph.initializers.values() if len(value.uses()) > 1 and _may_be_merged(value)]
    for value in filter(records.parameters, shared):
        _part_literals(splicer, value)
    layers = [
        (value, uses)
        for value in shared
        if is_weight(value) or records.sources(value)
        for uses in _others(value, records, order)
    ]
    missing, parted = records.missing(), list[str]()
    for value, uses in sorted(layers, key=lambda layer: order[layer[1][0][0]]):
        lost = _take_lost_name(missing, *uses[0])
        if records.is_parameter and lost is None:
            continue  # The module has no weight of its own, so it was handed this one.
        copy = _copy(splicer, value, lost if lost and not pytorch.folded_from(value) else value.name or "", uses)
        if lost and pytorch.folded_from(value):
            steps = [name for name in pytorch.folded_from(value) if name not in records.is_parameter]
            copy.metadata_props[pytorch.FOLDED_FROM] = repr([lost, *steps])
        parted.append(value.name or "")
    return list(dict.fromkeys(parted))


def restore_biases(model: ir.Model) -> None:
    """The default exporter drops the bias of a Gemm or a convolution if it is all zeros, as a new head's is."""
    missing, splicer = pytorch.Records(model.graph).missing(), Splicer(model)
    biases: dict[str, ir.Value] = {}
    for node in model.graph.all_nodes() if missing else ():
        if node.op_type not in ("Gemm", "Conv", "ConvTranspose") or any(node.inputs[2:]):
            continue
        module, result = pytorch.module_of(node) or "", node.outputs[0]
        name = f"{module}.bias".lstrip(".")
        size = result.shape[1] if result.shape else None
        if name in missing.get(module, ()) and result.dtype and isinstance(size, int):
            if name not in biases:
                biases[name] = splicer.initializer(name, np.zeros(size, result.dtype.numpy()))
            node.resize_inputs(3)
            node.replace_input_with(2, biases[name])


def _part_aliases(graph: ir.Graph, is_weight: Callable[[ir.Value], bool]) -> None:
    """The TorchScript exporter leaves an Identity under each lost weight's name, and for each call of a module."""
    for node in list(graph):
        source, alias = (node.inputs[0], node.outputs[0]) if node.op_type == "Identity" else (None, None)
        if source is None or alias is None or source.const_value is None or alias.is_graph_output():
            continue
        if not source.is_initializer() or not is_weight(source) or pytorch.FX_NODE in node.metadata_props:
            continue
        modules = [[pytorch.module_of(reader) for reader in value.consumers()] for value in (alias, source)]
        is_call = any(pytorch.is_later_call(a, b) or (a and a == b) for a in modules[0] for b in modules[1])
        if pytorch.is_anonymous(alias) and is_call:
            continue
        name, alias.name = alias.name or "", None
        tensor = ir.Tensor(source.const_value.numpy(), name=name)
        graph.register_initializer(copy := ir.val(name, tensor.dtype, tensor.shape, const_value=tensor))
        alias.replace_all_uses_with(copy)
        graph.remove(node, safe=True)


def _may_be_merged(value: ir.Value) -> bool:
    tensor = value.const_value
    return tensor is not None and tensor.dtype.is_floating_point() and 0 < tensor.size <= _MOST_MERGED_VALUES


def _part_literals(splicer: Splicer, parameter: ir.Value) -> None:
    """A number in the model's code, or the ones of a norm with no weights, can equal a parameter too."""
    calls = {use: use.node.metadata_props.get(pytorch.FX_NODE, "") for use in parameter.uses()}
    literals: list[Use] = [use for use, call in calls.items() if call and "%p_" not in call and "%b_" not in call]
    if _is_uniform(parameter) and not pytorch.folded_from(parameter) and 0 < len(literals) < len(calls):
        _copy(splicer, parameter, "val", literals).metadata_props[pytorch.FOLDED_FROM] = repr(["val"])


def _others(weight: ir.Value, records: pytorch.Records, order: dict[ir.Node, int]) -> list[list[Use]]:
    """The weight's uses by layer, less those of the layer that it belongs to."""
    uses = [use for use in weight.uses() if use.node.op_type not in ("Shape", "CastLike")]
    uses.sort(key=lambda use: (order[use.node], use.idx))
    is_uniform = _is_uniform(weight)
    # Other values are equal only in copies of one layer. An embedding that is also the head is tied on purpose.
    if not is_uniform and len({(node.op_type, position) for node, position in uses}) > 1:
        return []
    modules = [pytorch.module_of(node) for node, _ in uses]
    layers: dict[tuple[Hashable, int], list[Use]] = {}
    for (node, position), module in zip(uses, modules, strict=True):
        is_legacy = pytorch.SCOPES not in node.metadata_props
        called = next((first for first in modules if is_legacy and pytorch.is_later_call(module, first)), module)
        layers.setdefault((node if called is None and is_uniform else called, position), []).append((node, position))
    owners = {records.owner(name) for name in records.sources(weight)}
    own = next((key for key in layers if key[0] in owners), next(iter(layers), None))
    return [layer for key, layer in layers.items() if key != own]


def _take_lost_name(missing: dict[str, list[str]], node: ir.Node, position: int) -> str | None:
    """The parameter or buffer of the node's module that the file lacks, and that this input would be."""
    names = missing.get(pytorch.module_of(node) or "", [])
    roles = _ROLES.get(node.op_type, _LAYER_ROLES)
    role = roles[position] if position < len(roles) else ""
    fitting = [name for name in names if name.endswith(role)] or [n for n in names if not n.endswith("_tracked")]
    if fitting:
        names.remove(fitting[0])
    return next(iter(fitting), None)


def _is_uniform(value: ir.Value) -> bool:
    assert value.const_value is not None
    array = value.const_value.numpy()
    return bool((array == array.flat[0]).all())


def _copy(splicer: Splicer, weight: ir.Value, name: str, uses: list[Use]) -> ir.Value:
    assert weight.const_value is not None
    copy = splicer.initializer(name, weight.const_value.numpy())
    for node, position in uses:
        node.replace_input_with(position, copy)
    return copy
