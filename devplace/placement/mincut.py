"""The pass that moves cheap operators to the CPU where that saves traffic."""

import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from devplace.devices import CPU, Device
from devplace.net import Model, Net
from devplace.net.versions import Dataflow, Version, net_effects
from devplace.placement.access import first_accesses
from devplace.placement.boundary import host_inputs, host_outputs
from devplace.placement.options import device_of, on_device, with_explicit_options
from devplace.placement.request import Request
from devplace.tensors import TensorSpec

# These do a few steps of work for each element, which is no more than copying it takes.
_CHEAP = frozenset(
    {
        *("Abs", "Add", "AliasWithName", "And", "ArgMax", "ArgMin", "BatchGather", "BatchPermutation", "Cast", "Ceil"),
        *("Clip", "Concat", "ConstantFill", "Copy", "Div", "Dropout", "EQ", "Exp", "Expand", "ExpandDims", "Flatten"),
        *("FlattenToVec", "Floor", "GE", "GT", "Gather", "GivenTensorFill", "GivenTensorInt64Fill", "LE", "LT", "Log"),
        *("GivenTensorIntFill", "LeakyRelu", "Max", "Mean", "Min", "Mul", "NCHW2NHWC", "NE", "NHWC2NCHW", "Negative"),
        *("Not", "Or", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "Relu", "Reshape", "Scale", "Shape"),
        *("Sigmoid", "Sign", "Size", "Slice", "Softmax", "Split", "Sqr", "Sqrt", "Squeeze", "StopGradient", "Sub"),
        *("Sum", "Tanh", "Tile", "Transpose"),
    }
)
# What starting a copy costs, as the bytes that the bus moves meanwhile. It also settles ties by number of copies.
_LATENCY_BYTES = 4096
_HOST, _DEVICE = "host", "device"


class _Tensor(NamedTuple):
    """It is copied once if its ends are not all on one side."""

    cost: int
    ends: set[int | str]
    """Positions of operators that may move, and the sides of those that may not."""


def minimize_copies(model: Model, request: Request) -> Model:
    """Move to the CPU the fewest cheap operators with which the fewest bytes are copied. Nested nets stay as they are.

    Without `request.specs`, it is the number of copies that is least.
    """
    model = with_explicit_options(model)
    ops = model.net.ops
    movable = {position for position, op in enumerate(ops) if op.type in _CHEAP and device_of(op) != CPU}
    if not movable:
        return model
    moved = _host_side(list(_tensors(model, request, movable)))
    host = Device("cpu", node=request.device.node)
    reason = "cheap, and less is copied with it on the CPU"
    placed = (on_device(op, host, reason) if position in moved else op for position, op in enumerate(ops))
    return replace(model, net=replace(model.net, ops=tuple(placed)))


def _tensors(model: Model, request: Request, movable: set[int]) -> Iterator[_Tensor]:
    flow = Dataflow(model.net.ops)
    inputs = host_inputs(model, request)
    ends: dict[Version, set[int | str]] = {}
    for position, op in enumerate(model.net.ops):
        first = first_accesses(Net((op,)))
        for version in flow.reads[position] + flow.writes[position]:
            if access := first.get(version.blob):
                side = _HOST if access.device == CPU else position if position in movable else _DEVICE
                ends.setdefault(version, set()).add(side)
    for version in (*(Version(blob, 0) for blob in inputs), *map(flow.final, host_outputs(model, inputs))):
        ends.setdefault(version, set()).add(_HOST)
    # Weights are filled where they are read, at no cost to a run.
    constants = set(net_effects(model.init).writes) - inputs
    sizes = _sizes(request.specs(model) if request.specs else {})
    unknown = max(sizes.values(), default=0)
    for version, sides in ends.items():
        settled = {_HOST, _DEVICE} <= sides or sides <= {_HOST, _DEVICE}
        if not settled and not (version.number == 0 and version.blob in constants):
            yield _Tensor(sizes.get(version, unknown) + _LATENCY_BYTES, sides)


def _sizes(specs: Mapping[Version, TensorSpec]) -> dict[Version, int]:
    """Bytes for one item of a batch. With other free sizes, nothing is known."""
    return {
        version: math.prod(dim for dim in spec.shape if isinstance(dim, int)) * spec.dtype.itemsize
        for version, spec in specs.items()
        if spec.shape is not None and all(isinstance(dim, int) for dim in spec.shape[1:])
    }


def _host_side(tensors: list[_Tensor]) -> set[Hashable]:
    """The smallest set of operators on the host's side of a minimum cut."""
    import networkx

    # Operators that share no tensor do not affect each other, and many small cuts are faster than a large one.
    regions: networkx.utils.UnionFind[Hashable] = networkx.utils.UnionFind()
    for tensor in tensors:
        regions.union(*tensor.ends - {_HOST, _DEVICE})
    by_region: dict[Hashable, list[_Tensor]] = {}
    for tensor in tensors:
        by_region.setdefault(regions[next(iter(tensor.ends - {_HOST, _DEVICE}))], []).append(tensor)

    moved: set[Hashable] = set()
    for region in by_region.values():
        if not any(_HOST in tensor.ends for tensor in region):
            continue
        graph: networkx.DiGraph[Hashable] = networkx.DiGraph()
        graph.add_nodes_from((_HOST, _DEVICE))
        for index, tensor in enumerate(region):
            # Edges with no capacity cannot be cut, so all paths between the tensor's ends share the one that can.
            graph.add_edge((index, "in"), (index, "out"), capacity=tensor.cost)
            graph.add_edges_from(edge for end in tensor.ends for edge in ((end, (index, "in")), ((index, "out"), end)))
        # Of several minimum cuts, networkx gives the one with the smallest side for the sink.
        moved |= networkx.minimum_cut(graph, _DEVICE, _HOST, flow_func=networkx.flow.boykov_kolmogorov)[1][1]
    return moved
