"""From a training net to the net that is deployed."""

from collections.abc import Sequence
from dataclasses import replace

from devplace.arguments import as_names
from devplace.editing.editor import Editor
from devplace.errors import NetError
from devplace.net import Model, Net, Op
from devplace.net.model import require_model
from devplace.net.readers import READER_OPS
from devplace.net.roles.outputs import find_outputs
from devplace.net.roles.training_nets import RECURRENT_BACKWARD_ARGUMENTS, TrainingNet
from devplace.net.versions import Version, net_effects

_SIGMOID_LOSSES = (
    "SigmoidCrossEntropyLoss",
    "SigmoidCrossEntropyWithLogits",
    "SigmoidFocalLoss",
    "WeightedSigmoidCrossEntropyWithLogits",
)
# Where each fused loss has its prediction among its outputs.
_SOFTMAX_LOSSES = {"SoftmaxWithLoss": 0, "SpatialSoftmaxWithLoss": 0, "SoftmaxFocalLoss": 1}
# In test mode these make one result, whether or not they say `is_test` now.
_TWO_MODES = ("Dropout", "RoIPool", "SpatialBN", "SpatialBNRelu")


def strip_training(model: Model, outputs: Sequence[str] = ()) -> Model:
    """Turn a training net into the net to deploy: no gradients, optimizers, readers or losses, and test mode on.

    Every blob keeps its name, and what the readers wrote becomes inputs. A fused loss leaves its prediction:
    SoftmaxWithLoss becomes Softmax.

    Args:
        model: A Caffe2 model. It is not changed.
        outputs: The blobs to keep. By default, the predictions that the losses judged, and any other result that needs
            no labels.

    Returns:
        The deploy net, with the weights that it needs.

    Raises:
        NetError: No prediction is found, or an output belongs to the backward pass.
    """
    require_model(model)
    model, outputs = _without_readers(model), as_names("outputs", outputs)
    training = TrainingNet(model.net.ops, model.weights)
    predictions, judges = training.predictions()
    forward = [model.net.ops[position] for position in training.forward]
    editor = Editor(replace(model, net=replace(model.net, ops=tuple(forward), external_outputs=())))
    written = {blob for op in forward for blob in op.outputs}
    for blob in outputs:
        if blob not in written and training.flow.producer.get(Version(blob, 1)) in training.backward:
            raise NetError(f"{blob!r} is written by the backward pass, which stripping removes. Choose another output.")
    declared = find_outputs(model) if model.net.external_outputs else []
    chosen = list(outputs) or _deployed_outputs(editor, training, predictions, judges, declared)
    if not chosen:
        raise NetError(f"cannot tell what {model.source or 'the net'} predicts. Name its outputs with `outputs=`.")
    editor.cut(outputs=chosen)
    for node in editor:
        if node.type == "StopGradient" and node.inputs == node.outputs:
            editor.remove(node)
        elif (ops := _unfused(editor, node.op) or [in_test_mode(node.op)]) != [node.op]:
            try:
                editor.replace(node, *ops)
            except NetError as error:
                if node.type not in _SOFTMAX_LOSSES:  # Those stay where the user asked for the loss itself.
                    raise NetError(f"cannot put {node} in test mode, where it has one output: {error}") from None
    editor.prune()
    return editor.model()


def in_test_mode(op: Op) -> Op:
    """`op` as it is deployed, with the operators of its nested nets."""
    if op.type == "StopGradient":
        return replace(op, type="Copy")
    if op.type == "RecurrentNetwork":
        op = op.with_args(**dict.fromkeys(RECURRENT_BACKWARD_ARGUMENTS))
    if op.type in _TWO_MODES:
        # A SpatialBN that is synchronised between devices also reads their sums.
        op = replace(op, inputs=op.inputs[:5], outputs=op.outputs[:1]).with_args(num_batches=None)
    if op.type in _TWO_MODES or "is_test" in op.args:
        op = op.with_args(is_test=1)
    return op.map_nets(_net_in_test_mode)


def _net_in_test_mode(net: Net) -> Net:
    changed = replace(net, ops=tuple(map(in_test_mode, net.ops)))
    lost = set(net_effects(net).writes) - set(net_effects(changed).writes)
    return replace(changed, external_outputs=tuple(blob for blob in net.external_outputs if blob not in lost))


def _deployed_outputs(
    editor: Editor, training: TrainingNet, predictions: list[Version], judges: set[int], declared: Sequence[str]
) -> list[str]:
    flow = training.flow
    forward = set(training.forward)
    last = {version.blob: version for position in training.forward for version in flow.writes[position]}
    judged = training.downstream(judges)
    chosen: list[str] = []
    for prediction in predictions:
        losses = [training.ops[position] for position in flow.consumers[prediction] if position in judges]
        chosen += _prediction_blobs(editor, losses, prediction.blob)
    # A placed net hands its prediction out through a copy.
    copies = (op for op in training.ops if op.type.startswith("Copy") and op.outputs[0] in declared)
    handed_out = {op.inputs[0]: op.outputs[0] for op in copies if op.inputs[0] not in declared}
    chosen = [handed_out.get(blob, blob) for blob in chosen]
    # Other results count too, unless they need what only the losses do.
    needed = flow.needed_for(predictions)
    fed = {version for position in needed for version in flow.reads[position]}
    labels = {
        version
        for position in flow.needed_for(version for position in judged & forward for version in flow.writes[position])
        for version in flow.reads[position]
        if version not in fed and not training.is_learned(version) and not training.is_constant(version)
    }
    judged |= training.downstream({position for label in labels for position in flow.consumers[label]})

    def is_deployable(blob: str) -> bool:
        return blob in last and flow.producer[last[blob]] not in judged and not training.is_constant(Version(blob, 0))

    if declared:
        return [blob for blob in dict.fromkeys([*declared, *chosen]) if blob in chosen or is_deployable(blob)]
    ends = [blob for blob in editor.outputs if is_deployable(blob)]
    ends = [blob for blob in ends if training.backward.isdisjoint(flow.consumers.get(last[blob], ()))]
    trains = bool(judges or training.backward)
    return list(dict.fromkeys(chosen + [blob for blob in ends if training.is_learned(last[blob]) or not trains]))


def _prediction_blobs(editor: Editor, losses: Sequence[Op], judged: str) -> list[str]:
    """The blobs that stand for one prediction. A loss that hides a Sigmoid has it added, unless the net has one."""
    blobs = []
    for loss in losses:
        if loss.type in _SOFTMAX_LOSSES:
            blobs.append(loss.outputs[_SOFTMAX_LOSSES[loss.type]])
        elif loss.type in _SIGMOID_LOSSES:
            node = editor[loss.outputs[0]]
            sigmoids = [reader for reader in editor.consumers(judged, at=node) if reader.type == "Sigmoid"]
            sigmoid = Op.make("Sigmoid", judged, editor.fresh_name(f"{judged}_sigmoid"))
            blobs.append((sigmoids or editor.insert_before(node, sigmoid, rewire=False))[0].outputs[0])
    return blobs or [judged]


def _unfused(editor: Editor, op: Op) -> list[Op]:
    """The operators that compute only the prediction of a fused loss; none for any other operator."""
    if op.type not in _SOFTMAX_LOSSES:
        return []
    logits, prediction = op.inputs[0], op.outputs[_SOFTMAX_LOSSES[op.type]]
    if op.type == "SoftmaxWithLoss":
        ops = [replace(Op.make("Softmax", logits, prediction).with_args(axis=op.args.get("axis")), name=op.name)]
    elif op.type == "SoftmaxFocalLoss":
        ops = [Op.make("GroupSpatialSoftmax", logits, prediction, num_classes=op.args.get("num_classes", 81))]
    else:
        before, after = editor.fresh_name(f"{logits}_nhwc"), editor.fresh_name(f"{prediction}_nhwc_softmax")
        ops = [
            Op.make("NCHW2NHWC", logits, before),
            Op.make("Softmax", before, after, axis=3),
            Op.make("NHWC2NCHW", after, prediction),
        ]
    return ops


def _without_readers(model: Model) -> Model:
    """Reader operators go, and what they wrote is declared first, since Caffe2's Predictor feeds by position."""
    written = [blob for op in model.net.ops if op.type in READER_OPS for blob in op.outputs]
    if not written:
        return model
    ops = tuple(op for op in model.net.ops if op.type not in READER_OPS)
    inputs = tuple(dict.fromkeys([*written, *model.net.external_inputs]))
    stubs = {blob for blob in written if blob in model.weights}
    init = replace(model.init, ops=tuple(op for op in model.init.ops if stubs.isdisjoint(op.outputs)))
    return replace(model, net=replace(model.net, ops=ops, external_inputs=inputs), init=init)
