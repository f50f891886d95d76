"""The type and shape of an input, from the caller, from a sample, or from the operators that read it."""

import shlex
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from devplace.errors import UsageError
from devplace.net.roles.expectations import BATCH, Expectation, Shape
from devplace.tensors import Dim, DType, InputSpecs, TensorSpec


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
        f"the net does not tell the {lacks} of its input {name!r}. Pass `inputs=` {example}, with "
        f"{' and '.join(hints)}. Python takes it as {{{name!r}: (dtype, shape)}}."
    )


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
    """The shape of one sample input, with its batch size left free, and its image size unless the net fixes it."""
    template = expectation.shape
    if template == (None,) and len(sample) == 1:
        return template
    if template is None and len(sample) == 4:
        is_channels_last = sample[3] in (1, 3, 4) and sample[1] not in (1, 3, 4)
        template = (BATCH, "H", "W", None) if is_channels_last else (BATCH, None, "H", "W")
    elif template is None or len(template) != len(sample):
        # An image that is flattened at once has its size fixed by the weights.
        template = (BATCH, *[None] * len(sample))
    fixed = ("D", "H", "W") if expectation.is_size_fixed else ()
    sizes = zip(sample, template, strict=False)
    return tuple(free if isinstance(free, str) and free not in fixed else size for size, free in sizes)
