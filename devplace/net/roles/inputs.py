"""Telling a net's inputs from its weights."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from devplace.net import Model, Net, Op, fills
from devplace.net.roles.expectations import IMAGE_INFO, Expectation, Shape
from devplace.net.versions import effects

_LAYERS = ("Conv", "ConvTranspose", "FC", "SpatialBN", "AffineChannel", "InstanceNorm", "Int8Conv", "Int8FC")
_KEEP_THE_SHAPE = ("Add", "Cast", "FloatToHalf", "HalfToFloat", "Mul", "Scale", "Sub", "Sum")


class Dummies(NamedTuple):
    """The inputs that an init net fills only so that they exist, each with its fill's shape if that means anything."""

    certain: dict[str, Shape | None]
    likely: dict[str, Shape | None]
    """These could also work as constants."""


def weight_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """The shapes of what the init net makes, and of layers' weights that the net derives from that."""
    derived = _plain_shapes(model.init.ops + model.net.ops)
    layers = {blob: derived[blob] for blob in layer_weights(model.net) if blob in derived}
    return layers | _plain_shapes(model.init.ops)


def layer_weights(net: Net) -> set[str]:
    """The blobs that are read where only a weight makes sense."""
    return {blob for op in net.walk() if op.type in _LAYERS for blob in op.inputs[1:]}


def find_dummies(model: Model, read: Collection[str], expected: Mapping[str, Expectation], has_input: bool) -> Dummies:
    """Among the blobs that the net reads from outside. `has_input` says that some other blob must be fed.

    A fill in a place for data is a dummy if it cannot work there, or if it is a blank image or image size. Otherwise
    it may be a true constant, such as a first state, and is a likely dummy only in a net that has no other input.
    """
    writers = {blob: op for op in model.init.ops for blob in effects(op).writes}
    shapes = _plain_shapes(model.init.ops)
    declared = set(model.net.external_inputs) - layer_weights(model.net)
    certain: dict[str, Shape | None] = {}
    likely: dict[str, Shape | None] = {}
    for blob in (blob for blob in read if blob in shapes and fills.is_fill(writers[blob])):
        shape, expectation = shapes[blob], expected.get(blob, Expectation())
        is_picture = expectation == IMAGE_INFO or "H" in (expectation.shape or ())
        is_unfit = expectation.is_data and math.prod(shape) <= 1 and not _fits(shape, expectation.shape)
        if blob in model.value_info or is_unfit or (blob in declared and _is_mobile_stand_in(writers[blob])):
            certain[blob] = None
        elif is_picture and writers[blob].type == "ConstantFill":
            certain[blob] = shape if _fits(shape, expectation.shape) else None
        elif expectation.is_data:
            likely[blob] = shape
        elif blob in declared and is_bare(writers[blob]):
            likely[blob] = None
    if has_input or any(expected.get(blob) != IMAGE_INFO for blob in certain):
        likely = {blob: shape for blob, shape in likely.items() if expected.get(blob) == IMAGE_INFO}
    return Dummies(certain, likely)


def is_bare(fill: Op) -> bool:
    """Whether it is a fill with which Caffe2's exporters make an input exist, and which states no value."""
    return fill.type == "ConstantFill" and dict(fill.args) in ({}, {"shape": [1]}, {"shape": [1, 1]})


def _is_mobile_stand_in(fill: Op) -> bool:
    """Caffe2's mobile exporter fills every input like this, whatever its type and shape."""
    return fill.type == "GivenTensorFill" and fill.args.get("shape") == [1, 1] and fill.args.get("values") == [0.0]


def _plain_shapes(ops: Iterable[Op]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for op in ops:
        source = (
            shapes.get(op.inputs[0])
            if op.inputs and (op.type in _KEEP_THE_SHAPE or op.type.startswith("Copy"))
            else None
        )
        shape = op.args.get("shape", []) if fills.is_fill(op) else source
        for blob in op.outputs:
            shapes.pop(blob, None)
        if op.outputs and isinstance(shape, list | tuple) and all(isinstance(size, int) for size in shape):
            shapes[op.outputs[0]] = tuple(shape)
    return shapes


def _fits(shape: Shape, expected: Shape | None) -> bool:
    if expected is None or len(shape) != len(expected):
        return False
    return all(size == wanted or not isinstance(wanted, int) for size, wanted in zip(shape, expected, strict=True))
