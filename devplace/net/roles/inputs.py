"""Telling a net's inputs from its weights."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from devplace.net import Model, Op, fills
from devplace.net.layers import layer_weights
from devplace.net.roles.expectations import IMAGE_INFO, Expectation, Shape
from devplace.net.versions import effects, net_effects

_KEEP_THE_SHAPE = ("Add", "Cast", "FbGemmPack", "FloatToHalf", "HalfToFloat", "Mul", "Scale", "Sub", "Sum")


class Dummies(NamedTuple):
    """The inputs that an init net fills only so that they exist, each with its fill's shape if that means anything."""

    certain: dict[str, Shape | None]
    likely: dict[str, Shape | None]
    """These could also work as constants."""
    doubtful: list[str]
    """These are taken for constants, although their fills could be placeholders."""


def weight_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """The shapes of what the init net makes, and of layers' weights that the net derives from that."""
    derived = _plain_shapes(model.init.ops + model.net.ops)
    layers = {blob: derived[blob] for blob in layer_weights(model.net) if blob in derived}
    return layers | _plain_shapes(model.init.ops)


def find_dummies(model: Model, read: Collection[str], expected: Mapping[str, Expectation], has_input: bool) -> Dummies:
    """Among the blobs that the net reads from outside. `has_input` says that some other blob must be fed.

    A fill in a place for data is a dummy if it cannot work there, or if it is a blank image or image size. Otherwise
    it may be a true constant, such as a first state, and is a likely dummy only in a net that has no other input, or
    where it has the very placeholder that another input has.
    """
    writers = {blob: op for op in model.init.ops for blob in effects(op).writes}
    shapes = _plain_shapes(model.init.ops)
    parameters = layer_weights(model.net)
    declared = set(model.net.external_inputs).difference(parameters)
    filled = {blob: writers[blob] for blob in read if blob in shapes and fills.is_fill(writers[blob])}
    certain: dict[str, Shape | None] = {}
    likely: dict[str, Shape | None] = {}
    for blob, fill in filled.items():
        shape, expectation = shapes[blob], expected.get(blob, Expectation())
        is_picture = expectation == IMAGE_INFO or "H" in (expectation.shape or ())
        is_unfit = expectation.is_data and math.prod(shape) <= 1 and not _fits(shape, expectation.shape)
        if blob in model.value_info or is_unfit or (blob in declared and _is_stand_in(fill)):
            certain[blob] = None
        elif is_picture and fill.type == "ConstantFill":
            certain[blob] = shape if _fits(shape, expectation.shape) else None
        elif expectation.is_data:
            likely[blob] = shape
        elif blob in declared and is_bare(fill):
            likely[blob] = None
    suspects = set(likely)
    if has_input or any(expected.get(blob) != IMAGE_INFO for blob in certain):
        likely = {blob: shape for blob, shape in likely.items() if expected.get(blob) == IMAGE_INFO}
    placeholders = [filled[blob] for blob in (*certain, *likely)]
    others = {blob: fill for blob, fill in filled.items() if not (blob in certain or blob in likely)}
    state = set(net_effects(model.net).writes)
    doubtful = []
    for blob, fill in others.items():
        if blob in parameters or blob in state:
            continue
        is_twin = any((fill.type, fill.arguments) == (other.type, other.arguments) for other in placeholders)
        if is_twin and (_is_stand_in(fill) or (blob in declared and is_bare(fill))):
            likely[blob] = None
        elif _may_be_placeholder(fill, placeholders, is_data=blob in suspects):
            doubtful.append(blob)
    return Dummies(certain, likely, doubtful)


def _may_be_placeholder(fill: Op, placeholders: Collection[Op], is_data: bool) -> bool:
    """`placeholders` are the fills of the inputs found so far, and `is_data` says that it stands where data does."""
    if is_data or _is_stand_in(fill):
        return True
    if _is_blank(fill):
        return any(other.type == fill.type and _is_blank(other) for other in placeholders)
    # A checkpoint of a whole workspace holds the last batch of every input.
    shape = fill.args.get("shape", [])
    batches = {other.args["shape"][0] for other in placeholders if fills.is_given(other) and other.args.get("shape")}
    return fills.is_given(fill) and len(shape) > 1 and shape[0] > 1 and shape[0] in batches


def _is_blank(fill: Op) -> bool:
    if fill.type == "ConstantFill":
        return not fill.args.get("value")
    values = fill.argument("values")
    stored = None if values is None else values.floats if values.ints is None else values.ints
    # A weight shows at its first values that it is not blank, so its file need not be read.
    return fills.is_given(fill) and stored is not None and not (stored[:64].any() or stored.any())


def is_bare(fill: Op) -> bool:
    """Whether it is a fill with which Caffe2's exporters make an input exist, and which states no value."""
    return fill.type == "ConstantFill" and dict(fill.args) in ({}, {"shape": [1]}, {"shape": [1, 1]})


def _is_stand_in(fill: Op) -> bool:
    """Caffe2's mobile exporter and Detectron's fill every input in one of these ways, whatever its type and shape."""
    shape = fill.args.get("shape") if fill.type == "GivenTensorFill" else None
    return shape == [0] or (shape == [1, 1] and fill.args.get("values") == [0.0])


def _plain_shapes(ops: Iterable[Op]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for op in ops:
        source = (
            shapes.get(op.inputs[0])
            if op.inputs and (op.type in _KEEP_THE_SHAPE or op.type.startswith("Copy"))
            else None
        )
        if op.type == "FbGemmPackTranspose" and op.inputs and op.inputs[0] in shapes:
            source = shapes[op.inputs[0]][::-1]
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
