"""Finding what a net is for, when the caller names no outputs."""

from devplace.net import Model, Net, Op
from devplace.net.readers import READER_OPS
from devplace.net.roles.training_nets import TrainingNet
from devplace.net.versions import Version

_ONE_RESULT = frozenset(
    {"Concat", "DepthConcat", "Dropout", "GroupNorm", "InstanceNorm", "LRN", "LayerNorm", "Reshape", "SpatialBN"}
)
_END_IN_A_SCOPE = ("CreateScope", "Do", "RecurrentNetwork")
_FUSED_LOSSES = ("SoftmaxWithLoss", "SpatialSoftmaxWithLoss")
_COPIES_TO_HOST = ("CopyGPUToCPU", "CopyIDEEPToCPU")


def find_outputs(model: Model) -> list[str]:
    """The declared outputs; failing that, a training net's predictions, or the results that nothing reads."""
    net = model.net
    roles = TrainingNet(net.ops, model.weights)
    flow, forward = roles.flow, set(roles.forward)
    no_tensors = tensorless_blobs(net)

    def is_result(blob: str) -> bool:
        return blob not in no_tensors and flow.producer.get(flow.final(blob)) not in roles.backward

    declared = list(filter(is_result, dict.fromkeys(net.external_outputs)))
    telling = [blob for blob in declared if not _is_bookkeeping(roles, flow.final(blob))]
    if not all(_is_from_a_helper(roles, blob, no_tensors) for blob in telling):
        return declared
    if roles.backward and (predictions := list(filter(is_result, _predicted_blobs(roles)))):
        return list(dict.fromkeys(declared + predictions))
    unread = [
        version
        for position in roles.forward
        if (op_type := net.ops[position].type) not in READER_OPS and op_type != "CreateDB"
        for version in flow.writes[position]
        if version == flow.final(version.blob) and is_result(version.blob) and not _is_bookkeeping(roles, version)
        if forward.isdisjoint(flow.consumers.get(version, ()))
    ]
    if declared and not telling:
        # Caffe2's mobile exporter declares every blob that is never read, and so misses a result written in place.
        unread = [version for version in unread if version.number > 1]
    return list(dict.fromkeys([*declared, *(version.blob for version in unread)]))


def tensorless_blobs(net: Net) -> set[str]:
    """The blobs that hold no tensor when the net has run. Only the last write counts, as names may be reused."""
    last_writers = {blob: op for op in net.walk() for blob in op.outputs}
    return {blob for blob, op in last_writers.items() if blob in tensorless_outputs(op)}


def tensorless_outputs(op: Op) -> tuple[str, ...]:
    """The outputs that hold a workspace, or that the kernel frees or leaves unset. They cannot be fetched or copied."""
    if op.type == "Free":
        return op.outputs
    if op.type in _END_IN_A_SCOPE:
        return op.outputs[-1:]
    return op.outputs[1:] if op.type == "Dropout" and op.args.get("is_test") else ()


def bookkeeping_outputs(op: Op) -> tuple[str, ...]:
    """The outputs that serve only the operator's gradient."""
    return op.outputs[1:] if op.type in _ONE_RESULT else ()


def _is_from_a_helper(roles: TrainingNet, blob: str, no_tensors: set[str]) -> bool:
    """Caffe2's `brew.cond` and `brew.loop` declare all that they write, whatever the net is for."""
    op = _origin(roles, roles.flow.final(blob))[0]
    return op is not None and op.type in ("If", "While") and not no_tensors.isdisjoint(op.outputs)


def _is_bookkeeping(roles: TrainingNet, version: Version) -> bool:
    op, blob = _origin(roles, version)
    return op is not None and blob in bookkeeping_outputs(op)


def _origin(roles: TrainingNet, version: Version) -> tuple[Op | None, str]:
    """The operator that computed a value, and the name that it gave it, before any copy to the host."""
    position = roles.flow.producer.get(version)
    if position is not None and roles.ops[position].type in _COPIES_TO_HOST and roles.flow.reads[position]:
        version = roles.flow.reads[position][0]
        position = roles.flow.producer.get(version)
    return None if position is None else roles.ops[position], version.blob


def _predicted_blobs(roles: TrainingNet) -> list[str]:
    """What the losses judge; for one that is fused with its softmax, the probabilities. Each under its host name."""
    flow, blobs = roles.flow, []
    for judged in roles.predictions()[0]:
        version = judged
        for followers in (_FUSED_LOSSES, _COPIES_TO_HOST):
            readers = (p for p in flow.consumers.get(version, ()) if roles.ops[p].type in followers)
            version = next((flow.writes[p][0] for p in readers if flow.writes[p]), version)
        blobs += [version.blob] if version == flow.final(version.blob) else []
    return list(dict.fromkeys(blobs))
