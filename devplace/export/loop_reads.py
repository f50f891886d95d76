"""The body of an ONNXWhile reads blobs from outside that the operator need not declare."""

from dataclasses import replace

from devplace.net import Net, Op
from devplace.net.versions import nested_net, net_effects


def declare_loop_reads(net: Net) -> Net:
    """The same net, in which each ONNXWhile lists those blobs after its states, as Caffe2 allows."""
    if not any(op.type == "ONNXWhile" for op in net.walk()):
        return net
    return replace(net, ops=tuple(_declared(op.map_nets(declare_loop_reads)) for op in net.ops))


def _declared(op: Op) -> Op:
    if op.type != "ONNXWhile" or (body := nested_net(op, "body")) is None:
        return op
    count = op.args.get("num_loop_carried_deps", -1)
    count = len(op.inputs) - 2 if count == -1 else count
    if not isinstance(count, int):
        return op  # Its rule reports that.
    effects = net_effects(body)
    reads = [*effects.reads, *(blob for blob in body.external_outputs if blob not in effects.writes)]
    outer = [blob for blob in dict.fromkeys(reads) if blob not in body.external_inputs[: 2 + count]]
    return replace(op, inputs=(*op.inputs, *outer)).with_args(num_loop_carried_deps=count)
