"""Which weights, batch norms and dropouts of a forward graph take part in training."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import onnx_ir as ir

from devplace.autodiff.reach import reached_from
from devplace.errors import DevplaceWarning, TrainingError, UsageError, suggestion
from devplace.graph import metadata
from devplace.graph.nodes import describe, values_read
from devplace.training.model.weights import Weight, fits, is_setting, is_statistic, named_by
from devplace.training.passes.nesting import inner_nodes
from devplace.training.passes.unfolding import DERIVED_FROM


class Role(NamedTuple):
    status: Literal["trained", "statistics", "frozen", "constant"]
    reason: str
    names: tuple[str, ...]
    """As in `Weight`."""


@dataclass(frozen=True)
class Trainable:
    parameters: tuple[str, ...]
    """In order of first use, so that a backward pass finishes them from the back."""
    frozen: tuple[str, ...]
    """The other weights that the graph reads."""
    statistics: tuple[str, ...]
    """The running means and variances of `batch_norms`."""
    batch_norms: frozenset[str]
    dropouts: tuple[str, ...]
    """Like `batch_norms`, by the name of their first output."""
    roles: Mapping[str, Role]
    """Of each of the model's own float tensors that the graph reads."""

    def matching(self, glob: str) -> list[str]:
        """The trained weights that `glob` names, under any of their names."""
        return named_by(glob, {name: Weight(self.roles[name].names, "weight", "") for name in self.parameters})


def find_trainable(
    graph: ir.Graph, roots: ir.Value | Sequence[ir.Value], weights: Mapping[str, Weight], freeze: Sequence[str]
) -> Trainable:
    """What the gradient of `roots` reaches among `weights`, less their constants and what `freeze` matches."""
    roots = [roots] if isinstance(roots, ir.Value) else roots

    def is_skipped(node: ir.Node, position: int) -> bool:
        value = node.inputs[position] if is_setting(node, position) and position < len(node.inputs) else None
        if value is None or not value.is_initializer():
            return False
        return is_statistic(value) or value.name not in weights or not weights[value.name or ""].is_certain

    reached = reached_from(roots, skip=is_skipped)
    readers = {node: _float_initializers(node) for node in graph}
    known = {name: weights.get(name) or _operand(name) for names in readers.values() for name in names}
    used = {name: weight for name, weight in known.items() if weight.kind != "constant"}
    frozen_nodes, frozen = _match(freeze, graph, known)
    frozen = {name: weight.reason for name, weight in used.items() if weight.kind == "frozen"} | frozen
    parameters = [name for name in used if name not in frozen and graph.initializers[name] in reached]
    if not parameters:
        raise TrainingError(
            "there is nothing to train: no weight that the loss depends on is "
            "left. Check `freeze=`, `loss=` and any StopGradient, and that the net came with its weights. `train=` "
            "names weights that were taken for constants."
        )
    for name in parameters:
        if (dtype := graph.initializers[name].dtype) != ir.DataType.FLOAT:
            raise TrainingError(f"the weight {name!r} is {dtype}, which does not train. Make it float32, or freeze it.")

    live = [node for node in graph.all_nodes() if node not in frozen_nodes and node.outputs[0] in reached]
    batch_norms = [
        node
        for node in live
        if node.op_type == "BatchNormalization"
        and frozen.keys().isdisjoint(_names(node.inputs[1:2]) + _names(node.inputs[3:]))
        and all(name in used for name in _names(node.inputs[3:]))
    ]
    for node in [node for node in batch_norms if node.attributes.get_float("momentum") == 1][:1]:
        message = (
            f"{describe(node)} has a momentum of 1, so its statistics are never updated: it trains on each batch's, "
            "and is saved with the old ones. Lower the momentum, or name it with `freeze=`."
        )
        warnings.warn(message, DevplaceWarning, stacklevel=2)
    statistics = dict.fromkeys(name for node in batch_norms for name in _names(node.inputs[3:]))

    roles = {name: Role("constant", weight.reason, weight.names) for name, weight in known.items() if name in weights}
    for name, weight in used.items():
        idle = "its batch norm is frozen" if is_statistic(graph.initializers[name]) else "no gradient reaches it"
        roles[name] = Role("frozen", frozen.get(name, idle), weight.names)
    roles |= {name: Role("trained", used[name].reason, used[name].names) for name in parameters}
    roles |= {name: Role("statistics", "batch norm updates it", used[name].names) for name in statistics}
    return Trainable(
        tuple(parameters),
        tuple(name for name, role in roles.items() if role.status == "frozen"),
        tuple(statistics),
        frozenset(node.outputs[0].name or "" for node in batch_norms),
        tuple(node.outputs[0].name or "" for node in live if node.op_type == "Dropout"),
        roles,
    )


def _match(globs: Sequence[str], graph: ir.Graph, weights: Mapping[str, Weight]) -> tuple[set[ir.Node], dict[str, str]]:
    """The nodes and the weights that the globs freeze, with the reason. An operator freezes the weights it reads."""
    nodes: set[ir.Node] = set()
    frozen: dict[str, str] = {}
    for glob in globs:
        operators = [node for node in graph.all_nodes() if any(fits(label, glob) for label in _labels(node))]
        named = [name for name, weight in weights.items() if weight.matches(glob)]
        if not operators and not (named := named or named_by(glob, weights)):
            known = [name for weight in weights.values() for name in weight.names]
            known += [label for node in graph for label in _labels(node)]
            hint = suggestion(glob, dict.fromkeys(known)) or " A dry run lists the weights."
            raise UsageError(f"`freeze=` {glob!r} matches no weight and no operator.{hint}")
        nodes.update(operators, *map(inner_nodes, operators))
        read = (name for node in operators for name in _weights_behind(node))
        frozen.update(dict.fromkeys([*named, *read], f"`freeze=` {glob!r}"))
    return nodes, frozen


def _weights_behind(node: ir.Node) -> list[str]:
    """Those that it reads, or from which the tensors of the file that it reads are computed again."""
    derived = (value for value in values_read(node) if value is not None)
    return [*_float_initializers(node), *(value.metadata_props.get(DERIVED_FROM, "") for value in derived)]


def _operand(name: str) -> Weight:
    return Weight((name,), "constant", "a part of its operator")


def _labels(node: ir.Node) -> list[str]:
    keys = (metadata.SOURCE_TYPE, metadata.SOURCE_NAME, metadata.SOURCE_OUTPUT)
    return [label for key in keys if (label := node.metadata_props.get(key))]


def _float_initializers(node: ir.Node) -> list[str]:
    values = (value for value in values_read(node) if value is not None and value.is_initializer())
    tensors = {value.name or "": value.const_value for value in values}
    return [name for name, tensor in tensors.items() if tensor is not None and tensor.dtype.is_floating_point()]


def _names(values: Sequence[ir.Value | None]) -> list[str]:
    return [value.name or "" for value in values if value is not None]
