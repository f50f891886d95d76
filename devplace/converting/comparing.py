"""Whether a blob agrees with its reference."""

from typing import NamedTuple

import numpy as np

from devplace.tensors import Array, TensorSpec, format_shape


class Comparison(NamedTuple):
    blob: str
    producer: str
    """The operator that writes it, in words."""
    largest_error: float
    """Infinite where the types or shapes differ."""
    fault: str
    """Empty if the blob agrees."""


def compare(blob: str, producer: str, got: Array, want: Array, rtol: float, atol: float) -> Comparison:
    if got.shape != want.shape or want.dtype.kind not in "biuf":
        fault = f"is {TensorSpec.of(got)}, but was recorded as {want.dtype.name}{format_shape(want.shape)}"
        return Comparison(blob, producer, np.inf, fault)
    is_float = got.dtype.kind == "f"
    got, want = got.astype(np.float64), want.astype(np.float64)
    agrees = np.isclose(got, want, rtol * is_float, atol, equal_nan=True)
    with np.errstate(invalid="ignore"):
        errors = np.where(agrees & ~np.isfinite(want), 0, np.nan_to_num(np.abs(got - want), nan=np.inf, posinf=np.inf))
    largest = float(errors.max(initial=0))
    fault = "" if agrees.all() else f"differs in {(~agrees).sum():,} of {agrees.size:,} values, by up to {largest:.3g}"
    return Comparison(blob, producer, largest, fault)
