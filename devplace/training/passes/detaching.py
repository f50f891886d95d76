"""Stopping the gradient where the PyTorch model did. ONNX cannot say that, but the default exporter's notes do."""

import itertools
import re

import onnx_ir as ir

from devplace.graph import metadata
from devplace.graph.splicing import Splicer
from devplace.training.passes.pytorch import FX_NODE

_CALL = re.compile(r"%(\w+) :.*?target=torch\.ops\.aten\.(\w+)\.\w+\]\(args = \((.*)\), kwargs", re.DOTALL)
_PADDING_INDEX = re.compile(r"%\w+, %\w+, (\d+)")
_DETACHED = re.compile(r"detach(_\d+)?")


def restore_detaches(model: ir.Model) -> list[ir.Node]:
    """For `Tensor.detach` and an embedding's `padding_idx`. Gives the nodes whose detached input cannot be told."""
    splicer, unclear = Splicer(model), []
    for text, group in itertools.groupby(list(model.graph.all_nodes()), lambda node: node.metadata_props.get(FX_NODE)):
        if not (call := _CALL.match(text or "")):
            continue
        nodes, (_, function, arguments) = list(group), call.groups()
        if function == "detach" and nodes[-1].op_type == "Identity":
            nodes[-1].metadata_props[metadata.STOP_GRADIENT] = "1"
        elif function == "embedding" and nodes[-1].op_type == "Gather" and (index := _PADDING_INDEX.match(arguments)):
            _spare_row(splicer, nodes[-1], int(index[1]))
        elif (uses := _detached_uses(nodes, re.findall(r"%(\w+)", arguments))) is None:
            unclear.append(nodes[-1])
        else:
            for node, position, value in uses:
                node.replace_input_with(position, _stopped(splicer, node, value))
    return unclear


def _detached_uses(nodes: list[ir.Node], arguments: list[str]) -> list[tuple[ir.Node, int, ir.Value]] | None:
    """The optimizer removes a detach, so that its readers read what it was given."""
    if not any(map(_DETACHED.fullmatch, arguments)):
        return []
    uses = [
        (node, position, value)
        for node in nodes
        for position, value in enumerate(node.inputs)
        if value is not None and value.producer() not in nodes
    ]
    if len(nodes) == 1 and len(uses) == len(arguments):
        return [use for use, argument in zip(uses, arguments, strict=True) if _DETACHED.fullmatch(argument)]
    absent = set(arguments).difference(_fx_name(value) for _, _, value in uses)
    renamed = [use for use in uses if _fx_name(use[2]) not in arguments and _is_float(use[2])]
    is_clear = all(map(_DETACHED.fullmatch, absent)) and bool(renamed or not absent)
    return renamed if is_clear else None


def _fx_name(value: ir.Value) -> str | None:
    if (node := value.producer()) is None:
        return value.metadata_props.get("pkg.torch.onnx.original_node_name", value.name)
    return node.metadata_props.get(FX_NODE, "").partition(" ")[0].lstrip("%")


def _is_float(value: ir.Value) -> bool:
    return value.dtype is None or value.dtype.is_floating_point()


def _spare_row(splicer: Splicer, lookup: ir.Node, row: int) -> None:
    indices, rows = lookup.inputs[1], lookup.outputs[0]
    assert indices is not None
    end = splicer.reopen(lookup)
    is_padding = splicer.before(end, "Equal", splicer.before(end, "Cast", indices, to=ir.DataType.INT64.value), row)
    chosen = splicer.before(end, "Unsqueeze", is_padding, [-1])
    end.replace_input_with(0, splicer.before(end, "Where", chosen, _stopped(splicer, end, rows), rows))


def _stopped(splicer: Splicer, reader: ir.Node, value: ir.Value) -> ir.Value:
    stopped = splicer.before(reader, "Identity", value)
    if (node := stopped.producer()) is not None:
        node.metadata_props[metadata.STOP_GRADIENT] = "1"
    return stopped
