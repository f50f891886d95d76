"""Telling inputs from weights, and finding their types and shapes."""

import math
import shlex
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from devplace.errors import DevplaceWarning, UsageError
from devplace.export.expectations import BATCH, IMAGE_INFO, Expectation, Shape
from devplace.net import Model, Net, Op, fills
from devplace.placement import COPY_OPS
from devplace.tensors import Dim, DType, TensorSpec

InputSpecs = Mapping[str, tuple[DTypeLike | None, Sequence[Dim] | None]]
"""Each input's (dtype, shape). Either may be None, to be inferred."""

_LAYERS = ("Conv", "ConvTranspose", "FC", "SpatialBN", "AffineChannel", "InstanceNorm", "Int8Conv", "Int8FC")
_KEEP_THE_SHAPE = COPY_OPS | {"Add", "Cast", "Copy", "FloatToHalf", "HalfToFloat", "Mul", "Scale", "Sub", "Sum"}


def weight_shapes(model: Model) -> dict[str, tuple[int, ...]]:
    """The shapes of what the init net makes, and of layers' weights that the net derives from that."""
    derived = _plain_shapes(model.init.ops + model.net.ops)
    layers = {blob: derived[blob] for blob in layer_weights(model.net) if blob in derived}
    return layers | _plain_shapes(model.init.ops)


def layer_weights(net: Net) -> set[str]:
    """The blobs that are read where only a weight makes sense."""
    return {blob for op in net.walk() if op.type in _LAYERS for blob in op.inputs[1:]}


def find_dummies(
    fillers: Mapping[str, Op],
    expected: Mapping[str, Expectation],
    declared: Collection[str],
    given: Collection[str],
    has_input: bool,
) -> dict[str, Shape | None]:
    """The inputs that the init net fills only so that they exist, each with its fill's shape if that means anything.

    A fill in a place for data is one if it cannot work there, or if it is a blank image or image size. Otherwise it
    may be a true constant, such as a first state, and is taken for an input only in a net that has no other.
    """
    certain: dict[str, Shape | None] = {}
    likely: dict[str, Shape | None] = {}
    for blob, fill in fillers.items():
        shape, expectation = tuple(fill.args.get("shape", ())), expected.get(blob, Expectation())
        is_picture = expectation == IMAGE_INFO or "H" in (expectation.shape or ())
        if blob in declared or (expectation.is_data and math.prod(shape) <= 1 and not _fits(shape, expectation.shape)):
            certain[blob] = None
        elif is_picture and fill.type == "ConstantFill":
            certain[blob] = shape if _fits(shape, expectation.shape) else None
        elif expectation.is_data:
            likely[blob] = shape
    if has_input or any(expected.get(blob) != IMAGE_INFO for blob in certain):
        likely = {blob: shape for blob, shape in likely.items() if expected[blob] == IMAGE_INFO}
    if not given:
        return certain | likely
    for blob in likely.keys() - set(given):
        message = f"{blob!r} looks like an input, but keeps its value from the init net. To feed it, pass --input."
        warnings.warn(message, DevplaceWarning, stacklevel=2)
    return certain


def input_spec(
    name: str,
    inputs: InputSpecs,
    expectation: Expectation,
    sample: TensorSpec | Shape | None,
    others: Iterable[TensorSpec],
    guess: bool,
) -> TensorSpec | str:
    """An input's type and shape, or what to tell the user. The caller's word counts first, then that of a `sample`."""
    dtype, shape = _given(name, inputs.get(name, (None, None)))
    sample_dtype, sample_shape = sample if isinstance(sample, TensorSpec) else (None, sample)
    if shape is None:
        shape = expectation.shape if sample_shape is None else _freed(sample_shape, expectation)
        # Two images need not have one size.
        taken = {size for spec in others for size in spec.shape or ()} - {BATCH, "T"}
        shape = shape and tuple(None if isinstance(size, str) and size in taken else size for size in shape)
    if dtype is None:
        dtype = sample_dtype
    if dtype is None and (expectation.dtype or guess or name in inputs):
        dtype = np.dtype(expectation.dtype or np.float32)
    if dtype is not None and shape is not None:
        return TensorSpec(dtype, shape)
    sizes = "SHAPE" if shape is None else "x".join("?" if size is None else str(size) for size in shape)
    example = shlex.quote(f"{name}:{sizes}:{'DTYPE' if dtype is None else dtype}")
    lacks = " and ".join(what for what, part in (("dtype", dtype), ("shape", shape)) if part is None)
    hints = ["a SHAPE such as Nx16"] * (shape is None) + ["a DTYPE such as float32 or uint8"] * (dtype is None)
    return (
        f"the net does not tell the {lacks} of its input {name!r}. Pass --input {example}, with {' and '.join(hints)}."
    )


def _plain_shapes(ops: Iterable[Op]) -> dict[str, tuple[int, ...]]:
    shapes: dict[str, tuple[int, ...]] = {}
    for op in ops:
        source = shapes.get(op.inputs[0]) if op.inputs and op.type in _KEEP_THE_SHAPE else None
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


def _given(name: str, spec: tuple[DTypeLike | None, Sequence[Dim] | None]) -> tuple[DType | None, Shape | None]:
    try:
        dtype, shape = spec
        checked = None if dtype is None else np.dtype(dtype)
        sizes = None if shape is None else tuple(int(size) if isinstance(size, np.integer) else size for size in shape)
        is_valid = all(
            size is None or (size >= 0 if isinstance(size, int) else size.strip("?")) for size in sizes or ()
        )
        if is_valid and not isinstance(shape, str) and (checked is None or checked.kind in "biuf"):
            return checked, sizes
    except (TypeError, ValueError, AttributeError):
        pass
    raise UsageError(
        f"cannot read {spec!r} for the input {name!r}. Give a numeric dtype and a shape, as in ('float32', ('N', 3))."
    )


def _freed(sample: Shape, expectation: Expectation) -> Shape:
    """The shape of one sample input, with its batch and image sizes left free."""
    template = expectation.shape
    if template == (None,) and len(sample) == 1:
        return template
    if template is None and len(sample) == 4:
        is_channels_last = sample[3] in (1, 3, 4) and sample[1] not in (1, 3, 4)
        template = (BATCH, "H", "W", None) if is_channels_last else (BATCH, None, "H", "W")
    elif template is None or len(template) != len(sample):
        # An image that is flattened at once has its size fixed by the weights.
        template = (BATCH, *[None] * len(sample))
    return tuple(free if isinstance(free, str) else size for size, free in zip(sample, template, strict=False))
