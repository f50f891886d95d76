"""Finding what a net is for, when the caller names no outputs."""

from devplace.net import Model
from devplace.net.readers import READER_OPS
from devplace.net.roles.training_nets import TrainingNet

# Operators whose outputs after the first are bookkeeping for the backward pass.
_ONE_RESULT = frozenset(
    {"Concat", "DepthConcat", "Dropout", "GroupNorm", "InstanceNorm", "LRN", "LayerNorm", "Reshape", "SpatialBN"}
)
_END_IN_A_SCOPE = ("CreateScope", "Do", "RecurrentNetwork")
_FUSED_LOSSES = ("SoftmaxWithLoss", "SpatialSoftmaxWithLoss")


def find_outputs(model: Model) -> list[str]:
    """The declared outputs; failing that, a training net's predictions, or the results that nothing reads."""
    net = model.net
    roles = TrainingNet(net.ops, model.weights)
    flow, forward = roles.flow, set(roles.forward)
    scopes = {op.outputs[-1] for op in net.walk() if op.outputs and op.type in _END_IN_A_SCOPE}

    def is_result(blob: str) -> bool:
        return blob not in scopes and flow.producer.get(flow.final(blob)) not in roles.backward

    if declared := list(filter(is_result, dict.fromkeys(net.external_outputs))):
        return declared
    if roles.backward and (predictions := list(filter(is_result, _predicted_blobs(roles)))):
        return predictions
    results = (
        version
        for position in roles.forward
        if (op_type := net.ops[position].type) not in READER_OPS and op_type != "CreateDB"
        for version in flow.writes[position][: 1 if op_type in _ONE_RESULT else None]
    )
    return [
        version.blob
        for version in results
        if version == flow.final(version.blob) and is_result(version.blob)
        if forward.isdisjoint(flow.consumers.get(version, ()))
    ]


def _predicted_blobs(roles: TrainingNet) -> list[str]:
    """What the losses judge; for one that is fused with its softmax, the probabilities."""
    flow, blobs = roles.flow, []
    for judged in roles.predictions()[0]:
        fused = [position for position in flow.consumers[judged] if roles.ops[position].type in _FUSED_LOSSES]
        version = flow.writes[fused[0]][0] if fused and flow.writes[fused[0]] else judged
        blobs += [version.blob] if version == flow.final(version.blob) else []
    return list(dict.fromkeys(blobs))
