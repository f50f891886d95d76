"""Finding what a net is for, when the caller names no outputs."""

from collections.abc import Sequence

from devplace.net import Net, Op
from devplace.net.readers import READER_OPS
from devplace.net.versions import Dataflow, Version

# Operators whose outputs after the first are bookkeeping for the backward pass.
_ONE_RESULT = frozenset(
    {"Concat", "DepthConcat", "Dropout", "GroupNorm", "InstanceNorm", "LRN", "LayerNorm", "Reshape", "SpatialBN"}
)
_HOUSEKEEPING = frozenset(
    {
        "AtomicIter",
        "Checkpoint",
        "CreateDB",
        "CreateScope",
        "Free",
        "Iter",
        "LearningRate",
        "Print",
        "Save",
        "Summarize",
    }
)
_LOSSES = frozenset(
    {
        "Accuracy",
        "AveragedLoss",
        "CrossEntropy",
        "L1Distance",
        "LabelCrossEntropy",
        "SigmoidCrossEntropyWithLogits",
        "SmoothL1Loss",
        "SoftmaxWithLoss",
        "SquaredL2Distance",
        "WeightedSigmoidCrossEntropyWithLogits",
    }
)


def find_outputs(net: Net) -> list[str]:
    """The declared outputs; failing that, a training net's predictions, or the results that nothing reads."""
    forward = net.ops[: _backward_start(net.ops)]
    flow = Dataflow(forward)
    scopes = {
        op.outputs[-1] for op in net.walk() if op.outputs and op.type in ("CreateScope", "Do", "RecurrentNetwork")
    }
    backward = {blob for op in net.ops[len(forward) :] for blob in op.outputs}
    declared = [blob for blob in dict.fromkeys(net.external_outputs) if blob not in scopes and blob not in backward]
    if declared:
        return declared
    if len(forward) < len(net.ops) and (predictions := _predictions(forward, flow)):
        return predictions
    results = (
        version
        for op, writes in zip(forward, flow.writes, strict=True)
        if op.type not in _HOUSEKEEPING and op.type not in READER_OPS
        for version in (writes[:1] if op.type in _ONE_RESULT else writes)
    )
    return [
        version.blob
        for version in results
        if version == flow.final(version.blob)
        and version.blob not in scopes
        and all(forward[reader].type in _HOUSEKEEPING for reader in flow.consumers.get(version, ()))
    ]


def _backward_start(ops: Sequence[Op]) -> int:
    for position, op in enumerate(ops):
        is_seed = op.type == "ConstantFill" and any(blob.endswith("_autogen_grad") for blob in op.outputs)
        if is_seed or op.is_gradient_op or (op.type.endswith("Gradient") and op.type != "StopGradient"):
            return position
    return len(ops)


def _predictions(ops: Sequence[Op], flow: Dataflow) -> list[str]:
    found: list[Version] = []
    scores: set[Version] = set()
    for op, reads, writes in zip(ops, flow.reads, flow.writes, strict=True):
        is_after_loss = not scores.isdisjoint(reads)
        if op.type in _LOSSES and reads and not is_after_loss:
            is_fused = op.type == "SoftmaxWithLoss"
            found += writes[:1] if is_fused else reads[:1]
            scores.update(writes[is_fused:])
        elif is_after_loss:
            scores.update(writes)
    return list(dict.fromkeys(version.blob for version in found if version == flow.final(version.blob)))
