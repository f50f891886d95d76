"""New class, box and mask predictors for an R-CNN."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from devplace.editing.editor import Editor
from devplace.editing.first_values import gaussian
from devplace.errors import NetError
from devplace.net import Model, Net, Op
from devplace.net.copies import COPY_OPS
from devplace.net.versions import Dataflow, Version
from devplace.tensors import Array

_PASSING = frozenset({*COPY_OPS, "Alias", "AliasWithName", "Copy", "NHWC2NCHW", "Sigmoid", "Softmax", "StopGradient"})
# Detectron's own first values. Larger offsets would throw the boxes out of the image.
_SCORE_STD, _BOX_STD, _MASK_STD = 0.01, 0.001, 0.001


def is_detector(model: Model) -> bool:
    return any(op.type == "BoxWithNMSLimit" for op in model.net.ops)


def with_new_predictors(model: Model, classes: int, seed: int) -> Model:
    """`classes` does not count the background. Each predictor has a row for that if it had one before."""
    net = _Predictors(model, seed)
    suppression, *others = (at for at, op in enumerate(net.ops) if op.type == "BoxWithNMSLimit")
    if others:
        raise _unknown("it has several BoxWithNMSLimit operators")
    scores = net.layer(net.source(suppression, 0), "the class scores")
    old = net.rows(scores) - 1
    net.resize(scores, classes + 1, _SCORE_STD)

    settings, transform = net.ops[suppression].args, net.source(suppression, 1)
    if transform is None or net.ops[transform].type != "BBoxTransform":
        raise _unknown("its boxes do not come from a BBoxTransform")
    boxes, box_size = net.layer(net.source(transform, 1), "the box offsets"), 5 if settings.get("rotated") else 4
    if not settings.get("cls_agnostic_bbox_reg"):
        background = int(bool(settings.get("input_boxes_include_bg_cls", 1)))
        if net.rows(boxes) != (old + background) * box_size:
            raise _unknown(f"{net.ops[boxes]} does not give a box for each of the {old} classes")
        net.resize(boxes, (classes + background) * box_size, _BOX_STD)

    for sigmoid in net.mask_sigmoids(suppression):
        last = net.source(sigmoid, 0)
        is_upsampled = last is not None and net.ops[last].type == "ConvTranspose"
        masks = net.layer(net.source(last, 0) if last is not None and is_upsampled else last, "the masks")
        background = net.rows(masks) - old
        if background in (0, 1):
            net.resize(masks, classes + background, _MASK_STD)
            if last is not None and is_upsampled:
                net.resize_upsampling(last, classes + background)
        elif net.rows(masks) != 1:  # One mask can serve every class.
            raise _unknown(f"{net.ops[masks]} does not give a mask for each of the {old} classes")
    return net.editor.model()


class _Predictors:
    def __init__(self, model: Model, seed: int) -> None:
        self.ops = list(_with_branches(model.net))
        self.editor = Editor(model)
        self._flow, self._seed = Dataflow(self.ops), seed
        self._outputs = self.editor.outputs
        self._readers = Counter(blob for op in self.ops for blob in op.inputs)

    def source(self, position: int, input: int) -> int | None:
        """The operator that computed an input, behind any copies and activations."""
        return next((self._origin(read) for read in self._flow.reads[position][input : input + 1]), None)

    def layer(self, position: int | None, what: str) -> int:
        op = None if position is None else self.ops[position]
        if op is not None and op.type.startswith("Int8"):
            raise NetError(f"{what} are quantised, by {op}. Put the new head on the float net, and quantise that.")
        if position is None or op is None or op.type not in ("FC", "Conv") or op.args.get("group", 1) != 1:
            raise _unknown(f"{what} come from {op or 'an input'}, not from an FC or a Conv")
        self._require_own_weights(op)
        return position

    def rows(self, position: int) -> int:
        return len(self.editor.weights[self.ops[position].inputs[1]])

    def resize(self, position: int, rows: int, std: float) -> None:
        name = self.ops[position].inputs[1]
        self._set(position, gaussian(name, (rows, *self.editor.weights[name].shape[1:]), self._seed, std))

    def resize_upsampling(self, position: int, channels: int) -> None:
        """Detectron enlarges each mask by itself, with a fixed bilinear kernel."""
        op = self.ops[position]
        self._require_own_weights(op)
        if op.args.get("group", 1) != 1 or op.args.get("order", "NCHW") != "NCHW":
            raise _unknown(f"{op} has groups, or its channels last")
        kernel = self.editor.weights[op.inputs[1]][0, 0]
        self._set(position, np.multiply.outer(np.eye(channels, dtype=kernel.dtype), kernel))

    def mask_sigmoids(self, suppression: int) -> Iterator[int]:
        """The Sigmoids that give outputs, and depend on the detections."""
        for blob in self._outputs:
            position = self._origin(self._flow.final(blob), passing=_PASSING - {"Sigmoid"})
            is_sigmoid = position is not None and self.ops[position].type == "Sigmoid"
            if position is not None and is_sigmoid and suppression in self._flow.needed_for(self._flow.reads[position]):
                yield position

    def _origin(self, version: Version, passing: frozenset[str] = _PASSING) -> int | None:
        position = self._flow.producer.get(version)
        while position is not None and self.ops[position].type in passing and self._flow.reads[position]:
            position = self._flow.producer.get(self._flow.reads[position][0])
        return position

    def _require_own_weights(self, op: Op) -> None:
        if not op.inputs[1:] or any(
            name not in self.editor.weights or self._readers[name] > 1 for name in op.inputs[1:]
        ):
            raise _unknown(f"the weights of {op} are shared, or are not fills of the init net")

    def _set(self, position: int, weight: Array) -> None:
        name, *bias = self.ops[position].inputs[1:]
        self.editor.set_weight(name, weight, resize=True)
        for blob in bias:
            self.editor.set_weight(blob, np.zeros(len(weight)), resize=True)


def _with_branches(net: Net) -> Iterator[Op]:
    """A mask head often lies in an If that skips it when nothing is detected."""
    for op in net.ops:
        yield from (inner for branch in op.nested_nets for inner in _with_branches(branch)) if op.type == "If" else [op]


def _unknown(reason: str) -> NetError:
    return NetError(f"cannot put a new head on this detector: {reason}. Set its weights with Editor.set_weight.")
