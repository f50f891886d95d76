"""Where a model takes its samples: what its recurrent layers and its bags say, carried back to its inputs."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

import onnx_ir as ir

from devplace.data.layouts import SampleLayout
from devplace.graph.row_rules import RULES
from devplace.net import Op
from devplace.net.readers import READER_OPS
from devplace.net.versions import Dataflow, Version

_Value = TypeVar("_Value", bound=Hashable)

_OF_A_STATE = -2
"""Caffe2 takes an initial state as [1, N, D] or as [N, D]."""
_KEEP_AXES = frozenset(
    "Abs Alias Cast Clip Dropout Elu EnsureCPUOutput Exp FloatToHalf Gelu HalfToFloat LayerNorm LeakyRelu Log Logit "
    "NanCheck Negative Normalize Relu ReplaceNaN ReversePackedSegs Scale Selu Sigmoid Slice Softmax Softsign Split Sqr "
    "Sqrt StopGradient Swish Tanh".split()
)
_JOIN = frozenset("Add Concat Div Max Mean Min Mul Sub Sum".split())
_LAYERS = ("FC", "FCTransposed")
# The positions of an operator's ragged inputs, and that of their lengths or of the segment ids made from those.
_BAGS = {
    r"SparseLengthsPositionalWeightedSum": ((2,), 3),
    r"Sparse(Lengths|(Uns|S)ortedSegment)WeightedSum.*": ((1, 2), 3),
    r"Sparse(Lengths|(Uns|S)ortedSegment)(Sum|Mean)(Fused.*|8BitsRowwise)?": ((1,), 2),
    r"(Lengths|(Uns|S)ortedSegment)WeightedSum": ((0, 1), 2),
    r"(Lengths|(Uns|S)ortedSegment(Range)?)(Sum|Mean|Max|Pad|TopK|LogSumExp|LogMeanExp)": ((0,), 1),
    r"PackRNNSequence|AddPadding|RemovePadding": ((0,), 1),
    r"PackSegments|PadEmptySamples": ((1,), 0),
    r"BatchSparseToDense": ((1, 2), 0),
    r"SparseToDenseMask": ((0, 1), 3),
}


def of_net(ops: tuple[Op, ...], flow: Dataflow) -> dict[str, SampleLayout]:
    """Of the blobs that these operators are fed, where they tell."""

    def sources(version: Version, axis: int) -> Iterable[tuple[Version, int]] | None:
        position = flow.producer.get(version)
        if position is None or ops[position].type in READER_OPS:
            return None
        return [(flow.reads[position][place], found) for place, found in _before(ops[position], axis)]

    found: dict[str, SampleLayout] = {}
    for op, reads in zip(ops, flow.reads, strict=True):
        for version, axis in _carried_back([(reads[place], axis) for place, axis in _recurrent(op)], sources):
            found.setdefault(version.blob, SampleLayout(axis, reason=f"for a {op.type}"))
        values, key = next((places for kind, places in _BAGS.items() if re.fullmatch(kind, op.type)), ((), 0))
        if not values or max(key, *values) >= len(reads):
            continue
        lengths = reads[key]
        if "Segment" in op.type and op.type != "PackSegments":
            if (position := flow.producer.get(lengths)) is None or ops[position].type != "LengthsToSegmentIds":
                continue
            lengths = flow.reads[position][0]
        if len(fed := [version.blob for version, _ in _carried_back([(lengths, 0)], sources)]) == 1:
            found.setdefault(fed[0], SampleLayout())
            for version, _ in _carried_back([(reads[place], 0) for place in values], sources):
                found.setdefault(version.blob, SampleLayout(0, fed[0], f"for a {op.type}"))
    return found


def _recurrent(op: Op) -> list[tuple[int, int]]:
    """The positions of its inputs that have a known batch axis, each with that axis."""
    if op.type == "RecurrentNetwork":
        linked = [
            place for place, blob in enumerate(op.inputs) if not place or blob in op.args.get("link_external", ())
        ]
        states = [place for place in op.args.get("initial_recurrent_state_ids", ()) if place in range(len(op.inputs))]
        return [(place, _OF_A_STATE) for place in states] + [(place, 1) for place in linked if place not in states]
    return [(place, 1) for place in range(min({"LSTMUnit": 3, "GRUUnit": 2}.get(op.type, 0), len(op.inputs)))]


def _before(op: Op, axis: int) -> list[tuple[int, int]]:
    """Likewise, where its result has the batch along `axis`."""
    if op.type in _KEEP_AXES or op.type.startswith("Copy"):
        return [(0, axis)]
    if op.type in _JOIN and not op.args.get("add_axis"):
        return [(place, axis) for place in range(1 if op.args.get("broadcast") else len(op.inputs))]
    if op.type == "Transpose":
        order = op.args.get("axes")
        return [(0, order[axis])] if order and axis < len(order) else [] if order else [(0, -1 - axis)]
    if op.type in _LAYERS:
        kept = op.args.get("axis", 1)
        return [(0, axis % (kept + 1))] if kept > 0 and axis < kept else []
    if op.type == "ExpandDims" and axis not in (added := op.args.get("dims", ())):
        return [(0, axis - sum(each < axis for each in added))] if axis >= 0 or list(added) == [0] else []
    return [(1, axis)] if op.type == "Gather" and axis >= 0 and not op.args.get("axis") else []


def of_graph(graph: ir.Graph) -> dict[str, SampleLayout]:
    """Of its inputs, where a recurrent layer or the names of their sizes tell."""
    found: dict[ir.Value, SampleLayout] = {}
    for node in graph:
        if node.op_type in ("LSTM", "GRU", "RNN") and not node.domain:
            batch = 1 - node.attributes.get_int("layout", 0)
            read = [(x, axis) for x, axis in zip(node.inputs, (batch, -1, -1, -1, 0, batch, batch), strict=False) if x]
            for value, axis in _carried_back([(x, axis) for x, axis in read if axis >= 0], _sources):
                found.setdefault(value, SampleLayout(axis, reason=f"for its {node.op_type}"))
    sizes = {x: [None if isinstance(size, int) else size.value for size in x.shape or ()] for x in graph.inputs}
    batches = {names[found[x].axis] for x, names in sizes.items() if x in found and found[x].axis < len(names)}
    for value, names in sizes.items():
        # A longer name may be that of a product, such as batch*beams.
        axes = [at for at, name in enumerate(names) if name and (name in batches or _is_batch(name))]
        if axes and value not in found:
            found[value] = SampleLayout(axes[0], reason=f"which the model calls {names[axes[0]]!r}")
    return {value.name or "": found[value] for value in graph.inputs if value in found}


def _is_batch(name: str) -> bool:
    return re.fullmatch(r"batch[_ -]?(size)?", name, re.IGNORECASE) is not None


def _sources(value: ir.Value, axis: int) -> Iterable[tuple[ir.Value, int]] | None:
    if (node := value.producer()) is None:
        return None
    read = [each for each in node.inputs if each is not None]
    if node.op_type == "Transpose":
        order = node.attributes.get_ints("perm") or range(len(value.shape or ()))[::-1]
        return [(read[0], order[axis])] if axis < len(order) else []
    if node.op_type == "Gather":
        is_lookup = not node.attributes.get_int("axis", 0) and axis < len(read[1].shape or ())
        return [(read[1], axis)] if is_lookup else []
    if node.op_type in ("MatMul", "Slice", "Split", "LayerNormalization", "Softmax"):
        read = read[:1]
    elif node.op_type != "Concat" and RULES.get(node.op_type) is not RULES.get("Add"):
        return []
    return [(each, axis) for each in read if each.shape and len(each.shape) == len(value.shape or ())]


def _carried_back(
    seeds: Iterable[tuple[_Value, int]], sources: Callable[[_Value, int], Iterable[tuple[_Value, int]] | None]
) -> Iterator[tuple[_Value, int]]:
    """The fed values behind these, with their axes. `sources` takes one step, or gives None for a fed value."""
    pending, seen = list(seeds)[::-1], set()
    while pending:
        if (each := pending.pop()) not in seen:
            seen.add(each)
            if (earlier := sources(*each)) is None:
                yield each
            pending += earlier or ()
