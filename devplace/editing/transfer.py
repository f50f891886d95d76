"""Getting a trained Caffe2 net ready to learn another task: a new head, and a frozen trunk."""

import math

import numpy as np

from devplace.editing.deploying import in_test_mode
from devplace.editing.editor import Editor
from devplace.editing.first_values import xavier
from devplace.editing.forms import form_fault
from devplace.editing.sequence import Node
from devplace.errors import NetError
from devplace.net import Model, Op
from devplace.net.roles.outputs import bookkeeping_outputs
from devplace.net.roles.training_nets import is_backward

_LAYERS = ("FC", "Conv", "Conv1D", "Conv2D", "Conv3D")
# These work on any number of classes.
_ANY_WIDTH = {
    *("Accuracy", "AveragedLoss", "LabelCrossEntropy", "SoftmaxWithLoss"),
    *("AveragePool", "AveragePool2D", "MaxPool", "MaxPool2D"),
    *("Copy", "Dropout", "Flatten", "Log", "Relu", "Scale", "Sigmoid", "Softmax", "Squeeze", "StopGradient", "Tanh"),
}


def with_new_head(model: Model, classes: int, after: str | None, seed: int) -> Model:
    editor = Editor(model)
    if after is None:
        _widen(editor, _last_layer(editor), classes, seed)
    else:
        _add_classifier(editor, after, classes, seed)
    return editor.model()


def frozen(model: Model, up_to: str) -> Model:
    refuse_training_net(model, "freeze")
    editor = Editor(model)
    trunk = editor.ancestors(up_to)
    if not trunk:
        raise NetError(f"nothing comes before {up_to!r}, so there is nothing to freeze. Name a later blob.")
    inside = set(trunk)
    for node in trunk:
        if node.type != "StopGradient" and (deployed := in_test_mode(node.op)) != node.op:
            inside.remove(node)
            inside.update(editor.replace(node, deployed))
    for node in editor:
        if node not in inside:
            continue
        for blob in node.inputs:
            if editor.is_constant(blob):
                _stop_gradient(editor, blob, editor.consumers(blob, at=node), inside)
        for index, blob in enumerate(node.outputs if node.type != "StopGradient" else ()):
            readers = node.consumers(index)
            if editor.producer(blob) is node and inside.isdisjoint(readers) and (readers or blob == up_to):
                if [reader.type for reader in readers] != ["StopGradient"]:
                    editor.insert_after(node, Op.make("StopGradient", blob, blob))
            else:
                _stop_gradient(editor, blob, readers, inside)
    return editor.model()


def _stop_gradient(editor: Editor, blob: str, readers: list[Node], inside: set[Node]) -> None:
    for reader in readers:
        if reader not in inside and reader.type != "StopGradient":
            try:
                editor.insert_before(reader, Op.make("StopGradient", blob, editor.fresh_name(f"{blob}_frozen")))
            except NetError:  # The reader overwrites the blob, and must find it under that name.
                editor.insert_before(reader, Op.make("StopGradient", blob, blob))


def refuse_training_net(model: Model, verb: str) -> None:
    if op := next(filter(is_backward, model.net.ops), None):
        raise NetError(
            f"cannot {verb} a net that has its own backward pass: {op} is part of one. "
            "Strip the training parts first, with `strip_training=True`."
        )


def _last_layer(editor: Editor) -> Node:
    writers = ((blob, editor.producer(blob)) for blob in editor.outputs)
    node = next((node for blob, node in writers if node is None or blob not in bookkeeping_outputs(node.op)), None)
    while node is not None and node.type in _ANY_WIDTH:
        node = node.producer()
    if node is None or node.type not in _LAYERS:
        raise _no_head(f"the first output comes from {node or 'no layer'}, not from an FC or a Conv")
    seen, pending = {node}, [node]
    while pending:
        current = pending.pop()
        for reader in (reader for index in range(len(current.outputs)) for reader in current.consumers(index)):
            if reader.type not in _ANY_WIDTH:
                raise _no_head(f"{reader} may depend on the width of {node}")
            if reader not in seen:
                seen.add(reader)
                pending.append(reader)
    if fault := form_fault(node.op):
        raise NetError(f"{node} is malformed: {fault}. Correct the net.")
    if not isinstance(node.args.get("axis_w", 1), int):
        raise NetError(f"{node}: its argument 'axis_w' must be a whole number. Correct the net.")
    if node.args.get("group", 1) != 1:
        raise _no_head(f"{node} has groups")
    if not all(map(editor.is_constant, node.inputs[1:])):
        raise _no_head(f"the weights of {node} are not fills of the init net")
    return node


def _no_head(reason: str) -> NetError:
    return NetError(f"cannot find a last layer to replace: {reason}. Name the blob to put it after with `after=`.")


def _widen(editor: Editor, layer: Node, classes: int, seed: int) -> None:
    weight, *bias = (editor.unshare(blob, layer) for blob in layer.inputs[1:])
    row = editor.weights[weight].shape[layer.args.get("axis_w", 1) :]
    editor.set_weight(weight, xavier(weight, (classes, *row), seed), resize=True)
    for name in bias:
        editor.set_weight(name, np.zeros(classes), resize=True)
    editor.set_args(layer, axis_w=None)


def _add_classifier(editor: Editor, features: str, classes: int, seed: int) -> None:
    editor.cut(outputs=[features])
    spec = editor.spec(features)
    sizes = list(spec.shape[1:]) if spec and spec.shape else []
    ops = []
    if len(sizes) > 1 and not all(isinstance(size, int) for size in sizes):
        orders = [
            node.args["order"]
            for node in editor.ancestors(features)
            if node.type.endswith(("Conv", "Pool")) and "order" in node.args
        ]
        order = orders[-1] if orders else "NCHW"
        sizes = [sizes[-1 if order == "NHWC" else 0]]
        pooled = editor.fresh_name(f"{features}_pooled")
        ops.append(Op.make("AveragePool", features, pooled, global_pooling=1, order=order))
    known = [size for size in sizes if isinstance(size, int)]
    if spec is None or not sizes or known != sizes:
        raise NetError(
            f"cannot tell how many features {features!r} has for each sample: it is {spec or 'of unknown shape'}. "
            "Give the shapes of the net's inputs with `inputs=`, or choose another blob."
        )
    logits, weight, bias, prob = map(editor.fresh_name, ("logits", "logits_w", "logits_b", "prob"))
    last = editor.producer(features)
    editor.add_weight(weight, xavier(weight, (classes, math.prod(known)), seed).astype(spec.dtype), beside=last)
    editor.add_weight(bias, np.zeros(classes, spec.dtype), beside=last)
    ops.append(Op.make("FC", [ops[0].outputs[0] if ops else features, weight, bias], logits))
    editor.insert_after(features, *ops, Op.make("Softmax", logits, prob))
