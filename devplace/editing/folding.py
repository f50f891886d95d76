"""Folding batch norm and AffineChannel into the convolutions before them."""

import warnings
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from devplace.editing.editor import Editor
from devplace.editing.sequence import Node
from devplace.errors import DevplaceWarning, NetError
from devplace.net import Model, Op
from devplace.tensors import Array

CONVOLUTIONS = ("Conv", "Conv1D", "Conv2D", "Conv3D", "ConvTranspose")
NORMS = ("SpatialBN", "AffineChannel")


class _Channels(NamedTuple):
    """Where a convolution's result has its channels."""

    size: int
    rank: int
    last: bool

    @property
    def shape(self) -> tuple[int, ...]:
        ones = (1,) * (self.rank - 2)
        return (1, *ones, self.size) if self.last else (1, self.size, *ones)


class _Step(NamedTuple):
    """An operator that computes `x * scale + shift` for each channel."""

    node: Node
    scale: Array | float
    shift: Array | float


def fold_batch_norm(model: Model) -> Model:
    """Fold each test-mode SpatialBN and AffineChannel into the convolution that feeds only it.

    A Mul or Add by one constant for each channel goes too, before the norm or after it. The convolution takes the
    name of the last blob that it absorbs. Outputs and blobs with several readers keep their values.

    Args:
        model: A Caffe2 model. It is not changed.

    Returns:
        A model with the same outputs. A norm in training mode stays, with a warning.
    """
    editor = Editor(model)
    for conv in editor:
        if conv.type in CONVOLUTIONS and (steps := _foldable_steps(editor, conv)):
            _fold(editor, conv, steps)
    if training := [node for node in editor.find("SpatialBN") if not node.args.get("is_test")]:
        warnings.warn(
            f"{len(training)} SpatialBN operators are in training mode, and were not folded; {training[0]} is the "
            "first. Use `strip_training=True`, which turns test mode on.",
            DevplaceWarning,
            stacklevel=2,
        )
    return editor.model()


def _foldable_steps(editor: Editor, conv: Node) -> list[_Step]:
    if len(conv.inputs) < 2 or not all(map(editor.is_constant, conv.inputs[1:])):
        return []
    if editor.only_consumer(conv) is None:
        return []
    filters, last = editor.weights[conv.inputs[1]], _is_channels_last(conv)
    if filters.ndim < 3 or filters.dtype.kind != "f":
        return []
    transposed = conv.type == "ConvTranspose"
    count = filters.shape[-1 if last else 1] * conv.args.get("group", 1) if transposed else len(filters)
    channels = _Channels(count, filters.ndim, last)
    steps: list[_Step] = []
    node = conv
    while (following := editor.only_consumer(node)) and (step := _step(editor, following, node.outputs[0], channels)):
        steps.append(step)
        node = following
    return steps if any(step.node.type in NORMS for step in steps) else []


def _step(editor: Editor, node: Node, x: str, channels: _Channels) -> _Step | None:
    others = [blob for blob in node.inputs if blob != x]
    if node.type not in (*NORMS, "Mul", "Add") or len(others) != len(node.inputs) - 1 or len(node.outputs) == 0:
        return None
    if not all(map(editor.is_constant, others)):
        return None
    if node.inputs[0] != x and (node.type in NORMS or node.args.get("broadcast")):
        return None
    arrays = [editor.weights[blob] for blob in others]
    if any(array.size != channels.size or array.dtype.kind != "f" for array in arrays):
        return None
    values = [array.astype(np.float64).reshape(-1) for array in arrays]
    if node.type not in NORMS:
        # A single value may be the dummy with which the init net fills an input.
        if len(arrays) != 1 or channels.size == 1 or _aligned(node, arrays[0].shape, channels.rank) != channels.shape:
            return None
        return _Step(node, values[0], 0.0) if node.type == "Mul" else _Step(node, 1.0, values[0])
    if _is_channels_last(node) != channels.last or len(node.outputs) != 1:
        return None
    if node.type == "AffineChannel":
        return _Step(node, *values) if len(values) == 2 else None
    if not node.args.get("is_test") or len(values) != 4:
        return None
    gain, shift, mean, variance = values
    with np.errstate(all="ignore"):
        scale = gain / np.sqrt(variance + node.args.get("epsilon", 1e-5))
    return _Step(node, scale, shift - mean * scale) if np.isfinite(scale).all() else None


def _aligned(node: Node, shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """The shape of a Mul's or an Add's constant, with the ones that broadcasting puts around it."""
    axis = node.args.get("axis", -1) if node.args.get("broadcast") else -1
    if node.args.get("broadcast") and (letter := node.args.get("axis_str")):
        axis = node.args.get("order", "NCHW").find(letter)
    before = rank - len(shape) if axis == -1 else axis
    return (1,) * before + shape + (1,) * (rank - before - len(shape))


def _fold(editor: Editor, conv: Node, steps: list[_Step]) -> None:
    names = [editor.unshare(blob, conv) for blob in conv.inputs[1:]]
    filters, *bias = (editor.weights[name] for name in names)
    scale, shift = np.ones(1), bias[0].astype(np.float64).reshape(-1) if bias else np.zeros(1)
    for step in steps:
        scale, shift = scale * step.scale, shift * step.scale + step.shift
    editor.set_weight(names[0], _scale_filters(conv, filters, scale))
    if bias:
        editor.set_weight(names[1], shift, resize=True)
    else:
        names.append(editor.fresh_name(f"{conv.outputs[0]}_b"))
        editor.add_weight(names[1], shift.astype(filters.dtype), beside=conv)
    result = steps[-1].node.outputs[0]
    chain = [conv, *(step.node for step in steps)]
    folded = replace(conv.op, inputs=(conv.inputs[0], *names), outputs=(result,))
    try:
        editor.replace(chain, folded)
    except NetError:
        # The net reuses the result's name, so the convolution cannot write it directly.
        aside = editor.fresh_name(f"{result}_folded")
        copy = Op("Copy", (aside,), (result,))
        editor.insert_before(conv, replace(folded, outputs=(aside,)), rewire=False)
        editor.replace(chain, copy)


def _scale_filters(conv: Node, filters: Array, scale: Array) -> Array:
    if conv.type != "ConvTranspose":
        return filters * scale.reshape(-1, *(1,) * (filters.ndim - 1))
    # These filters run over the input channels, and each holds the output channels of its own group.
    groups = conv.args.get("group", 1)
    per_filter = np.repeat(scale.reshape(groups, -1), len(filters) // groups, axis=0)
    window = range(1, filters.ndim - 1) if _is_channels_last(conv) else range(2, filters.ndim)
    return np.asarray(filters * np.expand_dims(per_filter, tuple(window)))


def _is_channels_last(node: Node) -> bool:
    return str(node.args.get("order", "NCHW")).upper() == "NHWC"
