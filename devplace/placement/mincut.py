"""The pass that moves cheap operators to the CPU where that saves traffic."""

import math
from collections.abc import Hashable, Iterable, Iterator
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
HOST, DEVICE = "host", "device"
REASON = "cheap, and less is copied with it on the CPU"


class _Tensor(NamedTuple):
    """It is copied once if its ends are not all on one side."""

    cost: int
    ends: set[int | str]
    """Positions of operators that may move, and the sides of those that may not."""


def minimize_copies(model: Model, request: Request) -> Model:
    """Move to the CPU the fewest cheap operators with which the fewest bytes are copied. Nested nets stay as they are.

    Without `request.specs`, it is the number of copies that is least.

    Args:
        model: A Caffe2 model. It is not changed.
        request: What the placement is asked to do.

    Returns:
        The model with those operators on the CPU, and no copies added.
    """
    model = with_explicit_options(model)
    ops = model.net.ops
    movable = {position for position, op in enumerate(ops) if op.type in _CHEAP and device_of(op) != CPU}
    if not movable:
        return model
    moved = cheapest_on_host(_tensors(model, request, movable))
    host = Device("cpu", node=request.device.node)
    placed = (on_device(op, host, REASON) if position in moved else op for position, op in enumerate(ops))
    return replace(model, net=replace(model.net, ops=tuple(placed)))


def _tensors(model: Model, request: Request, movable: set[int]) -> Iterator[tuple[TensorSpec | None, set[int | str]]]:
    flow = Dataflow(model.net.ops)
    inputs = host_inputs(model, request)
    ends: dict[Version, set[int | str]] = {}
    for position, op in enumerate(model.net.ops):
        first = first_accesses(Net((op,)))
        for version in flow.reads[position] + flow.writes[position]:
            if access := first.get(version.blob):
                side = HOST if access.device == CPU else position if position in movable else DEVICE
                ends.setdefault(version, set()).add(side)
    for version in (*(Version(blob, 0) for blob in inputs), *map(flow.final, host_outputs(model, inputs))):
        ends.setdefault(version, set()).add(HOST)
    # Weights are filled where they are read, at no cost to a run.
    constants = set(net_effects(model.init).writes) - inputs
    specs = request.specs(model) if request.specs else {}
    for version, sides in ends.items():
        if not (version.number == 0 and version.blob in constants):
            yield specs.get(version), sides


def cheapest_on_host(tensors: Iterable[tuple[TensorSpec | None, set[int | str]]]) -> set[int]:
    """The positions of the operators to move. Each tensor comes with its `ends`, as `_Tensor` has them."""
    sized = [(_size(spec), sides) for spec, sides in tensors]
    unknown = max((size for size, _ in sized if size is not None), default=0)
    open_ended = [
        _Tensor((unknown if size is None else size) + _LATENCY_BYTES, sides)
        for size, sides in sized
        if not ({HOST, DEVICE} <= sides or sides <= {HOST, DEVICE})
    ]
    return {end for end in _host_side(open_ended) if isinstance(end, int)}


def _size(spec: TensorSpec | None) -> int | None:
    """Bytes for one item of a batch. With other dynamic sizes, nothing is known."""
    if spec is None or spec.shape is None or not all(isinstance(dim, int) for dim in spec.shape[1:]):
        return None
    return math.prod(dim for dim in spec.shape if isinstance(dim, int)) * spec.dtype.itemsize


def _host_side(tensors: list[_Tensor]) -> set[Hashable]:
    """The smallest set of operators on the host's side of a minimum cut."""
    import networkx

    # Operators that share no tensor do not affect each other, and many small cuts are faster than a large one.
    regions: networkx.utils.UnionFind[Hashable] = networkx.utils.UnionFind()
    for tensor in tensors:
        regions.union(*tensor.ends - {HOST, DEVICE})
    by_region: dict[Hashable, list[_Tensor]] = {}
    for tensor in tensors:
        by_region.setdefault(regions[next(iter(tensor.ends - {HOST, DEVICE}))], []).append(tensor)

    moved: set[Hashable] = set()
    for region in by_region.values():
        if not any(HOST in tensor.ends for tensor in region):
            continue
        graph: networkx.DiGraph[Hashable] = networkx.DiGraph()
        graph.add_nodes_from((HOST, DEVICE))
        for index, tensor in enumerate(region):
            # Edges with no capacity cannot be cut, so all paths between the tensor's ends share the one that can.
            graph.add_edge((index, "in"), (index, "out"), capacity=tensor.cost)
            graph.add_edges_from(edge for end in tensor.ends for edge in ((end, (index, "in")), ((index, "out"), end)))
        # Of several minimum cuts, networkx gives the one with the smallest side for the sink.
        moved |= networkx.minimum_cut(graph, DEVICE, HOST, flow_func=networkx.flow.boykov_kolmogorov)[1][1]
    return moved
