"""Which weights, batch norms and dropouts of a forward graph take part in training."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import onnx_ir as ir

from devplace.autodiff import GRADIENT_RULES, no_gradient
from devplace.errors import TrainingError, UsageError, suggestion
from devplace.graph import metadata
from devplace.graph.nodes import operator_of, values_read

# How many inputs of these operators are operands. The rest are settings or statistics, though they are floats.
_OPERANDS = {"BatchNormalization": 3, "Dropout": 1, "Resize": 1, "Clip": 1, "Pad": 1, "RoiAlign": 1, "CastLike": 1}
_OPERANDS |= {"SoftmaxCrossEntropyLoss": 1, "NegativeLogLikelihoodLoss": 1}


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


def find_trainable(graph: ir.Graph, root: ir.Value, weights: Collection[str], freeze: Sequence[str]) -> Trainable:
    """What the gradient of `root` reaches among the initializers named in `weights`, less what `freeze` matches."""
    reached = _reached_from(root)
    readers = [(node, [name for name in _initializers(node) if name in weights]) for node in graph]
    used = dict.fromkeys(name for _, names in readers for name in names)
    frozen_nodes, frozen = _match(freeze, readers, used)
    parameters = [name for name in used if name not in frozen and graph.initializers[name] in reached]
    if not parameters:
        raise TrainingError(
            f"there is nothing to train: no weight that {root.name!r} depends on is left. "
            "Check --freeze, --loss and any StopGradient, and that the net came with its weights."
        )
    for name in parameters:
        if (dtype := graph.initializers[name].dtype) != ir.DataType.FLOAT:
            raise TrainingError(f"the weight {name!r} is {dtype}, and only float32 trains. Convert it, or freeze it.")

    live = [node for node in graph if node not in frozen_nodes and node.outputs[0] in reached]
    batch_norms = [
        node
        for node in live
        if node.op_type == "BatchNormalization"
        and frozen.isdisjoint(_names(node.inputs[1:2]) + _names(node.inputs[3:]))
        and all(name in used for name in _names(node.inputs[3:]))
    ]
    statistics = dict.fromkeys(name for node in batch_norms for name in _names(node.inputs[3:]))
    changing = {*parameters, *statistics}
    return Trainable(
        tuple(parameters),
        tuple(name for name in used if name not in changing),
        tuple(statistics),
        frozenset(node.outputs[0].name or "" for node in batch_norms),
        tuple(node.outputs[0].name or "" for node in live if node.op_type == "Dropout"),
    )


def _reached_from(root: ir.Value) -> set[ir.Value]:
    reached: set[ir.Value] = set()
    pending: list[ir.Value | None] = [root]
    while pending:
        value = pending.pop()
        if value is None or value in reached or not (value.dtype is None or value.dtype.is_floating_point()):
            continue
        reached.add(value)
        if (node := value.producer()) is not None and not node.metadata_props.get(metadata.STOP_GRADIENT):
            operator = operator_of(node)
            if GRADIENT_RULES.get(operator) is not no_gradient:
                pending += values_read(node)[: _OPERANDS.get(operator)]
    return reached


def _match(
    globs: Sequence[str], readers: Sequence[tuple[ir.Node, list[str]]], weights: Collection[str]
) -> tuple[set[ir.Node], set[str]]:
    """The nodes and the weights that the globs freeze. A frozen operator freezes the weights that it reads."""
    nodes: set[ir.Node] = set()
    frozen: set[str] = set()
    for glob in globs:
        operators = {node: names for node, names in readers if any(_fits(label, glob) for label in _labels(node))}
        named = [name for name in weights if _fits(name, glob)]
        if not operators and not named:
            known = [*weights, *(label for node, _ in readers for label in _labels(node))]
            hint = suggestion(glob, dict.fromkeys(known)) or " --dry-run lists the weights."
            raise UsageError(f"--freeze {glob!r} matches no weight and no operator.{hint}")
        nodes.update(operators)
        frozen.update(named, *operators.values())
    return nodes, frozen


def _fits(name: str, glob: str) -> bool:
    return name == glob or fnmatchcase(name, glob)


def _labels(node: ir.Node) -> list[str]:
    keys = (metadata.SOURCE_TYPE, metadata.SOURCE_NAME, metadata.SOURCE_OUTPUT)
    return [label for key in keys if (label := node.metadata_props.get(key))]


def _initializers(node: ir.Node) -> Iterator[str]:
    return (value.name or "" for value in values_read(node) if value is not None and value.is_initializer())


def _names(values: Sequence[ir.Value | None]) -> list[str]:
    return [value.name or "" for value in values if value is not None]
